//! The seeks that have not begun. A seek to an offset first looks its logs up, so that one outside a log
//! is refused before any partition changes. The seeks behind it wait, and so keep their order.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{SeekError, SeekTo};
use crate::{LogBounds, TopicPartition};

const RETRY_DELAY: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(30);

/// The partitions of one seek, each with the number of its request.
pub(super) type Sought = Vec<(u64, TopicPartition)>;

#[derive(Default)]
pub(super) struct SeekChecks {
    waiting: VecDeque<Waiting>,
    /// The number of the last lookup.
    serial: u64,
}

struct Waiting {
    sought: Sought,
    to: SeekTo,
    lookup: Lookup,
    deadline: Instant,
}

enum Lookup {
    DueAt(Instant),
    Asked,
    Found(BTreeMap<TopicPartition, LogBounds>),
}

/// What the oldest seek needs.
#[must_use]
pub(super) enum SeekStep {
    LookUp(u64, Vec<TopicPartition>),
    Begin(Sought, SeekTo),
    Refuse(Vec<(u64, TopicPartition, SeekError)>),
}

impl SeekChecks {
    pub(super) fn add(&mut self, sought: Sought, to: SeekTo, now: Instant) {
        let (lookup, deadline) = (Lookup::DueAt(now), now + TIMEOUT);
        self.waiting.push_back(Waiting { sought, to, lookup, deadline });
    }

    pub(super) fn contains(&self, partition: &TopicPartition) -> bool {
        self.waiting.iter().flat_map(|seek| &seek.sought).any(|(_, sought)| sought == partition)
    }

    pub(super) fn found(
        &mut self,
        serial: u64,
        logs: BTreeMap<TopicPartition, LogBounds>,
        now: Instant,
    ) {
        let asked = self.waiting.front_mut().filter(|it| matches!(it.lookup, Lookup::Asked));
        if let Some(seek) = asked.filter(|_| serial == self.serial) {
            let has_all = seek.sought.iter().all(|(_, partition)| logs.contains_key(partition));
            seek.lookup =
                if has_all { Lookup::Found(logs) } else { Lookup::DueAt(now + RETRY_DELAY) };
        }
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        let seek = self.waiting.front()?;
        Some(if let Lookup::DueAt(at) = seek.lookup {
            at.min(seek.deadline)
        } else {
            seek.deadline
        })
    }

    pub(super) fn poll(&mut self, now: Instant) -> Option<SeekStep> {
        let seek = self.waiting.front_mut()?;
        let error_of = |partition: &TopicPartition| match (seek.to, &seek.lookup) {
            (SeekTo::Offset(offset), Lookup::Found(logs)) => {
                let LogBounds { start, end } = logs[partition];
                (offset < start || end < offset).then_some(SeekError::OutsideLog(start, end))
            }
            (SeekTo::Offset(_), _) => Some(SeekError::LogNotFound),
            _ => None,
        };
        let errors = Vec::from_iter(seek.sought.iter().map(|(_, partition)| error_of(partition)));
        if errors.contains(&Some(SeekError::LogNotFound)) && now < seek.deadline {
            if !matches!(seek.lookup, Lookup::DueAt(at) if at <= now) {
                return None;
            }
            (seek.lookup, self.serial) = (Lookup::Asked, self.serial + 1);
            let partitions = seek.sought.iter().map(|(_, partition)| partition.clone());
            return Some(SeekStep::LookUp(self.serial, partitions.collect()));
        }
        let Waiting { sought, to, .. } = self.waiting.pop_front()?;
        if errors.iter().all(Option::is_none) {
            return Some(SeekStep::Begin(sought, to));
        }
        let refuse = |((request, partition), error): (_, Option<_>)| {
            (request, partition, error.unwrap_or(SeekError::OtherPartition))
        };
        Some(SeekStep::Refuse(sought.into_iter().zip(errors).map(refuse).collect()))
    }
}
