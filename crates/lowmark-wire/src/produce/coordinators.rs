//! Finds the two coordinators, and paces the requests to them. One is in flight at a time.

use std::collections::BTreeMap;
use std::time::Instant;

use kafka_protocol::ResponseError as Code;
use lowmark_core::{Cause, ClientError};

use super::clock::Clock;
use super::destinations::Destinations;
use super::errors::client_error;
use super::messages::{Channel, Command, CoordinatorKind, Denied, Granted, Report, Request};
use super::queue::TOO_EARLY;
use crate::config::{Address, ProduceConfig};

/// What came of one try of a request.
pub(super) enum Answer {
    Granted(Granted),
    /// A repeat would get the same error.
    Denied(Denied),
    /// It is not under way, and a repeat may succeed.
    Again(ClientError),
    /// It may take effect at any time, or never.
    None(ClientError),
}

#[derive(Default)]
pub(super) struct Coordinators {
    addresses: BTreeMap<CoordinatorKind, Address>,
    is_asking: bool,
    /// The tries that have failed in a row, and why the last one did.
    failures: u32,
    error: Option<ClientError>,
    retry_at: Option<Instant>,
}

impl Coordinators {
    pub(super) fn is_asking(&self) -> bool {
        self.is_asking
    }

    pub(super) fn error(&self) -> Option<&ClientError> {
        self.error.as_ref()
    }

    /// Sends a request, or first looks for its coordinator. `request` is called only if it is sent.
    pub(super) fn send(
        &mut self,
        kind: CoordinatorKind,
        request: impl FnOnce() -> Request,
        (config, destinations): (&ProduceConfig, &mut Destinations),
        clock: &mut Clock,
    ) -> Option<Command> {
        if self.is_asking || !clock.has_reached(self.retry_at) {
            return None;
        }
        let (address, request) = match self.addresses.get(&kind) {
            Some(address) => (address.clone(), request()),
            // Any broker gives an id to a producer without transactions.
            None if config.transaction.is_none() => (destinations.any_broker()?, request()),
            None => (destinations.any_broker()?, Request::FindCoordinator(kind)),
        };
        self.is_asking = true;
        Some(Command { channel: Channel::Coordinator(kind), address, request })
    }

    /// Returns `None` if it has found a coordinator.
    pub(super) fn handle(
        &mut self,
        kind: CoordinatorKind,
        report: Report,
        (config, destinations): (&ProduceConfig, &mut Destinations),
        now: Instant,
    ) -> Option<Answer> {
        self.is_asking = false;
        let was_search = config.transaction.is_some() && !self.addresses.contains_key(&kind);
        let mut backoff = config.client.retry_backoff;
        let (error, answer) = match report {
            Report::Answered(Ok(Granted::Coordinator(address))) => {
                self.addresses.insert(kind, address);
                return None;
            }
            Report::Answered(Ok(granted)) => {
                (self.failures, self.error, self.retry_at) = (0, None, None);
                return Some(Answer::Granted(granted));
            }
            Report::Answered(Err(denied)) => {
                let error = client_error(denied.error);
                let answer = match denied.error {
                    Code::ConcurrentTransactions => {
                        backoff = TOO_EARLY;
                        Answer::Again(error.clone())
                    }
                    Code::CoordinatorLoadInProgress => Answer::Again(error.clone()),
                    Code::CoordinatorNotAvailable | Code::NotCoordinator => {
                        self.addresses.remove(&kind);
                        Answer::Again(error.clone())
                    }
                    // The broker may still be at work on it.
                    Code::RequestTimedOut | Code::NetworkException => {
                        self.addresses.remove(&kind);
                        Answer::None(error.clone())
                    }
                    _ => Answer::Denied(denied),
                };
                (error, answer)
            }
            Report::Failed(failure) => {
                self.addresses.remove(&kind);
                destinations.mark_stale();
                let cause = if failure.is_unsupported { Cause::Config } else { Cause::Transient };
                let error = ClientError::new(cause, failure.why);
                let answer = if failure.was_sent { Answer::None } else { Answer::Again };
                (error.clone(), answer(error))
            }
            other => unreachable!("{other:?} answers no request to a coordinator"),
        };
        self.failures = self.failures.saturating_add(1);
        self.retry_at = Some(now + backoff.delay(self.failures, destinations.random().f64()));
        self.error = Some(error);
        Some(match answer {
            // A search changes nothing, however late it arrives.
            Answer::None(error) if was_search => Answer::Again(error),
            answer => answer,
        })
    }

    /// Sends nothing before this time.
    pub(super) fn wait_until(&mut self, at: Instant) {
        self.retry_at = Some(at);
    }

    /// The next request is another one, so it need not wait for the last one's back-off.
    pub(super) fn move_on(&mut self) {
        (self.failures, self.retry_at) = (0, None);
    }
}
