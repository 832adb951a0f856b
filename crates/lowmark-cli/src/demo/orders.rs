//! The demo's records.

use serde::{Deserialize, Serialize};

pub(super) const PARTITIONS: usize = 4;
const CUSTOMERS: usize = 5_000;
/// The customer whose orders fail under `--dead-key`.
const DEAD_CUSTOMER: usize = CUSTOMERS;

/// A record's value. Its key is the customer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct CustomerOrder {
    /// The index of this order among all orders.
    pub(super) id: usize,
    pub(super) customer: usize,
    /// How long it takes to handle.
    pub(super) millis: u64,
}

impl CustomerOrder {
    pub(super) fn partition(&self) -> usize {
        self.customer % PARTITIONS
    }

    pub(super) fn has_dead_key(&self) -> bool {
        self.customer == DEAD_CUSTOMER
    }
}

/// Returns the same orders at every call. A shorter list is a prefix of a longer one.
pub(super) fn generate(count: usize, dead_key: bool) -> Vec<CustomerOrder> {
    let mut random = fastrand::Rng::with_seed(7);
    let order = |id| {
        // One customer's orders run one at a time, so these take no time once they are mended.
        if dead_key && random.u32(..10) < 3 {
            return CustomerOrder { id, customer: DEAD_CUSTOMER, millis: 0 };
        }
        let millis = if random.u32(..100) == 0 { 500 } else { 5 };
        CustomerOrder { id, customer: random.usize(..CUSTOMERS), millis }
    };
    (0..count).map(order).collect()
}
