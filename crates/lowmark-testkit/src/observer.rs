//! Watches a group's commits from outside, throughout a scenario.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use lowmark::TopicPartition;
use lowmark_core::Checkpoint;
use parking_lot::Mutex;
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{BaseConsumer, Consumer};

use crate::{Admin, Entry, Ledger, Log, until};

const PERIOD: Duration = Duration::from_millis(25);
/// The time for an answer, where the broker may be down, and where a test waits for it.
const QUICK_TIMEOUT: Duration = Duration::from_secs(1);
const PATIENT_TIMEOUT: Duration = Duration::from_secs(20);

/// A committed offset, and its checkpoint's spans and lane entries.
pub(crate) type ObservedCommit = (i64, Vec<Range<i64>>, Vec<(u64, i64)>);

pub(crate) struct Observer {
    poller: Arc<CommitPoller>,
    _stop: mpsc::Sender<()>,
}

struct CommitPoller {
    admin: Admin,
    group: String,
    /// It is made for the first topic, because it makes a new broker create its offsets topic. The
    /// lock keeps the ledger's commits in the order they were read.
    client: Mutex<Option<BaseConsumer>>,
    ledger: Ledger,
    seen: Mutex<BTreeMap<TopicPartition, Option<ObservedCommit>>>,
}

impl Observer {
    pub(crate) fn start(admin: Admin, group: String, ledger: Ledger) -> Self {
        let (client, seen) = Default::default();
        let poller = Arc::new(CommitPoller { admin, group, client, ledger, seen });
        let (stop, stopped) = mpsc::channel();
        let shared = poller.clone();
        thread::spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                shared.poll(QUICK_TIMEOUT);
            }
        });
        Self { poller, _stop: stop }
    }

    pub(crate) fn add(&self, topic: &str, partitions: i32) {
        let mut seen = self.poller.seen.lock();
        (0..partitions)
            .for_each(|number| _ = seen.entry(TopicPartition::new(topic, number)).or_default());
    }

    /// Asks the broker now. If it does not answer, the commits seen earlier are kept.
    pub(crate) fn poll(&self) {
        self.poller.poll(QUICK_TIMEOUT);
    }

    /// Asks the broker until it answers for this partition, so that the commit is never an old one.
    #[track_caller]
    pub(crate) fn current(&self, topic: &str, partition: i32) -> Option<ObservedCommit> {
        let wanted = TopicPartition::new(topic, partition);
        until(|| self.poller.poll(PATIENT_TIMEOUT).contains(&wanted));
        self.seen(topic, partition)
    }

    pub(crate) fn seen(&self, topic: &str, partition: i32) -> Option<ObservedCommit> {
        self.poller.seen.lock()[&TopicPartition::new(topic, partition)].clone()
    }
}

impl CommitPoller {
    /// Returns the partitions for which the broker has answered.
    fn poll(&self, timeout: Duration) -> Vec<TopicPartition> {
        let mut client = self.client.lock();
        let mut list = TopicPartitionList::new();
        self.seen.lock().keys().for_each(|p| _ = list.add_partition(p.topic(), p.partition()));
        if list.count() == 0 {
            return Vec::new();
        }
        // It asks for stable offsets, as `read_committed` does. Without that, a new coordinator can
        // answer from before the last commits, until its high watermark has caught up.
        let client = client.get_or_insert_with(|| self.admin.consumer(&self.group).unwrap());
        let Ok(commits) = client.committed_offsets(list, timeout) else { return Vec::new() };
        let mut answered = Vec::new();
        for commit in commits.elements().iter().filter(|commit| commit.error().is_ok()) {
            let partition = TopicPartition::new(commit.topic(), commit.partition());
            answered.push(partition.clone());
            let now = commit.offset().to_raw().filter(|&offset| offset >= 0).map(|offset| {
                let checkpoint = Checkpoint::decode(commit.metadata().as_bytes());
                let (spans, lanes) =
                    checkpoint.map(|it| (it.finished, it.lanes)).unwrap_or_default();
                let lanes = lanes.iter().map(|lane| (lane.hash, lane.from)).collect();
                (offset, spans.iter().map(|span| span.start..span.end).collect(), lanes)
            });
            let mut seen = self.seen.lock();
            let before = seen.insert(partition, now.clone());
            if let Some((offset, finished, lanes)) = now.clone().filter(|_| before != Some(now)) {
                let log = Log::new(commit.topic(), commit.partition());
                self.ledger.add([Entry::Committed { log, offset, finished, lanes }]);
            }
        }
        answered
    }
}
