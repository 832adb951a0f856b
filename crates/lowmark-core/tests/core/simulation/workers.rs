//! Model workers: they take what the pipeline offers, and return in any order with any result.

use lowmark_core::{Batch, Outcome, Started, Ticket, Verdict};

use super::driver::{Node, name};
use super::world::{Step, World, ms};

pub(super) enum Job {
    One(Started),
    Many(Batch),
}

impl Job {
    fn part(&mut self) -> &[Started] {
        match self {
            Self::One(started) => std::slice::from_ref(started),
            Self::Many(batch) => batch.part(),
        }
    }
}

/// A payload that names the ownership and the record to the oracle.
pub(super) fn tag(ownership: usize, id: usize) -> [u8; 16] {
    ((ownership as u128) << 64 | id as u128).to_be_bytes()
}

fn untag(started: &Started) -> (usize, usize) {
    let payload = started.attempt.record().payload.expect("every record has one");
    let tag = u128::from_be_bytes(payload.try_into().expect("it is a tag"));
    ((tag >> 64) as usize, tag as u64 as usize)
}

impl World {
    pub(super) fn start_jobs(&mut self, node: &mut Node) {
        // A worker is started only for an opening, so work must never hide behind none.
        while node.member.pipeline.openings() > 0 {
            let pipeline = &mut node.member.pipeline;
            let job = match &self.batching {
                Some(limits) => pipeline.start_batch(limits, self.now).map(Job::Many),
                None => pipeline.start().map(Job::One),
            };
            let Some(mut job) = job else { return };
            assert_eq!(pipeline.busy_slots(), node.jobs.len() + 1);
            assert!(pipeline.busy_slots() <= pipeline.limits().concurrency, "no slot is free");
            for started in job.part() {
                assert!(!pipeline.is_paused(started.attempt.partition()), "it is paused");
                self.oracle.check_may_begin(untag(started).0);
            }
            if let Some(limits) = &self.batching {
                let bytes: usize = job.part().iter().map(|s| s.attempt.record().size()).sum();
                assert!(job.part().len() <= limits.records && bytes <= limits.bytes);
            } else {
                assert!(node.stop_by.is_none(), "a record starts in a shutdown");
            }
            self.begin_part(node, job);
        }
    }

    fn begin_part(&mut self, node: &mut Node, mut job: Job) {
        if job.part().is_empty() {
            return node.member.pipeline.free_slot();
        }
        let part = job.part().iter().map(|started| (untag(started), started.attempt.number()));
        self.oracle.start(&Vec::from_iter(part), self.now);
        let wait = self.delay() * 2;
        self.after(wait, Step::Return { node: node.number, job: self.serial + 1 });
        node.jobs.insert(self.serial, job);
    }

    /// Aborted handlers are dropped at once, unless they block.
    pub(super) fn interrupt(&mut self, node: &mut Node) {
        for (&number, job) in &mut node.jobs {
            if job.part().iter().any(|started| started.attempt.is_aborted()) && !self.strikes(4) {
                self.after(ms(0), Step::Return { node: node.number, job: number });
            }
        }
    }

    pub(super) fn end_job(&mut self, node: &mut Node, number: u64) {
        let Some(mut job) = node.jobs.remove(&number) else { return };
        let part = job.part().to_vec();
        // One that blocks does not see its abort, and reports its result all the same.
        let aborted = part.iter().any(|started| started.attempt.is_aborted()) && self.random.bool();
        if let (Job::Many(batch), false, 2..) = (&mut job, aborted, part.len())
            && self.strikes(5)
        {
            batch.bisect();
            for started in &part {
                self.oracle.end(untag(started), Verdict::PutBack, None);
            }
            return self.begin_part(node, job);
        }
        let verdict = |_| match self.random.u8(..20) {
            _ if aborted => Verdict::PutBack,
            _ if self.now >= self.calm_at => Verdict::Finished(Outcome::Succeeded),
            0..3 => Verdict::Retry(self.now + self.delay()),
            3 => Verdict::Hold,
            4 => Verdict::Finished(Outcome::Skipped),
            _ => Verdict::Finished(Outcome::Succeeded),
        };
        let verdicts: Vec<_> = part.iter().map(verdict).collect();
        let pipeline = &mut node.member.pipeline;
        let counted = match &mut job {
            Job::One(started) => vec![pipeline.settle(started.ticket, verdicts[0])],
            Job::Many(batch) => pipeline.settle_part(batch, &verdicts),
        };
        for ((started, verdict), counted) in part.iter().zip(verdicts).zip(counted) {
            let (at, offset) = (started.attempt.partition(), started.attempt.record().offset);
            self.narrate(format_args!("node {}: {at} {offset} {verdict:?} {counted}", node.number));
            assert!(!(counted && started.attempt.is_aborted()), "an aborted result counts");
            self.oracle.end(untag(started), verdict, Some(counted));
            if counted && verdict == Verdict::Hold {
                let (wait, ticket, tag) = (self.delay(), started.ticket, untag(started));
                self.after(wait, Step::Acknowledge { node: node.number, ticket, tag });
            }
        }
        match job {
            Job::One(_) => node.member.pipeline.free_slot(),
            Job::Many(_) => self.begin_part(node, job),
        }
    }

    pub(super) fn acknowledge(&mut self, node: &mut Node, ticket: Ticket, tag: (usize, usize)) {
        let verdict = Verdict::Finished(Outcome::DeadLettered);
        let counted = node.member.pipeline.settle(ticket, verdict);
        self.oracle.end(tag, verdict, Some(counted));
    }

    pub(super) fn check_no_stall(&self, node: &Node) {
        let pipeline = &node.member.pipeline;
        let is_free = pipeline.busy_slots() < pipeline.limits().concurrency;
        let waits = self.batching.is_some() || self.limits.rate.is_some();
        if is_free && !waits && !node.evicted && node.asked.is_none() && node.stop_by.is_none() {
            let readers = node.readers.iter().filter(|(p, _)| !pipeline.is_paused(&name(**p)));
            for (&partition, reader) in readers {
                self.oracle.check_no_stall(reader.ownership, &self.logs[partition], self.now);
            }
        }
    }
}
