//! The child process of a contender that is built into this program.

use anyhow::{Context, Result, bail};
use lowmark::Output;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};

use crate::contender::Contender;
use crate::meter::{Meter, RunConfig, Sample};
use crate::rule::Rule;
use crate::workload::Workload;
use crate::{baselines, busy_keys, lowmark_runs, sql};

/// What the child is to run. The parent passes it as JSON in `--child`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ChildSpec {
    pub(crate) contender: Contender,
    pub(crate) workload: Workload,
    pub(crate) config: RunConfig,
    pub(crate) rules: Vec<Rule>,
    /// The URL of the database server that the workload writes to.
    pub(crate) server: Option<String>,
}

impl ChildSpec {
    pub(crate) fn run(&self) -> Result<Sample> {
        use Contender::*;
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        if let Some(threads) = self.config.threads {
            runtime.worker_threads(threads);
        }
        let (meter, runtime) = (Meter::new(self.config.clone()), runtime.enable_all().build()?);
        if self.contender != LowmarkWithoutMetrics {
            PrometheusBuilder::new().install_recorder()?;
        }
        if self.contender != LowmarkWithoutSubscriber {
            // It is the README's, but the standard output is for the sample.
            tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        }
        match self.contender {
            Lowmark | LowmarkWithoutMetrics | LowmarkWithoutSubscriber => {
                return runtime.block_on(lowmark_runs::plain(meter, &self.rules));
            }
            LowmarkBatch => runtime.block_on(lowmark_runs::batches(meter))?,
            LowmarkHealthyKey => return runtime.block_on(busy_keys::healthy(meter)),
            LowmarkHotKey => return runtime.block_on(busy_keys::hot(meter)),
            LowmarkDeadKey => return runtime.block_on(busy_keys::dead(meter)),
            LowmarkRestarted => return runtime.block_on(lowmark_runs::restarted(meter)),
            LowmarkIdle => return runtime.block_on(lowmark_runs::idle(meter)),
            LowmarkExactlyOnce => {
                runtime.block_on(lowmark_runs::copy(meter, Output::exactly_once()))?
            }
            LowmarkAtLeastOnce => {
                runtime.block_on(lowmark_runs::copy(meter, Output::at_least_once()))?
            }
            BareLoop => baselines::bare_loop(meter)?,
            TaskPerRecord => runtime.block_on(baselines::task_per_record(meter))?,
            SyncCommit => baselines::sync_commit(meter)?,
            Barrier => runtime.block_on(baselines::barrier(meter))?,
            LowmarkSql | WithoutStore | WithoutStoreInTransaction => {
                let server = self.server.as_deref().context("the run has no database server")?;
                sql::run(self.contender, self.workload, server, meter, &runtime)?
            }
            Ruststream
            | ParallelConsumer
            | ParallelConsumerReactor
            | ParallelConsumerTransactional
            | ParallelConsumerTransactionalEager
            | KafkaStreams
            | KafkaClients
            | KafkaClientsPoll
            | FranzGo => {
                bail!("{} is another program", self.contender)
            }
        }
        meter.sample()
    }
}
