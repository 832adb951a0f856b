//! Reports the downstream's trouble: an outage, an overload, and handlers that hang.

use std::time::{Duration, Instant};

use lowmark_core::{Counters, PartitionView, Throttled, Usage};

use crate::problems::Source;
use crate::shared::Shared;

/// A lowered limit is logged once it has lasted this long. Most that end sooner were about bad records.
const LONG_OVERLOAD: Duration = Duration::from_secs(3);
/// An attempt seems to hang after the first of these times if it blocks the consumer, and otherwise after the second.
const HANGS_AFTER: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(60));

#[derive(Default)]
pub(super) struct DownstreamReporter {
    outage_since: Option<Instant>,
    overload_since: Option<Instant>,
    is_overload_logged: bool,
    /// The totals, and since when they have been the same.
    totals: Option<(Counters, Instant)>,
}

impl DownstreamReporter {
    pub(super) fn observe_throttle(&mut self, shared: &Shared, usage: &Usage, now: Instant) {
        let (group, problems) = (&shared.group, &shared.problems);
        let outage = match usage.throttled {
            Some(Throttled::Outage { since }) => Some(since),
            // An outage that comes back at once has not ended.
            Some(Throttled::Doubt) => self.outage_since,
            _ => None,
        };
        match (self.outage_since, outage) {
            (None, Some(_)) => problems.set(
                Source::Outage,
                "the downstream seems to be down: every call fails. It gets only probes, and failures use up no \
                 attempts until one succeeds"
                    .to_owned(),
            ),
            (Some(since), None) => {
                problems.clear(Source::Outage);
                let seconds = (now - since).as_secs();
                tracing::info!(target: "lowmark", group, "the outage has ended, after about {seconds} s");
            }
            _ => {}
        }
        self.outage_since = outage.map(|since| self.outage_since.unwrap_or(since));

        match usage.throttled {
            Some(Throttled::Overload { slots: limit, rate }) => {
                let since = *self.overload_since.get_or_insert(now);
                if since + LONG_OVERLOAD <= now
                    && !std::mem::replace(&mut self.is_overload_logged, true)
                {
                    let (limit, slots) = (limit.min(usage.concurrency), usage.concurrency);
                    tracing::info!(
                        target: "lowmark",
                        group,
                        "the downstream fails under more load, so it gets {limit} of {slots} slots and {rate:.0} calls a \
                         second, and more as it takes them",
                    );
                }
            }
            Some(_) => self.overload_since = None,
            None => {
                self.overload_since = None;
                if std::mem::take(&mut self.is_overload_logged) {
                    tracing::info!(target: "lowmark", group, "the downstream gets all slots again");
                }
            }
        }
    }

    /// For a consumer without a `handler_timeout`.
    pub(super) fn observe_attempts(
        &mut self,
        shared: &Shared,
        usage: &Usage,
        totals: Counters,
        views: &[PartitionView],
        now: Instant,
    ) {
        self.totals.take_if(|(before, _)| *before != totals);
        let (_, unchanged_since) = *self.totals.get_or_insert((totals, now));
        let is_blocked =
            usage.busy_slots >= usage.concurrency && unchanged_since + HANGS_AFTER.0 <= now;
        let patience = if is_blocked { HANGS_AFTER.0 } else { HANGS_AFTER.1 };
        let attempts = views
            .iter()
            .filter_map(|view| Some((view.progress?.longest_attempt?, &view.partition)));
        let longest = attempts
            .min_by_key(|(attempt, _)| attempt.since)
            .filter(|(it, _)| it.since + patience <= now);
        let Some((attempt, partition)) = longest else {
            return shared.problems.clear(Source::Hang);
        };
        let (offset, seconds) = (attempt.offset, (now - attempt.since).as_secs());
        let blocked =
            if is_blocked { ", and every slot is taken while no record finishes" } else { "" };
        let problem = format!(
            "a handler seems to hang: {partition} offset {offset} has been running for {seconds} s{blocked}. \
             A handler_timeout would end such attempts"
        );
        if shared.problems.has(Source::Hang) {
            shared.problems.update(Source::Hang, &problem);
        } else {
            shared.problems.set(Source::Hang, problem);
        }
    }
}
