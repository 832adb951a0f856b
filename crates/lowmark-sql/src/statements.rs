//! The store's SQL. `docs/architecture.md` explains the protocol.
//!
//! Each function makes one message, which the server runs to its end without the client. So a
//! frozen process holds none of the store's locks. Such a message cannot have parameters: its values
//! are numbers, or come from [`Dialect::text`].

use lowmark::__transactional::{
    StoreChange, Commit, StoredProgress, Lease, Marker, NO_EPOCH, Query, Span, TopicId,
};
use lowmark::TopicPartition;

use crate::dialect::{Dialect, Lock};

/// Behind a watermark that stands still, this many markers in a row become one.
const COMPACTED: i64 = 1024;
const DONE: &str = "lowmark_done (id, first_offset, last_offset, leader_epoch)";

pub(crate) const VERSION: &str = "SELECT max(version) FROM lowmark_schema;";

/// A number that no other row has, or has had. One that counted up could come again after a row is
/// deleted or a backup restored, and bring an ended lease back.
pub(crate) fn fresh_number() -> i64 {
    getrandom::u64().map(|n| (n >> 1).max(1) as i64).expect("the system has random numbers")
}

pub(crate) fn begin_handler<DB: Dialect>(idle: std::time::Duration) -> String {
    format!("{} SAVEPOINT lowmark;", DB::begin_handler(idle))
}

/// The RELEASE fails unless this is still the healthy transaction that was begun. Also returns the
/// number of statements before the COMMIT.
pub(crate) fn commit_handler<DB: Dialect>(group: &str, markers: &[Marker]) -> (String, usize) {
    let lock = DB::lock(group, Lock::Shared);
    let before_commit = 2 + usize::from(lock.is_some());
    let (lock, insert) = (lock.unwrap_or_default(), insert_markers::<DB>(markers));
    let commit = if DB::CHAINS { "COMMIT AND CHAIN; SAVEPOINT lowmark;" } else { "COMMIT;" };
    (format!("RELEASE SAVEPOINT lowmark; {lock} {insert} {commit}"), before_commit)
}

/// The deletion deletes nothing, and fails if the database takes no writes.
pub(crate) fn roll_back_handler<DB: Dialect>() -> String {
    let (undo, after) = (DB::UNDO, DB::AFTER_HANDLERS);
    format!("{undo} DELETE FROM lowmark_done WHERE 1 = 0; ROLLBACK; {after}")
}

/// An earlier try may have committed. If a lease has ended, the deletions are rolled back too.
pub(crate) fn mark<DB: Dialect>(group: &str, markers: &[Marker]) -> String {
    let delete = |Marker { lease, span }: &Marker| delete_within(lease.id, span, "");
    let body = String::from_iter(markers.iter().map(delete)) + &insert_markers::<DB>(markers);
    transaction::<DB>(group, Lock::Shared, &body)
}

/// Fails unless every lease holds: the first id is then NULL. A message has no other way to stop
/// before its COMMIT.
fn insert_markers<DB: Dialect>(markers: &[Marker]) -> String {
    let (leases, (index, lock)) = (Marker::leases(markers), DB::AROUND_FENCE);
    let (count, generations) = (leases.len(), list(leases.iter().map(|lease| lease.generation)));
    let rows = markers.iter().enumerate().map(|(at, Marker { lease: Lease { id, .. }, span })| {
        let id = match at {
            // Without the aggregate, it is quicker to plan.
            0 if count == 1 => format!(
                "(SELECT {id} FROM lowmark_offsets {index} WHERE generation = {generations} {lock})"
            ),
            0 => format!(
                "(SELECT CASE count(*) WHEN {count} THEN {id} END FROM lowmark_offsets {index} \
                 WHERE generation IN ({generations}) {lock})"
            ),
            _ => id.to_string(),
        };
        format!("({id}, {})", columns(span))
    });
    format!("INSERT INTO {DONE} VALUES {};", list(rows))
}

/// Makes the amendments, and gives each partition the generation beside it.
pub(crate) fn claim<DB: Dialect>(group: &str, claims: &[(&Query, i64)]) -> String {
    let claim = |&(Query { partition, store_change: amendment, .. }, generation): &(&Query, i64)| {
        let amendment = match amendment {
            None => String::new(),
            Some(StoreChange::Seed(holding)) => seed::<DB>(group, partition, holding),
            Some(StoreChange::Rewind(lease, to)) => {
                forget::<DB>(&held(lease), to.keep_below, to.to, &topic_id(to.topic_id))
            }
        };
        let named = named::<DB>(group, partition);
        format!("{amendment} UPDATE lowmark_offsets SET generation = {generation} WHERE {named};")
    };
    transaction::<DB>(group, Lock::Exclusive, &String::from_iter(claims.iter().map(claim)))
}

fn seed<DB: Dialect>(group: &str, partition: &TopicPartition, holding: &StoredProgress) -> String {
    let (id, (insert, if_absent)) = (fresh_number(), DB::AROUND_INSERT);
    let row = format!(
        "{insert} INTO lowmark_offsets (id, group_name, topic, partition_id, topic_id, generation, \
         next_offset, leader_epoch) VALUES ({id}, {}, {}, {}, {}, {}, {}, {}) {if_absent};",
        DB::text(group),
        DB::text(partition.topic()),
        partition.partition(),
        topic_id(holding.topic_id),
        fresh_number(),
        holding.position.offset,
        holding.position.epoch,
    );
    if holding.finished.is_empty() {
        return row;
    }
    let markers = list(holding.finished.iter().map(|span| format!("({id}, {})", columns(span))));
    format!(
        "{row} INSERT INTO {DONE} VALUES {markers}; DELETE FROM lowmark_done WHERE id = {id} \
         AND NOT EXISTS (SELECT 1 FROM lowmark_offsets WHERE id = {id});"
    )
}

