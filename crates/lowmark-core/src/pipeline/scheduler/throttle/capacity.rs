//! Finds the downstream's capacity: cuts the limit until the failures stop, and keeps probing upwards.
//!
//! Cuts are undone if the failures turn out to be those of bad records, or to go on at any load.

use std::collections::VecDeque;

use super::baseline::{Baseline, REMEMBERED_CUTS, Verdict};
use super::level::Level;
use super::queueing::Queueing;
use super::retries::Retries;
use super::round::{Measured, Tally};
use crate::marks::{Mark, mark};

/// The first raise after a cut, and the factor from each raise to the next.
const FIRST_STEP: f64 = 0.01;
const ACCELERATION: f64 = 1.6;
/// Shorter rounds than these get a part of that factor. The second is for a quota, which refuses nothing for most of each
/// second.
const ACCELERATION_SECONDS: (f64, f64) = (0.3, 1.5);
/// The largest raise. While the capacity is unknown, every raise is this one.
const FULL_STEP: f64 = 3.0;
/// After an outage, a consumer that had no limit begins with this part of the slots that it used.
const RESTART_PART: usize = 16;
/// The first round after a cut lasts until so many calls would have failed without the cut.
const FAILURES_AFTER_CUT: f64 = 12.0;
/// A round has so many calls at least, if there are slots for them, and so many at most.
const LEAST_CALLS: f64 = 20.0;
const MOST_CALLS: f64 = 500.0;
/// However few its calls, a round is well if none has failed for this long.
const SECONDS_WITHOUT_FAILURE: f64 = 2.0;

pub(super) struct Capacity {
    /// A consumer without a limit gets none for fewer failures. A handful are as likely to be bad records.
    failures_for_a_limit: f64,
    /// There is none while the downstream takes all that the settings allow.
    level: Option<Level>,
    /// The last level at which the downstream was well, unless it has failed since.
    last_well: Option<Level>,
    /// For how many seconds it has been well.
    well_for: f64,
    step: f64,
    /// Present until the first round after a cut has ended: the part of the calls that had failed.
    cut_for: Option<f64>,
    is_overloaded: bool,
    /// The levels from before the last cuts, the latest first, as far as those have not helped.
    before_cuts: VecDeque<Option<Level>>,
    has_cut_helped: bool,
    has_quota: bool,
    trial: Option<Trial>,
    baseline: Baseline,
    queueing: Queueing,
}

/// The cuts since the retries last showed whether the failing records are bad.
struct Trial {
    /// The level to go back to.
    before: Option<Level>,
    /// What has led to the first of them.
    cause: Tally,
    /// Whether a round has been well since.
    has_helped: bool,
}

/// What follows from a round's figures so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(super) enum Next {
    GoOn,
    SameLimit,
    OtherLimit,
}

/// What is known when calls succeed again, after all have failed. Times are in seconds.
pub(super) struct Recovery {
    /// The lanes that failed in a row, and the slots that were then in use.
    pub(super) streak: usize,
    pub(super) slots: usize,
    pub(super) latency: f64,
    pub(super) failure_time: f64,
    pub(super) was_outage: bool,
    /// The successes a second since the last recovery, if the downstream seems to have a quota.
    pub(super) quota: Option<f64>,
}

impl Capacity {
    pub(super) fn new(failures_for_a_limit: usize) -> Self {
        Self {
            failures_for_a_limit: failures_for_a_limit as f64,
            level: None,
            last_well: None,
            well_for: 0.0,
            step: FULL_STEP,
            cut_for: None,
            is_overloaded: false,
            before_cuts: VecDeque::new(),
            has_cut_helped: false,
            has_quota: false,
            trial: None,
            baseline: Baseline::default(),
            queueing: Queueing::default(),
        }
    }

    pub(super) fn level(&self) -> Option<Level> {
        self.level
    }

    /// Whether too many calls have failed in the last round.
    pub(super) fn is_overloaded(&self) -> bool {
        self.is_overloaded
    }

    /// The part of the calls that fails whatever the load.
    pub(super) fn baseline(&self) -> f64 {
        self.baseline.ratio()
    }

