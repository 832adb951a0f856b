//! Opens sockets, with TLS if it is configured.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::error::Error;
use crate::TokenHandle;
use crate::config::{Address, ClientConfig};

pub(super) trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

/// What all of a fetcher's connections share.
pub(crate) struct Connector {
    pub(super) config: Arc<ClientConfig>,
    pub(super) token: TokenHandle,
    #[cfg(feature = "tls")]
    tls: Option<super::tls::Tls>,
}

impl Connector {
    pub(crate) fn new(config: Arc<ClientConfig>, token: TokenHandle) -> Self {
        #[cfg(feature = "tls")]
        let tls = config.tls.clone().map(super::tls::Tls::new);
        Self {
            config,
            token,
            #[cfg(feature = "tls")]
            tls,
        }
    }

    /// Tries the host's addresses in a random order, so that a bad one is not always the first.
    pub(super) fn connect(&self, address: &Address, timeout: Duration) -> Result<TcpStream, Error> {
        let only_ipv4 = self.config.socket.only_ipv4;
        let mut found = Vec::from_iter((&*address.host, address.port).to_socket_addrs()?);
        found.retain(|target| only_ipv4.is_none_or(|ipv4| target.is_ipv4() == ipv4));
        fastrand::shuffle(&mut found);
        let mut error = io::Error::other("the host has no address of the broker.address.family");
        for target in found {
            match self.connect_to(target, timeout) {
                Ok(socket) => return Ok(socket),
                Err(why) => error = why,
            }
        }
        Err(error.into())
    }

    /// The name that the broker at the other end of `socket` must prove to have. As in the Java client,
    /// an address without a name stands for itself.
    pub(super) fn host_name(&self, address: &Address, socket: &TcpStream) -> io::Result<String> {
        if !self.config.has_aliases || !self.config.bootstrap.contains(address) {
            return Ok(address.host.clone());
        }
        let ip = socket.peer_addr()?.ip();
        Ok(dns_lookup::lookup_addr(&ip).unwrap_or_else(|_| ip.to_string()))
    }

    #[cfg_attr(not(feature = "tls"), expect(unused_variables, reason = "only TLS needs them"))]
    pub(super) fn secure(
        &self,
        socket: TcpStream,
        host: &str,
        sends_certificate: bool,
    ) -> Result<Box<dyn Stream>, Error> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return Ok(Box::new(tls.connect(socket, host, sends_certificate)?));
        }
        Ok(Box::new(socket))
    }

    fn connect_to(&self, target: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        let config = &self.config.socket;
        let socket = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
        socket.set_tcp_nodelay(config.no_delay)?;
        socket.set_keepalive(config.keepalive)?;
        if config.send_buffer > 0 {
            socket.set_send_buffer_size(config.send_buffer)?;
        }
        if config.receive_buffer > 0 {
            socket.set_recv_buffer_size(config.receive_buffer)?;
        }
        socket.connect_timeout(&target.into(), timeout)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        Ok(socket.into())
    }
}
