//! The seeks that have not begun. A seek to an offset first looks its logs up, so that one outside a log
//! is refused before any partition changes. The seeks behind it wait, and so keep their order.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::messages::{Action, SeekError, SeekTo};
use crate::marks::{Mark, mark};
use crate::{LogBounds, TopicPartition};

const RETRY_DELAY: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct SeekChecks {
    waiting: VecDeque<Waiting>,
    /// The number of the last lookup.
    serial: u64,
}

struct Waiting {
    sought: Vec<Sought>,
    to: SeekTo,
    lookup: Lookup,
    deadline: Instant,
}

enum Lookup {
    DueAt(Instant),
    Asked,
    Found(BTreeMap<TopicPartition, LogBounds>),
}

/// One partition of a seek.
pub(super) struct Sought {
    pub(super) request: u64,
    pub(super) partition: TopicPartition,
    /// A check refuses all of a seek's partitions or none.
    pub(super) refusal: Option<SeekError>,
}

/// How far the check of the oldest seek has come.
#[must_use]
pub(super) enum Checked {
    Ask(Action),
    Done { to: SeekTo, sought: Vec<Sought> },
}

impl SeekChecks {
    pub(super) fn add(&mut self, requests: Vec<(u64, TopicPartition)>, to: SeekTo, now: Instant) {
        let sought = |(request, partition)| Sought { request, partition, refusal: None };
        let sought = requests.into_iter().map(sought).collect();
        self.waiting.push_back(Waiting {
            sought,
            to,
            lookup: Lookup::DueAt(now),
            deadline: now + TIMEOUT,
        });
    }

    pub(super) fn contains(&self, partition: &TopicPartition) -> bool {
        self.waiting.iter().flat_map(|seek| &seek.sought).any(|it| it.partition == *partition)
    }

    pub(super) fn found(
        &mut self,
        serial: u64,
        logs: BTreeMap<TopicPartition, LogBounds>,
        now: Instant,
    ) {
        let asked = self.waiting.front_mut().filter(|it| matches!(it.lookup, Lookup::Asked));
        if let Some(seek) = asked.filter(|_| serial == self.serial) {
            let has_all = seek.sought.iter().all(|it| logs.contains_key(&it.partition));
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

    #[must_use]
    pub(super) fn poll(&mut self, now: Instant) -> Option<Checked> {
        let seek = self.waiting.front_mut()?;
        if let SeekTo::Offset(offset) = seek.to
            && !seek.sought.is_empty()
        {
            match &seek.lookup {
                Lookup::Found(logs) => {
                    for sought in &mut seek.sought {
                        sought.refusal = SeekError::outside(logs[&sought.partition], offset);
                    }
                }
                _ if seek.deadline <= now => {
                    seek.sought.iter_mut().for_each(|it| it.refusal = Some(SeekError::LogNotFound));
                }
                Lookup::DueAt(at) if *at <= now => {
                    seek.lookup = Lookup::Asked;
                    self.serial += 1;
                    let partitions = seek.sought.iter().map(|it| it.partition.clone()).collect();
                    return Some(Checked::Ask(Action::FindBounds(self.serial, partitions)));
                }
                Lookup::DueAt(_) | Lookup::Asked => return None,
            }
        }
        let Waiting { mut sought, to, .. } = self.waiting.pop_front()?;
        if sought.iter().any(|it| it.refusal.is_some()) {
            mark(Mark::SeekRefused);
            sought
                .iter_mut()
                .for_each(|it| _ = it.refusal.get_or_insert(SeekError::OtherPartition));
        }
        Some(Checked::Done { to, sought })
    }

    pub(super) fn verify(&self) {
        let mut behind = self.waiting.iter().skip(1);
        assert!(behind.all(|it| matches!(it.lookup, Lookup::DueAt(_))), "a seek has overtaken one");
    }
}
