//! One open connection: its versions, its login, and one request at a time.

use std::io::Read;
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader};
use kafka_protocol::protocol::{Encodable, Request};

use super::shape::{self, Field};
use super::socket::{Connector, Stream};
use super::{Error, sasl, wire};
use crate::Address;
use crate::config::TlsConfig;
use crate::plan::describe;

/// A login is repeated after this part of its lifetime, as in the Java client.
const LOG_IN_AGAIN_AT: f64 = 0.85;

pub(super) struct Connection {
    connector: Arc<Connector>,
    pub(super) address: Address,
    socket: TcpStream,
    stream: Box<dyn Stream>,
    versions: Vec<ApiVersion>,
    correlation_id: i32,
    /// When the last login began, and how long after that it is to be repeated.
    login: Option<(Instant, Duration)>,
}

impl Connection {
    /// Connects and logs in. `on_socket` is shown each new socket before it is used.
    pub(super) fn establish(
        connector: &Arc<Connector>,
        address: Address,
        timeout: Duration,
        on_socket: impl Fn(&TcpStream) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let open = |socket: TcpStream, sends_certificate| {
            on_socket(&socket)?;
            Self::open(connector.clone(), address.clone(), socket, sends_certificate)
        };
        let config = &connector.config;
        let may_withhold =
            config.sasl.is_some() && config.tls.as_ref().is_some_and(TlsConfig::has_certificate);
        let mut connection = match open(connector.connect(&address, timeout)?, true) {
            // librdkafka withholds a certificate whose issuer the broker does not list
            // (`rd_kafka_ssl_cert_callback` in rdkafka_ssl.c), and the SASL login then still works.
            Err(refused @ Error::Failed(_)) if may_withhold => {
                open(connector.connect(&address, timeout)?, false).or(Err(refused))?
            }
            opened => opened?,
        };
        connection.log_in()?;
        Ok(connection)
    }

    /// Makes the TLS handshake on a new socket, and asks for the broker's versions.
    fn open(
        connector: Arc<Connector>,
        address: Address,
        socket: TcpStream,
        sends_certificate: bool,
    ) -> Result<Self, Error> {
        let stream = connector.secure(socket.try_clone()?, &address.host, sends_certificate)?;
        let (versions, correlation_id, login) = Default::default();
        let mut this = Self { connector, address, socket, stream, versions, correlation_id, login };
        let reply = this.call(&ApiVersionsRequest::default(), 0, shape::API_VERSIONS)?;
        if let Some(error) = reply.error_code.err() {
            return Err(Error::Unsupported(format!("ApiVersions fails: {}", describe(error))));
        }
        this.versions = reply.api_keys;
        Ok(this)
    }

    /// Gets ready for a request whose reply may take `timeout` to begin.
    pub(super) fn prepare(&mut self, timeout: Duration) -> Result<(), Error> {
        self.socket.set_read_timeout(Some(timeout))?;
        match self.login {
            Some((began, after)) if began.elapsed() >= after => self.log_in(),
            _ => Ok(()),
        }
    }

    /// The newest of these versions that the broker has.
    pub(super) fn version<R: Request>(&self, known: RangeInclusive<i16>) -> Result<i16, Error> {
        let offered = self.versions.iter().find(|api| api.api_key == R::KEY);
        let common = |api: &ApiVersion| {
            known.clone().rfind(|v| (api.min_version..=api.max_version).contains(v))
        };
        offered.and_then(common).ok_or_else(|| {
            let name = ApiKey::try_from(R::KEY).expect("a request has a known key");
            let (address, version) = (&self.address, known.start());
            Error::Unsupported(format!("the broker at {address} lacks {name:?} version {version}"))
        })
    }

    pub(super) fn call<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        layout: &[Field],
    ) -> Result<R::Response, Error> {
        let size = self.send(request, version)?;
        wire::decode(self.receive(size)?, version, layout).map_err(Error::Failed)
    }

    /// Sends a request, and waits for the size of its reply.
    pub(super) fn send<R: Request>(&mut self, request: &R, version: i16) -> Result<usize, Error> {
        let config = &self.connector.config;
        self.correlation_id = self.correlation_id.checked_add(1).unwrap_or(0);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(wire::text(&config.client_id)));
        let mut frame = vec![0; 4];
        header.encode(&mut frame, R::header_version(version)).map_err(Error::failed)?;
        request.encode(&mut frame, version).map_err(Error::failed)?;
        let size = (frame.len() - 4) as u32;
        frame[..4].copy_from_slice(&size.to_be_bytes());
        self.stream.write_all(&frame)?;

        let mut size = [0; 4];
        self.stream.read_exact(&mut size)?;
        match u32::from_be_bytes(size) as usize {
            size if size <= config.max_reply_bytes => Ok(size),
            size => Err(Error::failed(format!(
                "a reply of {size} bytes is over the limit of {}; raise \
                 receive.message.max.bytes, or check security.protocol",
                config.max_reply_bytes
            ))),
        }
    }

    /// Reads the reply, with its header.
    pub(super) fn receive(&mut self, size: usize) -> Result<Bytes, Error> {
        let mut reply = Vec::with_capacity(size);
        if (&mut self.stream).take(size as u64).read_to_end(&mut reply)? < size {
            return Err(Error::failed("the broker closed the connection within a reply"));
        }
        if !reply.starts_with(&self.correlation_id.to_be_bytes()) {
            return Err(Error::failed("the reply is damaged: it has the wrong correlation id"));
        }
        Ok(reply.into())
    }

    fn log_in(&mut self) -> Result<(), Error> {
        let (connector, began) = (self.connector.clone(), Instant::now());
        if let Some(sasl) = &connector.config.sasl {
            let lifetime = sasl::log_in(self, sasl, &connector.token)?;
            self.login = lifetime.map(|lifetime| (began, lifetime.mul_f64(LOG_IN_AGAIN_AT)));
        }
        Ok(())
    }
}
