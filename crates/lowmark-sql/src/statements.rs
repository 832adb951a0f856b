//! The store's SQL. `docs/architecture.md` explains the protocol.
//!
//! Each function builds one message, which the server runs to its end without waiting for the
//! client. So a frozen process holds none of the store's locks. A message with several statements
//! cannot have bind parameters, so its values are numbers or come from [`Dialect::text`].

use std::ops::Range;

use lowmark::__transactional::{
    Commit, Lease, Marker, NO_EPOCH, Position, Query, Span, StoreChange, StoredProgress, TopicId,
};
use lowmark::TopicPartition;

use crate::dialect::{Dialect, GroupLockMode};

/// While the watermark does not move, markers pile up beyond it. A save merges the markers of a run
/// of at least this many finished offsets into one.
const MIN_MERGED_SPAN: i64 = 1024;
const MARKER_COLUMNS: &str = "lowmark_done (id, first_offset, last_offset, leader_epoch)";
const MARKER_COLUMNS_WITH_SERIAL: &str =
    "lowmark_done (id, first_offset, last_offset, leader_epoch, save_serial)";
/// SQLite limits the depth of an expression to 1,000.
const RANGES_PER_DELETE: usize = 128;

pub(crate) const VERSION: &str = "SELECT max(version) FROM lowmark_schema;";
/// It fails if a handler's transaction has failed, or is no longer the one that lowmark began.
pub(crate) const RELEASE_SAVEPOINT: &str = "RELEASE SAVEPOINT lowmark;";

/// Returns a random number that no other row has or has had. A counter could repeat a value after a
/// row is deleted or a backup is restored, which would make an ended lease valid again.
pub(crate) fn random_id() -> i64 {
    getrandom::u64().map(|n| (n >> 1).max(1) as i64).expect("the system has random numbers")
}

pub(crate) fn begin_handler<DB: Dialect>(idle: std::time::Duration) -> String {
    format!("{} SAVEPOINT lowmark;", DB::begin_handler(idle))
}

/// Returns the message that commits a handler's transaction, and the number of its statements
/// before the COMMIT.
pub(crate) fn commit_handler<DB: Dialect>(group: &str, markers: &[Marker]) -> (String, usize) {
    let lock = DB::lock(group, GroupLockMode::Shared);
    let inserts = insert_markers::<DB>(markers);
    let before_commit = 1 + usize::from(lock.is_some()) + inserts.len();
    let (lock, insert) = (lock.unwrap_or_default(), inserts.concat());
    let commit =
        if DB::CHAINS_TRANSACTIONS { "COMMIT AND CHAIN; SAVEPOINT lowmark;" } else { "COMMIT;" };
    (format!("{RELEASE_SAVEPOINT} {lock} {insert} {commit}"), before_commit)
}

/// Rolls a handler's transaction back. The DELETE matches no row: it is there to fail if the
/// database takes no writes, which shows that an outage caused the handler's failure.
pub(crate) fn roll_back_handler<DB: Dialect>() -> String {
    let (undo, after) = (DB::UNDO, DB::AFTER_HANDLERS);
    format!("{undo} DELETE FROM lowmark_done WHERE 1 = 0; ROLLBACK; {after}")
}

/// Writes markers outside a handler's transaction. An earlier attempt may have committed them, so
/// they are deleted first. If a lease has ended, the deletions are rolled back too.
pub(crate) fn mark<DB: Dialect>(group: &str, markers: &[Marker]) -> String {
    let delete = |Marker { lease, span, .. }: &Marker| delete_within(lease.id, span, "");
    let body =
        String::from_iter(markers.iter().map(delete)) + &insert_markers::<DB>(markers).concat();
    transaction::<DB>(group, GroupLockMode::Shared, &body)
}

