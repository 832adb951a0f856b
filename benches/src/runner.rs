//! Runs one workload. In each round every case runs once, so that all of them meet the same noise.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use lowmark_testkit::{Admin, output_topic};
use rustix::process::Signal;
use rustix::time::ClockId;
use serde::Serialize;

use crate::broker::{BenchBroker, Listener};
use crate::case::BenchCase;
use crate::contender::Contender;
use crate::launch;
use crate::meter::{HandlerWork, RunConfig, Sample, clock};
use crate::proxy::Traffic;
use crate::topics::FilledTopics;
use crate::workload::Workload;

/// A case's samples, one for each round.
#[derive(Serialize)]
pub(crate) struct CaseResult {
    pub(crate) name: String,
    pub(crate) samples: Vec<Sample>,
    #[serde(skip)]
    pub(crate) case: BenchCase,
}

impl CaseResult {
    pub(crate) fn new(case: &BenchCase) -> Self {
        Self { name: case.name.clone(), samples: Vec::new(), case: case.clone() }
    }
}

pub(crate) struct WorkloadRunner<'a> {
    broker: &'a BenchBroker,
    admin: Admin,
    workload: Workload,
    topics: &'a mut FilledTopics,
}

impl<'a> WorkloadRunner<'a> {
    pub(crate) fn new(
        broker: &'a BenchBroker,
        topics: &'a mut FilledTopics,
        workload: Workload,
    ) -> Self {
        Self { broker, admin: Admin::new(&broker.address), workload, topics }
    }

    pub(crate) fn run(mut self, cases: &[BenchCase], rounds: u32) -> Result<Vec<CaseResult>> {
        let workload = self.workload;
        let mut rows = Vec::from_iter(cases.iter().map(CaseResult::new));
        for case in cases {
            self.prepare(case)?;
        }
        for round in 1..=rounds {
            for (case, row) in cases.iter().zip(&mut rows) {
                let sample = self.run_once(case).context(format!("{workload}: {}", case.name))?;
                eprintln!(
                    "{workload} {round}/{rounds}: {}, {:.0} records/s",
                    case.name, sample.rate
                );
                row.samples.push(sample);
            }
        }
        Ok(rows)
    }

    /// Fills the case's topic if it is new, and warms the broker up with one run that is not
    /// measured.
    fn prepare(&mut self, case: &BenchCase) -> Result<()> {
        if self.topics.fill(case.topic_spec)? {
            self.run_once(case)?;
        }
        Ok(())
    }

