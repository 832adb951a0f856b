//! The thread of one connection. It carries out the planner's commands, and reports the results.

use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use foldhash::HashMap;
use kafka_protocol::messages as kafka;
use parking_lot::Mutex;

use super::connection::Connection;
use super::socket::Connector;
use super::{Error, shape, wire};
use crate::Address;
use crate::plan::{Command, FetchRequest, Report, Request};

/// Any broker can give metadata, so a slow one is soon given up for another.
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping it closes the connection, and the thread then ends by itself.
pub(crate) struct ConnectionThread {
    commands: Sender<Command>,
    reports: Receiver<Report>,
    socket: Arc<Mutex<Option<TcpStream>>>,
}

impl ConnectionThread {
    /// Starts the thread. It unparks `driver` after each report.
    pub(crate) fn spawn(connector: Arc<Connector>, driver: Thread) -> std::io::Result<Self> {
        let ((commands, inbox), (outbox, reports)) = (mpsc::channel(), mpsc::channel());
        let socket = Arc::default();
        let shared_socket = Arc::downgrade(&socket);
        thread::Builder::new().name("lowmark-fetch".to_owned()).spawn(move || {
            let (topics, slow_failures) = Default::default();
            Worker { connector, inbox, outbox, driver, shared_socket, topics, slow_failures }.run();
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

struct Worker {
    connector: Arc<Connector>,
    inbox: Receiver<Command>,
    outbox: Sender<Report>,
    driver: Thread,
    /// Through this the driver can end a blocking read.
    shared_socket: Weak<Mutex<Option<TcpStream>>>,
    /// The names of the topics in the fetch session, by id.
    topics: HashMap<u128, String>,
    /// The requests for metadata that have failed in a row. Each doubles the next one's timeout.
    slow_failures: u32,
}

impl Worker {
    fn run(mut self) {
        let mut connection = None;
        loop {
            match self.inbox.recv_timeout(self.connector.config.socket.max_idle) {
                Ok(Command::Send(address, request)) => {
                    let result = self.exchange(&mut connection, address, &request);
                    if result.is_err() {
                        self.close(&mut connection);
                    }
                    self.slow_failures =
                        result.as_ref().map_or(self.slow_failures + 1, |_| 0).min(4);
                    self.report(match result {
                        Ok(report) => report,
                        Err(Error::Failed(why)) => Report::Failed(why),
                        Err(Error::Unsupported(why)) => Report::Unsupported(why),
                    });
                }
                Err(RecvTimeoutError::Timeout) => self.close(&mut connection),
                Ok(Command::Proceed) => {}
                Ok(Command::Close) | Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn exchange(
        &mut self,
        slot: &mut Option<Connection>,
        address: Address,
        request: &Request,
    ) -> Result<Report, Error> {
        let socket = &self.connector.config.socket;
        let (setup_timeout, timeout) = match request {
            Request::Metadata(_) => {
                let most = METADATA_TIMEOUT * 2_u32.pow(self.slow_failures);
                (socket.setup_timeout.min(most), socket.timeout.min(most))
            }
            Request::Fetch(fetch) => (socket.setup_timeout, socket.timeout + fetch.max_wait),
        };
        let connection = match slot.take().filter(|connection| connection.address == address) {
            Some(connection) => slot.insert(connection),
            None => slot.insert(self.connect(address, setup_timeout)?),
        };
        connection.prepare(timeout)?;
        match request {
            Request::Metadata(topics) => {
                let version = connection.version::<kafka::MetadataRequest>(9..=13)?;
                let request = wire::metadata_request(topics);
                let reply = connection.call(&request, version, shape::metadata(version))?;
                Ok(Report::Metadata(wire::metadata(reply)))
            }
            Request::Fetch(request) => self.fetch(connection, request),
        }
    }

    /// Version 12 is the first that reports a truncation (KIP-595), and 13 has topic ids (KIP-516).
    fn fetch(
        &mut self,
        connection: &mut Connection,
        request: &FetchRequest,
    ) -> Result<Report, Error> {
        let newest = if request.has_topic_ids { 13 } else { 12 };
        let version = connection.version::<kafka::FetchRequest>(12..=newest)?;
        if request.session_epoch <= 0 {
            self.topics.clear();
        }
        for asked in &request.partitions {
            if let Some(id) = asked.topic_id {
                self.topics.entry(id.0).or_insert_with(|| asked.partition.topic().to_owned());
            }
        }
        let config = &self.connector.config;
        let size = connection.send(&wire::fetch_request(request, config), version)?;
        if size > request.reserved {
            self.report(Report::Announced(size));
            let Ok(Command::Proceed) = self.inbox.recv() else {
                return Err(Error::failed("the connection was closed"));
            };
        }
        let reply = connection.receive(size)?;
        let reply = wire::decode_fetch_reply(reply, version, &self.topics, config.read_committed);
        reply.map(Report::Fetched).map_err(Error::Failed)
    }

    fn connect(&self, address: Address, timeout: Duration) -> Result<Connection, Error> {
        Connection::establish(&self.connector, address, timeout, |socket| {
            let shared = self.shared_socket.upgrade();
            let shared = shared.ok_or_else(|| Error::failed("the connection was closed"))?;
            *shared.lock() = Some(socket.try_clone()?);
            Ok(())
        })
    }

    fn close(&self, connection: &mut Option<Connection>) {
        *connection = None;
        if let Some(shared) = self.shared_socket.upgrade() {
            *shared.lock() = None;
        }
    }

    fn report(&self, report: Report) {
        // Nobody listens once the connection is closed.
        let _ = self.outbox.send(report);
        self.driver.unpark();
    }
}
