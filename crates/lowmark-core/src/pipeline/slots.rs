//! The workers' side of the pipeline.
//!
//! A worker gets a *turn* at one partition from the scheduler. Within it, it goes from one record to the
//! next under that partition's lock alone.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Instant;

use super::limits::BatchLimits;
use super::locks::Locks;
use super::partition::Partition;
use super::scheduler::{Call, CallsEnded, Job, Scheduler, Turn};
use super::ticket::{AttemptKind, Settlement, Ticket};
use crate::evidence::{Evidence, Standing};
use crate::{Circumstances, Classify, Decided, Ended, Marker, Trouble};

/// Gives workers their records, and takes the results. Clones share the pipeline.
#[derive(Clone)]
pub struct Slots(pub(super) Arc<Locks>);

/// What a worker holds. A new worker begins with the default, which is no slot.
#[derive(Default)]
pub struct Slot {
    holding: Holding,
    /// How its last call has ended, and when, unless that has succeeded.
    failure: Option<Box<(Evidence, Instant)>>,
}

#[derive(Default)]
enum Holding {
    /// Until it has asked for a slot, the scheduler counts it among the workers that are about to.
    #[default]
    Nothing,
    Turn(Turn),
    /// A batch or a probe.
    Job(Call),
}

/// What a worker knows of its own progress.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The time, which may be a little old unless [`Slots::needs_exact_time`].
    pub now: Instant,
    /// Present if its last records took so little time that a whole turn keeps nobody waiting: a number for
    /// the thread that it is on. The runtime's threads should have consecutive ones.
    pub quick_on: Option<u8>,
}

/// What came of [`Slots::settle_all`].
#[must_use]
pub struct Settled {
    /// For each record, whether its settlement counted. It does not after the record was taken back with
    /// an earlier one of its lane, or its ownership was aborted.
    pub counted: Vec<bool>,
    /// The tickets of the records whose [`Settlement::Hold`] counted, to settle them again.
    pub held: Vec<Ticket>,
}

impl Slots {
    /// Settles the worker's `ticket` as succeeded, if it has one, and puts its next record's in that place.
    /// If that leaves `None`, the worker holds no slot, and must end.
    #[inline]
    pub fn next(&self, slot: &mut Slot, ticket: &mut Option<Ticket>, pace: Pace) {
        loop {
            if let Holding::Turn(turn) = &mut slot.holding
                && slot.failure.is_none()
                && self.next_in_turn(turn, ticket, pace)
            {
                return ticket.iter().for_each(|ticket| ticket.attempt.prefetch_bytes());
            }
            if !self.change_turn(slot, ticket, pace) {
                return;
            }
        }
    }

    /// Returns whether it has started a record. Within the caller's loop, the compiler would compute the
    /// addresses for all rare cases first.
    #[inline(never)]
    fn next_in_turn(&self, turn: &mut Turn, ticket: &mut Option<Ticket>, pace: Pace) -> bool {
        let mut partition = turn.partition.lock();
        if let Some(succeeded) = ticket {
            partition.settle(succeeded, Settlement::SUCCEEDED);
        }
        let has_moved = pace.quick_on.is_some() && pace.quick_on != turn.thread;
        let may_stay =
            || !has_moved && self.0.may_stay(partition.running(), pace.quick_on.is_some());
        let goes_on = turn.started == 0 || turn.started < turn.granted && may_stay();
        if !goes_on || !partition.start(turn.call.kind, pace.now, ticket) {
            return false;
        }
        turn.started += 1;
        if turn.call.kind == AttemptKind::Retry {
            turn.call.standing = Standing::of(ticket.as_slice());
        }
        if std::mem::take(&mut turn.needs_workers) || partition.has_news() {
            let report = partition.report();
            drop(partition);
            self.0.schedule(|scheduler| scheduler.hear(report));
        }
        true
    }

