//! `lowmark top`: a live view.

mod state;
#[cfg(test)]
mod tests;
mod view;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;
use futures::future::OptionFuture;
use lowmark_lag::{Error, Monitor, Report, TopicPartition};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::state::TopState;
use crate::options::{ConnectionArgs, MonitorArgs, period};
use crate::records::print::{VALUE_BYTES, describe};
use crate::records::{from_commit, log_reader, readable};
use crate::text::{printable, wants_colour};

/// Watch groups live, the worst first.
#[derive(Args)]
#[command(after_help = "\
Keys: up and down or j and k choose, Enter shows a group's partitions and then the record that holds
one of them, Esc goes back, q quits.

Examples:
  lowmark top --bootstrap-server localhost:9092
  lowmark top --bootstrap-server localhost:9092 --group-filter 'billing-.*' --interval 10s")]
pub(crate) struct TopArgs {
    /// The time between looks.
    #[arg(long, value_name = "TIME", value_parser = period, default_value = "2s")]
    interval: Duration,
    #[command(flatten)]
    monitoring: MonitorArgs,
}

pub(crate) async fn run(options: TopArgs) -> Result<()> {
    ensure!(
        io::stdout().is_terminal(),
        "`lowmark top` needs a terminal; `lowmark lag` prints a report"
    );
    let monitor = options.monitoring.monitor()?.build();
    // The first poll comes before the full-screen mode, so that its error stays on the terminal.
    let first = monitor.poll().await?;
    if let Some(name) = first.missing_groups.first() {
        bail!("Consumer group '{name}' does not exist.");
    }
    let mut state = TopState::new(&options.monitoring.brokers()?, wants_colour());
    state.update(Ok(first));
    let mut terminal = ratatui::try_init()?;
    let result = show(
        &mut terminal,
        state,
        spawn_poller(monitor, options.interval),
        &options.monitoring.connection,
    )
    .await;
    ratatui::restore();
    result
}

async fn show(
    terminal: &mut DefaultTerminal,
    mut state: TopState,
    mut polls: mpsc::Receiver<Result<Report, Error>>,
    connection: &ConnectionArgs,
) -> Result<()> {
    let (mut terminate, mut hangup) =
        (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let (sender, mut events) = mpsc::channel(16);
    std::thread::spawn(move || while sender.blocking_send(event::read()).is_ok() {});
    let mut reading = None;
    loop {
        let wanted =
            state.record.as_ref().filter(|it| it.text.is_none()).map(|it| it.place.clone());
        if wanted.as_ref() != reading.as_ref().map(|(place, _)| place) {
            reading = wanted.map(|place| (place.clone(), Box::pin(read_record(connection, place))));
        }
        terminal.draw(|frame| view::draw(frame, &mut state))?;
        tokio::select! {
            Some(event) = events.recv() => {
                if let Event::Key(key) = event? && state.press(key).is_break() {
                    return Ok(());
                }
            }
            Some(poll) = polls.recv() => state.update(poll.map_err(|error| error.to_string())),
            Some(text) = OptionFuture::from(reading.as_mut().map(|(_, text)| text)) => {
                state.record.iter_mut().for_each(|record| record.text = Some(text.clone()));
            }
            _ = terminate.recv() => return Ok(()),
            _ = hangup.recv() => return Ok(()),
            // Redrawing every second keeps the age of the data current while a poll hangs.
            () = tokio::time::sleep(Duration::from_secs(1)) => {}
        }
    }
}

async fn read_record(
    connection: &ConnectionArgs,
    (partition, commit): (TopicPartition, i64),
) -> String {
    let read = connection.with_admin(move |admin, config| {
        let log = readable(admin, config, std::slice::from_ref(&partition))?
            .remove(&partition)
            .unwrap_or_default();
        let range = (partition.clone(), from_commit(&log, commit));
        let record = log_reader(config)?.first_records([range])?.pop();
        Ok(record.map_or(format!("No record holds {partition}."), |it| describe(&it, VALUE_BYTES)))
    });
    read.await.unwrap_or_else(|error| printable(&format!("{error:#}")))
}

fn spawn_poller(monitor: Monitor, interval: Duration) -> mpsc::Receiver<Result<Report, Error>> {
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(interval).await;
            if sender.send(monitor.poll().await).await.is_err() {
                return;
            }
        }
    });
    receiver
}
