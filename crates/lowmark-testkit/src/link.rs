//! A network between some clients and the brokers, which a test can slow down and cut.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::watch;

/// What a [`Link`] does to its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    /// Nothing.
    Clear,
    /// It holds each piece of data for this long.
    Slow(Duration),
    /// It closes them, and each new one.
    Cut,
}

/// Proxies on loopback that share their weather.
pub struct Link {
    weather: watch::Sender<Weather>,
    ports: Vec<u16>,
    runtime: Runtime,
}

impl Link {
    /// One without proxies.
    pub fn new() -> Result<Self> {
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { weather: watch::Sender::new(Weather::Clear), ports: Vec::new(), runtime })
    }

    /// Adds a proxy for a port, and returns its own.
    pub fn add(&mut self, target: u16) -> Result<u16> {
        let listener = self.runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let (port, weather) = (listener.local_addr()?.port(), self.weather.subscribe());
        self.runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(connect(client, target, weather.clone()));
            }
        });
        self.ports.push(port);
        Ok(port)
    }

    /// The brokers, as its clients reach them.
    pub fn brokers(&self) -> String {
        Vec::from_iter(self.ports.iter().map(|port| format!("127.0.0.1:{port}"))).join(",")
    }

    /// Changes the weather.
    pub fn set(&self, weather: Weather) {
        self.weather.send_replace(weather);
    }
}

async fn connect(
    mut client: TcpStream,
    target: u16,
    weather: watch::Receiver<Weather>,
) -> io::Result<()> {
    let mut broker = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
    client.set_nodelay(true).and(broker.set_nodelay(true))?;
    let ((requests, to_client), (answers, to_broker)) = (client.split(), broker.split());
    let mut forecast = weather.clone();
    tokio::select! {
        biased;
        _ = forecast.wait_for(|&weather| weather == Weather::Cut) => Ok(()),
        ended = pass(requests, to_broker, &weather) => ended,
        ended = pass(answers, to_client, &weather) => ended,
    }
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    weather: &watch::Receiver<Weather>,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = from.read(&mut buffer).await? {
        let weather = *weather.borrow();
        if let Weather::Slow(delay) = weather {
            tokio::time::sleep(delay).await;
        }
        to.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