    /// Returns whether the worker has a new turn. If not, it may have a probe's ticket.
    #[inline(never)]
    fn change_turn(&self, slot: &mut Slot, ticket: &mut Option<Ticket>, pace: Pace) -> bool {
        if let (Some(probe), Holding::Job(..)) = (ticket.take(), &slot.holding) {
            self.settle(probe, Settlement::SUCCEEDED);
        }
        let give_back = slot.give_back(pace.now);
        // More workers start once this one has its record, because that may be the only one.
        let (turn, is_probing) = self.0.schedule_alone(|scheduler| {
            give_back(scheduler);
            (scheduler.begin_turn(pace.quick_on, pace.now), scheduler.permits.is_probing())
        });
        slot.holding = turn.map_or(Holding::Nothing, Holding::Turn);
        if is_probing {
            let probe = self.0.schedule(|scheduler| scheduler.begin_probe(pace.now));
            *ticket = probe.and_then(|probe| slot.hold(probe).pop());
        }
        matches!(slot.holding, Holding::Turn(_))
    }

    /// Starts the worker's next batch, if one is due, sorted by partition and offset. Its last one must be
    /// settled. After `None` the worker holds no slot, and must end.
    pub fn next_batch(
        &self,
        slot: &mut Slot,
        limits: &BatchLimits,
        now: Instant,
    ) -> Option<Vec<Ticket>> {
        let give_back = slot.give_back(now);
        let job = self.0.schedule(|scheduler| {
            give_back(scheduler);
            scheduler.begin_batch(limits, now)
        })?;
        let mut batch = slot.hold(job);
        batch.sort_by_key(|ticket| (ticket.owner(), ticket.attempt.offset()));
        Some(batch)
    }

    /// Gives the worker's slot back, so that others can start any record while it lets the runtime run
    /// other tasks. It must ask for work again after that.
    pub fn rest(&self, slot: &mut Slot, now: Instant) {
        let give_back = slot.give_back(now);
        self.0.schedule(|scheduler| {
            give_back(scheduler);
            scheduler.permits.slots.begin_search(1);
        });
    }

    /// Settles a record in any way but [`Settlement::Hold`], and returns whether that counted.
    pub fn settle(&self, ticket: Ticket, settlement: Settlement) -> bool {
        debug_assert_ne!(settlement, Settlement::Hold, "its ticket would be lost");
        self.0.change(ticket.owner(), |it| it.settle(&ticket, settlement)).unwrap_or(false)
    }

    /// Settles the records of an attempt. `errors` has the text of each one's failure, or is empty.
    pub fn settle_all(
        &self,
        mut tickets: Vec<Ticket>,
        settlements: &[Settlement],
        errors: &[Option<Arc<str>>],
    ) -> Settled {
        assert_eq!(tickets.len(), settlements.len());
        let failed_batch = self.judge_failed_batch(&tickets, settlements[0]);
        let mut counted = vec![false; tickets.len()];
        let mut settle_run = |first: usize, run: &[Ticket], partition: &mut Partition| {
            for (index, ticket) in (first..).zip(run) {
                counted[index] = partition.settle(ticket, settlements[index]);
                if let Some(Some(text)) = errors.get(index).filter(|_| counted[index]) {
                    partition.note_error(ticket, text);
                }
            }
            if let Some(FailedBatch { limit, successes }) = failed_batch {
                partition.halving().note_failure(run, limit, successes);
            }
        };
        let runs = tickets.chunk_by(same_owner).scan(0, |end, run| {
            let first = std::mem::replace(end, *end + run.len());
            Some((first, run))
        });
        if failed_batch.is_some() {
            // No worker may gather a part of it before the rest is back.
            self.0.schedule(|scheduler| {
                for (first, run) in runs {
                    scheduler.update(run[0].owner(), |it| settle_run(first, run, it));
                }
            });
        } else {
            for (first, run) in runs {
                self.0.change(run[0].owner(), |it| settle_run(first, run, it));
            }
        }
        let mut are_held =
            counted.iter().zip(settlements).map(|it| it == (&true, &Settlement::Hold));
        tickets.retain(|_| are_held.next() == Some(true));
        Settled { counted, held: tickets }
    }