/// The statements that insert markers, and fail unless every lease still holds. An error is the only
/// way to stop a message before its COMMIT, so an ended lease makes the first row's id NULL, which
/// the table refuses.
///
/// That row has a statement of its own. Outside strict mode, MySQL stores a NULL as 0 in an INSERT of
/// several rows, and tables that MySQL 5.7 created have no CHECK to refuse the 0.
fn insert_markers<DB: Dialect>(markers: &[Marker]) -> Vec<String> {
    let (leases, (index, lock)) = (Marker::leases(markers), DB::AROUND_FENCE);
    let (count, generations) = (leases.len(), list(leases.iter().map(|lease| lease.generation)));
    let rows = markers.iter().enumerate().map(|(at, Marker { lease, span, serial })| {
        let id = lease.id;
        let id = match at {
            // A single lease needs no aggregate, and the server plans this form faster.
            0 if count == 1 => format!(
                "(SELECT {id} FROM lowmark_offsets {index} WHERE generation = {generations} {lock})"
            ),
            0 => format!(
                "(SELECT CASE count(*) WHEN {count} THEN {id} END FROM lowmark_offsets {index} \
                 WHERE generation IN ({generations}) {lock})"
            ),
            _ => id.to_string(),
        };
        format!("({id}, {}, {serial})", columns(span))
    });
    let rows = Vec::from_iter(rows);
    let parts = [&rows[..1], &rows[1..]].into_iter().filter(|part| !part.is_empty());
    let insert = |part: &[String]| {
        format!("INSERT INTO {MARKER_COLUMNS_WITH_SERIAL} VALUES {};", part.join(", "))
    };
    parts.map(insert).collect()
}

/// Applies each partition's store change, and sets its generation to the number that is paired with
/// it.
pub(crate) fn claim<DB: Dialect>(group: &str, claims: &[(&Query, i64)]) -> String {
    let claim = |&(Query { partition, store_change, .. }, generation): &(&Query, i64)| {
        let store_change = match store_change {
            None => String::new(),
            Some(StoreChange::Adopt(lease, progress)) => adopt(lease, progress),
            Some(StoreChange::Seed(saved)) => seed::<DB>(group, partition, saved),
            Some(StoreChange::Rewind(lease, to)) => {
                rewind_row::<DB>(lease, random_id(), to.keep_below, to.to, &topic_id(to.topic_id))
            }
        };
        let row = partition_condition::<DB>(group, partition);
        format!("{store_change} UPDATE lowmark_offsets SET generation = {generation} WHERE {row};")
    };
    transaction::<DB>(group, GroupLockMode::Exclusive, &String::from_iter(claims.iter().map(claim)))
}

fn seed<DB: Dialect>(group: &str, partition: &TopicPartition, saved: &StoredProgress) -> String {
    let (id, (insert, if_absent)) = (random_id(), DB::AROUND_INSERT);
    let row = format!(
        "{insert} INTO lowmark_offsets (id, group_name, topic, partition_id, topic_id, generation, \
         next_offset, leader_epoch) VALUES ({id}, {}, {}, {}, {}, {}, {}, {}) {if_absent};",
        DB::text(group),
        DB::text(partition.topic()),
        partition.partition(),
        topic_id(saved.topic_id),
        random_id(),
        saved.position.offset,
        saved.position.epoch,
    );
    if saved.finished.is_empty() {
        return row;
    }
    let markers = list(saved.finished.iter().map(|span| format!("({id}, {})", columns(span))));
    format!(
        "{row} INSERT INTO {MARKER_COLUMNS} VALUES {markers}; \
         DELETE FROM lowmark_done WHERE id = {id} \
         AND NOT EXISTS (SELECT 1 FROM lowmark_offsets WHERE id = {id});"
    )
}

fn adopt(lease: &Lease, progress: &StoredProgress) -> String {
    let (row, id, epoch) =
        (lease_condition(lease), topic_id(progress.topic_id), progress.position.epoch);
    let saved = progress.saved.checkpoint.as_ref();
    let checkpoint = saved.map(|it| format!(", checkpoint = '{}'", it.encode(usize::MAX).text));
    format!(
        "UPDATE lowmark_done SET leader_epoch = {NO_EPOCH} \
         WHERE id = (SELECT id FROM lowmark_offsets WHERE {row}); \
         UPDATE lowmark_offsets SET topic_id = {id}, leader_epoch = {epoch} {} WHERE {row};",
        checkpoint.unwrap_or_default(),
    )
}

/// An operator's rewind. Offset 0 is valid in any topic of that name, so a rewind to 0 also clears
/// the topic's id.
pub(crate) fn rewind<DB: Dialect>(group: &str, lease: &Lease, to: i64) -> String {
    let (generation, topic_id) = (random_id(), if to == 0 { "NULL" } else { "topic_id" });
    let body = rewind_row::<DB>(lease, generation, to, Position::at(to), topic_id);
    operators_change::<DB>(group, generation, &body)
}

