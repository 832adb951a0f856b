//! What a failure says: that its record is bad, or that the downstream is in trouble. Other records tell which.
//!
//! A record gets a *strike* for each failure outside an outage. Its failures are evidence about the downstream only
//! while it has none.

use std::collections::HashSet;
use std::time::Duration;

use crate::lane::lane_of;
use crate::{
    Circumstances, Class, Classify, Decided, Decision, Ended, Owner, Settlement, Ticket, Verdict,
};

/// At a lowered limit a few calls are still refused, so a record's failures count only from so many strikes on.
const FREE_STRIKES: u8 = 5;
/// The strikes from which a record is taken for bad.
pub(crate) const BAD: u8 = 2;

/// What the throttle makes of the downstream at present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trouble {
    /// It takes every call that the settings allow.
    #[default]
    None,
    /// It is well at a lowered limit.
    Throttled,
    /// It fails too many calls, and the limit is still falling.
    Overload,
    /// Every call fails, and only probes are sent.
    Outage,
}

impl Trouble {
    pub(crate) const ALL: [Self; 4] = [Self::None, Self::Throttled, Self::Overload, Self::Outage];

    /// Whether a failure of this record uses up no attempt.
    pub(crate) fn excuses(self, record: &Ticket) -> bool {
        match self {
            Self::None => false,
            Self::Throttled => record.strikes() < FREE_STRIKES,
            Self::Overload | Self::Outage => true,
        }
    }

    /// A record's strikes after one more failure.
    pub(crate) fn strike(self, strikes: u8) -> u8 {
        match self {
            Self::Outage => strikes,
            Self::Overload if strikes >= BAD => strikes,
            _ => (strikes + 1).min(FREE_STRIKES),
        }
    }
}

/// What is known of a call's records before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// They have no strike, so the call is evidence.
    #[default]
    Clean,
    /// They have one, so the call shows whether that failure was their own.
    Retried,
    /// They have more, or follow a record that was given up.
    Bad,
}

impl Standing {
    pub(crate) fn of(job: &[Ticket]) -> Self {
        let standing = |record: &Ticket| match record.strikes() {
            0 => Self::Clean,
            BAD.. => Self::Bad,
            _ => Self::Retried,
        };
        job.iter().map(standing).min().unwrap_or_default()
    }
}

/// What one call says of the downstream.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Evidence {
    #[default]
    Succeeded,
    /// It was cancelled, or its failure is known to be its records' own.
    Nothing,
    Failed(Failed),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Failed {
    pub(crate) standing: Standing,
    /// The part of its records that has failed. It is below 1 only for a batch that names its failures.
    pub(crate) part: f64,
    /// Whether any record has succeeded.
    pub(crate) has_success: bool,
    pub(crate) first: FirstFailures,
    /// The wait that the handler has asked for.
    pub(crate) wait: Duration,
}

/// The records that have failed for the first time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct FirstFailures {
    pub(crate) lanes: usize,
    /// The same, but a batch that has failed as a whole counts once, because one record can cause that.
    pub(crate) failures: usize,
    /// The lane, if it is only one. A streak counts it once, however many of its records fail.
    pub(crate) only_lane: Option<(Owner, u64)>,
}

impl Evidence {
    pub(crate) fn of<F: Classify>(
        job: &[Ticket],
        ended: &Ended<F>,
        decided: &Decided<F>,
        circumstances: Circumstances<'_>,
    ) -> Self {
        let class_of = |index: usize| match ended {
            Ended::Succeeded | Ended::Aborted => None,
            Ended::Unavailable => Some(Class::Retry),
            Ended::Failed(failure) => Some(failure.class()),
            Ended::SomeFailed(failures) | Ended::RolledBack(failures) => {
                failures[index].as_ref().map(Classify::class)
            }
        };
        let standing = Standing::of(job);
        let (mut failed, mut succeeded, mut has_success) = (0, 0, false);
        let (mut new_lanes, mut wait) = (HashSet::new(), Duration::ZERO);
        for (index, record) in job.iter().enumerate() {
            let (settlement, decision) = match decided {
                Decided::All(settlement) => (*settlement, None),
                Decided::Each(verdicts) => {
                    let Verdict { settlement, blame } = &verdicts[index];
                    (*settlement, blame.as_ref().map(|&(_, decision)| decision))
                }
                Decided::RunAgain(_) => return Self::Nothing,
            };
            let counts = Standing::of(std::slice::from_ref(record)) == standing;
            if settlement == Settlement::SUCCEEDED {
                has_success = true;
                succeeded += u32::from(counts);
            }
            let is_behind =
                settlement == Settlement::PutBack && !matches!(ended, Ended::Unavailable);
            let Some(class) = class_of(index).filter(|_| !is_behind) else {
                continue;
            };
            // If `on_failure` gives a record up before the policy would, it knows the record to be bad.
            let is_given_up_early = decision.is_some_and(|it| it != Decision::Retry)
                && !circumstances.policy.gives_up(class, record.own_attempt());
            if !counts || is_given_up_early || matches!(class, Class::Permanent | Class::Fatal) {
                continue;
            }
            failed += 1;
            if let Class::RetryAfter(delay) | Class::Defer(delay) = class {
                wait = wait.max(delay);
            }
            if record.is_new() {
                let (slab, index) = record.attempt.place();
                let lane = lane_of(circumstances.order, slab, index);
                new_lanes.insert((record.owner(), lane.ok_or(record.attempt.offset())));
            }
        }
        let (lanes, is_whole) =
            (new_lanes.len(), matches!(ended, Ended::Failed(_) | Ended::Unavailable));
        // A store's failure is no lane's fault, so it counts each time, also in the same lane.
        let only = new_lanes
            .into_iter()
            .next()
            .filter(|_| lanes == 1 && !matches!(ended, Ended::Unavailable));
        let only_lane = only.and_then(|(owner, lane)| Some((owner, lane.ok()?)));
        match (failed, has_success) {
            (0, true) => Self::Succeeded,
            (0, false) => Self::Nothing,
            _ => Self::Failed(Failed {
                standing,
                part: f64::from(failed) / f64::from(failed + succeeded),
                has_success,
                first: FirstFailures {
                    only_lane,
                    lanes,
                    failures: if is_whole { lanes.min(1) } else { lanes },
                },
                wait,
            }),
        }
    }
}
