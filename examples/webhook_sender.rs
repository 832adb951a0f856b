//! Posts each record of the topic `webhooks` to the URL of the tenant in its header `tenant`. A tenant
//! gets its records in order, at most 50 a second from each partition. One that is down delays no other.
//!
//! `KAFKA_BOOTSTRAP_SERVERS=localhost:9092 KAFKA_GROUP_ID=webhooks \
//! TENANTS='{"acme": "http://localhost:8080/hook"}' cargo run --bin webhook-sender`

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Context;
use lowmark::{Builder, Failure, Record};
use reqwest::StatusCode;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let urls = serde_json::from_str(&std::env::var("TENANTS").context("set TENANTS")?)?;
    run(Builder::from_env("KAFKA")?.shutdown_on(tokio::signal::ctrl_c()), urls).await
}

async fn run(builder: Builder, urls: HashMap<String, String>) -> anyhow::Result<()> {
    let consumer = builder
        .topic("webhooks")
        .lane_by("tenant", |record| record.header("tenant").map(<[u8]>::to_vec))
        .lane_rate_limit(50)
        .handler_timeout(Duration::from_secs(10))
        .dead_letter("webhooks.dead")
        .build()?;
    let client = reqwest::Client::new();
    let send = async move |record: Record| {
        let tenant = String::from_utf8_lossy(record.header("tenant").unwrap_or_default());
        let url = urls.get(&*tenant).ok_or_else(|| Failure::permanent("unknown tenant"))?;
        let request = client.post(url).body(record.payload().unwrap_or_default().to_vec());
        // A failure's text is logged, and a URL can hold a secret.
        match request.send().await.map_err(reqwest::Error::without_url)?.status() {
            status if status.is_success() => Ok(()),
            StatusCode::TOO_MANY_REQUESTS => Err(Failure::defer(Duration::from_secs(1))),
            StatusCode::BAD_REQUEST => Err(Failure::permanent("the tenant refuses it")),
            status => Err(format!("the tenant answered {status}").into()),
        }
    };
    Ok(consumer.run(send).await?)
}

#[tokio::test]
async fn a_busy_tenant_gets_its_records_later_and_in_order() -> anyhow::Result<()> {
    use std::sync::Mutex;

    /// Tenant `a` takes nothing until tenant `b` has all of its records.
    static RECEIVED: Mutex<String> = Mutex::new(String::new());
    let receive = async |body: String| {
        let mut received = RECEIVED.lock().unwrap();
        if body.starts_with('a') && !received.contains("b3") {
            return StatusCode::TOO_MANY_REQUESTS;
        }
        received.push_str(&body);
        StatusCode::OK
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());

    let broker = lowmark::testing::Broker::start()?;
    broker.create_topic("webhooks", 1)?;
    broker.create_topic("webhooks.dead", 1)?;
    let hook = |body: &str| {
        lowmark::Message::to("webhooks").key(body).header("tenant", &body[..1]).payload(body)
    };
    broker.produce(["a1", "a2", "b1", "c1", "b2", "a3", "b3"].map(hook))?;

    let urls = ["a", "b"].map(|tenant| (tenant.to_owned(), url.clone()));
    run(broker.builder("test").until(lowmark::End::AtStart), urls.into()).await?;
    assert_eq!(*RECEIVED.lock().unwrap(), "b1b2b3a1a2a3");
    assert_eq!(broker.read("webhooks.dead")?[0].payload(), Some(&b"c1"[..]));
    Ok(())
}
