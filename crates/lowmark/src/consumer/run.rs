//! The `run` future: it starts the workers and the driver, and waits for their end.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use lowmark_core::Event;
use lowmark_kafka::Connector;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::Consumer;
use super::panics::stop_on_panic;
use crate::dead_letter::{DeadLetterWriter, DeadLetters};
use crate::driver::{self, DriverSetup};
use crate::output::OutputWriter;
use crate::shared::Notification;
use crate::store::GivenUp;
use crate::worker::{Settler, Work, WorkerPool};
use crate::{Error, ErrorKind, oauth};

impl Consumer {
    pub(crate) async fn run_work(self, work: impl Work) -> Result<(), Error> {
        let Self { member, settings, mut callbacks, clients, store, mut notifications, mut guard } =
            self;
        let runtime =
            Handle::try_current().map_err(|error| Error::new(ErrorKind::Config, error))?;
        // Made first, so that a runtime without timers panics here and not in a worker.
        let mut deadline = std::pin::pin!(sleep_until(Instant::now()));
        let shared = guard.shared.clone();
        let tokens = clients.fetcher.token.clone();
        let connector = Arc::new(Connector::new(tokens.clone()));

        let mut tasks = tokio::task::JoinSet::new();
        if let Some(store) = &store {
            tasks.spawn(store.clone().watch());
        }
        let given_up = GivenUp::new(store.clone(), shared.clone());
        let (markers, watched) = (given_up.clone().write_markers(), shared.clone());
        tasks.spawn(async move { _ = stop_on_panic(&watched, "the marker task", markers).await });
        let has_transactions =
            clients.output.as_ref().is_some_and(|it| it.transactional_id().is_some());
        let mut letter_writer = None;
        let dead_letters = match clients.dead_letter {
            None => None,
            Some((topic, _)) if has_transactions => Some(DeadLetters::InTransaction(topic)),
            Some((topic, config)) => {
                let (given_up, shared) = (given_up.clone(), shared.clone());
                let (writer, deliver) = DeadLetterWriter::new(
                    config,
                    clients.fetcher.token.clone(),
                    topic,
                    given_up,
                    shared,
                )?;
                tasks.spawn(deliver);
                Some(DeadLetters::Written(letter_writer.insert(writer).clone()))
            }
        };
        let spawn_writer =
            |config| OutputWriter::spawn(config, clients.fetcher.token.clone(), shared.clone());
        let outputs = clients.output.map(spawn_writer).transpose()?;
        oauth::report_failures(&tokens, &shared);
        if let Some(source) = callbacks.oauth_token {
            let tokens = oauth::refresh(source, settings.member.hook_timeout, tokens);
            let watched = shared.clone();
            tasks.spawn(async move { _ = stop_on_panic(&watched, "the token task", tokens).await });
        }
        let settler = Arc::new(Settler::new(
            settings.policy,
            callbacks.on_failure,
            dead_letters,
            given_up,
            shared.clone(),
        ));
        let lane_by = callbacks.lane_by.map(|it| it.under(settings.limits.lanes.latest_only));
        WorkerPool::start(work, settler.clone(), lane_by.clone(), &settings, &shared, &runtime);
        shared.commits.open();

        let shutdown_time = settings.member.drain_timeout + settings.member.close_timeout;
        let is_bounded = settings.member.end.is_some();
        let (on_assign, on_revoke) = (callbacks.on_assign, callbacks.on_revoke);
        let (config, fetcher) = (clients.consumer, clients.fetcher);
        driver::spawn(
            shared.clone(),
            member,
            DriverSetup {
                settler,
                settings,
                config,
                fetcher,
                patterns: clients.patterns,
                connector,
                on_assign,
                on_revoke,
                lane_by,
                runtime,
                tasks,
                dead_letters: letter_writer,
                outputs,
                store,
            },
        )?;
        guard.driven = true;

        let mut signals: FuturesUnordered<_> = callbacks.shutdown_on.into_iter().collect();
        let mut stopping = false;
        loop {
            tokio::select! {
                biased;
                Some(()) = signals.next(), if !stopping => shared.shut_down(Event::Shutdown),
                notification = notifications.recv() => match notification {
                    Some(Notification::Commit(result)) => {
                        if let Some(on_commit) = &mut callbacks.on_commit {
                            on_commit(result);
                        }
                    }
                    Some(Notification::Stopping) if stopping => {}
                    Some(Notification::Stopping) => {
                        stopping = true;
                        deadline.as_mut().reset(Instant::now() + shutdown_time);
                    }
                    Some(Notification::Stopped) | None => break,
                },
                // The client can take longer to destroy itself. That goes on in the background.
                () = &mut deadline, if stopping => {
                    if !shared.assignment().is_committed() {
                        let message = "the last commit was not acknowledged within close_timeout";
                        shared.fail(Error::new(ErrorKind::Commit, message));
                    }
                    break;
                }
            }
        }
        shared.mark_stopped();
        let figures = shared.figures.lock();
        match (figures.error.clone(), figures.has_reached_end) {
            (Some(error), _) => Err(error),
            (None, false) if is_bounded => {
                Err(Error::new(ErrorKind::Stopped, "the run was shut down before its end"))
            }
            (None, _) => Ok(()),
        }
    }
}