    fn judge_failed_batch(&self, batch: &[Ticket], settlement: Settlement) -> Option<FailedBatch> {
        if !matches!(settlement, Settlement::RetryBatch(_) | Settlement::Halve(_)) {
            return None;
        }
        let successes = self.0.look(|it| it.partitions.successes());
        let keeps_failing = |run: &[Ticket]| {
            self.0
                .read(run[0].owner(), |it| it.halving().keeps_failing(run, successes))
                .unwrap_or(false)
        };
        let is_halved = matches!(settlement, Settlement::Halve(_))
            || batch.chunk_by(same_owner).any(keeps_failing);
        let half = NonZeroU16::new(batch.len().div_ceil(2).try_into().unwrap_or(u16::MAX));
        Some(FailedBatch { limit: half.filter(|_| is_halved), successes })
    }

    /// The markers for a transaction with these records, unless an ownership has ended.
    pub fn markers(&self, tickets: &[Ticket]) -> Option<Vec<Marker>> {
        let mut markers = Vec::with_capacity(tickets.len());
        for run in tickets.chunk_by(same_owner) {
            self.0.read(run[0].owner(), |partition| {
                run.iter()
                    .try_for_each(|ticket| partition.markers(ticket).map(|it| markers.extend(it)))
            })??;
        }
        Some(markers)
    }

    /// What the throttle makes of the downstream, for [`decide`](crate::decide).
    pub fn trouble(&self) -> Trouble {
        self.0.trouble()
    }

    /// Whether [`Pace::now`] must be read for each record. An old time would let a lane pass its rate.
    pub fn needs_exact_time(&self) -> bool {
        self.0.limits.lanes.rate.is_some()
    }
}

#[derive(Clone, Copy)]
struct FailedBatch {
    /// The most records in its records' later batches, if it is halved.
    limit: Option<NonZeroU16>,
    successes: u8,
}

impl Slot {
    /// Notes how a job has ended that has not simply succeeded, before it is settled. The throttle hears of it when the
    /// worker asks for its next one.
    pub fn note_end<F: Classify>(
        &mut self,
        job: &mut [Ticket],
        ended: &Ended<F>,
        decided: &Decided<F>,
        circumstances: Circumstances<'_>,
    ) {
        let evidence = Evidence::of(job, ended, decided, circumstances);
        self.failure = Some(Box::new((evidence, circumstances.now)));
        // The strike is kept only by a record that is settled as failed or deferred.
        for record in job {
            record.history.raise_strikes_to(circumstances.trouble.strike(record.strikes()));
        }
    }

    fn hold(&mut self, Job { call, records }: Job) -> Vec<Ticket> {
        self.holding = Holding::Job(call);
        records
    }

    /// Empties the slot, and returns what tells the scheduler of that.
    fn give_back(&mut self, now: Instant) -> impl FnOnce(&mut Scheduler) + use<> {
        let holding = std::mem::take(&mut self.holding);
        let (last, now) = self.failure.take().map_or((Evidence::Succeeded, now), |it| *it);
        // The report is made first, so that the scheduler's lock does not wait for the partition's.
        let report = match &holding {
            Holding::Turn(turn) => Some(turn.partition.lock().report()),
            _ => None,
        };
        move |scheduler| match (holding, report) {
            (Holding::Turn(turn), Some(report)) => {
                let Turn { call, started: calls, thread, .. } = turn;
                scheduler.end_turn(&turn, report);
                let ended = CallsEnded { call, calls, last, is_quick: thread.is_some() };
                scheduler.end_calls(ended, now);
            }
            (Holding::Job(call), _) => {
                scheduler.end_calls(CallsEnded { call, calls: 1, last, is_quick: false }, now);
            }
            _ => scheduler.permits.slots.end_search(),
        }
    }
}

fn same_owner(a: &Ticket, b: &Ticket) -> bool {
    a.owner() == b.owner()
}
