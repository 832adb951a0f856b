//! Holds one request of a client, or its answer, in a [`Link`](crate::Link).

use crate::Gate;

/// The requests of a transaction, in their order, with their API keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "they are Kafka's names")]
pub enum Request {
    AddPartitionsToTxn = 24,
    Produce = 0,
    AddOffsetsToTxn = 25,
    TxnOffsetCommit = 28,
    EndTxn = 26,
}

/// Where a connection is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// The broker does not get this request, or any later one.
    Before(Request),
    /// The broker gets it, and the client gets no answer.
    After(Request),
}

impl Step {
    /// Every step of a transaction.
    pub fn all() -> impl Iterator<Item = Self> {
        use Request::*;
        let requests = [AddPartitionsToTxn, Produce, AddOffsetsToTxn, TxnOffsetCommit, EndTxn];
        requests.into_iter().flat_map(|request| [Self::Before(request), Self::After(request)])
    }

    pub(crate) fn api_key(self) -> i16 {
        let (Self::Before(request) | Self::After(request)) = self;
        request as i16
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct PlannedHold {
    pub(crate) reached: Gate,
    pub(crate) released: Gate,
}

/// A hold. Dropping it lets the bytes go on, also those of a client that has died meanwhile.
#[must_use]
pub struct Hold(pub(crate) PlannedHold);

impl Hold {
    /// Whether a connection has come to the step.
    pub fn is_reached(&self) -> bool {
        self.0.reached.is_open()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.released.open();
    }
}
