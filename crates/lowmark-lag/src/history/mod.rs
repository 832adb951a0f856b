//! One group's recent past in one partition, and the rates and the verdict that follow from it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::offsets::{CheckpointedLag, Offsets};
use crate::verdict::{Thresholds, Verdict};

/// About this many samples are kept for one window, however often the monitor polls.
const SAMPLES_PER_WINDOW: u32 = 24;
/// The most moves of the log's start that are kept.
const MAX_DELETIONS: usize = 8;
/// A checkpoint does not show that a stuck key's last records were read. So a group has read
/// everything if its checkpoint ends within so many offsets of the log's end.
const NEAR_THE_END: i64 = 100;

/// Whether a group has members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemberPresence {
    /// The group has members.
    Members,
    /// The group's members have all left.
    NoMembers,
    /// The group has never had members. Its consumers assign their own partitions, so the broker
    /// does not know whether they are running.
    Standalone,
}

/// What one poll found out about a group's partition.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LagObservation {
    /// The group's commit and the log's bounds.
    pub(crate) offsets: Offsets,
    /// What the commit's checkpoint says, if it is lowmark's.
    pub(crate) checkpoint: Option<CheckpointedLag>,
    /// Whether the group has members.
    pub(crate) presence: MemberPresence,
    /// How long the oldest unread record has been waiting.
    pub(crate) age: Option<Duration>,
    /// The time until `retention.ms` lets the broker delete that record.
    pub(crate) time_left: Option<Duration>,
}

/// What follows from watching a partition. What is not known is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Trend {
    /// How long the oldest unread record has been waiting, at least; zero if there is none.
    pub time_lag: Option<Duration>,
    /// Offsets committed per second, over the window. For a lowmark group it counts what has finished
    /// beyond the commit too.
    pub consume_rate: Option<f64>,
    /// Offsets written per second, over the window.
    pub produce_rate: Option<f64>,
    /// When the lag would be gone at these rates; `None` also if it would never be.
    pub time_to_catch_up: Option<Duration>,
    /// When retention may delete an unread record; `None` also if it is not coming closer.
    pub time_to_loss: Option<Duration>,
    /// The partition's health.
    pub verdict: Verdict,
    /// Why, in words that may change between releases.
    pub reason: String,
}

#[derive(Clone, Copy, Debug)]
struct OffsetSample {
    at: Instant,
    committed: i64,
    /// The offsets that are finished beyond the commit.
    finished: i64,
    start: i64,
    end: i64,
    readable: u64,
}

/// The recent samples of a group's partition.
#[derive(Debug, Default)]
pub(crate) struct LagHistory {
    /// The samples, oldest first. The last is the latest, and the others are spread over the
    /// window.
    samples: VecDeque<OffsetSample>,
    /// The samples at which the log's start had moved.
    deletions: VecDeque<OffsetSample>,
    /// Since when the commit has not moved although there is something to read.
    unchanged_since: Option<Instant>,
    /// When more was last seen to be finished beyond the commit.
    finished_more_at: Option<Instant>,
    /// Whether the commit has been seen to move, or to be at the end of the log.
    was_active: bool,
    caught_up_at: Option<Instant>,
    /// The last rewind and the last loss, each with its reason.
    rewind: Option<(Instant, String)>,
    loss: Option<(Instant, String)>,
}

