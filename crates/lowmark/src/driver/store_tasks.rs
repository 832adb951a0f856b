//! Loads from a store and saves to it, in tasks on the user's runtime.

use std::sync::Arc;

use lowmark_core::{Commit, CommitError, Event, Query};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::Driver;
use super::lookups::Question;
use crate::Start;
use crate::settings::Settings;
use crate::shared::Shared;

/// The calls that are under way. Dropping it stops them.
#[derive(Default)]
pub(super) struct StoreTasks {
    tasks: JoinSet<()>,
    /// The queries that the store has answered. They go to Kafka next.
    loaded: Arc<Mutex<Vec<Vec<Query>>>>,
}

impl Driver<'_> {
    /// The store is read before Kafka. Otherwise a stored position could lie beyond the log's end
    /// as it was read, and look like a truncation.
    pub(super) fn locate(&mut self, mut queries: Vec<Query>) {
        let Some(store) = self.setup.store.clone() else { return self.look_up(queries) };
        let mut unowned = Vec::from_iter(queries.extract_if(.., |query| query.position.is_none()));
        if !queries.is_empty() {
            self.look_up(queries);
        }
        if unowned.is_empty() {
            return;
        }
        let unanswered = unowned.iter().map(|query| (query.clone(), None)).collect();
        let (mut reply, loaded) =
            (self.reply(Event::Located(unanswered)), self.store_tasks.loaded.clone());
        self.spawn(async move {
            if store.load(&mut unowned).await {
                loaded.lock().push(unowned);
                reply.event = None;
            }
            drop(reply);
        });
    }

    pub(super) fn locate_loaded(&self) {
        self.store_tasks.loaded.lock().drain(..).for_each(|queries| self.look_up(queries));
    }

    fn look_up(&self, queries: Vec<Query>) {
        let Settings { sources, member, .. } = &self.setup.settings;
        let needs_topics = member.start == Start::Latest && sources.fixed.is_empty();
        self.lookups.ask(Question::Locate(queries, needs_topics.then(|| sources.clone())));
    }

    pub(super) fn save(&mut self, commits: Vec<Commit>, limit: usize) {
        let store = self.setup.store.clone().expect("only a member with a store saves");
        let dropped = CommitError::Other("the runtime of the offset store has ended".to_owned());
        let mut reply = self.reply(Event::Committed(Err(dropped)));
        self.spawn(async move {
            reply.event = Some(Event::Committed(store.save(&commits, limit).await));
            drop(reply);
        });
    }

    pub(super) fn reply(&self, unless_replaced: Event) -> Reply {
        Reply { shared: self.shared.clone(), event: Some(unless_replaced) }
    }

    fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        while self.store_tasks.tasks.try_join_next().is_some() {}
        self.store_tasks.tasks.spawn_on(task, &self.setup.runtime);
    }
}

/// Sends its event to the driver when it is dropped, so also if the runtime drops its task.
pub(super) struct Reply {
    pub(super) shared: Arc<Shared>,
    pub(super) event: Option<Event>,
}

impl Drop for Reply {
    fn drop(&mut self) {
        match self.event.take() {
            Some(event) => self.shared.send(event),
            None => self.shared.wake_driver(),
        }
    }
}
