//! Model workers: they take what the pipeline offers, and return in any order. The real
//! [`decide`](lowmark_core::decide) says what becomes of the records.

use lowmark_core::{
    Decided, Decision, Ended, Event, Outcome, Pace, Rerun, Settled, Settlement, Slot, Throttled,
    Ticket, Verdict,
};

use super::driver::{Node, name, number};
use super::handler::{Call, Failure};
use super::outputs::outputs_of;
use super::world::{Step, World, ms};

/// The records in one slot.
pub(super) struct Job {
    pub(super) records: Vec<Ticket>,
    slot: Slot,
    /// After a rollback, how the job has ended so far, and the records that run again.
    again: Option<(Ended<Failure>, Rerun)>,
}

/// Bytes that name the ownership and the record to the oracle. A record has them as its headers.
pub(super) fn tag(ownership: usize, id: usize) -> [u8; 16] {
    ((ownership as u128) << 64 | id as u128).to_be_bytes()
}

pub(super) fn untag(started: &Ticket) -> (usize, usize) {
    untag_bytes(started.attempt.record().headers.0)
}

pub(super) fn untag_bytes(bytes: &[u8]) -> (usize, usize) {
    let tag = u128::from_be_bytes(bytes.try_into().expect("it is a tag"));
    ((tag >> 64) as usize, tag as u64 as usize)
}

impl World {
    /// Runs the workers that the pipeline has asked for. No other worker looks for a job.
    pub(super) fn start_jobs(&mut self, node: &mut Node) {
        while node.executor.take_worker() {
            self.next_job(node, Slot::default(), None);
        }
    }

    fn next_job(&mut self, node: &mut Node, mut slot: Slot, mut ticket: Option<Ticket>) {
        let slots = node.member.pipeline().slots();
        let pace =
            Pace { now: self.now, quick_on: self.random.bool().then(|| self.random.u8(..3)) };
        let job = match &self.batching {
            Some(limits) => slots.next_batch(&mut slot, limits, self.now),
            None => {
                slots.next(&mut slot, &mut ticket, pace);
                ticket.map(Vec::from)
            }
        };
        if let Some(job) = job {
            self.begin_job(node, slot, job);
        }
    }

    fn begin_job(&mut self, node: &mut Node, slot: Slot, job: Vec<Ticket>) {
        let usage = node.member.pipeline().usage();
        assert_eq!(usage.busy_slots, node.jobs.len() + 1);
        assert!(usage.busy_slots <= usage.limit, "no slot is free");
        for started in &job {
            assert!(!node.paused.contains(&number(started.attempt.partition())), "it is paused");
            self.oracle.check_may_begin(untag(started).0);
            node.hooks.check_start(number(started.attempt.partition()), untag(started).0);
            self.check_rules(node, started);
            let stop = node.end.as_ref().map(|(_, end)| end.stops[started.attempt.partition()]);
            assert!(stop.is_none_or(|stop| started.attempt.offset() < stop), "it is past the end");
        }
        if let Some(limits) = &self.batching {
            let bytes: usize = job.iter().map(|s| s.attempt.record().size()).sum();
            assert!(job.len() <= limits.records && bytes <= limits.bytes);
        } else {
            assert!(node.stop_by.is_none(), "a record starts in a shutdown");
        }
        let log = |started: &Ticket| &self.logs[number(started.attempt.partition())];
        let part = job.iter().map(|it| (untag(it), it.attempt.number(), log(it)));
        self.oracle.start(&Vec::from_iter(part), self.now);
        let is_slow = self.keys.are_slow && job.iter().any(|it| self.is_stuck(it));
        let wait = self.delay() * 2 + if is_slow { ms(80) } else { ms(0) };
        self.after(wait, Step::Return { node: node.number, job: self.serial + 1 });
        node.jobs.insert(self.serial, Job { records: job, slot, again: None });
    }

    /// Aborted handlers are dropped at once, unless they block.
    pub(super) fn interrupt(&mut self, node: &mut Node) {
        for (&serial, job) in &node.jobs {
            if job.records.iter().any(|started| started.attempt.is_cancelled()) && !self.happens(4)
            {
                self.after(ms(0), Step::Return { node: node.number, job: serial });
            }
        }
    }

    pub(super) fn end_job(&mut self, node: &mut Node, serial: u64) {
        let Some(Job { mut records, mut slot, again }) = node.jobs.remove(&serial) else { return };
        let (ended, done) = match again {
            None => self.attempt(node, &records),
            Some((so_far, rerun)) => {
                let (ended, done) = self.attempt(node, rerun.begin(&mut records));
                (rerun.end(&mut records, so_far, ended), done)
            }
        };
        let trouble = node.member.pipeline().slots().trouble();
        let verdicts =
            match self.decide((node.member.order(), trouble), &mut slot, &mut records, &ended) {
                Decided::All(settlement) => {
                    vec![Verdict { settlement, blame: None }; records.len()]
                }
                Decided::Each(verdicts) => verdicts,
                Decided::RunAgain(rerun) => {
                    let wait = self.delay();
                    self.after(wait, Step::Return { node: node.number, job: serial });
                    node.jobs.insert(serial, Job { records, slot, again: Some((ended, rerun)) });
                    return;
                }
            };
        for (record, verdict) in records.iter_mut().zip(&verdicts) {
            let is_done = done.contains(&untag(record));
            self.oracle.check_verdict(untag(record), verdict, is_done, (&self.failures, trouble));
            if is_done && self.output.is_some() {
                record.outputs = outputs_of(record);
            }
        }
        self.settle(node, slot, records, verdicts);
    }

