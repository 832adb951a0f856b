//! The thread of one of a producer's connections. It carries out the sender's commands, and reports the results.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use super::client::Client;
use super::error::Error;
use super::produce_requests::Requests;
use super::socket::Connector;
use crate::config::{Address, ProduceConfig};
use crate::produce::{Channel, Failure, Report, Request};

/// Any broker can give metadata or name a coordinator, so a slow one is soon given up for another.
const ANY_BROKER_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection's report, or its panic.
pub(crate) type ThreadReport = (Channel, thread::Result<Report>);

/// Once this is dropped, the thread ends after its request.
pub(crate) struct ProduceThread(Sender<(Address, Request)>);

impl ProduceThread {
    pub(crate) fn spawn(
        channel: Channel,
        connector: Arc<Connector>,
        config: Arc<ProduceConfig>,
        outbox: Sender<ThreadReport>,
    ) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        thread::Builder::new().name("lowmark-produce".to_owned()).spawn(move || {
            let client = Client::new(connector, Box::new(|_| Ok(())));
            let worker =
                Worker { client, requests: Requests::new(config.clone()), config, failures: 0 };
            // Nobody listens once the producer is dropped.
            let report = |report| drop(outbox.send((channel, report)));
            let run = AssertUnwindSafe(|| worker.run(&inbox, |it| report(Ok(it))));
            catch_unwind(run).unwrap_or_else(|panic| report(Err(panic)));
        })?;
        Ok(Self(commands))
    }

    pub(crate) fn send(&self, address: Address, request: Request) {
        // If the thread has ended, it has reported its panic.
        let _ = self.0.send((address, request));
    }
}

struct Worker {
    config: Arc<ProduceConfig>,
    client: Client,
    requests: Requests,
    /// Each failure in a row doubles the timeout of the next request that any broker can answer.
    failures: u32,
}

impl Worker {
    fn run(mut self, inbox: &Receiver<(Address, Request)>, report: impl Fn(Report)) {
        loop {
            match inbox.recv_timeout(self.config.client.socket.max_idle) {
                Ok((address, request)) => report(self.exchange(&address, request)),
                Err(RecvTimeoutError::Timeout) => self.client.close(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn exchange(&mut self, address: &Address, request: Request) -> Report {
        let timeout = match request {
            Request::Metadata(_) | Request::FindCoordinator(_) => {
                ANY_BROKER_TIMEOUT * 2_u32.pow(self.failures)
            }
            _ => self.config.request_timeout,
        };
        if matches!(request, Request::Connect) {
            self.client.close();
        }
        let (setup_timeout, mut was_sent) =
            (self.config.client.socket.setup_timeout.min(timeout), false);
        let result = self.client.exchange(address, setup_timeout, timeout, |connection| {
            was_sent = true;
            self.requests.call(connection, request)
        });
        self.failures = if result.is_ok() { 0 } else { (self.failures + 1).min(4) };
        result.unwrap_or_else(|error| {
            let is_unsupported = matches!(error, Error::Unsupported(_));
            Report::Failed(Failure { why: error.to_string(), was_sent, is_unsupported })
        })
    }
}
