//! What one ownership has been given, and how far it has got with each record.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use lowmark_core::{Order, TopicId};

use crate::simulation::broker::{Log, Record};
use crate::simulation::keys::Keys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Waiting(Option<Instant>),
    Running,
    /// Its lane goes on. With outputs, it counts as finished only once those are written.
    Finished,
}

#[derive(Debug)]
pub(super) struct Delivered {
    pub(super) record: Record,
    pub(super) state: State,
    pub(super) failures: u32,
    /// Those of them that it was blamed for.
    pub(super) own_failures: u32,
    /// Whether its output was refused, which holds up its lane.
    pub(super) is_refused: bool,
    pub(super) has_started: bool,
    /// Whether the first fetch brought it. A second one passes the records of the lanes that it does not serve.
    pub(super) is_first_fetched: bool,
    /// Whether an operator has decided about it, which may end a back-off.
    pub(super) is_resolved: bool,
    /// The ids that finish with it, under `latest_only`.
    pub(super) supersedes: Vec<usize>,
}

pub(super) struct Ownership {
    pub(super) topic_id: TopicId,
    pub(super) order: Order,
    pub(super) keys: Keys,
    pub(super) latest_only: bool,
    /// Each lane's starts, if it has a rate limit.
    pub(super) starts: BTreeMap<u64, Vec<Instant>>,
    /// Whether it began with a seek to the log's start.
    pub(super) is_sought: bool,
    /// By offset. After a rewrite, an offset can have two.
    pub(super) delivered: Vec<Delivered>,
    /// The ids that the commit which it started from had recorded as finished.
    pub(super) recorded: Vec<usize>,
    /// What it was restored from reaches no further than this.
    pub(super) restored_below: i64,
    /// The offsets that have come to stand for other records since its lookup.
    pub(super) replaced: Vec<Range<i64>>,
    /// Those of them that it had read or restored by then. Until it notices, it takes them for the old ones.
    pub(super) misled: Vec<Range<i64>>,
    /// Whether it has reported that compaction took records from it.
    pub(super) has_reported_loss: bool,
    /// Whether it has noticed a rewrite.
    pub(super) is_reset: bool,
    pub(super) revoked: bool,
    pub(super) ended: bool,
}

impl Ownership {
    pub(super) fn find(&self, id: usize) -> usize {
        self.delivered.iter().rposition(|d| d.record.id == id).expect("it was delivered")
    }

    pub(super) fn has_run(&self, id: usize) -> bool {
        self.delivered.iter().any(|it| it.record.id == id && it.state == State::Finished)
    }

    pub(super) fn lane(&self, record: &Record) -> Option<u64> {
        match self.order {
            Order::Partition => Some(0),
            Order::Key => self.keys.lane(record),
            _ => None,
        }
    }

    pub(super) fn is_misled(&self, record: &Record) -> bool {
        self.misled.iter().any(|offsets| offsets.contains(&record.offset))
    }

    /// Whether its own output, or that of an earlier record of its lane, has been refused.
    pub(super) fn is_behind_refusal(&self, record: &Record) -> bool {
        let is_ahead = |it: &Record| {
            it.id == record.id || it.offset < record.offset && self.is_one_lane(it, record)
        };
        self.delivered.iter().any(|it| it.is_refused && is_ahead(&it.record))
    }

    /// The last record that has superseded this one.
    pub(super) fn successor(&self, record: &Record) -> Option<&Record> {
        self.delivered.iter().rfind(|it| it.supersedes.contains(&record.id)).map(|it| &it.record)
    }

    /// Whether a later record can stand for an earlier one. It is not enough that their keys have one hash.
    pub(super) fn supersedes(&self, later: &Record, earlier: &Record) -> bool {
        let is_one_key = self.keys.lane_key(later) == self.keys.lane_key(earlier);
        self.latest_only
            && self.is_one_lane(later, earlier)
            && (is_one_key || self.order == Order::Partition)
    }

    pub(super) fn is_one_lane(&self, a: &Record, b: &Record) -> bool {
        self.lane(a).is_some() && self.lane(a) == self.lane(b)
    }
}

impl Delivered {
    /// Whether it may have been parked, and then removed from the log before it was read again.
    pub(super) fn may_be_gone(&self, log: &Log) -> bool {
        !self.has_started && !log.contains(&self.record)
    }

    pub(super) fn state_is_due(&self, now: Instant) -> bool {
        matches!(self.state, State::Waiting(until) if until.is_none_or(|until| until <= now))
    }
}
