//! What a consumer needs of a store. It is internal, and may change in any release.

use futures::future::BoxFuture;
use lowmark_core::{Commit, Lease, Marker, Query, Stored};

use crate::{Failure, TopicPartition};

/// A store's answer. A permanent or fatal failure stops the consumer; any other is waited out.
pub type Answer<'a, T> = BoxFuture<'a, Result<T, Failure>>;

/// Any store.
pub trait Store: Send + Sync + 'static {
    /// Makes the queries' store changes, takes new leases if it gives any, and returns what it then has.
    fn load<'a>(
        &'a self,
        group: &'a str,
        queries: &'a [Query],
    ) -> Answer<'a, Vec<(TopicPartition, Stored)>>;

    /// Saves the commits, except those whose leases have ended.
    fn save<'a>(&'a self, group: &'a str, commits: &'a [Commit], limit: usize) -> Answer<'a, ()>;
}

/// A store with leases and markers.
pub trait LeasedStore: Store {
    /// Why it cannot keep this group's offsets, if it cannot.
    fn check_group(&self, group: &str) -> Result<(), Failure>;

    /// Those of the leases that have ended.
    fn ended<'a>(&'a self, leases: &'a [Lease]) -> Answer<'a, Vec<Lease>>;

    /// Writes markers by themselves. It fails if a lease has ended, and may be repeated.
    fn mark<'a>(&'a self, group: &'a str, markers: &'a [Marker]) -> Answer<'a, ()>;
}
