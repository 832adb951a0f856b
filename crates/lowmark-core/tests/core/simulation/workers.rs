//! Model workers: they take what the pipeline offers, and return in any order with any result.

use lowmark_core::{Continued, Outcome, Settlement, Started};

use super::driver::{Node, number};
use super::outputs::outputs_of;
use super::world::{Reached, Step, World, ms};

pub(super) enum Job {
    One(Started),
    Many(Vec<Started>),
}

impl Job {
    fn part(&self) -> &[Started] {
        match self {
            Self::One(started) => std::slice::from_ref(started),
            Self::Many(batch) => batch,
        }
    }
}

/// A payload that names the ownership and the record to the oracle.
pub(super) fn tag(ownership: usize, id: usize) -> [u8; 16] {
    ((ownership as u128) << 64 | id as u128).to_be_bytes()
}

pub(super) fn untag(started: &Started) -> (usize, usize) {
    untag_payload(started.attempt.record().payload)
}

pub(super) fn untag_payload(payload: Option<&[u8]>) -> (usize, usize) {
    let payload = payload.expect("every record has one");
    let tag = u128::from_be_bytes(payload.try_into().expect("it is a tag"));
    ((tag >> 64) as usize, tag as u64 as usize)
}

impl World {
    pub(super) fn start_jobs(&mut self, node: &mut Node) {
        // Workers are started only when this is above zero, so it must never hide work.
        while node.member.startable() > 0 {
            let member = &mut node.member;
            let job = match &self.batching {
                Some(limits) => member.start_batch(limits, self.now).map(Job::Many),
                None => member.start().map(Job::One),
            };
            let Some(job) = job else { return };
            self.begin_job(node, job);
        }
    }

    fn begin_job(&mut self, node: &mut Node, job: Job) {
        let usage = node.member.usage();
        assert_eq!(usage.busy_slots, node.jobs.len() + 1);
        assert!(usage.busy_slots <= usage.concurrency, "no slot is free");
        for started in job.part() {
            assert!(!node.paused.contains(&number(started.attempt.partition())), "it is paused");
            self.oracle.check_may_begin(untag(started).0);
            self.check_rules(node, started);
            let stop = node.end.as_ref().map(|(_, end)| end.stops[started.attempt.partition()]);
            assert!(stop.is_none_or(|stop| started.attempt.offset() < stop), "it is past the end");
        }
        if let Some(limits) = &self.batching {
            let bytes: usize = job.part().iter().map(|s| s.attempt.record().size()).sum();
            assert!(job.part().len() <= limits.records && bytes <= limits.bytes);
        } else {
            assert!(node.stop_by.is_none(), "a record starts in a shutdown");
        }
        let log = |started: &Started| &self.logs[number(started.attempt.partition())];
        let part = job.part().iter().map(|it| (untag(it), it.attempt.number(), log(it)));
        self.oracle.start(&Vec::from_iter(part), self.now);
        let is_slow = self.keys.are_slow && job.part().iter().any(|it| self.is_stuck(it));
        let wait = self.delay() * 2 + if is_slow { ms(80) } else { ms(0) };
        self.after(wait, Step::Return { node: node.number, job: self.serial + 1 });
        node.jobs.insert(self.serial, job);
    }

    fn is_stuck(&self, started: &Started) -> bool {
        self.now < self.faults_end_at && self.keys.is_stuck(started.attempt.record().key)
    }

    /// Aborted handlers are dropped at once, unless they block.
    pub(super) fn interrupt(&mut self, node: &mut Node) {
        for (&serial, job) in &node.jobs {
            if job.part().iter().any(|started| started.attempt.is_cancelled()) && !self.happens(4) {
                self.after(ms(0), Step::Return { node: node.number, job: serial });
            }
        }
    }