    fn run_once(&mut self, case: &BenchCase) -> Result<Sample> {
        let Self { broker, admin, workload, topics } = self;
        let topic = topics.get(case.topic_spec).expect("it is prepared");
        let has_busy_keys = matches!(workload, Workload::DeadKey | Workload::HotKey);
        let records = if has_busy_keys { case.topic_spec.other_records() } else { case.records };
        let (from, to) = workload.window(&BenchCase { records, ..case.clone() });
        let (brokers, properties) = broker.settings(case.listener).context("no such listener")?;
        let config = RunConfig {
            brokers,
            properties,
            topic: topic.name.clone(),
            group: format!("{}-{:08x}", topic.name, fastrand::u32(..)),
            work: workload.work(),
            slots: workload.slots(),
            threads: case.threads,
            memory_budget: case.memory_budget,
            records,
            from,
            to,
        };
        let (is_live, per_partition) = (
            config.work == HandlerWork::MeasureLatency,
            (case.records / case.topic_spec.filled) as i64,
        );
        let start = match is_live {
            true => topic.ends[0],
            false if case.stops_early || case.records == case.topic_spec.records => 0,
            false => topic.ends[0] - per_partition,
        };
        let partitions = case.topic_spec.partitions as i32;
        admin.commit_all(&config.group, &config.topic, partitions, start)?;

        let outputs = case.outputs().map(|_| output_topic(&config.group));
        outputs.iter().try_for_each(|name| admin.create_topic(name, partitions, &[]))?;

        let run = |contender: Contender| -> Result<Sample> {
            let mut command = launch::command(contender, &case.setup, &config)?;
            let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
            if is_live {
                case.topic_spec.feed(admin, &config.topic, config.records)?;
            }
            let output = launch::wait_within(child, launch::RUN_LIMIT)?;
            let is_killed = output.status.signal() == Some(Signal::KILL.as_raw());
            let is_planned = is_killed && contender == Contender::LowmarkDeadKey;
            ensure!(output.status.success() || is_planned, "it failed ({})", output.status);
            serde_json::from_slice(&output.stdout).context("it printed no sample")
        };
        let began = clock(ClockId::Monotonic);
        let mut sample = run(case.contender)?;
        // A consumer that stops early also finishes the records that are running then.
        let has_drained = case.stops_early && sample.handled > config.records;
        ensure!(
            sample.handled == config.records || has_drained,
            "it handled {} records",
            sample.handled
        );
        if let Some(name) = &outputs {
            // The offsets also count the transactions' markers.
            let offsets = (0..partitions).map(|it| admin.log_end(name, it)).sum::<Result<i64>>()?;
            admin.delete_topic(name)?;
            ensure!(Some(offsets as u64) >= case.outputs(), "it wrote only {offsets} outputs");
        }
        if case.contender == Contender::RdkafkaProducer {
            return Ok(sample);
        }
        if let Some(whole_run) = sample.whole_run.filter(|_| case.is_timed_whole) {
            sample.rate = sample.handled as f64 / whole_run.as_secs_f64();
        }
        sample.memory_bound_mebibytes = case.memory_bound_mebibytes();
        if case.contender == Contender::LowmarkDeadKey {
            let restart = Instant::now();
            let restarted = run(Contender::LowmarkRestarted)?;
            let replayed = (sample.handled + restarted.handled).checked_sub(case.records);
            sample.replayed = Some(replayed.context("it lost records")?);
            sample.catch_up_rate = Some(restarted.handled as f64 / restart.elapsed().as_secs_f64());
            let peaks = sample.peak_mebibytes.into_iter().chain(restarted.peak_mebibytes);
            sample.peak_mebibytes = peaks.reduce(f64::max);
        }
        if has_busy_keys {
            let whole = [began, clock(ClockId::Monotonic)];
            sample.received_bytes = broker.proxy().map(|proxy| proxy.take(whole).received_bytes);
            // The others end with records of the busy key unfinished.
            if case.contender != Contender::LowmarkDeadKey {
                return Ok(sample);
            }
        } else if let Some(proxy) = broker.proxy().filter(|_| case.listener == Listener::Counted) {
            let traffic = proxy.take(sample.window);
            add_traffic(&mut sample, traffic, case.topic_spec.value_bytes);
        }
        topic.ends.iter_mut().filter(|_| is_live).for_each(|end| *end += per_partition);
        let commits = admin.committed(&config.group, &config.topic, partitions)?;
        if case.stops_early {
            let committed: i64 = commits.iter().flatten().sum();
            ensure!(
                (1..=sample.handled as i64).contains(&committed),
                "it committed {committed} records, and handled {}",
                sample.handled
            );
            return Ok(sample);
        }
        let is_at_end = commits.iter().zip(&topic.ends).all(|(&commit, &end)| commit == Some(end));
        ensure!(is_at_end, "it committed {commits:?}, and not the log's end");
        Ok(sample)
    }
}

/// Adds the figures that follow from the traffic in a sample's timed part.
fn add_traffic(sample: &mut Sample, traffic: Traffic, value_bytes: usize) {
    let seconds = (sample.window[1] - sample.window[0]).as_secs_f64();
    let received = traffic.received_bytes as f64 / seconds;
    let handled = sample.rate * value_bytes as f64;
    sample.fetches_per_second = Some(traffic.fetch_requests as f64 / seconds);
    sample.received_bytes_per_second = Some(received);
    sample.received_per_handled = (handled > 0.0).then(|| received / handled);
}
