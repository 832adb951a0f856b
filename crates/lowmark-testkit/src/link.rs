//! A network between some clients and the brokers, which a test can slow down, cut, hold and count.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::watch;

use crate::hold::PlannedHold;
use crate::traffic::{ConnectionCounter, Watched};
use crate::{Gate, Traffic};

/// What a [`Link`] does to its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    /// It forwards data at once.
    Up,
    /// It holds each piece of data for this long.
    Delayed(Duration),
    /// It closes the open connections, and each new one.
    Cut,
}

/// TCP proxies on loopback, one for each broker, that are delayed and cut together.
pub struct Link {
    state: watch::Sender<LinkState>,
    ports: Vec<u16>,
    watched: Watched,
    runtime: Runtime,
}

impl Link {
    /// Creates a link that has no proxies yet.
    pub fn new() -> Result<Self> {
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let state = watch::Sender::new(LinkState::Up);
        Ok(Self { state, ports: Vec::new(), watched: Watched::default(), runtime })
    }

    /// Adds a proxy for the `target` port, and returns the port that the proxy listens on.
    pub fn add(&mut self, target: u16) -> Result<u16> {
        let listener = self.runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let (port, state) = (listener.local_addr()?.port(), self.state.subscribe());
        let watched = self.watched.clone();
        self.runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let counter = ConnectionCounter::new(watched.clone(), port);
                tokio::spawn(connect(client, target, state.clone(), counter));
            }
        });
        self.ports.push(port);
        Ok(port)
    }

    /// The brokers, as its clients reach them.
    pub fn brokers(&self) -> String {
        Vec::from_iter(self.ports.iter().map(|port| format!("127.0.0.1:{port}"))).join(",")
    }

    /// The port of each proxy, in the order in which they were added.
    pub fn ports(&self) -> &[u16] {
        &self.ports
    }

    /// Counts the traffic of the clients with this `client.id` from now on.
    pub fn watch(&self, client_id: &str) -> Traffic {
        self.watched.lock().entry(client_id.to_owned()).or_default().clone()
    }

    /// Changes what the link does to its connections.
    pub fn set(&self, state: LinkState) {
        self.state.send_replace(state);
    }
}

async fn connect(
    mut client: TcpStream,
    target: u16,
    state: watch::Receiver<LinkState>,
    counter: ConnectionCounter,
) -> io::Result<()> {
    let mut broker = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
    client.set_nodelay(true).and(broker.set_nodelay(true))?;
    let ((requests, to_client), (answers, to_broker)) = (client.split(), broker.split());
    let (mut changes, counter) = (state.clone(), Mutex::new(counter));
    let count_requests = |bytes: &[u8]| {
        counter.lock().client_sent(bytes);
        counter.lock().request_hold.take()
    };
    let count_answers = |bytes: &[u8]| {
        counter.lock().broker_sent(bytes);
        counter.lock().answer_hold.take()
    };
    let late = tokio::select! {
        biased;
        _ = changes.wait_for(|&state| state == LinkState::Cut) => None,
        ended = forward(requests, to_broker, &state, count_requests) => ended?,
        ended = forward(answers, to_client, &state, count_answers) => ended?,
    };
    let Some(Late { bytes, released, delivered }) = late else { return Ok(()) };
    drop(client);
    released.pass().await;
    // The broker may have died meanwhile.
    if broker.write_all(&bytes).await.is_ok() {
        let _ = broker.read_u8().await;
    }
    delivered.open();
    Ok(())
}

/// The end of a request that is to reach the broker after its client has gone.
struct Late {
    bytes: Vec<u8>,
    released: Gate,
    delivered: Gate,
}

async fn forward(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    state: &watch::Receiver<LinkState>,
    count: impl Fn(&[u8]) -> Option<PlannedHold>,
) -> io::Result<Option<Late>> {
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = from.read(&mut buffer).await? {
        let state = *state.borrow();
        if let LinkState::Delayed(delay) = state {
            tokio::time::sleep(delay).await;
        }
        if let Some(hold) = count(&buffer[..length]) {
            hold.reached.open();
            if let Some(delivered) = hold.delivered {
                let bytes = buffer[..length].to_vec();
                return Ok(Some(Late { bytes, released: hold.released, delivered }));
            }
            hold.released.pass().await;
        }
        to.write_all(&buffer[..length]).await?;
    }
    Ok(None)
}
