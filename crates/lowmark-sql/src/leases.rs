//! Takes, checks and saves under the leases of a consumer's partitions.

use std::collections::{BTreeMap, BTreeSet};

use futures::{FutureExt, TryFutureExt};
use lowmark::__transactional::{
    Answer, Checkpoint, Commit, Lease, LeasedStore, Marker, Position, Query, SavedCheckpoint, Span,
    Store, Stored, StoredProgress, TopicId,
};
use lowmark::{Failure, TopicPartition};

use crate::Error;
use crate::dialect::Dialect;
use crate::pool::StorePool;
use crate::statements;

/// The width of the group's column on MySQL.
const LONGEST_GROUP: usize = 255;

pub(crate) fn check_group(group: &str) -> Result<(), Error> {
    if group.len() > LONGEST_GROUP { Err(Error::GroupTooLong(group.len())) } else { Ok(()) }
}

impl<DB: Dialect> StorePool<DB> {
    /// Refuses a server on which the leases would fence nothing.
    pub(crate) async fn check_server(&self) -> Result<(), Error> {
        let rows = self.read(DB::DESCRIBE_SERVER.to_owned()).await?;
        let text = |column| rows.first().map_or(Ok(None), |row| DB::string(row, column));
        DB::check_server(&text(0)?.unwrap_or_default(), text(1)?.as_deref())
            .map_err(Error::UnsupportedServer)
    }

    /// The lease and the progress of each partition that a [`statements::read`] finds.
    pub(crate) async fn read_progress(
        &self,
        sql: String,
    ) -> Result<BTreeMap<TopicPartition, (Lease, StoredProgress)>, Error> {
        let (mut partitions, mut markers) = (Vec::new(), BTreeMap::<i64, Vec<Span>>::new());
        for row in self.read(sql).await? {
            let Some(last) = DB::integer(&row, 3)? else {
                partitions.push(row);
                continue;
            };
            let (start, epoch) = (number::<DB, _>(&row, 1)?, number::<DB, _>(&row, 2)?);
            let marker = Span { start, end: last.saturating_add(1), epoch };
            markers.entry(number::<DB, _>(&row, 0)?).or_default().push(marker);
        }
        let mut progress = BTreeMap::new();
        for row in &partitions {
            let topic = DB::string(row, 4)?.unwrap_or_default();
            let partition = TopicPartition::new(topic, number::<DB, _>(row, 5)?);
            let position =
                Position { offset: number::<DB, _>(row, 1)?, epoch: number::<DB, _>(row, 2)? };
            let lease =
                Lease { id: number::<DB, _>(row, 0)?, generation: number::<DB, _>(row, 7)? };
            let topic_id = DB::string(row, 6)?.map(|hex| u128::from_str_radix(&hex, 16));
            let damaged = |_| Error::Damaged(format!("the topic_id of {partition}"));
            let topic_id = topic_id.transpose().map_err(damaged)?.map(TopicId);
            let markers = markers.remove(&lease.id).unwrap_or_default();
            let saved = saved_checkpoint::<DB>(row, &partition)?;
            let stored =
                StoredProgress { saved, ..StoredProgress::new(position, topic_id, markers) };
            progress.insert(partition, (lease, stored));
        }
        Ok(progress)
    }

    async fn claim(
        &self,
        group: &str,
        queries: &[Query],
    ) -> Result<Vec<(TopicPartition, Stored)>, Error> {
        self.check_server().await?;
        self.open_tables().await?;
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

/// A checkpoint that cannot be read is an error, because it may be the only record of what was
/// applied.
fn saved_checkpoint<DB: Dialect>(
    row: &DB::Row,
    partition: &TopicPartition,
) -> Result<SavedCheckpoint, Error> {
    let (serial, end) = (number::<DB, _>(row, 8)?, number::<DB, _>(row, 9)?);
    let decoded = DB::string(row, 10)?.map(|text| Checkpoint::decode(text.as_bytes()));
    let damaged = |why| Error::Damaged(format!("the checkpoint of {partition} ({why})"));
    let checkpoint = decoded.transpose().map_err(damaged)?.map(|it| it.below(end));
    Ok(SavedCheckpoint { serial, checkpoint })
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
