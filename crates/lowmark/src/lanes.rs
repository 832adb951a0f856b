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
    /// The seed of the second hash, which only `latest_only` needs.
    secret: Option<RandomState>,
}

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
        Self { function: Arc::new(function), secret: None }
    }

    /// Says whether `latest_only` is set.
    pub(crate) fn under(self, latest_only: bool) -> Self {
        Self { secret: latest_only.then(RandomState::new), ..self }
    }

    /// Puts the slabs' records in their lanes. No lock may be held.
    pub(crate) fn apply(&self, slabs: &mut Vec<Arc<Slab>>) {
        let with_lanes = |slab: Arc<Slab>| {
            let lanes = Attempt::all(&slab).map(|it| self.call(it).unwrap_or(LaneKey::Failed));
            let lanes = lanes.collect();
            slab.with_lanes(lanes)
        };
        *slabs = slabs.drain(..).map(with_lanes).collect();
    }

    /// The failure of a record for which the function panicked. It is called again for the message.
    pub(crate) fn failure(&self, attempt: &Attempt) -> Option<Failure> {
        attempt.has_failed_lane().then(|| {
            let panic = self.call(attempt.clone()).err();
            Failure::lane_by_panicked(panic.unwrap_or(Box::new("only when the record was read")))
        })
    }

    fn call(&self, attempt: Attempt) -> std::thread::Result<LaneKey> {
        let record = Record::new(attempt);
        let lane =
            catch_unwind(AssertUnwindSafe(|| (self.function)(&record, self.secret.as_ref())));
        // A slab that has another reference must be copied to change its lanes.
        record.0.release();
        lane
    }
}
