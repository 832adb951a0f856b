//! The properties of the producer that writes outputs.

use std::ffi::CString;
use std::time::Duration;

use lowmark_core::ClientError as Error;

use crate::config::{
    BROKER_LISTS, ConsumerConfig, NO_TRANSACTIONS, PRODUCER_PINS, Pinned, Properties,
};
use crate::ffi::{Role, c_string};

/// After a crash, the next owner and `read_committed` readers wait up to this long for the open
/// transaction. Handlers run outside the transactions, so it need not allow for them.
const TRANSACTION_TIMEOUT_MS: u64 = 10_000;
/// The default of the broker's `socket.request.max.bytes`, less a margin. The broker answers a larger
/// request only by closing the connection.
const LARGEST_RECORD: usize = 100_000_000;

const BUDGET_LIMITS_QUEUE: &str = "the memory budget limits the queued outputs";
const OUTPUT_PINS: &[Pinned] = &[
    Pinned {
        names: &["enable.idempotence"],
        values: &["true", "t", "1"],
        reason: "a retry could change the order of a lane's outputs",
    },
    Pinned {
        names: &["queue.buffering.max.messages"],
        values: &["0"],
        reason: BUDGET_LIMITS_QUEUE,
    },
    Pinned {
        names: &["queue.buffering.max.kbytes"],
        values: &["2147483647"],
        reason: BUDGET_LIMITS_QUEUE,
    },
];

const TRANSACTION_PINS: &[Pinned] = &[Pinned {
    names: BROKER_LISTS,
    values: &[],
    reason: "a transaction commits the group's offsets, so it must be on the consumer's cluster",
}];

/// The checked properties of an [`OutputProducer`](super::OutputProducer).
#[derive(Clone, Debug)]
pub struct OutputConfig {
    pub(super) properties: Properties,
    pub(super) group: CString,
    pub(super) instance_id: Option<CString>,
}

impl OutputConfig {
    /// Starts from the consumer's brokers and credentials. With a `transactional_id`, which the user's
    /// properties may replace, it uses transactions. It uses no network.
    pub fn new(
        consumer: &ConsumerConfig,
        user: &Properties,
        transactional_id: Option<&str>,
    ) -> Result<Self, Error> {
        let mut all = consumer.for_producer();
        // A write has all its records at once, so it waits only as long as it takes to queue a batch.
        all.set("linger.ms", 3)
            .set("compression.type", "lz4")
            .set("message.max.bytes", LARGEST_RECORD);
        let mut user = user.clone();
        if let Some(id) = transactional_id {
            user.pin(TRANSACTION_PINS)?;
            // librdkafka then derives it, and the messages' timeout, from the transaction's.
            all.remove("socket.timeout.ms");
            all.set("transactional.id", id).set("transaction.timeout.ms", TRANSACTION_TIMEOUT_MS);
        } else {
            user.pin(NO_TRANSACTIONS)?;
            all.set("message.timeout.ms", 30_000);
        }
        all.extend(user.iter());
        all.pin(PRODUCER_PINS)?;
        all.pin(OUTPUT_PINS)?;
        all.validate(Role::Producer)?;
        let name = |property| consumer.0.get(property).map(|it| c_string(it, property)).transpose();
        let (group, instance_id) =
            (name("group.id")?.unwrap_or_default(), name("group.instance.id")?);
        Ok(Self { properties: all, group, instance_id })
    }

    /// The transactional id, if it uses transactions.
    pub fn transactional_id(&self) -> Option<&str> {
        self.properties.get("transactional.id")
    }

    pub(super) fn transaction_timeout(&self) -> Duration {
        let set =
            self.properties.get("transaction.timeout.ms").and_then(|ms| ms.trim().parse().ok());
        Duration::from_millis(set.unwrap_or(TRANSACTION_TIMEOUT_MS))
    }
}
