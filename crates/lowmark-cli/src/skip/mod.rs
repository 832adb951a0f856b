//! `lowmark skip`: marks one record as finished in a stopped group's commit.

mod checkpoint;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use lowmark_core::{
    Attempt, Checkpoint, Notes, Order, Position, StoredCommit, TopicPartition, Unusable, hash_key,
};
use lowmark_kafka::ConsumerConfig;
use lowmark_kafka::admin::{Admin, GroupState};

use self::checkpoint::{add_finished, entry_for, is_finished};
use crate::options::{ConnectionArgs, RecordArgs, confirm};
use crate::records::{log_reader, readable_from};

/// A running consumer commits an idle partition again within 40 s.
const WATCH_TIME: Duration = Duration::from_secs(45);
const WATCH_PERIOD: Duration = Duration::from_millis(500);

/// Mark one record as finished for a stopped group. All else that has finished stays finished.
#[derive(Args)]
#[command(after_help = "\
For a running service use `lowmark ctl skip`, and for a SQL store `lowmark store skip`.

Examples:
  lowmark skip --bootstrap-server localhost:9092 --group billing --topic orders --partition 3 --offset 1200 --execute")]
pub(crate) struct SkipArgs {
    /// The consumer group. It must have no members, and no consumer with fixed partitions may run.
    #[arg(long)]
    group: String,
    #[command(flatten)]
    record: RecordArgs,
    /// Do it. Without this, only the plan is shown.
    #[arg(long)]
    execute: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(crate) async fn run(options: SkipArgs) -> Result<()> {
    options.connection.clone().with_admin(move |admin, config| skip(admin, config, &options)).await
}

fn skip(admin: &Admin, config: &ConsumerConfig, options: &SkipArgs) -> Result<()> {
    let (group, partition, offset) =
        (&options.group, options.record.partition(), options.record.offset);
    let described = admin.group(group).context(format!("group {group:?}"))?;
    let state = described.state;
    ensure!(
        state == GroupState::Empty,
        "the group {group:?} has members (it is {state}): stop them, or use `lowmark ctl skip`"
    );
    let commit = read_commit(admin, group, &partition)?;
    let mut checkpoint = read_checkpoint(admin, &partition, &commit)?;
    ensure!(
        offset >= checkpoint.offset,
        "offset {offset} is finished already: the commit is at {}",
        checkpoint.offset
    );

    let mut reader = log_reader(config)?;
    let record = reader
        .seek(partition.clone(), readable_from(admin, config, &partition, offset)?)
        .next()
        .transpose()?;
    let record = record
        .filter(|it| it.offset() == offset)
        .context(format!("{partition} has no record at offset {offset}"))?;
    // The lanes of a service's own function cannot be computed here.
    let has_keys = checkpoint.notes.lane_name.is_none();
    let lane_of = |record: &Attempt| record.record().key.filter(|_| has_keys).map(hash_key);
    let (lane, begins_entry) =
        (lane_of(&record), checkpoint.lanes.iter().any(|it| it.from == offset));
    ensure!(
        !is_finished(&checkpoint, lane, offset) || !has_keys && begins_entry,
        "offset {offset} is finished already{}",
        if has_keys { "" } else { ", or is not the first unfinished record of its lane" },
    );
    if let Some(entry) = entry_for(&checkpoint, lane, offset) {
        for earlier in reader.seek(partition.clone(), entry.from..offset) {
            let earlier = earlier?;
            ensure!(
                lane_of(&earlier) != lane,
                "offset {} has the same key and is unfinished, so it must be skipped or run first",
                earlier.offset()
            );
        }
    }

    let epoch = add_finished(&mut checkpoint, offset, record.epoch(), lane)
        .unwrap_or(commit.position.epoch);
    let plan = format!(
        "Mark {partition} offset {offset} as finished for the group {group:?}.\n\
         Its commit goes from {} to {}, and about {} offsets beyond that stay finished.",
        commit.position.offset,
        checkpoint.offset,
        checkpoint.finished_offsets(checkpoint.offset),
    );
    if confirm(&plan, options.execute)? {
        let position = Position { offset: checkpoint.offset, epoch };
        let commit = StoredCommit { position, metadata: checkpoint.encode(usize::MAX).text.into() };
        admin
            .set_whole_commits(group, &[(partition.clone(), commit)].into())
            .context("nothing was changed")?;
        if described.is_standalone {
            let has_skip = |it: &Checkpoint| {
                is_finished(it, lane, offset) && it.lanes.iter().all(|entry| entry.from != offset)
            };
            watch(admin, group, &partition, has_skip)?;
        }
    }
    Ok(())
}

/// A consumer with fixed partitions is no member, so only its next commit shows that it runs.
fn watch(
    admin: &Admin,
    group: &str,
    partition: &TopicPartition,
    has_skip: impl Fn(&Checkpoint) -> bool,
) -> Result<()> {
    tell!(
        "The group's consumers have fixed partitions. Watching for {WATCH_TIME:?} that none undoes the skip."
    );
    let began = Instant::now();
    while began.elapsed() < WATCH_TIME {
        thread::sleep(WATCH_PERIOD);
        let commit = read_commit(admin, group, partition)?;
        ensure!(
            has_skip(&read_checkpoint(admin, partition, &commit)?),
            "a running consumer has undone the skip: stop it first, or use `lowmark ctl skip`"
        );
    }
    Ok(())
}

fn read_commit(admin: &Admin, group: &str, partition: &TopicPartition) -> Result<StoredCommit> {
    let commit = admin.commits(&[(group, None)]).remove(0)?.remove(partition);
    commit.context(format!("the group {group:?} has no commit for {partition}"))
}

fn read_checkpoint(
    admin: &Admin,
    partition: &TopicPartition,
    commit: &StoredCommit,
) -> Result<Checkpoint> {
    let (offset, topic_id) =
        (commit.position.offset, admin.topics([partition.topic()])?.require_leader(partition)?);
    match Checkpoint::decode(&commit.metadata) {
        Ok(found) if found.notes.has_store => {
            bail!(
                "the group starts from its offset store, and not from its commits: use `lowmark store skip`"
            )
        }
        Ok(found) if found.topic_id.zip(topic_id).is_some_and(|(old, new)| old != new) => {
            bail!("the commit is of an earlier topic of that name")
        }
        Ok(found) if found.offset == offset => Ok(found),
        // A consumer under any order trusts what has finished in partition order.
        Ok(_) | Err(Unusable::Foreign) => {
            let (finished, lanes, notes) = (Vec::new(), Vec::new(), Notes::default());
            Ok(Checkpoint { offset, order: Order::Partition, topic_id, finished, lanes, notes })
        }
        Err(why) => bail!("the commit's checkpoint cannot be kept, because {why}"),
    }
}
