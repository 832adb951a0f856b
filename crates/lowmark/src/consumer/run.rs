//! The `run` future: it starts the workers and the driver, and waits for their end.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use lowmark_core::Event;
use lowmark_kafka::Connector;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::Consumer;
use crate::driver::{self, Plan};
use crate::post::Post;
use crate::shared::Note;
use crate::worker::{self, Judge, Work};
use crate::{Error, ErrorKind, oauth};

impl Consumer {
    pub(crate) async fn run_work(self, work: impl Work) -> Result<(), Error> {
        let Self { settings, mut callbacks, clients, keeper, mut notes, mut life } = self;
        let runtime =
            Handle::try_current().map_err(|error| Error::new(ErrorKind::Config, error))?;
        // Made first, so that a runtime without timers panics here and not in a worker.
        let mut deadline = std::pin::pin!(sleep_until(Instant::now()));
        let shared = life.shared.clone();
        let connector = Arc::new(Connector::default());

        let mut tasks = tokio::task::JoinSet::new();
        if let Some(keeper) = &keeper {
            tasks.spawn(keeper.clone().attend());
        }
        let marking = keeper.clone().filter(|keeper| keeper.has_leases());
        let mut post = None;
        if let Some((topic, config)) = clients.dead_letter {
            let (new, deliver) =
                Post::new(&connector, &config, topic, marking.clone(), shared.clone())?;
            tasks.spawn(deliver);
            post = Some(new);
        }
        if let Some(source) = callbacks.oauth_token {
            let timeout = settings.member.hook_timeout;
            tasks.spawn(oauth::refresh(source, timeout, connector.clone(), shared.clone()));
        }
        let judge = Judge::new(
            settings.policy,
            callbacks.on_failure,
            post.clone(),
            marking,
            shared.clone(),
        );
        worker::employ(work, judge, settings.handler_timeout, &shared, &runtime);

        let shutdown_time = settings.member.drain_timeout + settings.member.close_timeout;
        let (on_assign, on_revoke) = (callbacks.on_assign, callbacks.on_revoke);
        let config = clients.consumer;
        driver::spawn(
            shared.clone(),
            Plan {
                settings,
                config,
                connector,
                on_assign,
                on_revoke,
                runtime,
                tasks,
                post,
                keeper,
            },
        )?;
        life.driven = true;

        let mut signals: FuturesUnordered<_> = callbacks.shutdown_on.into_iter().collect();
        let mut stopping = false;
        loop {
            tokio::select! {
                biased;
                Some(()) = signals.next(), if !stopping => shared.shut_down(Event::Shutdown),
                note = notes.recv() => match note {
                    Some(Note::Commit(result)) => {
                        if let Some(on_commit) = &mut callbacks.on_commit {
                            on_commit(result);
                        }
                    }
                    Some(Note::Stopping) if stopping => {}
                    Some(Note::Stopping) => {
                        stopping = true;
                        deadline.as_mut().reset(Instant::now() + shutdown_time);
                    }
                    Some(Note::Stopped) | None => break,
                },
                // The client can take longer to destroy itself. That goes on in the background.
                () = &mut deadline, if stopping => break,
            }
        }
        shared.mark_stopped();
        shared.with(|core| core.error.clone()).map_or(Ok(()), Err)
    }
}
