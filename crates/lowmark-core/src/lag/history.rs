//! One group's recent past in one partition, and the rates and the verdict that follow from it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Offsets, Thresholds, Verdict};

/// The most looks that are kept of a window, and the most moves of the log's start.
const LOOKS: u32 = 24;
const DELETIONS: usize = 8;

/// Whether anyone reads for a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It has members.
    Members,
    /// Its members have gone.
    Nobody,
    /// It has never had members, so its consumers assign their own partitions and cannot be seen.
    Standalone,
}

/// One look at a group's partition.
#[derive(Clone, Copy, Debug)]
pub struct Sight {
    /// Its offsets.
    pub offsets: Offsets,
    /// Who reads.
    pub presence: Presence,
    /// How long its oldest unread record has been waiting.
    pub age: Option<Duration>,
    /// How long it is until its topic may delete that record for its age.
    pub time_left: Option<Duration>,
}

/// What follows from watching a partition. What is not known is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Trend {
    /// How long the oldest unread record has been waiting, at least; zero if there is none.
    pub time_lag: Option<Duration>,
    /// Offsets committed per second, over the window.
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
struct Look {
    at: Instant,
    committed: i64,
    start: i64,
    end: i64,
    readable: u64,
}

/// What has been seen of a group's partition.
#[derive(Debug, Default)]
pub struct History {
    /// Oldest first. The last is the latest, and the others are spread over the window.
    looks: VecDeque<Look>,
    /// The looks at which the log's start had moved.
    deletions: VecDeque<Look>,
    /// Since when the commit has stood still with something to read.
    still_since: Option<Instant>,
    /// Whether the commit has been seen to move, or at the end.
    was_active: bool,
    caught_up_at: Option<Instant>,
    /// The last rewind and the last loss, each with its reason.
    rewind: Option<(Instant, String)>,
    loss: Option<(Instant, String)>,
}

impl History {
    /// Takes in a look.
    pub fn observe(&mut self, now: Instant, sight: &Sight, limits: &Thresholds) -> Trend {
        let offsets = sight.offsets;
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
        let look = Look { at: now, committed, start, end, readable };
        self.remember(look, limits);

        let first = self.looks[0];
        let consume_rate = rate(first, look, |look| look.committed);
        let produce_rate = rate(first, look, |look| look.end);
        let gain = consume_rate.zip(produce_rate).map(|(consume, produce)| consume - produce);
        let mut trend = Trend { consume_rate, produce_rate, ..Trend::default() };
        if readable <= limits.tolerated_lag {
            (trend.time_lag, trend.time_to_catch_up) = (Some(Duration::ZERO), Some(Duration::ZERO));
        } else {
            trend.time_lag = sight.age;
            trend.time_to_catch_up = gain.and_then(|gain| time_for(readable, gain));
            trend.time_to_loss = self.time_to_loss(look, sight, consume_rate);
        }
        (trend.verdict, trend.reason) = self.judge(look, sight, &trend, limits);
        trend
    }

    fn remember(&mut self, look: Look, limits: &Thresholds) {
        let Look { at, committed, start, .. } = look;
        if let Some(&last) = self.looks.back() {
            if committed < last.committed {
                let reason = format!("the commit fell from {} to {committed}", last.committed);
                self.rewind = Some((at, reason));
            }
            if committed < last.committed || look.end < last.end {
                self.looks.clear();
            }
            if start < last.start {
                self.deletions.clear();
            } else if start > last.start {
                self.deletions.drain(..self.deletions.len().saturating_sub(DELETIONS - 1));
                self.deletions.push_back(look);
            }
            if committed != last.committed {
                (self.still_since, self.was_active) = (None, true);
            }
        }
        if start.saturating_sub(committed).max(0) as u64 > limits.tolerated_lag {
            let reason =
                format!("retention deleted {} offsets before they were read", start - committed);
            self.loss = Some((at, reason));
        }
        if look.readable <= limits.tolerated_lag {
            (self.still_since, self.caught_up_at, self.was_active) = (None, Some(at), true);
        } else {
            self.still_since.get_or_insert(at);
        }

        if let [.., before, last] = self.looks.make_contiguous()
            && last.at - before.at < limits.window / LOOKS
        {
            self.looks.pop_back();
        }
        self.looks.push_back(look);
        while self.looks.len() > 2 && at - self.looks[1].at >= limits.window {
            self.looks.pop_front();
        }
    }

