//! A proxy for a database, with which a test can cut a connection at a handler's COMMIT.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use url::Url;

use crate::Gate;

/// Whether the server gets the message at which a connection is cut. The client never gets an answer.
#[derive(Clone, Debug)]
pub enum Delivery {
    /// The server does not get it.
    Dropped,
    /// The server runs it.
    Delivered,
    /// The server runs it once the gate opens.
    Delayed(Gate),
}

#[derive(Default)]
struct PlannedCuts {
    /// For each cut, the text that the message must contain, and whether the server gets it.
    cuts: Mutex<VecDeque<(&'static str, Delivery)>>,
    done: AtomicUsize,
}

/// A proxy on loopback.
pub struct DatabaseProxy {
    /// The database, as the proxy's clients reach it.
    pub url: String,
    plan: Arc<PlannedCuts>,
    _runtime: Runtime,
}

impl DatabaseProxy {
    /// A proxy for the database at `url`. It can read only connections without TLS.
    pub fn to(url: &str) -> Result<Self> {
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let mut url = Url::parse(url)?;
        let usual_port = if url.scheme() == "mysql" { 3306 } else { 5432 };
        let server = *url.socket_addrs(|| Some(usual_port))?.last().context("no address")?;
        let moved = url
            .set_host(Some("127.0.0.1"))
            .ok()
            .zip(url.set_port(Some(listener.local_addr()?.port())).ok());
        moved.context("the URL has no host")?;
        let plan = Arc::new(PlannedCuts::default());
        let shared = plan.clone();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let plan = shared.clone();
                tokio::spawn(async move {
                    forward(client, TcpStream::connect(server).await?, &plan).await
                });
            }
        });
        Ok(Self { url: url.into(), plan, _runtime: runtime })
    }

    /// Cuts the next connection that commits a handler's transaction.
    pub fn cut_at_commit(&self, delivery: Delivery) {
        self.cut_at("RELEASE SAVEPOINT lowmark", delivery);
    }

    /// Cuts the next connection that sends this text, after the cuts that were asked for earlier.
    pub fn cut_at(&self, text: &'static str, delivery: Delivery) {
        self.plan.cuts.lock().push_back((text, delivery));
    }

    /// How many cuts are complete, with their message dropped or delivered.
    pub fn cuts(&self) -> usize {
        self.plan.done.load(Ordering::Relaxed)
    }
}

async fn forward(
    mut client: TcpStream,
    mut server: TcpStream,
    plan: &PlannedCuts,
) -> io::Result<()> {
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut request, mut answer) = (vec![0; 64 << 10], vec![0; 64 << 10]);
    let (message, delivery) = loop {
        tokio::select! {
            read = client.read(&mut request) => {
                let length @ 1.. = read? else { return Ok(()) };
                let text = String::from_utf8_lossy(&request[..length]);
                let cut = plan.cuts.lock().pop_front_if(|(wanted, _)| text.contains(*wanted));
                match cut {
                    Some((_, delivery)) => break (&request[..length], delivery),
                    None => server.write_all(&request[..length]).await?,
                }
            }
            read = server.read(&mut answer) => {
                let length @ 1.. = read? else { return Ok(()) };
                client.write_all(&answer[..length]).await?;
            }
        }
    };
    drop(client);
    if let Delivery::Delayed(gate) = &delivery {
        gate.pass().await;
    }
    if !matches!(delivery, Delivery::Dropped) {
        // The server closes its side once it has run the message and met the end of its input.
        let _ = async {
            server.write_all(message).await?;
            server.shutdown().await?;
            io::copy(&mut server, &mut io::sink()).await
        }
        .await;
    }
    plan.done.fetch_add(1, Ordering::Relaxed);
    Ok(())
}
