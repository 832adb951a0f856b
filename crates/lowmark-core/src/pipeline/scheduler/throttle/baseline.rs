//! Which part of the calls fails whatever the load, and so which failures are an overload.
//!
//! After a cut, the limit is below what the downstream was seen to take. So what still fails then is the baseline, unless
//! other consumers keep the downstream overloaded. They make cuts too, so there are then times when far less fails.

use std::collections::VecDeque;

use super::retries::Retries;
use super::round::Tally;

/// Without a limit, this part of the calls may fail before anything is tried against it.
const TOLERATED: f64 = 0.07;
/// Near the downstream's capacity the limit falls above the first of these parts, and rises below the second.
const TOO_MANY: f64 = 0.025;
const FEW: f64 = 0.01;
/// Fewer failures than these are no overload.
const LEAST_FAILURES: f64 = 5.0;
/// Above this, a baseline that is made of refusals does real harm.
const LARGE: f64 = 2.0 * TOLERATED;
/// It takes so many cuts to raise the baseline, or all that are remembered once a large one has not held.
const CUTS: usize = 3;
/// It does not rise above what has failed between any two of so many cuts.
pub(super) const REMEMBERED_CUTS: usize = 8;
/// What they have shown holds for so many rounds.
const PROOF_ROUNDS: u32 = 1000;
/// The rounds without a limit refine it, until it rests on so many calls.
const ENOUGH_CALLS: f64 = 10_000.0;
/// Rounds are taken together until the baseline would explain so many failures in them.
const EXPECTED_FAILURES: f64 = 30.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Well,
    /// It takes more calls to tell.
    Unclear,
    Overloaded,
}

#[derive(Default)]
pub(super) struct Baseline {
    ratio: f64,
    /// The calls that it rests on.
    calls: f64,
    /// The rounds for which the cuts' result still holds.
    proven_for: u32,
    /// Whether it has held without a limit.
    is_confirmed: bool,
    has_been_wrong: bool,
    /// The first round after each of the last cuts.
    after_cuts: VecDeque<Tally>,
    /// The rounds that were well since the last cut, and those between the earlier ones.
    well: Tally,
    well_before: VecDeque<Tally>,
    /// The last rounds together. Each may be too small to show that the ratio has fallen.
    recent: Tally,
}

impl Baseline {
    pub(super) fn ratio(&self) -> f64 {
        self.ratio
    }

    /// Whether it may be made of refusals.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.ratio > TOLERATED && !self.is_confirmed
    }

    /// `is_strict` says that the limit is near the downstream's capacity.
    pub(super) fn judge(&self, tally: Tally, retries: &Retries, is_strict: bool) -> Verdict {
        let is_proven = self.proven_for > 0;
        let base = if is_strict || is_proven { self.ratio } else { 0.0 };
        let own_noise =
            if is_proven { Tally { calls: self.calls, failed: 0.0 }.noise(base) } else { 0.0 };
        // The baseline may be of bad records, so the two are not both taken off.
        let excess = |ratio: f64| {
            ((ratio - base) / (1.0 - base).max(0.5)).min(ratio * retries.downstream_part())
        };
        let (most, few) = if is_strict { (TOO_MANY, FEW) } else { (TOLERATED, TOLERATED) };
        let surely = tally.ratio() - 3.0 * tally.noise(base + most * (1.0 - base)).hypot(own_noise);
        if excess(surely) > most && tally.failed * retries.downstream_part() >= LEAST_FAILURES {
            Verdict::Overloaded
        } else if excess(tally.ratio() - tally.noise(base).hypot(own_noise)) <= few {
            Verdict::Well
        } else {
            Verdict::Unclear
        }
    }

    /// The part of a round's calls that was too much. A baseline that may be made of refusals counts in, so that
    /// the round after the cut can show that.
    pub(super) fn excess(&self, tally: Tally) -> f64 {
        let base = if self.is_confirmed { self.ratio } else { 0.0 };
        ((tally.ratio() - base) / (1.0 - base).max(FEW)).max(0.0)
    }

    pub(super) fn note_cut(&mut self, verdict: Verdict) {
        // More fails under more load, so other consumers may have misled it.
        if self.ratio > LARGE
            && verdict == Verdict::Overloaded
            && !self.is_confirmed
            && !self.has_been_wrong
        {
            *self = Self { has_been_wrong: true, ..Self::default() };
        }
        self.well_before.push_front(std::mem::take(&mut self.well));
        self.well_before.truncate(REMEMBERED_CUTS);
    }

    /// Takes the first round after a cut. Returns whether the baseline has risen, so that the cuts were of no use.
    #[must_use]
    pub(super) fn note_after_cut(&mut self, tally: Tally) -> bool {
        let cuts = if self.has_been_wrong { REMEMBERED_CUTS } else { CUTS };
        self.after_cuts.truncate(cuts - 1);
        self.after_cuts.push_front(tally);
        let all = self.after_cuts.iter().fold(Tally::default(), |all, it| all.plus(*it));
        let is_lower = |it: &&Tally| it.ratio() + 2.5 * it.noise(all.ratio()) < 0.95 * all.ratio();
        let lowest =
            self.after_cuts.iter().filter(is_lower).min_by(|a, b| a.ratio().total_cmp(&b.ratio()));
        let (found, before) = (*lowest.unwrap_or(&all), self.ratio);
        if self.after_cuts.len() < cuts || lowest.is_some() && found.ratio() > before {
            return false;
        }
        // A small baseline does little harm if it is wrong, and a limit that falls for want of one does more.
        let deviations = if found.ratio() > TOLERATED { 1.5 } else { 3.0 };
        let is_far_lower = |it: &Tally| {
            it.ratio() + deviations * it.noise(found.ratio()) < found.ratio() && it.calls > 0.0
        };
        if found.ratio() > before && self.well_before.iter().any(is_far_lower) {
            return false;
        }
        (self.ratio, self.calls, self.proven_for) = (found.ratio(), found.calls, PROOF_ROUNDS);
        self.recent = Tally::default();
        self.ratio > before + FEW && self.after_cuts.iter().all(|it| it.failed > 0.0)
    }

    /// Learns from a round that was no overload. Under a limit the failures may be refusals, so it then only falls.
    pub(super) fn follow(&mut self, tally: Tally, is_limited: bool) {
        self.proven_for = self.proven_for.saturating_sub(1);
        if is_limited {
            self.well = self.well.plus(tally);
        } else {
            self.is_confirmed = self.ratio > LARGE;
            self.calls = (self.calls + tally.calls).min(ENOUGH_CALLS).max(tally.calls).max(1.0);
            let followed = self.ratio + (tally.ratio() - self.ratio) * tally.calls / self.calls;
            self.ratio = if self.calls < ENOUGH_CALLS {
                followed
            } else {
                followed.min(self.ratio.max(TOLERATED))
            };
        }
        if self.proven_for == 0 {
            self.ratio = self.ratio.min(TOLERATED);
        }
        let recent = self.recent.plus(tally);
        let has_fallen =
            recent.ratio() + 3.0 * recent.noise(self.ratio.min(1.0 - FEW)) < self.ratio;
        if has_fallen {
            (self.ratio, self.calls) = (recent.ratio() + recent.noise(self.ratio), recent.calls);
        }
        let is_used_up = has_fallen || recent.calls * self.ratio >= EXPECTED_FAILURES;
        self.recent = if is_used_up || self.ratio == 0.0 { Tally::default() } else { recent };
    }
}
