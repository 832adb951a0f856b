//! A handler that chooses by topic.

use std::collections::BTreeMap;
use std::fmt;

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::{Failure, Handler, Record};

/// A [`Handler`] that gives each record to the handler of its topic.
///
/// ```
/// use lowmark::{Record, Router};
///
/// let router = Router::new()
///     .route("orders", async |_: Record| Ok(()))
///     .route("refunds", async |_: Record| Ok(()));
/// ```
///
/// It subscribes to nothing. A record of a topic without a route stops the consumer, and stays unfinished.
#[derive(Default)]
#[must_use]
pub struct Router(BTreeMap<String, Box<dyn Route>>);

trait Route: Send + Sync {
    fn call(&self, record: Record) -> BoxFuture<'_, Result<(), Failure>>;
}

impl<H: Handler> Route for H {
    fn call(&self, record: Record) -> BoxFuture<'_, Result<(), Failure>> {
        self.handle(record).boxed()
    }
}

impl Router {
    /// One without routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a topic's handler, in place of an earlier one.
    pub fn route(mut self, topic: impl Into<String>, handler: impl Handler) -> Self {
        self.0.insert(topic.into(), Box::new(handler));
        self
    }
}

impl Handler for Router {
    async fn handle(&self, record: Record) -> Result<(), Failure> {
        match self.0.get(record.topic()) {
            Some(route) => route.call(record).await,
            None => {
                Err(Failure::fatal(format!("the router has no route for {:?}", record.topic())))
            }
        }
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Router").field(&self.0.keys()).finish()
    }
}
