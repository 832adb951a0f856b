//! The demo's records.

use serde::{Deserialize, Serialize};

pub(super) const PARTITIONS: usize = 4;
const CUSTOMERS: usize = 5_000;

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
}

/// Returns the same orders at every call. A shorter list is a prefix of a longer one.
pub(super) fn generate(count: usize) -> Vec<CustomerOrder> {
    let mut random = fastrand::Rng::with_seed(7);
    let order = |id| {
        let millis = if random.u32(..100) == 0 { 500 } else { 5 };
        CustomerOrder { id, customer: random.usize(..CUSTOMERS), millis }
    };
    (0..count).map(order).collect()
}
