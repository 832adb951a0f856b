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

use crate::{Entry, Ledger, Log};

const PERIOD: Duration = Duration::from_millis(25);

/// A committed offset, and its checkpoint's spans and lane entries.
pub(crate) type ObservedCommit = (i64, Vec<Range<i64>>, Vec<(u64, i64)>);

pub(crate) struct Observer {
    poller: Arc<CommitPoller>,
    _stop: mpsc::Sender<()>,
}

struct CommitPoller {
    /// The lock keeps the ledger's commits in the order they were read.
    client: Mutex<BaseConsumer>,
    ledger: Ledger,
    seen: Mutex<BTreeMap<TopicPartition, Option<ObservedCommit>>>,
}

impl Observer {
    pub(crate) fn start(client: BaseConsumer, ledger: Ledger) -> Self {
        let poller =
            Arc::new(CommitPoller { client: client.into(), ledger, seen: Mutex::default() });
        let (stop, stopped) = mpsc::channel();
        let shared = poller.clone();
        thread::spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                shared.poll();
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
        self.poller.poll();
    }

    pub(crate) fn seen(&self, topic: &str, partition: i32) -> Option<ObservedCommit> {
        self.poller.seen.lock()[&TopicPartition::new(topic, partition)].clone()
    }
}

impl CommitPoller {
    fn poll(&self) {
        let client = self.client.lock();
        let mut list = TopicPartitionList::new();
        self.seen.lock().keys().for_each(|p| _ = list.add_partition(p.topic(), p.partition()));
        if list.count() == 0 {
            return;
        }
        let Ok(commits) = client.committed_offsets(list, Duration::from_secs(1)) else { return };
        for commit in commits.elements().iter().filter(|commit| commit.error().is_ok()) {
            let now = commit.offset().to_raw().filter(|&offset| offset >= 0).map(|offset| {
                let checkpoint = Checkpoint::decode(commit.metadata().as_bytes());
                let (spans, lanes) =
                    checkpoint.map(|it| (it.finished, it.lanes)).unwrap_or_default();
                let lanes = lanes.iter().map(|lane| (lane.hash, lane.from)).collect();
                (offset, spans.iter().map(|span| span.start..span.end).collect(), lanes)
            });
            let mut seen = self.seen.lock();
            let before =
                seen.insert(TopicPartition::new(commit.topic(), commit.partition()), now.clone());
            if let Some((offset, finished, lanes)) = now.clone().filter(|_| before != Some(now)) {
                let log = Log::new(commit.topic(), commit.partition());
                self.ledger.add([Entry::Committed { log, offset, finished, lanes }]);
            }
        }
    }
}
