//! The contenders, and one run of one of them.

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use lowmark::{Consumer, Record};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};

use crate::baselines;
use crate::meter::{Meter, Sample};
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    Lowmark,
    LowmarkWithoutMetrics,
    BareLoop,
    TaskPerRecord,
    Barrier,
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
}

impl Heat {
    /// How many records it handles. A slow contender starts near the topic's end.
    pub(crate) fn records(&self) -> u64 {
        match (self.workload, self.contender) {
            (Workload::Noop, Contender::TaskPerRecord | Contender::Barrier) => 2_400_000,
            (Workload::Tail, Contender::BareLoop) => 800,
            (Workload::Tail, Contender::Barrier) => 20_000,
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
            Contender::Barrier => runtime.block_on(baselines::barrier(self, meter))?,
        }
        meter.sample()
    }

    async fn lowmark(&self, meter: &'static Meter) -> Result<()> {
        let mut builder = Consumer::builder(&self.brokers, &self.group)
            .topic(&self.topic)
            .shutdown_on(meter.done.notified());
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