    /// Runs the handler, in a transaction if the store has leases. Returns the records whose work stays.
    fn attempt(
        &mut self,
        node: &mut Node,
        records: &[Ticket],
    ) -> (Ended<Failure>, Vec<(usize, usize)>) {
        // A handler that blocks does not see its abort, and reports its result anyway.
        if records.iter().any(|started| started.attempt.is_cancelled()) && self.random.bool() {
            return (Ended::Aborted, Vec::new());
        }
        let Call { ended, done } = self.call_handler(records);
        match ended {
            _ if !self.has_leases() => (ended, done),
            Ended::Succeeded if self.write_markers(node, records) => (ended, done),
            Ended::Succeeded => (Ended::Aborted, Vec::new()),
            _ => (ended.in_transaction(self.confirm_leases(node, records)), Vec::new()),
        }
    }

    fn settle(
        &mut self,
        node: &mut Node,
        mut slot: Slot,
        mut records: Vec<Ticket>,
        verdicts: Vec<Verdict<Failure>>,
    ) {
        let slots = node.member.pipeline().slots();
        let settlements = Vec::from_iter(verdicts.iter().map(|verdict| verdict.settlement));
        let seen = Vec::from_iter(records.iter().map(|it| (untag(it), it.attempt.clone())));
        let rests = self.random.u8(..4) == 0;
        // A worker settles a success as it starts its next record.
        let goes_on = self.batching.is_none() && settlements == [Settlement::SUCCEEDED] && !rests;
        let succeeded = records.pop_if(|_| goes_on);
        let Settled { counted, held } = match &succeeded {
            Some(it) => Settled { counted: vec![!it.attempt.is_aborted()], held: Vec::new() },
            None => slots.settle_all(records, &settlements, &[]),
        };
        let (mut held, mut must_stop) = (held.into_iter(), false);
        for (((tag, attempt), verdict), counted) in seen.into_iter().zip(verdicts).zip(counted) {
            let (at, offset) = (attempt.partition(), attempt.offset());
            self.print(format_args!("node {}: {at} {offset} {verdict:?} {counted}", node.number));
            assert!(!(counted && attempt.is_aborted()), "an aborted result counts");
            self.oracle.end(tag, verdict.settlement, counted);
            let outcome = match verdict.blame.filter(|_| counted) {
                Some((_, Decision::Skip)) => Outcome::Skipped,
                Some((_, Decision::DeadLetter)) => Outcome::DeadLettered,
                _ => {
                    must_stop |= counted && verdict.settlement == Settlement::Stop;
                    continue;
                }
            };
            self.finish_later(node, held.next().expect("it is held"), outcome);
        }
        if must_stop {
            self.tell(node, Event::Shutdown);
        }
        if rests {
            slots.rest(&mut slot, self.now);
        }
        self.next_job(node, slot, succeeded);
    }

    /// A held record finishes once its dead letter and its marker are written.
    pub(super) fn finish_later(&mut self, node: &Node, record: Ticket, outcome: Outcome) {
        let wait = self.delay();
        self.after(wait, Step::Finish { node: node.number, record, outcome });
    }

    pub(super) fn finish_held(&mut self, node: &mut Node, mut record: Ticket, outcome: Outcome) {
        let (slots, tag) = (node.member.pipeline().slots(), untag(&record));
        if record.attempt.is_cancelled() && self.random.bool() {
            let counted = slots.settle(record, Settlement::PutBack);
            return self.oracle.end(tag, Settlement::PutBack, counted);
        }
        let is_marked =
            !self.has_leases() || self.write_markers(node, std::slice::from_ref(&record));
        if !is_marked && !record.attempt.is_aborted() {
            return self.finish_later(node, record, outcome);
        }
        // The oracle knows a record in a write by its output, so a skipped one gets one too.
        record.outputs = self.output.map(|_| outputs_of(&record)).unwrap_or_default();
        let counted = slots.settle(record, Settlement::Finished(outcome));
        self.oracle.end(tag, Settlement::Finished(outcome), counted);
    }

    pub(super) fn check_no_stall(&mut self, node: &Node) {
        let usage = node.member.pipeline().usage();
        if let Some(Throttled::Doubt | Throttled::Outage { .. }) = usage.throttled {
            assert!(node.member.pipeline().timeout().is_some(), "no probe is planned");
        }
        if usage.has_enough_workers {
            let timeout = node.member.pipeline().timeout();
            return assert!(
                timeout.is_some_and(|at| at <= self.now + ms(10)),
                "slots wait for long"
            );
        }
        assert!(!usage.has_work || usage.busy_slots >= usage.limit, "no worker was started");
        let is_free = usage.busy_slots < usage.concurrency && !usage.are_outputs_full;
        let waits = self.batching.is_some()
            || usage.throttled.is_some()
            || self.limits.rate.or(node.rules.rate).is_some()
            || node.rules.delay.is_some();
        if is_free && !waits && node.client.is_settled() && node.stop_by.is_none() {
            let is_open =
                |partition| !node.paused.contains(&partition) && !node.is_seeking(partition);
            let readers = node.readers.iter().filter(|&(&partition, _)| is_open(partition));
            for (&partition, reader) in readers {
                let progress = node.member.pipeline().progress(reader.owner);
                if progress.is_some_and(|it| it.waits_for_outputs) {
                    continue;
                }
                let (log, parked) =
                    (&self.logs[partition], progress.map_or(0, |it| it.parked_lanes));
                let stop = node.end.as_ref().map_or(i64::MAX, |end| end.1.stops[&name(partition)]);
                self.oracle.check_no_stall(reader.ownership, log, (parked, stop), self.now);
            }
        }
    }
}