    /// Whether the limit is far below any capacity that is known.
    pub(super) fn is_climbing(&self) -> bool {
        self.level.is_some() && !self.is_near()
    }

    /// Whether the limit is climbing after an outage, and nothing speaks of an overload.
    pub(super) fn is_only_for_outage(&self) -> bool {
        self.is_climbing() && self.trial.is_none() && !self.has_cut_helped
    }

    /// Whether the retries have shown that the trial was begun for bad records.
    pub(super) fn is_trial_needless(&self, retries: &Retries) -> bool {
        let was_well = |it: &Trial| {
            self.baseline.judge(it.cause, retries, it.before.is_some()) == Verdict::Well
        };
        retries.downstream_part() < 0.5 && self.trial.as_ref().is_some_and(was_well)
    }

    /// No call that is evidence has failed for a while, though there may be too few for a round.
    pub(super) fn note_silence(&mut self) {
        self.is_overloaded = false;
    }

    /// `ceiling` is the user's number of slots.
    pub(super) fn judge(&mut self, round: &Measured, retries: &Retries, ceiling: usize) -> Next {
        let tally = round.evidence;
        let verdict = self.baseline.judge(tally, retries, self.is_near());
        if !self.has_enough_calls(round, verdict) {
            return Next::GoOn;
        }
        let cut_for = self.cut_for.take();
        if cut_for.is_some_and(|ratio| tally.ratio() + 3.0 * tally.noise(ratio) < 0.75 * ratio) {
            self.before_cuts.clear();
            self.has_cut_helped = true;
        }
        // While nothing succeeds, the load is not shown to be harmless.
        if cut_for.is_some() && round.goodput > 0.0 && self.baseline.note_after_cut(tally) {
            mark(Mark::FailuresAtAnyLoad);
            let before =
                std::mem::take(&mut self.before_cuts).into_iter().collect::<Option<Vec<_>>>();
            self.go_back_to(
                before
                    .zip(self.level)
                    .map(|(before, now)| before.into_iter().fold(now, Level::at_least)),
            );
            self.step = if self.has_cut_helped { FIRST_STEP } else { FULL_STEP };
            return Next::OtherLimit;
        }
        // To stay where a few too many fail would keep other consumers of the downstream failing, whatever they do.
        if verdict == Verdict::Overloaded || verdict == Verdict::Unclear && self.is_near() {
            self.baseline.note_cut(verdict);
            self.cut(round);
            return Next::OtherLimit;
        }
        self.is_overloaded = false;
        self.baseline.follow(tally, self.level.is_some());
        if verdict == Verdict::Unclear {
            return Next::SameLimit;
        }
        self.well_for += round.seconds;
        self.trial.iter_mut().for_each(|trial| trial.has_helped = true);
        self.trial.take_if(|_| retries.is_known());
        self.raise(round, ceiling)
    }

    /// Sets the limit with which calls begin again.
    pub(super) fn recover(&mut self, recovery: Recovery) {
        let Recovery { streak, slots, latency, failure_time, was_outage, quota } = recovery;
        self.queueing.note_failure_time(failure_time);
        // The limit may have been cut for the outage's first failures.
        if was_outage && self.trial.as_ref().is_some_and(|trial| !trial.has_helped) {
            self.undo_trial();
            self.last_well = self.level;
        }
        let (before, have_timed_out) = (self.level, failure_time > latency);
        self.level = Some(match (before, quota, self.last_well.take()) {
            (None, ..) => Level::for_slots(slots / RESTART_PART, latency),
            (_, Some(rate), _) => Level::for_rate(rate, latency),
            (_, _, Some(well)) if !have_timed_out => well.times(0.95),
            (Some(level), ..) => level.times(0.5),
        });
        if before.is_none() {
            self.step = FULL_STEP;
        } else if quota.is_some() {
            (self.step, self.has_quota) = (FIRST_STEP, true);
        } else if !was_outage {
            self.step = FIRST_STEP.max(self.step / 8.0);
        }
        (self.is_overloaded, self.cut_for, self.well_for) = (false, None, 0.0);
        let cause = Tally { calls: streak as f64, failed: streak as f64 };
        let trial = self.trial.take().unwrap_or(Trial { before, cause, has_helped: false });
        self.trial = (!was_outage).then_some(trial);
    }

