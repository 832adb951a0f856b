//! The thread of one connection. It carries out the planner's commands, and reports the results.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, Thread};
use std::time::Duration;

use foldhash::HashMap;
use kafka_protocol::messages as kafka;
use parking_lot::Mutex;

use super::client::Client;
use super::connection::Connection;
use super::error::Error;
use super::socket::Connector;
use super::{epochs, wire};
use crate::config::{Address, FetchConfig};
use crate::decode::SpareBuffers;
use crate::plan::{Command, FetchRequest, Report, Request};

/// Any broker can give metadata, so a slow one is soon given up for another.
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping it closes the connection, and the thread then ends by itself.
pub(crate) struct ConnectionThread {
    commands: Sender<Command>,
    reports: Receiver<Report>,
    /// Through this the driver can end a blocking read.
    socket: Arc<Mutex<Option<TcpStream>>>,
}

impl ConnectionThread {
    /// Starts the thread. It unparks `driver` after each report.
    pub(crate) fn spawn(
        connector: Arc<Connector>,
        config: Arc<FetchConfig>,
        spares: Arc<SpareBuffers>,
        driver: Thread,
    ) -> std::io::Result<Self> {
        let ((commands, inbox), (outbox, reports)) = (mpsc::channel(), mpsc::channel());
        let socket = Arc::new(Mutex::new(None));
        let shared = Arc::downgrade(&socket);
        let on_socket = move |socket: Option<&TcpStream>| {
            let shared = shared.upgrade().ok_or_else(closed)?;
            *shared.lock() = socket.map(TcpStream::try_clone).transpose()?;
            Ok(())
        };
        thread::Builder::new().name("lowmark-fetch".to_owned()).spawn(move || {
            let topics = HashMap::default();
            let client = Client::new(connector, Box::new(on_socket));
            Worker { config, inbox, outbox, driver, topics, spares }.run(client);
        })?;
        Ok(Self { commands, reports, socket })
    }

    pub(crate) fn send(&self, command: Command) {
        // If the thread has ended, the next report says so.
        let _ = self.commands.send(command);
    }

    /// The next report, or an error if the thread has panicked.
    pub(crate) fn poll(&self) -> Result<Option<Report>, &'static str> {
        match self.reports.try_recv() {
            Err(mpsc::TryRecvError::Disconnected) => Err("the connection's thread has panicked"),
            report => Ok(report.ok()),
        }
    }
}

impl Drop for ConnectionThread {
    fn drop(&mut self) {
        if let Some(socket) = self.socket.lock().take() {
            // It fails only if the connection is closed already.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

fn closed() -> Error {
    Error::failed("the connection was closed")
}

struct Worker {
    config: Arc<FetchConfig>,
    inbox: Receiver<Command>,
    outbox: Sender<Report>,
    driver: Thread,
    /// The names of the topics in the fetch session, by id.
    topics: HashMap<u128, String>,
    spares: Arc<SpareBuffers>,
}

impl Worker {
    fn run(mut self, mut client: Client) {
        // Each failure in a row doubles the timeout of the next request for metadata.
        let mut failures = 0;
        loop {
            let socket = &self.config.client.socket;
            let (address, request) = match self.inbox.recv_timeout(socket.max_idle) {
                Ok(Command::Send(address, request)) => (address, request),
                Ok(Command::EndSession(address, id)) => {
                    return self.end_session(&mut client, &address, id);
                }
                Ok(Command::Close) | Err(RecvTimeoutError::Disconnected) => return,
                Ok(Command::Proceed) => continue,
                Err(RecvTimeoutError::Timeout) => {
                    client.close();
                    continue;
                }
            };
            let result = match request {
                Request::Metadata(topics) => {
                    let most = METADATA_TIMEOUT * 2_u32.pow(failures);
                    let (setup, timeout) =
                        (socket.setup_timeout.min(most), socket.timeout.min(most));
                    let request = wire::metadata_request(&topics);
                    let reply = client.exchange(&address, setup, timeout, |it| {
                        it.call(&request, wire::METADATA_VERSIONS)
                    });
                    reply.map(|reply| Report::Metadata(wire::metadata(reply)))
                }
                Request::Fetch(request) => {
                    let (setup, timeout) =
                        (socket.setup_timeout, socket.timeout + request.max_wait);
                    client.exchange(&address, setup, timeout, |it| self.fetch(it, &request))
                }
            };
            failures = if result.is_ok() { 0 } else { (failures + 1).min(4) };
            self.report(result.unwrap_or_else(|error| Report::Failed(error.to_string())));
        }
    }

    /// Version 4 is the first with transactions (KIP-98), and 13 has topic ids (KIP-516).
    fn fetch(
        &mut self,
        connection: &mut Connection,
        request: &FetchRequest,
    ) -> Result<Report, Error> {
        let newest = if request.has_topic_ids { 13 } else { 12 };
        let version = connection.version::<kafka::FetchRequest>(4..=newest)?;
        let is_old = version < wire::FETCH_CHECKS_EPOCHS;
        let epoch_ends = if is_old { epochs::ask(connection, request)? } else { None };
        if request.session_epoch <= 0 {
            self.topics.clear();
        }
        for asked in &request.partitions {
            if let Some(id) = asked.topic_id {
                self.topics.entry(id.0).or_insert_with(|| asked.partition.topic().to_owned());
            }
        }
        let config = &self.config;
        let size = connection.send(&wire::fetch_request(request, config, version), version)?;
        if size > request.reserved {
            self.report(Report::Announced(size));
            let Ok(Command::Proceed) = self.inbox.recv() else {
                return Err(closed());
            };
        }
        let frame =
            connection.receive::<kafka::FetchRequest>(size, version, &|it| self.spares.take(it))?;
        let mut reply = wire::fetch_reply(frame, version, &self.topics, config.read_committed)?;
        epoch_ends.inspect(|ends| ends.apply(request, &mut reply));
        Ok(Report::Fetched(reply))
    }

    /// A request with the epoch -1 and no partitions ends a session (KIP-227).
    fn end_session(&mut self, client: &mut Client, address: &Address, session_id: i32) {
        let request = FetchRequest {
            session_id,
            session_epoch: -1,
            reserved: usize::MAX,
            ..Default::default()
        };
        let socket = &self.config.client.socket;
        let (setup, timeout) = (socket.setup_timeout, socket.timeout);
        let result = client.exchange(address, setup, timeout, |it| self.fetch(it, &request));
        self.report(result.unwrap_or_else(|error| Report::Failed(error.to_string())));
    }

    fn report(&self, report: Report) {
        // Nobody listens once the connection is closed.
        let _ = self.outbox.send(report);
        self.driver.unpark();
    }
}
