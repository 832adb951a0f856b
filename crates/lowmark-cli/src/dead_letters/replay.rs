//! Sends dead letters back, in order and at least once.
//!
//! Its progress is the commits of a group that has no members. Their metadata has the offset at which the
//! replay ends and the time at which it began, so that a replay which is resumed makes the same choice.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use lowmark_core::{OutputRecord, Outputs, Position, StoredCommit, TopicPartition, hash_key};
use lowmark_kafka::ConsumerConfig;
use lowmark_kafka::admin::Admin;
use lowmark_wire::{LogReader, ProduceConfig, Producer, Purpose, TokenHandle};

use super::letter::{Filter, Letter};
use crate::options::{ConnectionArgs, confirm};
use crate::records::{log_reader, readable};

/// The progress is committed after so many letters, or bytes. A kill repeats at most that much.
const STEP_LETTERS: usize = 500;
const STEP_BYTES: usize = 4 << 20;
/// How long it waits for a partition that takes no records.
const PATIENCE: Duration = Duration::from_secs(10);
const PROGRESS_PERIOD: Duration = Duration::from_secs(1);

/// Write the letters back to the partitions that they came from, in order.
///
/// Run it again with the same options to resume it. Once it has ended, another run takes only the letters
/// that have come since. Every group that reads the origin's topic gets the records.
#[derive(Args)]
pub(super) struct ReplayArgs {
    /// The dead-letter topic.
    #[arg(long)]
    topic: String,
    /// Write them to this topic instead.
    #[arg(long, value_name = "TOPIC")]
    to: Option<String>,
    /// The group whose commits keep the progress. The default is made from the other options.
    #[arg(long, value_name = "NAME")]
    progress_group: Option<String>,
    /// Do it. Without this, only the plan is shown.
    #[arg(long)]
    execute: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    connection: ConnectionArgs,
}

struct Replay<'a> {
    admin: &'a Admin,
    options: ReplayArgs,
    group: String,
    /// When its first run began, in milliseconds since the Unix epoch.
    began: i64,
    /// The letters that are left in each partition.
    left: BTreeMap<TopicPartition, Range<i64>>,
}

pub(super) async fn run(options: ReplayArgs) -> Result<()> {
    let connection = options.connection.clone();
    connection
        .with_admin(move |admin, config| {
            let (mut replay, mut reader) =
                (Replay::plan(admin, config, options)?, log_reader(config)?);
            replay.end_before_young_letters(&mut reader)?;
            let (plan, total) = replay.describe(&mut reader)?;
            if confirm(&plan, replay.options.execute)? {
                replay.execute(config, &mut reader, total)?;
            }
            Ok(())
        })
        .await
}

impl<'a> Replay<'a> {
    fn plan(admin: &'a Admin, config: &ConsumerConfig, mut options: ReplayArgs) -> Result<Self> {
        let topics = admin.topics([&*options.topic])?;
        let partitions = topics.partitions(&options.topic)?;
        // With the topic's id in its name, the group of a recreated topic is a new one.
        let id = partitions.iter().find_map(|it| topics.require_leader(it).ok()?);
        let id = id.map(|id| id.0.to_string());
        let choice = serde_json::json!([id, options.to, options.filter.words()]).to_string();
        let named = || {
            format!("lowmark-replay-{}-{:08x}", options.topic, hash_key(choice.as_bytes()) as u32)
        };
        let group = options.progress_group.clone().unwrap_or_else(named);
        let mut left = readable(admin, config, &partitions)?;
        let commits =
            admin.commits(&[(&group, None)]).remove(0).context(format!("group {group:?}"))?;

        let (mut ends, mut resumed) = (BTreeMap::new(), None);
        for (partition, offsets) in &mut left {
            // A commit beyond the log's end is of an earlier topic of that name.
            let Some(commit) =
                commits.get(partition).filter(|it| it.position.offset <= offsets.end)
            else {
                continue;
            };
            offsets.start = offsets.start.max(commit.position.offset);
            if let Some((end, began)) =
                read_metadata(&commit.metadata).filter(|it| offsets.start < it.0)
            {
                ends.insert(partition.clone(), end.min(offsets.end));
                resumed = Some(began);
            }
        }
        if let Some(began) = resumed {
            left.iter_mut()
                .for_each(|(partition, it)| it.end = *ends.get(partition).unwrap_or(&it.start));
            options.filter.count_from(began);
        }
        let began = resumed.unwrap_or(jiff::Timestamp::now().as_millisecond());
        Ok(Self { admin, options, group, began, left })
    }

