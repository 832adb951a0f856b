//! One strategy's trial: run it, kill it halfway, run it again.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::audit::{Life, Row, audit};
use super::child::{Brief, Line};
use super::cluster::Cluster;
use super::strategies::Strategy;
use super::view::Progress;
use super::{orders, sql};

/// How long a child may go without finishing an order.
const PATIENCE: Duration = Duration::from_secs(45);

pub(super) async fn run(cluster: &Cluster, strategy: Strategy, shows: bool) -> Result<Row> {
    let orders = orders::generate(strategy.orders());
    let mut progress = Progress::new(strategy, &orders, shows);
    progress.say("writing orders");
    cluster.write(strategy, &orders).await?;
    let temporary = || tempfile::Builder::new().prefix("lowmark-demo-").tempdir();
    let temporary = (strategy == Strategy::LowmarkSql).then(temporary).transpose()?;
    let folder = temporary.as_ref().map(|folder| folder.path().to_owned());
    let (access, name) = (cluster.access.clone(), cluster.name(strategy));
    let brief = Brief { strategy, access, name, folder };
    let mut killed = live(&brief, Some(orders.len() / 2), &mut progress).await?;
    let mut restarted = live(&brief, None, &mut progress).await?;
    if let Some(folder) = &brief.folder {
        // What it handled in a transaction that the kill rolled back has left no trace.
        (killed.finished, restarted.finished) = (Vec::new(), sql::ledger(folder).await?);
    }
    progress.end();
    Ok(audit(strategy, &orders, &[killed, restarted]))
}

/// Runs a child to its end, or until it has finished `kill_after` orders.
async fn live(
    brief: &Brief,
    kill_after: Option<usize>,
    progress: &mut Progress<'_>,
) -> Result<Life> {
    let mut child = Command::new(std::env::current_exe()?)
        .arg("demo-child")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        // Ctrl-C then reaches only the parent, which ends the child and cleans up.
        .process_group(0)
        .kill_on_drop(true)
        .spawn()?;
    let mut leash = child.stdin.take().expect("it is piped");
    leash.write_all((serde_json::to_string(brief)? + "\n").as_bytes()).await?;
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();

    let mut life = Life::default();
    let (mut began, mut last) = (Instant::now(), Instant::now());
    let mut killed = false;
    while let Some(line) = tokio::time::timeout_at((last + PATIENCE).into(), lines.next_line())
        .await
        .with_context(|| format!("{} finished no order for {PATIENCE:?}", brief.strategy))??
    {
        match serde_json::from_str(&line)? {
            Line::Began => {
                began = Instant::now();
                progress
                    .say(kill_after.map_or("killed with SIGKILL, and restarted", |_| "running"));
            }
            Line::Watermarks(watermarks) => progress.set_watermarks(&watermarks),
            Line::Finished(id) => {
                life.finished.push(id);
                progress.finish(id);
                last = Instant::now();
                life.time = last - began;
            }
        }
        if !killed && Some(life.finished.len()) == kill_after {
            child.start_kill()?;
            killed = true;
        }
    }
    let status = child.wait().await?;
    ensure!(killed || status.success(), "the {} consumer failed ({status})", brief.strategy);
    Ok(life)
}
