//! One open connection: its versions, and one request at a time.

use std::io::Read;
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader};
use kafka_protocol::protocol::{Encodable, Request};

use super::error::Error;
use super::shape::{self, Allocate, Frame};
use super::socket::{Connector, Stream};
use super::wire;
use crate::config::{Address, ClientConfig};
use crate::plan::describe;

pub(super) struct Connection {
    config: Arc<ClientConfig>,
    address: Address,
    /// See [`Connector::host_name`].
    #[cfg(feature = "kerberos")]
    pub(super) host_name: String,
    socket: TcpStream,
    stream: Box<dyn Stream>,
    versions: Vec<ApiVersion>,
    correlation_id: i32,
}

impl Connection {
    /// Makes the TLS handshake on a new socket, and asks for the broker's versions.
    pub(super) fn open(
        connector: &Connector,
        address: Address,
        socket: TcpStream,
        sends_certificate: bool,
    ) -> Result<Self, Error> {
        let host_name = connector.host_name(&address, &socket)?;
        let stream = connector.secure(socket.try_clone()?, &host_name, sends_certificate)?;
        let versions = vec![ApiVersion::default().with_api_key(ApiVersionsRequest::KEY)];
        let config = connector.config.clone();
        let mut this = Self {
            config,
            address,
            #[cfg(feature = "kerberos")]
            host_name,
            socket,
            stream,
            versions,
            correlation_id: 0,
        };
        let reply = this.call(&ApiVersionsRequest::default(), 0..=0)?;
        if let Some(error) = reply.error_code.err() {
            return Err(Error::Failed(format!("ApiVersions fails: {}", describe(error))));
        }
        this.versions = reply.api_keys;
        Ok(this)
    }

    pub(super) fn address(&self) -> &Address {
        &self.address
    }

    /// Sets how long a reply may take to begin.
    pub(super) fn set_timeout(&self, timeout: Duration) -> Result<(), Error> {
        Ok(self.socket.set_read_timeout(Some(timeout))?)
    }

    /// The newest of these versions that the broker has.
    pub(super) fn version<R: Request>(&self, known: RangeInclusive<i16>) -> Result<i16, Error> {
        let offered = self.versions.iter().find(|api| api.api_key == R::KEY);
        let common = |api: &ApiVersion| {
            known.clone().rfind(|v| (api.min_version..=api.max_version).contains(v))
        };
        offered.and_then(common).ok_or_else(|| {
            let (address, name, version) = (&self.address, api::<R>(), known.start());
            Error::Unsupported(format!("the broker at {address} lacks {name:?} version {version}"))
        })
    }

    /// Makes a request in the newest of these versions that the broker has.
    pub(super) fn call<R: Request>(
        &mut self,
        request: &R,
        known: RangeInclusive<i16>,
    ) -> Result<R::Response, Error> {
        let version = self.version::<R>(known)?;
        let size = self.send(request, version)?;
        wire::decode(self.receive::<R>(size, version, &Vec::with_capacity)?.fields, version)
    }

    /// Sends a request, and waits for the size of its reply.
    pub(super) fn send<R: Request>(&mut self, request: &R, version: i16) -> Result<usize, Error> {
        self.correlation_id = self.correlation_id.checked_add(1).unwrap_or(0);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(wire::text(&self.config.client_id)));
        let mut frame = vec![0; 4];
        header.encode(&mut frame, R::header_version(version)).map_err(Error::failed)?;
        request.encode(&mut frame, version).map_err(Error::failed)?;
        self.send_frame(frame)
    }

    /// Sends bytes that are no request, and returns the answer.
    pub(super) fn exchange_bytes(&mut self, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        let mut answer = vec![0; self.send_frame([&[0; 4], bytes].concat())?];
        self.stream.read_exact(&mut answer)?;
        Ok(answer)
    }

    /// Puts a frame's size in its first four bytes, sends it, and waits for the size of the reply.
    fn send_frame(&mut self, mut frame: Vec<u8>) -> Result<usize, Error> {
        let config = &self.config;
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

    pub(super) fn receive<R: Request>(
        &mut self,
        size: usize,
        version: i16,
        allocate: Allocate<'_>,
    ) -> Result<Frame, Error> {
        let frame = shape::read(&mut self.stream, size, api::<R>(), version, allocate)?;
        if !frame.fields.starts_with(&self.correlation_id.to_be_bytes()) {
            return Err(Error::failed("the reply is damaged: it has the wrong correlation id"));
        }
        Ok(frame)
    }
}

fn api<R: Request>() -> ApiKey {
    ApiKey::try_from(R::KEY).expect("a request has a known key")
}