    pub(super) fn end_job(&mut self, node: &mut Node, serial: u64) {
        let Some(mut job) = node.jobs.remove(&serial) else { return };
        let records = match &mut job {
            Job::One(started) => std::slice::from_mut(started),
            Job::Many(batch) => batch,
        };
        if self.output.is_some() {
            records.iter_mut().for_each(|started| started.outputs = outputs_of(started));
        }
        let part = records.to_vec();
        // A handler that blocks does not see its abort, and reports its result anyway.
        let aborted =
            part.iter().any(|started| started.attempt.is_cancelled()) && self.random.bool();
        if !aborted && part.len() > 1 && self.happens(5) {
            node.member.halve_batch(&part, self.now);
            for started in &part {
                self.oracle.end(untag(started), Settlement::PutBack, None);
            }
            return node.member.free_slot();
        }
        let settlement = |started| match self.random.u8(..20) {
            _ if aborted => Settlement::PutBack,
            _ if self.now >= self.faults_end_at => Settlement::Finished(Outcome::Succeeded),
            // A stuck key succeeds now and then, so that its lane moves while it is parked.
            1.. if !self.keys.are_slow && self.is_stuck(started) => {
                Settlement::Retry(self.now + ms(20) + self.lull.map_or(ms(0), |lull| lull.1 / 50))
            }
            _ if self.is_stuck(started) => Settlement::Finished(Outcome::Succeeded),
            0..3 => Settlement::Retry(self.now + self.delay()),
            3 => Settlement::Hold,
            5 => Settlement::Defer(self.now + self.delay()),
            4 if !self.has_leases() => Settlement::Finished(Outcome::Skipped),
            _ => Settlement::Finished(Outcome::Succeeded),
        };
        let mut settlements: Vec<_> = part.iter().map(settlement).collect();
        if self.has_leases() && !self.transact(node, &part, &settlements) {
            settlements.fill(Settlement::PutBack);
        }
        let member = &mut node.member;
        let continued = match (&mut job, &settlements[..]) {
            (Job::One(started), [Settlement::Finished(Outcome::Succeeded)])
                if self.random.bool() =>
            {
                member.table().finish_and_continue(&mut None, started)
            }
            _ => Continued::Refused,
        };
        let counted = match &mut job {
            _ if continued == Continued::Started => vec![true],
            Job::One(started) if continued == Continued::Finished => {
                member.refresh(started.id.owner());
                vec![true]
            }
            Job::One(started) => vec![member.settle_with_outputs(started, settlements[0])],
            Job::Many(batch) => {
                let succeeded = Settlement::Finished(Outcome::Succeeded);
                // The oracle must know which records a lane with refused outputs takes back.
                let is_blocked = part.iter().any(|it| self.oracle.has_refusals(untag(it).0));
                let tries = settlements.iter().all(|&it| it == succeeded)
                    && !is_blocked
                    && self.random.bool();
                match tries.then(|| member.table().finish_batch(batch)) {
                    Some(owners) => {
                        owners.into_iter().for_each(|owner| member.refresh(owner));
                        part.iter().map(|started| !started.attempt.is_aborted()).collect()
                    }
                    None => member.settle_batch(batch, &settlements),
                }
            }
        };
        for ((started, settlement), counted) in part.iter().zip(settlements).zip(counted) {
            let (at, offset) = (started.attempt.partition(), started.attempt.record().offset);
            self.print(format_args!(
                "node {}: {at} {offset} {settlement:?} {counted}",
                node.number
            ));
            assert!(!(counted && started.attempt.is_aborted()), "an aborted result counts");
            self.oracle.end(untag(started), settlement, Some(counted));
            if counted && settlement == Settlement::Hold {
                let wait = self.delay();
                self.after(wait, Step::Acknowledge { node: node.number, record: started.clone() });
            }
        }
        self.reach(
            Reached::Superseded,
            node.rules.latest_only && node.member.counters().superseded > 0,
        );
        match job {
            Job::One(_) if continued == Continued::Started => self.begin_job(node, job),
            _ => node.member.free_slot(),
        }
    }

    pub(super) fn acknowledge(&mut self, node: &mut Node, record: &Started) {
        if record.attempt.is_cancelled() && self.random.bool() {
            let counted = node.member.settle(record.id, Settlement::PutBack);
            return self.oracle.end(untag(record), Settlement::PutBack, Some(counted));
        }
        let outputs = self.output.map(|_| outputs_of(record)).unwrap_or_default();
        let record = &Started { outputs, ..record.clone() };
        if self.has_leases() && !self.write_markers(node, std::slice::from_ref(record)) {
            let wait = self.delay();
            let again = Step::Acknowledge { node: node.number, record: record.clone() };
            if !record.attempt.is_aborted() {
                return self.after(wait, again);
            }
        }
        let settlement = Settlement::Finished(Outcome::DeadLettered);
        let counted = node.member.settle_with_outputs(record, settlement);
        self.oracle.end(untag(record), settlement, Some(counted));
    }

    pub(super) fn check_no_stall(&mut self, node: &Node) {
        let usage = node.member.usage();
        let is_free = usage.busy_slots < usage.concurrency && !usage.are_outputs_full;
        let waits = self.batching.is_some()
            || self.limits.rate.or(node.rules.rate).is_some()
            || node.rules.delay.is_some()
            || node.is_bounded;
        if is_free && !waits && node.client.is_settled() && node.stop_by.is_none() {
            let is_open =
                |partition| !node.paused.contains(&partition) && !node.is_seeking(partition);
            let readers = node.readers.iter().filter(|&(&partition, _)| is_open(partition));
            for (&partition, reader) in readers {
                let progress = node.member.table().progress(reader.owner);
                if progress.is_some_and(|it| it.waits_for_outputs) {
                    self.reach(Reached::HeldOutputs, true);
                    continue;
                }
                let (log, parked) =
                    (&self.logs[partition], progress.map_or(0, |it| it.parked_lanes));
                self.oracle.check_no_stall(reader.ownership, log, parked, self.now);
            }
        }
    }
}
