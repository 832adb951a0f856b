//! The contenders, and how each is started in a process of its own.

use std::fmt;
use std::process::Command;

use anyhow::{Result, bail};
use clap::ValueEnum;
use lowmark_testkit::Engine;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};

use crate::meter::{Heat, Meter, Sample};
use crate::workload::Workload;
use crate::{baselines, ours, peers, sql};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    Lowmark,
    LowmarkWithoutMetrics,
    LowmarkStuck,
    /// The process that follows a killed one.
    #[value(skip)]
    LowmarkRestarted,
    LowmarkIdle,
    BareLoop,
    TaskPerRecord,
    SyncCommit,
    Barrier,
    Ruststream,
    ParallelConsumer,
    ParallelConsumerReactor,
    KafkaClients,
    LowmarkSql,
    WithoutStore,
    WithoutStoreInTransaction,
}

impl Contender {
    pub(crate) fn is_on_jvm(self) -> bool {
        matches!(self, Self::ParallelConsumer | Self::ParallelConsumerReactor | Self::KafkaClients)
    }

    /// The command that runs a heat, and prints its sample.
    pub(crate) fn command(self, workload: Workload, heat: &Heat) -> Result<Command> {
        if self.is_on_jvm() {
            return peers::jvm(self, heat);
        }
        if self == Self::Ruststream {
            return peers::ruststream(heat);
        }
        let server = workload.engine().map(Engine::shared_url);
        let turn = Turn { contender: self, workload, heat: heat.clone(), server };
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--turn", &serde_json::to_string(&turn)?]);
        Ok(command)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A heat of a contender that is part of this program.
#[derive(Serialize, Deserialize)]
pub(crate) struct Turn {
    pub(crate) contender: Contender,
    pub(crate) workload: Workload,
    heat: Heat,
    /// The URL of the server that the workload writes to.
    pub(crate) server: Option<String>,
}

impl Turn {
    pub(crate) fn run(&self) -> Result<Sample> {
        use Contender::*;
        let (meter, runtime) = (Meter::new(self.heat.clone()), tokio::runtime::Runtime::new()?);
        if self.contender != LowmarkWithoutMetrics {
            PrometheusBuilder::new().install_recorder()?;
        }
        match self.contender {
            Lowmark | LowmarkWithoutMetrics => runtime.block_on(ours::plain(meter))?,
            LowmarkStuck => runtime.block_on(ours::stuck(meter))?,
            LowmarkRestarted => return runtime.block_on(ours::restarted(meter)),
            LowmarkIdle => return runtime.block_on(ours::idle(meter)),
            BareLoop => baselines::bare_loop(meter)?,
            TaskPerRecord => runtime.block_on(baselines::task_per_record(meter))?,
            SyncCommit => baselines::sync_commit(meter)?,
            Barrier => runtime.block_on(baselines::barrier(meter))?,
            LowmarkSql | WithoutStore | WithoutStoreInTransaction => {
                sql::run(self, meter, &runtime)?
            }
            Ruststream | ParallelConsumer | ParallelConsumerReactor | KafkaClients => {
                bail!("{} is another program", self.contender)
            }
        }
        meter.sample()
    }
}
