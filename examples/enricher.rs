//! Adds each customer's country to the orders in the topic `purchases`, and writes them to
//! `purchases.enriched`, exactly once. An order that is not valid goes to `purchases.dead`.
//!
//! `BROKERS=localhost:9092 cargo run --bin enricher`

use std::time::Duration;

use lowmark::{Consumer, Failure, Message, Outbox, Output, Record};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
struct Order {
    customer: String,
    cents: u64,
    country: Option<String>,
}

#[tokio::main]
async fn main() -> Result<(), lowmark::Error> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let brokers = std::env::var("BROKERS").unwrap_or("localhost:9092".into());
    let consumer = Consumer::builder(brokers, "enricher")
        .topic("purchases")
        .concurrency(1_000)
        .dead_letter("purchases.dead")
        .shutdown_on(tokio::signal::ctrl_c())
        .build()?;
    consumer.run_with_output(Output::exactly_once(), enrich).await
}

async fn enrich(record: Record, out: &mut Outbox) -> Result<(), Failure> {
    let mut order: Order = serde_json::from_slice(record.payload().unwrap_or_default())
        .map_err(|_| Failure::permanent("not an order"))?;
    // This call can run more than once for an order. Only the output is exactly once.
    order.country = Some(look_up_country(&order.customer).await?);
    out.send(
        Message::to("purchases.enriched").key(&order.customer).payload(serde_json::to_vec(&order)?),
    );
    Ok(())
}

/// Stands for a call to another service. If that fails, only this customer's orders wait.
async fn look_up_country(customer: &str) -> std::io::Result<String> {
    tokio::time::sleep(Duration::from_millis(50)).await;
    Ok(if customer.len() % 2 == 0 { "NO" } else { "PT" }.to_owned())
}
