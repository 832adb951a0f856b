//! Holds one request of a client, or its answer, in a [`Link`](crate::Link).

use crate::{Gate, until};

/// The requests of a transaction, in their order, with their API keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "they are Kafka's names")]
pub enum Request {
    InitProducerId = 22,
    AddPartitionsToTxn = 24,
    Produce = 0,
    AddOffsetsToTxn = 25,
    TxnOffsetCommit = 28,
    EndTxn = 26,
}

impl Request {
    /// Those of every transaction. Under KIP-890 the brokers add its partitions by themselves.
    pub fn of_transaction(has_kip_890: bool) -> Vec<Self> {
        use Request::*;
        let mut all = vec![AddPartitionsToTxn, Produce, AddOffsetsToTxn, TxnOffsetCommit, EndTxn];
        all.retain(|it| !has_kip_890 || !matches!(it, AddPartitionsToTxn | AddOffsetsToTxn));
        all
    }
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
    pub fn all(has_kip_890: bool) -> impl Iterator<Item = Self> {
        let requests = Request::of_transaction(has_kip_890).into_iter();
        requests.flat_map(|request| [Self::Before(request), Self::After(request)])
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
    /// If present, the client's connection is closed at the hold. It opens once the broker is done with the request.
    pub(crate) delivered: Option<Gate>,
}

/// A hold. Dropping it lets the bytes go on, also those of a client that has died meanwhile.
#[must_use]
pub struct Hold(pub(crate) PlannedHold);

impl Hold {
    /// Whether a connection has come to the step.
    pub fn is_reached(&self) -> bool {
        self.0.reached.is_open()
    }

    /// Lets a [late](crate::Traffic::hold_late) request go on, and waits until the broker is done with it.
    pub fn deliver(self) {
        self.0.released.open();
        until(|| self.0.delivered.as_ref().expect("it is late").is_open());
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.released.open();
    }
}
