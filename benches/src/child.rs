//! The child process of a contender that is built into this program.

use std::time::Instant;

use anyhow::{Result, bail};
use lowmark::Output;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

use crate::case::Setup;
use crate::contender::Contender;
use crate::meter::{Meter, RunConfig, Sample};
use crate::width::runs;
use crate::{baselines, busy_keys, lowmark_runs, sql};

/// What the child is to run. The parent passes it as JSON in `--child`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ChildSpec {
    pub(crate) contender: Contender,
    pub(crate) config: RunConfig,
    pub(crate) setup: Setup,
    /// The URL of the database server that the case writes to.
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
        let began = Instant::now();
        let mut sample = self.consume(meter, &runtime)?;
        sample.whole_run.get_or_insert(began.elapsed());
        Ok(sample)
    }

    fn consume(&self, meter: &'static Meter, runtime: &Runtime) -> Result<Sample> {
        use Contender::*;
        let builder = || lowmark_runs::builder_with(&self.setup.rules, meter);
        let copy = |output| lowmark_runs::copy(builder(), meter, output, self.setup.is_batched);
        match self.contender {
            Lowmark | LowmarkWithoutMetrics | LowmarkWithoutSubscriber => {
                return runtime.block_on(lowmark_runs::plain(builder(), meter));
            }
            LowmarkBatch => runtime.block_on(lowmark_runs::batches(builder(), meter))?,
            LowmarkHealthyKey => return runtime.block_on(busy_keys::healthy(meter)),
            LowmarkHotKey => return runtime.block_on(busy_keys::hot(meter)),
            LowmarkDeadKey => return runtime.block_on(busy_keys::dead(meter)),
            LowmarkRestarted => return runtime.block_on(lowmark_runs::restarted(meter)),
            LowmarkIdle => return runtime.block_on(lowmark_runs::idle(meter)),
            LowmarkExactlyOnce => runtime.block_on(copy(Output::exactly_once()))?,
            LowmarkAtLeastOnce => runtime.block_on(copy(Output::at_least_once()))?,
            LowmarkRouter => runtime.block_on(runs::routed(builder(), meter))?,
            LowmarkLatest => runtime.block_on(runs::latest(builder(), meter))?,
            LowmarkRetrying => runtime.block_on(runs::retrying(builder(), meter))?,
            LowmarkSkipping => runtime.block_on(runs::skipping(builder(), meter))?,
            LowmarkDeadLettering => runtime.block_on(runs::dead_lettering(builder(), meter))?,
            LowmarkRelay => runtime.block_on(runs::relay(meter))?,
            LowmarkPosting => runtime.block_on(runs::posting(builder(), meter))?,
            BareLoop => baselines::bare_loop(meter)?,
            TaskPerRecord => runtime.block_on(baselines::task_per_record(meter))?,
            SyncCommit => baselines::sync_commit(meter)?,
            RdkafkaProducer => baselines::producer_alone(meter, self.setup.writes_json)?,
            Barrier => runtime.block_on(baselines::barrier(meter))?,
            LowmarkSql | WithoutStore | WithoutStoreInTransaction => {
                return sql::run(self, meter, runtime);
            }
            Ruststream
            | ParallelConsumer
            | ParallelConsumerReactor
            | ParallelConsumerTransactional
            | ParallelConsumerTransactionalEager
            | KafkaStreams
            | KafkaClients
            | KafkaClientsPoll
            | FranzGo
            | Krafka => {
                bail!("{} is another program", self.contender)
            }
        }
        meter.sample()
    }
}