impl LagHistory {
    /// Records an observation, and returns the trend up to `now`.
    pub(crate) fn observe(
        &mut self,
        now: Instant,
        observation: &LagObservation,
        thresholds: &Thresholds,
    ) -> Trend {
        let offsets = observation.offsets;
        let (Some(committed), Some(start), Some(end), Some(readable)) =
            (offsets.committed, offsets.log_start, offsets.log_end, offsets.readable())
        else {
            let (verdict, reason) = match (offsets.lag(), offsets.committed) {
                (Some(0), _) => (Verdict::Ok, "nothing to read"),
                (_, None) => (Verdict::Unknown, "no commit"),
                (_, Some(_)) => (Verdict::Unknown, "the log could not be looked up"),
            };
            let time_lag = (verdict == Verdict::Ok).then_some(Duration::ZERO);
            let (time_to_catch_up, reason) = (time_lag, reason.to_owned());
            return Trend { time_lag, time_to_catch_up, verdict, reason, ..Trend::default() };
        };
        let finished = observation.checkpoint.map_or(0, |checkpoint| checkpoint.finished as i64);
        let sample = OffsetSample { at: now, committed, finished, start, end, readable };
        self.record(sample, thresholds);

        let first = self.samples[0];
        let commit_rate = rate(first, sample, |sample| sample.committed);
        // A checkpoint that is cut can claim less than the one before it.
        let consume_rate =
            rate(first, sample, |it| it.committed + it.finished).map(|it| it.max(0.0));
        let produce_rate = rate(first, sample, |sample| sample.end);
        let net_rate = commit_rate.zip(produce_rate).map(|(commit, produce)| commit - produce);
        let mut trend = Trend { consume_rate, produce_rate, ..Trend::default() };
        if readable <= thresholds.tolerated_lag {
            (trend.time_lag, trend.time_to_catch_up) = (Some(Duration::ZERO), Some(Duration::ZERO));
        } else {
            trend.time_lag = observation.age;
            trend.time_to_catch_up = net_rate.and_then(|net_rate| time_for(readable, net_rate));
            trend.time_to_loss = self.time_to_loss(sample, observation, commit_rate);
        }
        (trend.verdict, trend.reason) = self.verdict(sample, observation, &trend, thresholds);
        trend
    }

    fn record(&mut self, sample: OffsetSample, thresholds: &Thresholds) {
        let OffsetSample { at, committed, start, .. } = sample;
        if let Some(&last) = self.samples.back() {
            if committed < last.committed {
                let reason = format!("the commit fell from {} to {committed}", last.committed);
                self.rewind = Some((at, reason));
            }
            if committed < last.committed || sample.end < last.end {
                self.samples.clear();
            }
            if start < last.start {
                self.deletions.clear();
            } else if start > last.start {
                self.deletions.drain(..self.deletions.len().saturating_sub(MAX_DELETIONS - 1));
                self.deletions.push_back(sample);
            }
            if committed == last.committed && sample.finished > last.finished {
                self.finished_more_at = Some(at);
            }
            if committed != last.committed {
                (self.unchanged_since, self.was_active) = (None, true);
            }
        }
        if start.saturating_sub(committed).max(0) as u64 > thresholds.tolerated_lag {
            let reason =
                format!("retention deleted {} offsets before they were read", start - committed);
            self.loss = Some((at, reason));
        }
        if sample.readable <= thresholds.tolerated_lag {
            (self.unchanged_since, self.caught_up_at, self.was_active) = (None, Some(at), true);
        } else {
            self.unchanged_since.get_or_insert(at);
        }

        if let [.., before, last] = self.samples.make_contiguous()
            && last.at - before.at < thresholds.window / SAMPLES_PER_WINDOW
        {
            self.samples.pop_back();
        }
        self.samples.push_back(sample);
        while self.samples.len() > 2 && at - self.samples[1].at >= thresholds.window {
            self.samples.pop_front();
        }
    }

    /// Returns the sooner of two times: when the oldest unread record reaches `retention.ms`, and
    /// when the log's start reaches the commit. The second also covers `retention.bytes`.
    fn time_to_loss(
        &self,
        sample: OffsetSample,
        observation: &LagObservation,
        commit_rate: Option<f64>,
    ) -> Option<Duration> {
        // The broker deletes a segment at a time, so the log's start moves in jumps. Its rate is
        // therefore measured from one jump to another.
        let deleted = self.deletions.front().zip(self.deletions.back());
        let delete_rate =
            deleted.and_then(|(first, last)| rate(*first, *last, |sample| sample.start));
        let closing_rate = delete_rate.zip(commit_rate).map(|(delete, commit)| delete - commit);
        let lead = (sample.committed - sample.start).max(0) as u64;
        observation
            .time_left
            .into_iter()
            .chain(closing_rate.and_then(|closing_rate| time_for(lead, closing_rate)))
            .min()
    }

