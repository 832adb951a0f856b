//! Writes what one member does into the ledger.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lowmark::{
    Assigned, BatchHandler, Builder, Control, Decision, FailedRecords, Failure, Handler, Order,
    Record, Revoked, State, Status, TopicPartition,
};

use crate::ledger::lane;
use crate::{Entry, Ledger, Log, Resource};

/// The least time between a member's [ticks](Entry::Tick).
pub const TICK: Duration = Duration::from_millis(250);

/// Writes one member's entries to the ledger. A test that sets a hook of its own replaces the
/// recording hook, so it must call the matching method here.
#[derive(Clone, Debug)]
pub struct Recorder {
    ledger: Ledger,
    pub(crate) member: u32,
    order: Order,
    calls: Arc<AtomicU64>,
}

impl Recorder {
    /// For a member that runs under `order`.
    pub fn new(ledger: Ledger, member: u32, order: Order) -> Self {
        Self { ledger, member, order, calls: Arc::default() }
    }

    /// Sets the order, and the hooks that record.
    pub fn attach(&self, builder: Builder) -> Builder {
        let [assign, revoke, failure, commit] = [(); 4].map(|()| self.clone());
        builder
            .order(self.order)
            .on_assign(async move |event| assign.assigned(&event))
            .on_revoke(async move |event| revoke.revoked(&event))
            .on_failure(move |record, _, decision| failure.decided(record, decision))
            .on_commit(move |result| {
                let member = commit.member;
                commit.ledger.add([match result {
                    Ok(_) => Entry::CommitAcknowledged { member },
                    Err(_) => Entry::CommitFailed { member },
                }]);
            })
    }

    /// For `on_assign`.
    pub fn assigned(&self, event: &Assigned) -> Result<(), Failure> {
        let member = self.member;
        self.ledger.add(logs(&event.partitions).map(|log| Entry::Assigned { member, log }));
        Ok(())
    }

    /// For `on_revoke`.
    pub fn revoked(&self, event: &Revoked) -> Result<(), Failure> {
        let (member, lost) = (self.member, event.lost);
        self.ledger.add(logs(&event.partitions).map(|log| Entry::Revoked { member, log, lost }));
        Ok(())
    }

    /// For `on_failure`.
    pub fn decided(&self, record: &Record, decision: Decision) -> Decision {
        if matches!(decision, Decision::Skip | Decision::DeadLetter) {
            self.ledger.add([Entry::GivenUp {
                member: self.member,
                log: log(record),
                offset: record.offset(),
            }]);
        }
        decision
    }

    /// Wraps a handler, so that its calls are recorded.
    pub fn wrap<H>(&self, handler: H) -> Recorded<H> {
        Recorded(self.clone(), handler)
    }

    /// Records how much of something the member has used. The `Bounded` checker compares the two.
    pub fn used(&self, what: Resource, used: u64, allowed: u64) {
        self.ledger.add([Entry::Used { member: self.member, what, used, allowed }]);
    }

    /// Records the member's ticks until it stops. Spawn it on the runtime of the member's handlers: a
    /// frozen process or a starved runtime then has no ticks, so that time does not count as a wait.
    pub async fn tick(self, control: Control) {
        while tokio::time::timeout(TICK, control.stopped()).await.is_err() {
            self.ledger.add(self.ticks(&control.status()));
        }
    }

    fn ticks(&self, status: &Status) -> Vec<Entry> {
        let are_outputs_full = status.output.as_ref().is_some_and(|output| output.is_full);
        if status.state != State::Running || !status.problems.is_empty() || are_outputs_full {
            return Vec::new();
        }
        // Queued outputs can keep later records from starting.
        let free = status
            .partitions
            .iter()
            .filter(|it| !it.paused && !it.waits_for_room && it.queued == 0);
        let ticks = free.filter_map(|it| {
            let (watermark, lag) = (it.watermark?, it.lag.filter(|&lag| lag > 0)?);
            Some(Entry::Tick {
                member: self.member,
                log: Log::new(it.partition.topic(), it.partition.partition()),
                unfinished: watermark..watermark + lag as i64,
                has_free_slot: status.busy_slots < status.concurrency,
                is_parking: it.parked_lanes > 0,
            })
        });
        ticks.collect()
    }

    fn start(&self, records: Vec<Record>) -> Call<'_> {
        let (member, call) = (self.member, self.calls.fetch_add(1, Ordering::Relaxed));
        let started = |r: &Record| Entry::Started { member, log: log(r), offset: r.offset(), call };
        self.ledger.add(records.iter().map(started));
        Call { recorder: self, call, finished: vec![false; records.len()], records }
    }
}

/// Records the end of a call when dropped, so also after a panic or an abort.
struct Call<'a> {
    recorder: &'a Recorder,
    call: u64,
    records: Vec<Record>,
    finished: Vec<bool>,
}

impl Call<'_> {
    fn end(mut self, result: Result<(), Failure>) -> Result<(), Failure> {
        let failed =
            |record| result.as_ref().is_err_and(|all| FailedRecords::find(all, record).is_some());
        let all_failed = result.is_err() && !self.records.iter().any(failed);
        let mut failed_lanes = HashSet::new();
        for (record, finished) in self.records.iter().zip(&mut self.finished) {
            let lane = lane(self.recorder.order, record.key()).map(|lane| (log(record), lane));
            *finished =
                !all_failed && !failed(record) && lane.is_none_or(|l| !failed_lanes.contains(&l));
            failed_lanes.extend(lane.filter(|_| !*finished));
        }
        result
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let (member, call) = (self.recorder.member, self.call);
        self.recorder.ledger.add(self.records.iter().zip(&self.finished).map(
            |(record, &finished)| Entry::Ended {
                member,
                log: log(record),
                offset: record.offset(),
                call,
                finished,
            },
        ));
    }
}

/// A handler whose calls are recorded.
pub struct Recorded<H>(Recorder, H);

impl<H: Handler> Handler for Recorded<H> {
    async fn handle(&self, record: Record) -> Result<(), Failure> {
        let call = self.0.start(vec![record.clone()]);
        call.end(self.1.handle(record).await)
    }
}

impl<H: BatchHandler> BatchHandler for Recorded<H> {
    async fn handle(&self, records: Vec<Record>) -> Result<(), Failure> {
        let call = self.0.start(records.clone());
        call.end(self.1.handle(records).await)
    }
}

fn log(record: &Record) -> Log {
    Log::new(record.topic(), record.partition())
}

fn logs(partitions: &[TopicPartition]) -> impl Iterator<Item = Log> {
    partitions.iter().map(|partition| Log::new(partition.topic(), partition.partition()))
}