/// An operator's skip. It ends the lease, so that the owner loads the marker. The record's leader epoch is
/// not known, and a marker without one fits any record.
pub(crate) fn skip<DB: Dialect>(group: &str, lease: &Lease, offset: i64) -> String {
    let (generation, (insert, if_absent)) = (random_id(), DB::AROUND_INSERT);
    let body = format!(
        "{} {insert} INTO {MARKER_COLUMNS} SELECT id, {offset}, {offset}, {NO_EPOCH} \
         FROM lowmark_offsets WHERE generation = {generation} {if_absent};",
        replace_generation(lease, generation),
    );
    operators_change::<DB>(group, generation, &body)
}

/// Ends a lease, unless it has ended.
pub(crate) fn end_lease<DB: Dialect>(group: &str, lease: &Lease) -> String {
    transaction::<DB>(group, GroupLockMode::Exclusive, &replace_generation(lease, random_id()))
}

/// Runs a change that gives a row this generation. The last row of the reply is 1 if it did, and 0 if
/// the change's lease had ended.
fn operators_change<DB: Dialect>(group: &str, generation: i64, change: &str) -> String {
    let body =
        format!("{change} SELECT count(*) FROM lowmark_offsets WHERE generation = {generation};");
    transaction::<DB>(group, GroupLockMode::Exclusive, &body)
}

fn replace_generation(lease: &Lease, generation: i64) -> String {
    format!(
        "UPDATE lowmark_offsets SET generation = {generation} WHERE {};",
        lease_condition(lease)
    )
}

/// Unless the lease has ended, gives its row this generation, and voids its markers and its
/// checkpoint from `keep_below` on.
fn rewind_row<DB: Dialect>(
    lease: &Lease,
    generation: i64,
    keep_below: i64,
    to: Position,
    topic_id: &str,
) -> String {
    let (chosen, (insert, if_absent)) = (lease_condition(lease), DB::AROUND_INSERT);
    let discarded = format!(
        "id = (SELECT id FROM lowmark_offsets WHERE generation = {generation}) \
         AND last_offset >= {keep_below}"
    );
    let (position, last_kept) =
        (set_position(&format!("> {keep_below}"), to.offset, to.epoch), keep_below - 1);
    format!(
        "UPDATE lowmark_offsets SET generation = {generation}, topic_id = {topic_id}, {position}, \
         checkpoint_end = \
         CASE WHEN checkpoint_end > {keep_below} THEN {keep_below} ELSE checkpoint_end END \
         WHERE {chosen}; \
         {insert} INTO {MARKER_COLUMNS} SELECT id, first_offset, {last_kept}, leader_epoch \
         FROM lowmark_done WHERE {discarded} AND first_offset < {keep_below} {if_absent}; \
         DELETE FROM lowmark_done WHERE {discarded};"
    )
}

/// Moves the watermarks forward, and deletes the markers that they have passed. Beyond a watermark it
/// merges markers, or replaces them with the checkpoint if that has lane entries.
pub(crate) fn save<DB: Dialect>(group: &str, commits: &[Commit]) -> String {
    let mut leased = Vec::from_iter(commits.iter().filter_map(|c| Some((c.lease?, c))));
    leased.sort_by_key(|(lease, _)| *lease);
    let mut body = String::new();
    for (lease, commit @ Commit { epoch, checkpoint, serial, .. }) in leased {
        let (id, offset, under_lease) = (lease.id, checkpoint.offset, lease_condition(&lease));
        let holds = format!("AND EXISTS (SELECT 1 FROM lowmark_offsets WHERE {under_lease})");
        body += &format!(
            "UPDATE lowmark_offsets SET topic_id = coalesce({}, topic_id), {} \
             WHERE {under_lease}; \
             DELETE FROM lowmark_done WHERE id = {id} AND last_offset < {offset} {holds};",
            topic_id(checkpoint.topic_id),
            set_position(&format!("<= {offset}"), offset, *epoch),
        );
        if !checkpoint.lanes.is_empty() {
            body += &save_checkpoint(&lease, commit, &holds);
            continue;
        }
        if *serial > 0 {
            body += &format!(
                "UPDATE lowmark_offsets SET checkpoint = NULL \
                 WHERE {under_lease} AND checkpoint_end <= next_offset AND checkpoint IS NOT NULL;"
            );
        }
        // The serial keeps an earlier save, if it arrives late, from deleting a merged marker.
        for span in
            checkpoint.finished.iter().filter(|span| span.end - span.start >= MIN_MERGED_SPAN)
        {
            let (delete, columns) = (delete_within(id, span, &holds), columns(span));
            body += &format!(
                "{delete} INSERT INTO {MARKER_COLUMNS_WITH_SERIAL} SELECT id, {columns}, {serial} \
                 FROM lowmark_offsets WHERE {under_lease};"
            );
        }
    }
    transaction::<DB>(group, GroupLockMode::Shared, &body)
}

