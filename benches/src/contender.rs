//! The contenders, and one run of one of them.

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use lowmark::{Builder, Consumer, Record};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};

use crate::meter::{Meter, Sample};
use crate::workload::Workload;
use crate::{baselines, sql};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    Lowmark,
    LowmarkWithoutMetrics,
    BareLoop,
    TaskPerRecord,
    Barrier,
    LowmarkSql,
    WithoutStore,
    WithoutStoreInTransaction,
}

impl Contender {
    pub(crate) fn runs(self, workload: Workload) -> bool {
        let writes =
            matches!(self, Self::LowmarkSql | Self::WithoutStore | Self::WithoutStoreInTransaction);
        writes == workload.engine().is_some()
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One contender's run in one round.
#[derive(Serialize, Deserialize)]
pub(crate) struct Heat {
    pub(crate) brokers: String,
    pub(crate) topic: String,
    pub(crate) group: String,
    pub(crate) workload: Workload,
    pub(crate) contender: Contender,
    /// The URL of the server that the workload writes to.
    pub(crate) server: Option<String>,
}

impl Heat {
    /// How many records it handles. A slow contender starts near the topic's end.
    pub(crate) fn records(&self) -> u64 {
        match (self.workload, self.contender) {
            (Workload::Noop, Contender::TaskPerRecord | Contender::Barrier) => 2_400_000,
            (Workload::Tail, Contender::BareLoop) => 800,
            (Workload::Tail, Contender::Barrier) => 20_000,
            (Workload::SqlPostgres | Workload::SqlMysql, _) => 32_000,
            (Workload::SqlPostgresBatch | Workload::SqlMysqlBatch, _) => 400_000,
            _ => self.workload.records(),
        }
    }

    pub(crate) fn run(&self) -> Result<Sample> {
        let meter = &*Box::leak(Box::new(Meter::new(self.workload, self.records())));
        let runtime = tokio::runtime::Runtime::new()?;
        match self.contender {
            Contender::Lowmark => {
                PrometheusBuilder::new().install_recorder()?;
                runtime.block_on(self.lowmark(meter))?;
            }
            Contender::LowmarkWithoutMetrics => runtime.block_on(self.lowmark(meter))?,
            Contender::BareLoop => baselines::bare_loop(self, meter)?,
            Contender::TaskPerRecord => {
                runtime.block_on(baselines::task_per_record(self, meter))?
            }
            Contender::LowmarkSql
            | Contender::WithoutStore
            | Contender::WithoutStoreInTransaction => {
                PrometheusBuilder::new().install_recorder()?;
                sql::run(self, meter, &runtime)?;
            }
            Contender::Barrier => runtime.block_on(baselines::barrier(self, meter))?,
        }
        meter.sample()
    }

    pub(crate) fn builder(&self, meter: &'static Meter) -> Builder {
        let builder = Consumer::builder(&self.brokers, &self.group);
        builder.topic(&self.topic).shutdown_on(meter.done.notified())
    }

    async fn lowmark(&self, meter: &'static Meter) -> Result<()> {
        let mut builder = self.builder(meter);
        if let Some(slots) = self.workload.slots() {
            builder = builder.concurrency(slots);
        }
        let handler = async move |record: Record| {
            meter.handle(record.payload()).await;
            Ok(())
        };
        Ok(builder.build()?.run(handler).await?)
    }
}
