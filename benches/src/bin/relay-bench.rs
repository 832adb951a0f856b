//! `lowmark relay` beside its HTTP client alone. `docs/performance.md` has the method. It needs the
//! `lowmark` binary beside itself.

use std::env;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::body::Bytes;
use lowmark_bench::Spread;
use lowmark_testkit::{Admin, Input, Kafka, KafkaOptions};
use reqwest::header::HeaderMap;
use reqwest::{Client, Method, Request, Url};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;

const TOPIC: &str = "relay";
const RECORDS: u64 = 300_000;
const VALUE: [u8; 100] = [b'x'; 100];
const ROUNDS: usize = 5;
/// The server's wait, and the slots.
const CASES: [(Duration, usize); 3] =
    [(Duration::ZERO, 256), (Duration::from_millis(50), 2000), (Duration::from_millis(100), 2000)];

fn main() -> Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    if let [url, slots] = &Vec::from_iter(env::args().skip(1))[..] {
        return Runtime::new()?.block_on(post_for_ever(url.parse()?, slots.parse()?));
    }
    let kafka = Kafka::start(KafkaOptions { optimize: true, ..KafkaOptions::default() })?;
    let admin = Admin::new(&kafka.address());
    admin.create_topic(TOPIC, 16, &[])?;
    let input = |n: u64| Input::to((n % 16) as i32).key(n % 100_000).payload(VALUE);
    admin.write(TOPIC, (0..RECORDS).map(input), &[], None)?;

    println!(
        "| The server | Relay, requests/s | Client alone, requests/s | Relay ÷ client | Relay's utilisation, % | Client's utilisation, % |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for (wait, slots) in CASES {
        let mut rounds = Vec::new();
        // The first round warms the broker up.
        for round in 0..=ROUNDS {
            let mut relay = Command::new(env::current_exe()?.with_file_name("lowmark"));
            relay.args(["relay", "--bootstrap-server", &kafka.address(), "--topic", TOPIC]);
            let group = format!("{}-{round}", wait.as_millis());
            relay.args(["--group", &group, "--listen", "127.0.0.1:0"]);
            relay.args(["--concurrency", &slots.to_string(), "--url"]);
            let [rate, busy] = measure(wait, slots, |url| relay.arg(url))?;
            let mut alone = Command::new(env::current_exe()?);
            let [bare_rate, bare_busy] =
                measure(wait, slots, |url| alone.args([url, &slots.to_string()]))?;
            eprintln!("round {round}: the relay {rate:.0} a second, the client {bare_rate:.0}");
            rounds.extend((round > 0).then_some([
                rate,
                bare_rate,
                rate / bare_rate,
                busy,
                bare_busy,
            ]));
        }
        let cell = |at: usize| {
            let spread = Spread::of(rounds.iter().map(|round| round[at]))
                .filter(|_| at < 3 || !wait.is_zero());
            spread.map_or_else(String::new, |spread| spread.to_string())
        };
        println!("| Waits {wait:?}, {slots} slots | {} |", [0, 1, 2, 3, 4].map(cell).join(" | "));
    }
    Ok(())
}

/// Serves a client until it has made most of the requests. Returns their rate and the slots' utilisation,
/// without the first and the last tenth.
fn measure<'a>(
    wait: Duration,
    slots: usize,
    client: impl FnOnce(&str) -> &'a mut Command,
) -> Result<[f64; 2]> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let (counts, (marks, marked)) = (Arc::new([0, 0].map(AtomicU64::new)), mpsc::channel());
    let answer = async move |_: Bytes| {
        if !wait.is_zero() {
            let began = Instant::now();
            tokio::time::sleep(wait).await;
            counts[1].fetch_add(began.elapsed().as_micros() as u64, Ordering::Relaxed);
        }
        if [RECORDS / 10, RECORDS / 10 * 9].contains(&counts[0].fetch_add(1, Ordering::Relaxed)) {
            let _ = marks.send((Instant::now(), counts[1].load(Ordering::Relaxed)));
        }
    };
    let (_entered, socket) = (runtime.enter(), TcpSocket::new_v4()?);
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let url = format!("http://{}/", socket.local_addr()?);
    runtime.spawn(
        axum::serve(socket.listen(4096)?, axum::Router::new().fallback(answer)).into_future(),
    );

    let mut child = client(&url).stderr(Stdio::null()).spawn()?;
    let [first, last] = [(); 2].map(|()| marked.recv_timeout(Duration::from_secs(120)));
    child.kill().and_then(|()| child.wait())?;
    let (first, last) =
        first.and_then(|first| Ok((first, last?))).context("the requests have stopped")?;
    let seconds = (last.0 - first.0).as_secs_f64();
    Ok([RECORDS as f64 * 0.8 / seconds, (last.1 - first.1) as f64 / 1e4 / seconds / slots as f64])
}

/// Sends one request again and again. It has the body and the headers of one of the relay's.
async fn post_for_ever(url: Url, slots: usize) -> Result<()> {
    let (client, mut headers) = (Client::builder().no_proxy().build()?, HeaderMap::new());
    for (name, value) in [
        ("kafka-topic", TOPIC),
        ("kafka-partition", "7"),
        ("kafka-offset", "10000"),
        ("kafka-attempt", "1"),
        ("idempotency-key", "relay:7:10000"),
        ("kafka-timestamp", "1800000000000"),
        ("kafka-key", "10000"),
    ] {
        headers.insert(name, value.parse()?);
    }
    let post = async |client: Client, url: Url, headers: HeaderMap| -> reqwest::Result<()> {
        loop {
            let mut request = Request::new(Method::POST, url.clone());
            (*request.headers_mut(), *request.body_mut()) =
                (headers.clone(), Some(VALUE.to_vec().into()));
            client.execute(request).await?.bytes().await?;
        }
    };
    let mut tasks = tokio::task::JoinSet::from_iter(
        (0..slots).map(|_| post(client.clone(), url.clone(), headers.clone())),
    );
    Ok(tasks.join_next().await.context("there are no slots")???)
}
