//! Keeps a connection open and logged in.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::error::Error;
use super::sasl;
use super::socket::Connector;
use crate::config::{Address, TlsConfig};

/// A login is repeated after this part of its lifetime, as in the Java client.
const LOG_IN_AGAIN_AT: f64 = 0.85;

/// It is shown each new socket before that is used, and `None` once that is closed.
type OnSocket = dyn Fn(Option<&TcpStream>) -> Result<(), Error> + Send;

/// A connection to one broker at a time. It is closed when a request fails.
pub(super) struct Client {
    connector: Arc<Connector>,
    on_socket: Box<OnSocket>,
    connection: Option<Connection>,
    log_in_at: Option<Instant>,
}

impl Client {
    pub(super) fn new(connector: Arc<Connector>, on_socket: Box<OnSocket>) -> Self {
        Self { connector, on_socket, connection: None, log_in_at: None }
    }

    /// Connects within `setup_timeout` if need be, and makes requests whose replies may each take
    /// `timeout` to begin.
    pub(super) fn exchange<T>(
        &mut self,
        address: &Address,
        setup_timeout: Duration,
        timeout: Duration,
        requests: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = self.connect(address, setup_timeout).and_then(|connection| {
            connection.set_timeout(timeout)?;
            requests(connection)
        });
        result.inspect_err(|_| self.close())
    }

    pub(super) fn close(&mut self) {
        self.connection = None;
        // Nobody may be left to tell.
        let _ = (self.on_socket)(None);
    }

    fn connect(&mut self, address: &Address, timeout: Duration) -> Result<&mut Connection, Error> {
        let kept = self.connection.take().filter(|connection| connection.address() == address);
        let must_log_in = kept.is_none() || self.log_in_at.is_some_and(|at| at <= Instant::now());
        let mut connection = kept.map_or_else(|| self.open(address, timeout), Ok)?;
        if must_log_in && let Some(sasl) = &self.connector.config.sasl {
            let began = Instant::now();
            let lifetime = sasl::log_in(&mut connection, sasl, &self.connector.token)?;
            self.log_in_at = lifetime.and_then(|it| began.checked_add(it.mul_f64(LOG_IN_AGAIN_AT)));
        }
        Ok(self.connection.insert(connection))
    }

    fn open(&self, address: &Address, timeout: Duration) -> Result<Connection, Error> {
        let open = |socket: TcpStream, sends_certificate| {
            (self.on_socket)(Some(&socket))?;
            Connection::open(&self.connector, address.clone(), socket, sends_certificate)
        };
        let config = &self.connector.config;
        let may_withhold =
            config.sasl.is_some() && config.tls.as_ref().is_some_and(TlsConfig::has_certificate);
        match open(self.connector.connect(address, timeout)?, true) {
            // librdkafka withholds a certificate whose issuer the broker does not list
            // (`rd_kafka_ssl_cert_callback` in rdkafka_ssl.c), and the SASL login then still works.
            Err(refused @ Error::Failed(_)) if may_withhold => {
                open(self.connector.connect(address, timeout)?, false).or(Err(refused))
            }
            opened => opened,
        }
    }
}
