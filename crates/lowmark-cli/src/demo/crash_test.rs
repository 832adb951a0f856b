//! The parent's test of one strategy: it runs a child, kills it halfway, restarts it, and audits
//! what both finished.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::audit::{AuditResult, ChildRun, audit};
use super::cluster::DemoCluster;
use super::messages::{ChildConfig, ChildEvent};
use super::strategy::Strategy;
use super::view::ProgressDisplay;
use super::{orders, sql};

/// How long a child may go without finishing an order.
const STALL_TIMEOUT: Duration = Duration::from_secs(45);
/// A child that finishes no order for this long beside a dead key has stopped, and is killed.
const BLOCKED_AFTER: Duration = Duration::from_secs(4);

pub(super) async fn run(
    cluster: &DemoCluster,
    strategy: Strategy,
    dead_key: bool,
    is_visible: bool,
) -> Result<AuditResult> {
    let orders = orders::generate(strategy.orders() / if dead_key { 2 } else { 1 }, dead_key);
    let others = orders.iter().filter(|order| !order.has_dead_key()).count();
    let mut progress = ProgressDisplay::new(strategy, &orders, is_visible);
    progress.set_phase("writing orders");
    cluster.write(strategy, &orders).await?;
    let temporary = || tempfile::Builder::new().prefix("lowmark-demo-").tempdir();
    let temporary = (strategy == Strategy::LowmarkSql).then(temporary).transpose()?;
    let folder = temporary.as_ref().map(|folder| folder.path().to_owned());
    let (access, name) = (cluster.access.clone(), cluster.name(strategy));
    let mut config = ChildConfig { strategy, access, name, folder, fails: dead_key };
    let kill_after = if dead_key { others } else { orders.len() / 2 };
    let mut killed = run_child_process(&config, Some(kill_after), &mut progress).await?;
    let percent = (1000.0 * killed.finished.len() as f64 / others as f64).floor() / 10.0;
    config.fails = false;
    let mut restarted = run_child_process(&config, None, &mut progress).await?;
    if let Some(folder) = &config.folder {
        // The table is this strategy's ledger. The children's own reports include orders whose
        // transaction the kill rolled back.
        (killed.finished, restarted.finished) = (Vec::new(), sql::ledger(folder).await?);
    }
    progress.end();
    let others_finished_percent = dead_key.then_some(percent);
    Ok(AuditResult { others_finished_percent, ..audit(strategy, &orders, &[killed, restarted]) })
}

/// Runs a child to its end, or until it has finished `kill_after` orders.
async fn run_child_process(
    config: &ChildConfig,
    kill_after: Option<usize>,
    progress: &mut ProgressDisplay<'_>,
) -> Result<ChildRun> {
    let mut child = Command::new(std::env::current_exe()?)
        .arg("demo-child")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        // In its own process group the child does not get Ctrl-C. The parent does, and it ends the
        // child and cleans up.
        .process_group(0)
        .kill_on_drop(true)
        .spawn()?;
    let mut stdin = child.stdin.take().expect("it is piped");
    stdin.write_all((serde_json::to_string(config)? + "\n").as_bytes()).await?;
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();

    let mut run = ChildRun::default();
    let (mut began, mut last) = (Instant::now(), Instant::now());
    let (mut killed, mut timeout) = (false, STALL_TIMEOUT);
    loop {
        let line = match tokio::time::timeout_at((last + timeout).into(), lines.next_line()).await {
            Err(_) if timeout == BLOCKED_AFTER => {
                child.start_kill()?;
                (killed, timeout) = (true, STALL_TIMEOUT);
                continue;
            }
            Err(_) => bail!("{} finished no order for {STALL_TIMEOUT:?}", config.strategy),
            Ok(line) => line?,
        };
        let Some(line) = line else { break };
        match serde_json::from_str(&line)? {
            ChildEvent::Started => {
                (began, last) = (Instant::now(), Instant::now());
                timeout = if config.fails { BLOCKED_AFTER } else { STALL_TIMEOUT };
                progress.set_phase(
                    kill_after.map_or("killed with SIGKILL, and restarted", |_| "running"),
                );
            }
            ChildEvent::Watermarks(watermarks) => progress.set_watermarks(&watermarks),
            ChildEvent::Finished(id) => {
                run.finished.push(id);
                progress.finish(id);
                last = Instant::now();
                run.time = last - began;
            }
        }
        if !killed && Some(run.finished.len()) == kill_after {
            child.start_kill()?;
            killed = true;
        }
    }
    let status = child.wait().await?;
    ensure!(killed || status.success(), "the {} consumer failed ({status})", config.strategy);
    Ok(run)
}
