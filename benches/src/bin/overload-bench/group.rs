//! A consumer group in this process.

use std::time::Duration;

use anyhow::Result;
use lowmark::{Builder, Consumer, Control, Error, Failure, Record};
use tokio::task::JoinSet;

use crate::{PARTITIONS, TOPIC};

pub(crate) struct Group {
    controls: Vec<Control>,
    runs: JoinSet<Result<(), Error>>,
}

impl Group {
    /// Starts members with 1,000 slots each, and returns when all have their partitions and begin at once.
    pub(crate) async fn start<F>(
        brokers: &str,
        members: usize,
        change: impl Fn(Builder) -> Builder,
        handler: impl Fn(Record) -> F + Clone + Send + Sync + 'static,
    ) -> Result<Self>
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let (name, mut group) = (
            format!("group-{}", fastrand::u64(..)),
            Self { controls: Vec::new(), runs: JoinSet::new() },
        );
        for _ in 0..members {
            let builder = Consumer::builder(brokers, &name).topic(TOPIC).concurrency(1000);
            let consumer = change(builder.drain_timeout(Duration::ZERO)).build()?;
            consumer.control().pause();
            group.controls.push(consumer.control());
            let handler = handler.clone();
            group.runs.spawn(consumer.run(async move |record: Record| handler(record).await));
        }
        let has_records = |control: &Control| {
            let partitions = control.status().partitions;
            partitions.iter().filter(|it| it.buffered > 0).count() * members == PARTITIONS as usize
        };
        while !group.controls.iter().all(has_records) {
            group.runs.try_join_next().transpose()?.transpose()?;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(group)
    }

    pub(crate) fn resume(&self) {
        self.controls.iter().for_each(Control::resume);
    }

    pub(crate) async fn stop(self) -> Result<()> {
        self.controls.iter().for_each(Control::shutdown);
        Ok(self.runs.join_all().await.into_iter().collect::<Result<(), _>>()?)
    }
}