    fn verdict(
        &self,
        sample: OffsetSample,
        observation: &LagObservation,
        trend: &Trend,
        thresholds: &Thresholds,
    ) -> (Verdict, String) {
        let OffsetSample { at: now, committed, end, readable, .. } = sample;
        let recent = |event: &Option<(Instant, String)>| {
            event.clone().filter(|(at, _)| now - *at <= thresholds.window).map(|(_, reason)| reason)
        };
        if let Some(reason) = recent(&self.loss) {
            return (Verdict::LostData, reason);
        }
        if committed > end {
            let reason = format!("the commit {committed} is beyond the log's end {end}");
            return (Verdict::AboutToLoseData, reason);
        }
        // A topic with a short retention, or one that is purged up to the commit, is always close
        // to deleting, yet a consumer that keeps up loses nothing. So the warning also requires
        // that the record has waited for `stall_after`, and for longer than it has left.
        let age = trend.time_lag.unwrap_or_default();
        let is_near = |left: &Duration| {
            *left <= thresholds.retention_warning && *left <= age && age >= thresholds.stall_after
        };
        if let Some(left) = trend.time_to_loss.filter(is_near) {
            let reason = format!("retention may reach offset {committed} in {} s", left.as_secs());
            return (Verdict::AboutToLoseData, reason);
        }
        if let Some(reason) = recent(&self.rewind) {
            return (Verdict::Rewound, reason);
        }
        let Some(unchanged_for) = self.unchanged_since.map(|since| now - since) else {
            return match observation.offsets.lag().unwrap_or(0) - readable {
                0 => (Verdict::Ok, "nothing to read".to_owned()),
                held => (Verdict::Ok, format!("{held} offsets are behind an open transaction")),
            };
        };

        let is_old =
            !self.was_active && trend.time_lag.is_none_or(|age| age >= thresholds.stall_after);
        let describe_stall =
            || format!("the commit has stood at {committed} for {} s", unchanged_for.as_secs());
        match observation.presence {
            MemberPresence::Members if unchanged_for >= thresholds.stall_after => {
                match observation.checkpoint.filter(|it| self.works_on(it, sample, thresholds)) {
                    Some(CheckpointedLag { unfinished, .. }) => {
                        let rest =
                            format!("later records have finished, and {unfinished} have not");
                        (Verdict::Held, format!("{}; {rest}", describe_stall()))
                    }
                    None => (Verdict::Stalled, describe_stall()),
                }
            }
            _ if unchanged_for >= thresholds.stall_after => {
                (Verdict::Stopped, format!("no members, and {}", describe_stall()))
            }
            MemberPresence::NoMembers if is_old => (Verdict::Stopped, "no members".to_owned()),
            _ if is_old => (Verdict::Unknown, "not watched for long enough".to_owned()),
            _ if self.is_falling_behind(now, thresholds) => {
                let reason =
                    format!("the lag grew from {} to {readable}", self.samples[0].readable);
                (Verdict::FallingBehind, reason)
            }
            _ if self.was_active => (Verdict::Ok, "reading".to_owned()),
            _ => (Verdict::Ok, "nothing has waited for long".to_owned()),
        }
    }

    /// Whether a group whose commit stands still finishes later records, or has none left to read.
    fn works_on(
        &self,
        lag: &CheckpointedLag,
        sample: OffsetSample,
        thresholds: &Thresholds,
    ) -> bool {
        let unread = sample.committed.max(sample.start) + sample.readable as i64 - lag.reached;
        self.finished_more_at.is_some_and(|at| sample.at - at < thresholds.stall_after)
            || sample.finished > 0 && unread <= NEAR_THE_END.min(sample.finished)
    }

    /// Lag rises and falls between commits, so two single samples say little. This compares the
    /// whole first third of the window with the whole last third.
    fn is_falling_behind(&self, now: Instant, thresholds: &Thresholds) -> bool {
        let is_past = |at: Instant| now - at >= thresholds.window;
        let lags = || self.samples.iter().map(|sample| sample.readable);
        let third = self.samples.len().div_ceil(3);
        is_past(self.samples[0].at)
            && self.caught_up_at.is_none_or(is_past)
            && lags().rev().take(third).min() > lags().take(third).max()
    }
}

fn rate(from: OffsetSample, to: OffsetSample, offset: fn(&OffsetSample) -> i64) -> Option<f64> {
    let seconds = (to.at - from.at).as_secs_f64();
    (seconds > 0.0).then(|| (offset(&to) - offset(&from)) as f64 / seconds)
}

fn time_for(offsets: u64, rate: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(offsets as f64 / rate).ok().filter(|_| rate > 0.0)
}

#[cfg(test)]
mod tests;