    /// The sooner of two: when the oldest unread record is as old as the topic allows, and when the
    /// log's start, which also a limit on size moves, meets the commit.
    fn time_to_loss(
        &self,
        look: Look,
        sight: &Sight,
        consume_rate: Option<f64>,
    ) -> Option<Duration> {
        // The start moves a segment at a time, so its rate is taken from one move to another.
        let deleted = self.deletions.front().zip(self.deletions.back());
        let delete_rate = deleted.and_then(|(first, last)| rate(*first, *last, |look| look.start));
        let closing = delete_rate.zip(consume_rate).map(|(delete, consume)| delete - consume);
        let lead = (look.committed - look.start).max(0) as u64;
        sight.time_left.into_iter().chain(closing.and_then(|closing| time_for(lead, closing))).min()
    }

    fn judge(
        &self,
        look: Look,
        sight: &Sight,
        trend: &Trend,
        limits: &Thresholds,
    ) -> (Verdict, String) {
        let Look { at: now, committed, end, readable, .. } = look;
        let recent = |event: &Option<(Instant, String)>| {
            event.clone().filter(|(at, _)| now - *at <= limits.window).map(|(_, reason)| reason)
        };
        if let Some(reason) = recent(&self.loss) {
            return (Verdict::LostData, reason);
        }
        if committed > end {
            let reason = format!("the commit {committed} is beyond the log's end {end}");
            return (Verdict::AboutToLoseData, reason);
        }
        // A topic that keeps little, or is purged up to the commit, is no danger to a quick reader.
        let age = trend.time_lag.unwrap_or_default();
        let is_near = |left: &Duration| {
            *left <= limits.retention_warning && *left <= age && age >= limits.stall_after
        };
        if let Some(left) = trend.time_to_loss.filter(is_near) {
            let reason = format!("retention may reach offset {committed} in {} s", left.as_secs());
            return (Verdict::AboutToLoseData, reason);
        }
        if let Some(reason) = recent(&self.rewind) {
            return (Verdict::Rewound, reason);
        }
        let Some(still) = self.still_since.map(|since| now - since) else {
            return match sight.offsets.lag().unwrap_or(0) - readable {
                0 => (Verdict::Ok, "nothing to read".to_owned()),
                held => (Verdict::Ok, format!("{held} offsets are behind an open transaction")),
            };
        };

        let is_old = !self.was_active && trend.time_lag.is_none_or(|age| age >= limits.stall_after);
        let standing = || format!("the commit has stood at {committed} for {} s", still.as_secs());
        match sight.presence {
            Presence::Members if still >= limits.stall_after => (Verdict::Stalled, standing()),
            _ if still >= limits.stall_after => {
                (Verdict::Stopped, format!("no members, and {}", standing()))
            }
            Presence::Nobody if is_old => (Verdict::Stopped, "no members".to_owned()),
            _ if is_old => (Verdict::Unknown, "not watched for long enough".to_owned()),
            _ if self.is_falling_behind(now, limits) => {
                let reason = format!("the lag grew from {} to {readable}", self.looks[0].readable);
                (Verdict::FallingBehind, reason)
            }
            _ if self.was_active => (Verdict::Ok, "reading".to_owned()),
            _ => (Verdict::Ok, "nothing has waited for long".to_owned()),
        }
    }

    /// Lag goes up and down between commits, so the window's thirds are compared, and not its ends.
    fn is_falling_behind(&self, now: Instant, limits: &Thresholds) -> bool {
        let is_past = |at: Instant| now - at >= limits.window;
        let lags = || self.looks.iter().map(|look| look.readable);
        let third = self.looks.len().div_ceil(3);
        is_past(self.looks[0].at)
            && self.caught_up_at.is_none_or(is_past)
            && lags().rev().take(third).min() > lags().take(third).max()
    }
}

fn rate(from: Look, to: Look, offset: fn(&Look) -> i64) -> Option<f64> {
    let seconds = (to.at - from.at).as_secs_f64();
    (seconds > 0.0).then(|| (offset(&to) - offset(&from)) as f64 / seconds)
}

fn time_for(offsets: u64, rate: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(offsets as f64 / rate).ok().filter(|_| rate > 0.0)
}