    /// The progress must not pass a letter that a later run will take.
    fn end_before_young_letters(&mut self, reader: &mut LogReader) -> Result<()> {
        let Some(time) = self.options.filter.moving_end() else { return Ok(()) };
        for (partition, offsets) in &mut self.left {
            for letter in reader.seek(partition.clone(), offsets.clone()) {
                let letter = letter?;
                if letter.record().timestamp >= time {
                    offsets.end = letter.offset();
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns the plan, and the number of its letters.
    fn describe(&self, reader: &mut LogReader) -> Result<(String, u64)> {
        let (mut counts, mut strays) = (BTreeMap::<Box<str>, u64>::new(), 0);
        for (partition, offsets) in &self.left {
            for record in reader.seek(partition.clone(), offsets.clone()) {
                match self.choose(&Letter(record?)) {
                    Some(Some(output)) => *counts.entry(output.topic).or_default() += 1,
                    Some(None) => strays += 1,
                    None => {}
                }
            }
        }
        let (total, topic) = (counts.values().sum(), &self.options.topic);
        let mut lines = vec![format!(
            "Replay {total} letters of {topic:?}, with the progress in the group {:?}.",
            self.group
        )];
        lines.extend(counts.iter().map(|(topic, count)| format!("  {count} to {topic:?}")));
        lines.extend(
            (strays > 0).then(|| {
                format!("Leave out {strays} records that have no lowmark.origin headers.")
            }),
        );
        Ok((lines.join("\n"), total))
    }

    /// For a letter that passes the filter, the record to write if it has a topic to go to.
    fn choose(&self, letter: &Letter) -> Option<Option<OutputRecord>> {
        self.options.filter.matches(letter).then(|| letter.to_replay(self.options.to.as_deref()))
    }

    fn execute(&self, config: &ConsumerConfig, reader: &mut LogReader, total: u64) -> Result<()> {
        let config = ProduceConfig::new(Purpose::Replay, config.connecting(), [])?;
        let mut producer = Producer::new(config, TokenHandle::default());
        // Every end is stored before the first letter can fail again and move one.
        self.save(self.left.iter().map(|(partition, offsets)| (partition, offsets.start)))?;
        let (mut done, mut told_at) = (0, Instant::now());
        for (partition, offsets) in &self.left {
            let (letters, mut next) =
                (reader.seek(partition.clone(), offsets.clone()), offsets.start);
            while next < offsets.end {
                let (mut step, mut bytes) = (Vec::new(), 0);
                while next < offsets.end && step.len() < STEP_LETTERS && bytes < STEP_BYTES {
                    let letter = letters.next().transpose()?.map(Letter);
                    next = letter.as_ref().map_or(offsets.end, |it| it.0.offset() + 1);
                    let output = letter.and_then(|letter| self.choose(&letter)?);
                    bytes += output.as_ref().map_or(0, OutputRecord::size);
                    step.extend(output.map(Outputs::from));
                }
                producer
                    .write_all(&step, PATIENCE)
                    .map_err(anyhow::Error::msg)
                    .context(format!("{done} letters are replayed; mend this and run it again"))?;
                self.save([(partition, next)].into_iter())?;
                done += step.len();
                if told_at.elapsed() >= PROGRESS_PERIOD {
                    told_at = Instant::now();
                    tell!("{done} of {total}");
                }
            }
        }
        Ok(writeln!(io::stdout(), "Replayed {done} letters.")?)
    }

    fn save<'p>(&self, offsets: impl Iterator<Item = (&'p TopicPartition, i64)>) -> Result<()> {
        let commit = |(partition, offset): (&TopicPartition, i64)| {
            let metadata = format!("replay {} {}", self.left[partition].end, self.began).into();
            (partition.clone(), StoredCommit { position: Position::at(offset), metadata })
        };
        let saved = self.admin.set_whole_commits(&self.group, &offsets.map(commit).collect());
        saved.context(format!("cannot save the progress in the group {:?}", self.group))
    }
}

/// The replay's end, and when it began.
fn read_metadata(metadata: &[u8]) -> Option<(i64, i64)> {
    let (end, began) = str::from_utf8(metadata).ok()?.strip_prefix("replay ")?.split_once(' ')?;
    end.parse().ok().zip(began.parse().ok())
}
