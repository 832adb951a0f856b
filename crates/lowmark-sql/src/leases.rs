//! Takes, checks and saves under the leases of a consumer's partitions.

use std::collections::{BTreeMap, BTreeSet};

use futures::{FutureExt, TryFutureExt};
use lowmark::__transactional::{
    Answer, Commit, Lease, LeasedStore, Marker, Position, Query, Span, Store, Stored,
    StoredProgress, TopicId,
};
use lowmark::{Failure, TopicPartition};

use crate::dialect::Dialect;
use crate::pool::StorePool;
use crate::{Error, statements};

/// The width of the group's column on MySQL.
const LONGEST_GROUP: usize = 255;

pub(crate) fn check_group(group: &str) -> Result<(), Error> {
    if group.len() > LONGEST_GROUP { Err(Error::GroupTooLong(group.len())) } else { Ok(()) }
}

impl<DB: Dialect> StorePool<DB> {
    /// Returns the schema's version, which is 0 without tables. A version that is newer than this
    /// release knows is an error.
    pub(crate) async fn version(&self) -> Result<usize, Error> {
        let version = match self.read(statements::VERSION.to_owned()).await {
            Err(Error::NotMigrated) => None,
            rows => rows?.first().map(|row| DB::integer(row, 0)).transpose()?.flatten(),
        };
        let version = version.unwrap_or(0);
        let known = usize::try_from(version).ok().filter(|&known| known <= DB::MIGRATIONS.len());
        known.ok_or(Error::NewerSchema(version))
    }

    pub(crate) async fn check_schema(&self) -> Result<(), Error> {
        if self.version().await? < DB::MIGRATIONS.len() { Err(Error::NotMigrated) } else { Ok(()) }
    }

    /// The lease and the progress of each partition that a [`statements::read`] finds.
    pub(crate) async fn read_progress(
        &self,
        sql: String,
    ) -> Result<BTreeMap<TopicPartition, (Lease, StoredProgress)>, Error> {
        let mut found = BTreeMap::new();
        for row in &self.read(sql).await? {
            let topic = DB::string(row, 1)?.unwrap_or_default();
            let partition = TopicPartition::new(topic, number::<DB, _>(row, 2)?);
            let position =
                Position { offset: number::<DB, _>(row, 4)?, epoch: number::<DB, _>(row, 5)? };
            let lease =
                Lease { id: number::<DB, _>(row, 0)?, generation: number::<DB, _>(row, 9)? };
            let saved = (lease, position, DB::string(row, 3)?, Vec::new());
            let (.., markers) = found.entry(partition).or_insert(saved);
            if let Some(start) = DB::integer(row, 6)? {
                let end = number::<DB, i64>(row, 7)?.saturating_add(1);
                markers.push(Span { start, end, epoch: number::<DB, _>(row, 8)? });
            }
        }
        let mut progress = BTreeMap::new();
        for (partition, (lease, position, topic_id, markers)) in found {
            let topic_id = topic_id.map(|hex| u128::from_str_radix(&hex, 16).map(TopicId));
            let damaged = |_| Error::Damaged(format!("the topic_id of {partition}"));
            let saved =
                StoredProgress::new(position, topic_id.transpose().map_err(damaged)?, markers);
            progress.insert(partition, (lease, saved));
        }
        Ok(progress)
    }

    async fn claim(
        &self,
        group: &str,
        queries: &[Query],
    ) -> Result<Vec<(TopicPartition, Stored)>, Error> {
        self.check_schema().await?;
        let mut claims = Vec::from_iter(queries.iter().map(|q| (q, statements::random_id())));
        claims.sort_by_key(|(query, _)| &query.partition);
        self.write(statements::claim::<DB>(group, &claims)).await?;

        let partitions = Vec::from_iter(claims.iter().map(|(query, _)| &query.partition));
        let topics = partitions.chunk_by(|a, b| a.topic() == b.topic());
        let sql = topics.map(|topic| statements::read::<DB>(group, Some(topic))).collect();
        let mut progress = self.read_progress(sql).await?;
        let mut stored = Vec::new();
        for (query, generation) in claims {
            let Some((partition, (lease, saved))) = progress.remove_entry(&query.partition) else {
                continue;
            };
            // Another generation means a competing claim, or a read from an old snapshot or a
            // replica. Starting from such a read would run finished records again.
            if lease.generation != generation {
                return Err(Error::Contested(partition));
            }
            stored.push((partition, Stored::Leased(lease, saved)));
        }
        Ok(stored)
    }
}

fn number<DB: Dialect, N: TryFrom<i64>>(row: &DB::Row, column: usize) -> Result<N, Error> {
    let value = DB::integer(row, column)?;
    value.and_then(|n| n.try_into().ok()).ok_or_else(|| Error::Damaged(format!("{value:?}")))
}

fn boxed_call<'a, T>(call: impl Future<Output = Result<T, Error>> + Send + 'a) -> Answer<'a, T> {
    call.map_err(Error::into_failure).boxed()
}

impl<DB: Dialect> Store for StorePool<DB> {
    fn load<'a>(
        &'a self,
        group: &'a str,
        queries: &'a [Query],
    ) -> Answer<'a, Vec<(TopicPartition, Stored)>> {
        boxed_call(self.claim(group, queries))
    }

    fn save<'a>(&'a self, group: &'a str, commits: &'a [Commit], _: usize) -> Answer<'a, ()> {
        boxed_call(self.write(statements::save::<DB>(group, commits)))
    }
}

impl<DB: Dialect> LeasedStore for StorePool<DB> {
    fn check_group(&self, group: &str) -> Result<(), Failure> {
        check_group(group).map_err(Error::into_failure)
    }

    fn ended<'a>(&'a self, leases: &'a [Lease]) -> Answer<'a, Vec<Lease>> {
        boxed_call(async move {
            let rows = self.read(statements::current_generations(leases)).await?;
            let held: BTreeSet<i64> =
                rows.iter().map(|row| number::<DB, _>(row, 0)).collect::<Result<_, _>>()?;
            Ok(leases.iter().filter(|lease| !held.contains(&lease.generation)).copied().collect())
        })
    }

    fn mark<'a>(&'a self, group: &'a str, markers: &'a [Marker]) -> Answer<'a, ()> {
        boxed_call(self.write(statements::mark::<DB>(group, markers)))
    }
}
