//! Puts commits into an [`OffsetStore`], with `{offset}.{leader epoch}.{checkpoint}` as metadata.

use futures::FutureExt;
use lowmark_core::{Commit, NO_EPOCH, Position, Query, Stored, StoredCommit};

use super::backend::{Answer, Store};
use crate::{Failure, OffsetStore, StoredOffset, TopicPartition};

pub(crate) struct Plain<S>(pub(crate) S);

impl<S: OffsetStore> Store for Plain<S> {
    fn load<'a>(
        &'a self,
        group: &'a str,
        queries: &'a [Query],
    ) -> Answer<'a, Vec<(TopicPartition, Stored)>> {
        async move {
            let partitions = Vec::from_iter(queries.iter().map(|query| query.partition.clone()));
            self.0.load(group, &partitions).await?.into_iter().map(read).collect()
        }
        .boxed()
    }

    fn save<'a>(&'a self, group: &'a str, commits: &'a [Commit], limit: usize) -> Answer<'a, ()> {
        let write = move |Commit { partition, epoch, checkpoint, .. }: &Commit| {
            let (offset, text) = (checkpoint.offset, checkpoint.encode(limit).text);
            StoredOffset::new(partition.clone(), offset, format!("{offset}.{epoch}.{text}"))
        };
        async move { self.0.save(group, &Vec::from_iter(commits.iter().map(write))).await }.boxed()
    }
}

fn read(stored: StoredOffset) -> Result<(TopicPartition, Stored), Failure> {
    let StoredOffset { partition, offset, metadata } = stored;
    if offset < 0 {
        return Err(Failure::fatal(format!("it has the negative offset {offset} for {partition}")));
    }
    let (epoch, checkpoint) = match Vec::from_iter(metadata.splitn(3, '.'))[..] {
        [saved_with, epoch, checkpoint] => {
            (epoch.parse().ok().filter(|_| saved_with.parse() == Ok(offset)), checkpoint)
        }
        _ => (None, &*metadata),
    };
    let position = Position { offset, epoch: epoch.unwrap_or(NO_EPOCH).max(NO_EPOCH) };
    Ok((partition, Stored::Commit(StoredCommit { position, metadata: checkpoint.into() })))
}
