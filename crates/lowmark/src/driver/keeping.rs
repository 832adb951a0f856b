//! Loads from a store and saves to it, in tasks on the user's runtime.

use std::sync::Arc;

use lowmark_core::{Commit, CommitError, Event, Query};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::Driver;
use crate::shared::Shared;

/// The calls that are under way. Dropping it stops them.
#[derive(Default)]
pub(super) struct Errands {
    tasks: JoinSet<()>,
    /// What the store has answered, and Kafka is to be asked next.
    loaded: Arc<Mutex<Vec<Vec<Query>>>>,
}

impl Driver<'_> {
    /// The store comes first, so that no position can lie beyond an end that was read before it.
    pub(super) fn locate(&mut self, mut queries: Vec<Query>) {
        let Some(keeper) = self.plan.keeper.clone() else { return self.lookups.locate(queries) };
        let mut fresh = Vec::from_iter(queries.extract_if(.., |query| query.position.is_none()));
        if !queries.is_empty() {
            self.lookups.locate(queries);
        }
        if fresh.is_empty() {
            return;
        }
        let unanswered = fresh.iter().map(|query| (query.clone(), None)).collect();
        let (mut reply, loaded) =
            (self.reply(Event::Located(unanswered)), self.errands.loaded.clone());
        self.dispatch(async move {
            if keeper.load(&mut fresh).await {
                loaded.lock().push(fresh);
                reply.event = None;
            }
            drop(reply);
        });
    }

    pub(super) fn pass_on_loaded(&self) {
        self.errands.loaded.lock().drain(..).for_each(|queries| self.lookups.locate(queries));
    }

    pub(super) fn save(&mut self, commits: Vec<Commit>, limit: usize) {
        let keeper = self.plan.keeper.clone().expect("only a member with a store saves");
        let dropped = CommitError::Other("the runtime of the offset store has ended".to_owned());
        let mut reply = self.reply(Event::Saved(Err(dropped)));
        self.dispatch(async move {
            reply.event = Some(Event::Saved(keeper.save(&commits, limit).await));
            drop(reply);
        });
    }

    pub(super) fn reply(&self, unless_changed: Event) -> Reply {
        Reply { shared: self.shared.clone(), event: Some(unless_changed) }
    }

    fn dispatch(&mut self, errand: impl Future<Output = ()> + Send + 'static) {
        while self.errands.tasks.try_join_next().is_some() {}
        self.errands.tasks.spawn_on(errand, &self.plan.runtime);
    }
}

/// Answers the driver when dropped, so also if the runtime drops its task.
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