/// An operator's rewind. One to 0 suits any topic of that name.
pub(crate) fn rewind<DB: Dialect>(group: &str, partition: &TopicPartition, to: i64) -> String {
    let topic_id = if to == 0 { "NULL" } else { "topic_id" };
    let body = forget::<DB>(&named::<DB>(group, partition), to, to, topic_id);
    transaction::<DB>(group, Lock::Exclusive, &body)
}

/// Ends the lease of the row that `chosen` finds, and voids its markers from `keep_below` on.
fn forget<DB: Dialect>(chosen: &str, keep_below: i64, to: i64, topic_id: &str) -> String {
    let (generation, (insert, if_absent)) = (fresh_number(), DB::AROUND_INSERT);
    let void = format!(
        "id = (SELECT id FROM lowmark_offsets WHERE generation = {generation}) \
         AND last_offset >= {keep_below}"
    );
    let (position, last_kept) =
        (set_position(&format!("> {keep_below}"), to, NO_EPOCH), keep_below - 1);
    format!(
        "UPDATE lowmark_offsets SET generation = {generation}, topic_id = {topic_id}, {position} \
         WHERE {chosen}; \
         {insert} INTO {DONE} SELECT id, first_offset, {last_kept}, leader_epoch FROM lowmark_done \
         WHERE {void} AND first_offset < {keep_below} {if_absent}; \
         DELETE FROM lowmark_done WHERE {void};"
    )
}

/// Moves the watermarks forward, and deletes the markers that they have passed.
pub(crate) fn save<DB: Dialect>(group: &str, commits: &[Commit]) -> String {
    let mut leased = Vec::from_iter(commits.iter().filter_map(|c| Some((c.lease?, c))));
    leased.sort_by_key(|(lease, _)| *lease);
    let mut body = String::new();
    for (lease, Commit { epoch, checkpoint, .. }) in leased {
        let (id, offset, held) = (lease.id, checkpoint.offset, held(&lease));
        let holds = format!("AND EXISTS (SELECT 1 FROM lowmark_offsets WHERE {held})");
        body += &format!(
            "UPDATE lowmark_offsets SET topic_id = coalesce({}, topic_id), {} WHERE {held}; \
             DELETE FROM lowmark_done WHERE id = {id} AND last_offset < {offset} {holds};",
            topic_id(checkpoint.topic_id),
            set_position(&format!("<= {offset}"), offset, *epoch),
        );
        for span in checkpoint.finished.iter().filter(|span| span.end - span.start >= COMPACTED) {
            let (delete, columns) = (delete_within(id, span, &holds), columns(span));
            body += &format!(
                "{delete} INSERT INTO {DONE} SELECT id, {columns} FROM lowmark_offsets WHERE {held};"
            );
        }
    }
    transaction::<DB>(group, Lock::Shared, &body)
}

/// The rows that [`leases`](crate::leases) reads: those of a topic's partitions, or of a whole
/// group. One query, so that no save can come between a watermark and its markers.
pub(crate) fn read<DB: Dialect>(group: &str, partitions: Option<&[&TopicPartition]>) -> String {
    let chosen = partitions.map_or_else(String::new, |partitions| {
        let numbers = list(partitions.iter().map(|partition| partition.partition()));
        format!("AND topic = {} AND partition_id IN ({numbers})", DB::text(partitions[0].topic()))
    });
    format!(
        "SELECT o.id, topic, partition_id, topic_id, next_offset, o.leader_epoch, first_offset, \
         last_offset, d.leader_epoch, generation \
         FROM lowmark_offsets o LEFT JOIN lowmark_done d ON d.id = o.id \
         WHERE group_name = {} {chosen};",
        DB::text(group)
    )
}

/// The generations of the leases that hold.
pub(crate) fn holding(leases: &[Lease]) -> String {
    let generations = list(leases.iter().map(|lease| lease.generation));
    format!("SELECT generation FROM lowmark_offsets WHERE generation IN ({generations});")
}

fn transaction<DB: Dialect>(group: &str, lock: Lock, body: &str) -> String {
    format!("{} {} {body} COMMIT;", DB::BEGIN, DB::lock(group, lock).unwrap_or_default())
}

fn named<DB: Dialect>(group: &str, partition: &TopicPartition) -> String {
    let (group, topic) = (DB::text(group), DB::text(partition.topic()));
    format!("group_name = {group} AND topic = {topic} AND partition_id = {}", partition.partition())
}

fn held(Lease { id, generation }: &Lease) -> String {
    format!("id = {id} AND generation = {generation}")
}

/// The epoch comes first, because on MySQL an assignment sees those before it.
fn set_position(if_stored_is: &str, offset: i64, epoch: i32) -> String {
    let case = format!("CASE WHEN next_offset {if_stored_is} THEN");
    format!(
        "leader_epoch = {case} {epoch} ELSE leader_epoch END, \
         next_offset = {case} {offset} ELSE next_offset END"
    )
}

fn delete_within(id: i64, Span { start, end, .. }: &Span, condition: &str) -> String {
    format!(
        "DELETE FROM lowmark_done WHERE id = {id} AND last_offset >= {start} \
         AND last_offset < {end} AND first_offset >= {start} {condition};"
    )
}

fn columns(span: &Span) -> String {
    format!("{}, {}, {}", span.start, span.end - 1, span.epoch)
}

fn topic_id(id: Option<TopicId>) -> String {
    id.map_or_else(|| "NULL".to_owned(), |TopicId(id)| format!("'{id:032x}'"))
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.map(|item| item.to_string())).join(", ")
}
