//! Lanes that the user's function gives.

use std::hash::{BuildHasher, RandomState};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use lowmark_core::{Attempt, LaneKey, Slab, hash_key};

use crate::{Failure, Record};

/// The function that was given to [`lane_by`](crate::Builder::lane_by).
#[derive(Clone)]
pub(crate) struct LaneBy {
    function: Arc<Function>,
    secret: RandomState,
}

/// It gets the seed for the second hash, if that is needed.
type Function = dyn Fn(&Record, Option<&RandomState>) -> LaneKey + Send + Sync;

impl LaneBy {
    pub(crate) fn new<K: AsRef<[u8]>>(
        lane: impl Fn(&Record) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let function = move |record: &Record, secret: Option<&RandomState>| {
            let Some(key) = lane(record) else { return LaneKey::Own };
            let secret_hash = secret.map_or(0, |secret| secret.hash_one(key.as_ref()));
            LaneKey::Shared { hash: hash_key(key.as_ref()), secret_hash }
        };
        Self { function: Arc::new(function), secret: RandomState::new() }
    }

    /// Puts a slab's records in their lanes. No lock may be held.
    pub(crate) fn apply(&self, slab: Arc<Slab>, latest_only: bool) -> Arc<Slab> {
        let secret = latest_only.then_some(&self.secret);
        slab.with_lanes(|attempt| self.call(attempt, secret).unwrap_or(LaneKey::Failed))
    }

    /// The failure of a record for which the function panicked. It is called again for the message.
    pub(crate) fn failure(&self, attempt: &Attempt) -> Option<Failure> {
        attempt.has_failed_lane().then(|| {
            let panic = self.call(attempt.clone(), None).err();
            Failure::lane_by_panicked(panic.unwrap_or(Box::new("only when the record was read")))
        })
    }

    fn call(&self, attempt: Attempt, secret: Option<&RandomState>) -> std::thread::Result<LaneKey> {
        let record = Record::new(attempt);
        let lane = catch_unwind(AssertUnwindSafe(|| (self.function)(&record, secret)));
        // A slab that has another reference must be copied to change its lanes.
        record.0.release();
        lane
    }
}
