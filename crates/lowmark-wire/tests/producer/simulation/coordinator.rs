//! The transaction coordinator's rules for one transactional id, with or without KIP-890.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use lowmark_core::TopicPartition;
use lowmark_wire::produce::ProducerId;

pub(super) const ID: i64 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Empty,
    Ongoing,
    /// Its markers are on their way.
    Prepared {
        commits: bool,
    },
    Complete {
        commits: bool,
    },
}

pub(super) struct Coordinator {
    has_kip_890: bool,
    pub(super) epoch: i16,
    pub(super) state: State,
    pub(super) partitions: BTreeSet<TopicPartition>,
}

impl Coordinator {
    pub(super) fn new(has_kip_890: bool) -> Self {
        Self { has_kip_890, epoch: 0, state: State::Empty, partitions: BTreeSet::new() }
    }

    fn producer(&self) -> ProducerId {
        ProducerId { id: ID, epoch: self.epoch, has_kip_890: self.has_kip_890 }
    }

    /// Aborts the open transaction under a new epoch, as its timeout does.
    pub(super) fn fence(&mut self) {
        if self.state == State::Ongoing {
            self.epoch += 1;
            self.state = State::Prepared { commits: false };
        }
    }

    pub(super) fn init(&mut self) -> Result<ProducerId, Code> {
        self.fence();
        if matches!(self.state, State::Prepared { .. }) {
            return Err(Code::ConcurrentTransactions);
        }
        self.epoch += 1;
        self.state = State::Empty;
        Ok(self.producer())
    }

    pub(super) fn add(
        &mut self,
        producer: ProducerId,
        partitions: &[TopicPartition],
    ) -> Result<(), Code> {
        if producer.epoch != self.epoch {
            return Err(Code::ProducerFenced);
        }
        if matches!(self.state, State::Prepared { .. }) {
            return Err(Code::ConcurrentTransactions);
        }
        self.state = State::Ongoing;
        self.partitions.extend(partitions.iter().cloned());
        Ok(())
    }

    pub(super) fn end(&mut self, producer: ProducerId, commits: bool) -> Result<ProducerId, Code> {
        let is_current = producer.epoch == self.epoch;
        let is_repeat =
            if self.has_kip_890 { producer.epoch + 1 == self.epoch } else { is_current };
        match self.state {
            _ if !is_current && !is_repeat => return Err(Code::ProducerFenced),
            State::Prepared { commits: chosen } if chosen == commits || !is_repeat => {
                return Err(Code::ConcurrentTransactions);
            }
            State::Complete { commits: chosen } if is_repeat && chosen == commits => {
                return Ok(self.producer());
            }
            State::Ongoing | State::Empty if !is_current => return Err(Code::ProducerFenced),
            State::Ongoing => {}
            State::Empty | State::Complete { .. } if self.has_kip_890 && is_current && !commits => {
            }
            _ => return Err(Code::InvalidTxnState),
        }
        self.epoch += i16::from(self.has_kip_890);
        self.state = State::Prepared { commits };
        Ok(self.producer())
    }
}