    /// Ends the limit.
    pub(super) fn lift(&mut self) {
        self.go_back_to(None);
    }

    /// Goes back to the limit from before the trial, if there is one.
    pub(super) fn undo_trial(&mut self) {
        self.go_back_to(self.trial.as_ref().map_or(self.level, |trial| trial.before));
    }

    fn go_back_to(&mut self, level: Option<Level>) {
        (self.level, self.last_well, self.trial) = (level, None, None);
        (self.is_overloaded, self.cut_for) = (false, None);
    }

    /// Whether the limit is near a capacity that has been found.
    fn is_near(&self) -> bool {
        self.level.is_some() && self.step < FULL_STEP
    }

    fn has_enough_calls(&self, round: &Measured, verdict: Verdict) -> bool {
        let Tally { calls, failed } = round.evidence;
        let least = if self.is_near() { LEAST_CALLS } else { round.running.min(LEAST_CALLS) };
        calls >= MOST_CALLS
            || failed == 0.0 && round.seconds >= SECONDS_WITHOUT_FAILURE
            || match (verdict, self.cut_for) {
                (Verdict::Unclear, _) => false,
                (Verdict::Overloaded, _) if self.level.is_none() => {
                    failed >= self.failures_for_a_limit
                }
                (Verdict::Overloaded, cut_for) => cut_for.is_none() || failed >= FAILURES_AFTER_CUT,
                (Verdict::Well, cut_for) => {
                    calls >= least.max(cut_for.map_or(0.0, |it| FAILURES_AFTER_CUT / it))
                }
            }
    }

    fn cut(&mut self, round: &Measured) {
        mark(Mark::LimitLowered);
        let (before, cause) = (self.level, round.evidence);
        self.trial.get_or_insert(Trial { before, cause, has_helped: false });
        self.before_cuts.truncate(REMEMBERED_CUTS - 1);
        self.before_cuts.push_front(before);
        round.failure_time.into_iter().for_each(|it| self.queueing.note_failure_time(it));
        // If only the last raise was too much, the round has understated what the downstream takes. Many failures
        // soon after the last cut are those of a quota, which the level before has exceeded as well.
        let kept = if self.well_for < 1.5 && cause.ratio() > 0.2 { 0.88 } else { 0.98 };
        let taken = Level::taken_in(round, self.baseline.excess(cause));
        let well = self.last_well.take().filter(|_| !self.baseline.is_in_doubt());
        self.level = Some(well.map_or(taken, |well| taken.at_least(well.times(kept))));
        (self.step, self.well_for) = (FIRST_STEP, 0.0);
        (self.is_overloaded, self.cut_for) = (true, Some(cause.ratio()));
    }

    fn raise(&mut self, round: &Measured, ceiling: usize) -> Next {
        let Some(level) = self.level else { return Next::SameLimit };
        if level.slots() >= ceiling
            && (!level.rate_binds(round) || round.running >= 0.97 * ceiling as f64)
        {
            mark(Mark::LimitLifted);
            self.lift();
            return Next::OtherLimit;
        }
        let level = level.as_used_in(round);
        let mut raised = match self.is_near() {
            true => level.where_bound_times(round, 1.0 + self.step),
            false => level.times(1.0 + self.step),
        };
        self.queueing.note_latency(round.running, round.latency);
        if let Some(most) = self.queueing.most_slots(round.goodput) {
            // Slots that are not all in use have built no queue.
            let least = level.slots() as f64 * if level.slots_bind(round) { 0.5 } else { 1.0 };
            raised = raised.with_most_slots(most.max(least));
        }
        if Some(raised) == self.level {
            return Next::SameLimit;
        }
        let is_sure = !self.is_near() || round.evidence.calls >= LEAST_CALLS;
        (self.level, self.last_well) = (Some(raised), is_sure.then_some(level));
        let seconds = if self.has_quota { ACCELERATION_SECONDS.1 } else { ACCELERATION_SECONDS.0 };
        let acceleration = ACCELERATION.powf((round.seconds / seconds).min(1.0));
        self.step = (self.step * acceleration).min(FULL_STEP);
        Next::OtherLimit
    }
}
