//! Lanes that the user's function gives.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use lowmark_core::{Attempt, LaneKey, Slab, hash_key};

use crate::{Failure, Record};

/// The function that was given to [`lane_by`](crate::Builder::lane_by).
#[derive(Clone)]
pub(crate) struct LaneBy(Arc<dyn Fn(&Record) -> LaneKey + Send + Sync>);

impl LaneBy {
    pub(crate) fn new<K: AsRef<[u8]>>(
        lane: impl Fn(&Record) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |record| {
            lane(record).map_or(LaneKey::Own, |key| LaneKey::Hash(hash_key(key.as_ref())))
        }))
    }

    /// Puts a slab's records in their lanes. No lock may be held.
    pub(crate) fn apply(&self, slab: Arc<Slab>) -> Arc<Slab> {
        slab.with_lanes(|attempt| self.call(attempt).unwrap_or(LaneKey::Failed))
    }

    /// The failure of a record for which the function panicked. It is called again for the message.
    pub(crate) fn failure(&self, attempt: &Attempt) -> Option<Failure> {
        attempt.has_failed_lane().then(|| {
            let panic = self.call(attempt.clone()).err();
            Failure::lane_by_panicked(panic.unwrap_or(Box::new("only when the record was read")))
        })
    }

    fn call(&self, attempt: Attempt) -> std::thread::Result<LaneKey> {
        catch_unwind(AssertUnwindSafe(|| self.0(&Record(attempt))))
    }
}