/// A save can arrive after a later one, so the serial keeps it from replacing that one's checkpoint.
/// The markers that it deletes are within the later checkpoint too.
fn save_checkpoint(lease: &Lease, commit: &Commit, if_lease_holds: &str) -> String {
    let Commit { checkpoint, serial, covered, .. } = commit;
    // The text has only letters, digits, `:`, `-` and `_`.
    let text = checkpoint.encode(usize::MAX).text;
    let end = checkpoint.finished.last().map_or(checkpoint.offset, |last| last.end);
    let update = format!(
        "UPDATE lowmark_offsets SET checkpoint = '{text}', checkpoint_end = {end}, \
         save_serial = {serial} WHERE {} AND save_serial <= {serial};",
        lease_condition(lease),
    );
    let delete = |ranges: &[Range<i64>]| {
        let within = ranges.iter().map(|Range { start, end }| {
            format!("(last_offset >= {start} AND last_offset < {end} AND first_offset >= {start})")
        });
        format!(
            "DELETE FROM lowmark_done WHERE id = {} AND save_serial < {serial} AND ({}) \
             {if_lease_holds};",
            lease.id,
            Vec::from_iter(within).join(" OR "),
        )
    };
    update + &String::from_iter(covered.chunks(RANGES_PER_DELETE).map(delete))
}

/// Selects a row for each of some partitions of one topic, or of a whole group, and a row for each of
/// their markers. Only a marker's row has a fourth value. It is one query, so that no save can come
/// between reading a partition and reading its markers.
pub(crate) fn read<DB: Dialect>(group: &str, partitions: Option<&[&TopicPartition]>) -> String {
    let chosen = partitions.map_or_else(String::new, |partitions| {
        let numbers = list(partitions.iter().map(|partition| partition.partition()));
        format!("AND topic = {} AND partition_id IN ({numbers})", DB::text(partitions[0].topic()))
    });
    let chosen = format!("WHERE group_name = {} {chosen}", DB::text(group));
    format!(
        "SELECT id, next_offset, leader_epoch, NULL, topic, partition_id, topic_id, generation, \
         save_serial, checkpoint_end, checkpoint FROM lowmark_offsets {chosen} \
         UNION ALL SELECT o.id, first_offset, d.leader_epoch, last_offset, NULL, NULL, NULL, NULL, \
         NULL, NULL, NULL FROM lowmark_offsets o JOIN lowmark_done d ON d.id = o.id {chosen};"
    )
}

/// Selects the generations of those leases that still hold.
pub(crate) fn current_generations(leases: &[Lease]) -> String {
    let generations = list(leases.iter().map(|lease| lease.generation));
    format!("SELECT generation FROM lowmark_offsets WHERE generation IN ({generations});")
}

fn transaction<DB: Dialect>(group: &str, lock: GroupLockMode, body: &str) -> String {
    format!("{} {} {body} COMMIT;", DB::BEGIN, DB::lock(group, lock).unwrap_or_default())
}

fn partition_condition<DB: Dialect>(group: &str, partition: &TopicPartition) -> String {
    let (group, topic) = (DB::text(group), DB::text(partition.topic()));
    format!("group_name = {group} AND topic = {topic} AND partition_id = {}", partition.partition())
}

fn lease_condition(Lease { id, generation }: &Lease) -> String {
    format!("id = {id} AND generation = {generation}")
}

/// On MySQL an assignment sees the results of those before it. Both conditions need the old
/// `next_offset`, so the epoch is assigned first.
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
