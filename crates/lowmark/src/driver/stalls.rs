//! Reports what holds records back: a partition that waits for room or at an unreadable batch, parked lanes, and a checkpoint
//! that is cut.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use lowmark_core::{Checkpoint, Commit, Member, PartitionView, Progress, TopicPartition};

use crate::metrics::Count;
use crate::problems::{Source, Throttle};
use crate::shared::Shared;

/// A wait for room is a problem once the partition has read nothing for this long.
const LONG_WAIT: Duration = Duration::from_secs(3);
/// Many records in flight can cut every checkpoint, so that is logged only this often.
const CUT_LOG_PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct StallReporter {
    /// The partitions that wait for room: their read offsets, and since when those have not moved.
    waiting: BTreeMap<TopicPartition, (i64, Instant)>,
    problem: Option<String>,
    unreadable: Option<String>,
    /// The number of parked lanes that was last logged for each partition.
    parked: BTreeMap<TopicPartition, usize>,
    parked_log: Throttle,
    cut_logged_at: Option<Instant>,
}

impl StallReporter {
    /// Compares the partitions with the last call's.
    pub(super) fn observe(&mut self, shared: &Shared, views: &[PartitionView], now: Instant) {
        let owned = || views.iter().filter_map(|view| Some((&view.partition, view.progress?)));
        self.report_waits(shared, owned(), now);
        report_held_outputs(shared, owned());
        self.report_unreadable(shared, views);
        let logged = std::mem::take(&mut self.parked);
        for (partition, progress) in owned() {
            let before = logged.get(partition).copied().unwrap_or(0);
            let lanes = self.report_parked(shared, (partition, progress), before, now);
            self.parked.extend((lanes > 0).then(|| (partition.clone(), lanes)));
        }
    }

    /// Counts and logs the checkpoints that a commit has no room for. `texts` are the encoded ones
    /// that were cut.
    pub(super) fn report_cuts(
        &mut self,
        shared: &Shared,
        member: &mut Member,
        commits: &[Commit],
        texts: &[Option<&str>],
    ) {
        let left_out = |(commit, text): (&Commit, &Option<&str>)| {
            // A store with markers has all that is finished, whatever the checkpoint says.
            let text = text.filter(|_| commit.lease.is_none());
            text.map_or(0, |text| {
                let kept = Checkpoint::decode(text.as_bytes());
                commit.finished_offsets.saturating_sub(kept.map_or(0, |it| it.finished_offsets(0)))
            })
        };
        let offsets = Vec::from_iter(commits.iter().zip(texts).map(left_out));
        shared.meters.count(Count::CutCheckpoints, texts.iter().flatten().count() as u64);
        for (commit, &offsets) in commits.iter().zip(&offsets) {
            member.set_cut_offsets(&commit.partition, offsets);
        }
        let is_last = !member.is_settled();

        let cut = Vec::from_iter(commits.iter().zip(offsets).filter(|&(_, offsets)| offsets > 0));
        let now = Instant::now();
        if let Some((first, _)) = cut.first()
            && (is_last || self.cut_logged_at.is_none_or(|at| at + CUT_LOG_PERIOD <= now))
        {
            self.cut_logged_at = Some(now);
            let (partitions, offsets) = (cut.len(), cut.iter().map(|cut| cut.1).sum::<u64>());
            tracing::warn!(
                target: "lowmark",
                group = shared.group,
                "the checkpoint of {} is cut to fit its limit, so the next owner would run about \
                 {offsets} finished records again",
                and_others(&first.partition, partitions),
            );
        }
    }

    fn report_unreadable(&mut self, shared: &Shared, views: &[PartitionView]) {
        let unreadable =
            views.iter().filter_map(|it| Some((&it.partition, it.unreadable.as_ref()?)));
        let unreadable = Vec::from_iter(unreadable);
        let problem = unreadable.first().map(|(partition, why)| {
            format!(
                "{} waits at records that cannot be read, and a seek past them goes on without them: {why}",
                and_others(partition, unreadable.len()),
            )
        });
        show_change(shared, Source::Unreadable, &mut self.unreadable, problem);
    }

    fn report_waits<'a>(
        &mut self,
        shared: &Shared,
        partitions: impl Iterator<Item = (&'a TopicPartition, Progress)>,
        now: Instant,
    ) {
        let (before, mut stalled) = (std::mem::take(&mut self.waiting), Vec::new());
        for (partition, progress) in partitions.filter(|(_, progress)| progress.waits_for_room) {
            let unmoved = before.get(partition).filter(|(read, _)| *read == progress.read.offset);
            let since = unmoved.map_or(now, |&(_, since)| since);
            self.waiting.insert(partition.clone(), (progress.read.offset, since));
            stalled.extend((since + LONG_WAIT <= now).then_some((partition, progress)));
        }
        let problem = stalled.first().map(|&(partition, progress)| {
            let Progress { buffered, failing, parked_lanes, .. } = progress;
            let cause = match progress.is_at_parking_limit {
                true => format!(", and more lanes are stuck than it may park ({parked_lanes} are)"),
                false => String::new(),
            };
            format!(
                "reading waits for room in the memory budget in {}: it holds {buffered} unfinished \
                 records, of which {failing} have failed{cause}",
                and_others(partition, stalled.len()),
            )
        });
        show_change(shared, Source::Room, &mut self.problem, problem);
    }

    /// Logs a partition's parked lanes when they have doubled, or are gone. Returns the number that
    /// has now been logged.
    fn report_parked(
        &self,
        shared: &Shared,
        (partition, progress): (&TopicPartition, Progress),
        logged: usize,
        now: Instant,
    ) -> usize {
        let (lanes, group) = (progress.parked_lanes, &shared.group);
        if lanes == 0 && logged > 0 {
            tracing::info!(target: "lowmark", group, "the parked lanes of {partition} have caught up");
        } else if lanes >= (2 * logged).max(1) && self.parked_log.admit(now).is_some() {
            tracing::warn!(
                target: "lowmark",
                group,
                lanes,
                records = progress.parked_records,
                watermark = progress.watermark.offset,
                "{partition} has parked lanes: keys that fail, wait or are slow. The other keys go on, and \
                 the parked records are read again when their lanes move",
            );
        } else {
            return logged;
        }
        lanes
    }
}

/// Sets or clears a source's problem, if it is not the one that is shown.
fn show_change(
    shared: &Shared,
    source: Source,
    shown: &mut Option<String>,
    problem: Option<String>,
) {
    if problem != *shown {
        match problem.clone() {
            Some(problem) => shared.problems.set(source, problem),
            None => shared.problems.clear(source),
        }
        *shown = problem;
    }
}

fn report_held_outputs<'a>(
    shared: &Shared,
    partitions: impl Iterator<Item = (&'a TopicPartition, Progress)>,
) {
    let (mut waiting, mut failing) = (Vec::new(), 0);
    for (partition, progress) in partitions {
        waiting.extend(progress.waits_for_outputs.then_some(partition));
        failing += progress.failing;
    }
    match waiting.first() {
        None => shared.problems.clear(Source::HeldBack),
        Some(first) => shared.problems.set(
            Source::HeldBack,
            format!(
                "{} starts no further records: too many outputs wait behind refused ones, or for room \
                 in the checkpoint, which its unfinished records fill",
                and_others(first, waiting.len()),
            ),
        ),
    }
    // A record that waits for the dead-letter topic has failed.
    if failing == 0 {
        shared.problems.clear(Source::DeadLetter);
    }
}

fn and_others(first: &TopicPartition, all: usize) -> String {
    if all == 1 { first.to_string() } else { format!("{first} (and {} more)", all - 1) }
}
