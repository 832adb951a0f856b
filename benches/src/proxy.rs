//! A loopback proxy in front of the broker, which counts a consumer's traffic from outside it.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::time::ClockId;

use crate::meter::clock;

/// The API key of a Fetch request.
const FETCH: [u8; 2] = 1_i16.to_be_bytes();

/// What went through the proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Traffic {
    /// The bytes that the broker sent to its clients.
    pub(crate) received_bytes: u64,
    pub(crate) fetch_requests: u64,
}

/// Each piece of traffic, with the time of the monotonic clock, which all processes share.
#[derive(Clone, Default)]
struct TrafficLog(Arc<Mutex<Vec<(Duration, Traffic)>>>);

impl TrafficLog {
    fn push(&self, traffic: Traffic) {
        self.0.lock().expect("no holder panics").push((clock(ClockId::Monotonic), traffic));
    }
}

/// Its threads run until the process ends.
pub(crate) struct CountingProxy {
    pub(crate) port: u16,
    log: TrafficLog,
}

impl CountingProxy {
    /// Starts a proxy for a plaintext listener of a broker on loopback.
    pub(crate) fn start(broker_port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Self { port: listener.local_addr()?.port(), log: TrafficLog::default() };
        let log = proxy.log.clone();
        thread::spawn(move || {
            for client in listener.incoming() {
                if let Err(error) = client.and_then(|client| connect(client, broker_port, &log)) {
                    eprintln!("the counting proxy dropped a connection: {error}");
                }
            }
        });
        Ok(proxy)
    }

    /// Returns the traffic between two times of the monotonic clock, and forgets all traffic so far.
    pub(crate) fn take(&self, [start, end]: [Duration; 2]) -> Traffic {
        let log = std::mem::take(&mut *self.log.0.lock().expect("no holder panics"));
        let mut total = Traffic::default();
        for (_, traffic) in log.iter().filter(|(at, _)| (start..=end).contains(at)) {
            total.received_bytes += traffic.received_bytes;
            total.fetch_requests += traffic.fetch_requests;
        }
        total
    }
}

type Forward = fn(&TcpStream, &TcpStream, &TrafficLog) -> io::Result<()>;

fn connect(client: TcpStream, broker_port: u16, log: &TrafficLog) -> io::Result<()> {
    let broker = TcpStream::connect((Ipv4Addr::LOCALHOST, broker_port))?;
    let directions: [(_, _, Forward); 2] =
        [(&client, &broker, forward_requests), (&broker, &client, forward_responses)];
    for (from, to, forward) in directions {
        to.set_nodelay(true)?;
        let (from, to, log) = (from.try_clone()?, to.try_clone()?, log.clone());
        thread::spawn(move || {
            // An error means that one side has closed. Closing the other ends both threads.
            let _ = forward(&from, &to, &log);
            let _ = to.shutdown(Shutdown::Both);
        });
    }
    Ok(())
}

/// A request starts with its size in four bytes, and then its API key in two.
fn forward_requests(mut from: &TcpStream, mut to: &TcpStream, log: &TrafficLog) -> io::Result<()> {
    loop {
        let (mut size, mut api_key) = ([0; 4], [0; 2]);
        from.read_exact(&mut size)?;
        from.read_exact(&mut api_key)?;
        if api_key == FETCH {
            log.push(Traffic { fetch_requests: 1, ..Traffic::default() });
        }
        to.write_all(&[&size[..], &api_key].concat())?;
        let rest = u32::from_be_bytes(size).saturating_sub(2);
        io::copy(&mut from.take(rest.into()), &mut to)?;
    }
}

fn forward_responses(mut from: &TcpStream, mut to: &TcpStream, log: &TrafficLog) -> io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        log.push(Traffic { received_bytes: length as u64, ..Traffic::default() });
        to.write_all(&buffer[..length])?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_fetches_and_received_bytes_within_the_window() {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let proxy = CountingProxy::start(server.local_addr().unwrap().port()).unwrap();
        let mut client = TcpStream::connect((Ipv4Addr::LOCALHOST, proxy.port)).unwrap();
        let (mut broker, _) = server.accept().unwrap();
        let mut exchange = |api_key: u8, response_bytes: usize| {
            // The body looks like the API key of a Fetch.
            let (request, mut forwarded) = ([0, 0, 0, 4, 0, api_key, 0, 1], [0; 8]);
            client.write_all(&request).unwrap();
            broker.read_exact(&mut forwarded).unwrap();
            assert_eq!(forwarded, request);
            broker.write_all(&vec![7; response_bytes]).unwrap();
            client.read_exact(&mut vec![0; response_bytes]).unwrap();
            clock(ClockId::Monotonic)
        };
        let start = exchange(1, 1);
        exchange(12, 20);
        let end = exchange(1, 300);
        exchange(1, 4000);
        assert_eq!(proxy.take([start, end]), Traffic { received_bytes: 320, fetch_requests: 1 });
    }
}
