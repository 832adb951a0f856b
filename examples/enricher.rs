//! Adds each customer's country to the orders in the topic `purchases`, and writes them to
//! `purchases.enriched`, exactly once. An order that is not valid goes to `purchases.dead`.
//!
//! `KAFKA_BOOTSTRAP_SERVERS=localhost:9092 KAFKA_GROUP_ID=enricher cargo run --bin enricher`

use std::time::Duration;

use lowmark::{Builder, Failure, Message, Outbox, Output, Record};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
struct Order {
    customer: String,
    cents: u64,
    country: Option<String>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let builder = configure(Builder::from_env("KAFKA")?).shutdown_on(tokio::signal::ctrl_c());
    Ok(builder.build()?.run_with_output(Output::exactly_once(), enrich).await?)
}

fn configure(builder: Builder) -> Builder {
    builder.topic("purchases").dead_letter("purchases.dead")
}

async fn enrich(record: Record, out: &mut Outbox) -> Result<(), Failure> {
    let mut order: Order = record.json()?;
    // This call can run more than once for an order. Only the output is exactly once.
    order.country = Some(look_up_country(&order.customer).await?);
    out.send(
        Message::to("purchases.enriched").key(&order.customer).payload(serde_json::to_vec(&order)?),
    );
    Ok(())
}

/// Stands for a call to another service. If that fails, only this key's orders wait.
async fn look_up_country(customer: &str) -> std::io::Result<String> {
    tokio::time::sleep(Duration::from_millis(50)).await;
    Ok(if customer.len().is_multiple_of(2) { "NO" } else { "PT" }.to_owned())
}

#[tokio::test]
async fn enriches_an_order_and_dead_letters_a_bad_one() -> anyhow::Result<()> {
    let broker = lowmark::testing::Broker::start()?;
    for topic in ["purchases", "purchases.enriched", "purchases.dead"] {
        broker.create_topic(topic, 1)?;
    }
    let orders = [r#"{"customer":"ann","cents":5}"#, r#"{"customer":"bo"}"#];
    broker.produce(orders.map(|order| Message::to("purchases").payload(order)))?;

    // The test broker has no transactions.
    let consumer = configure(broker.builder("test")).until(lowmark::End::AtStart).build()?;
    consumer.run_with_output(Output::at_least_once(), enrich).await?;

    let enriched: Order = broker.read("purchases.enriched")?[0].json().unwrap();
    assert_eq!((&*enriched.customer, enriched.country.as_deref()), ("ann", Some("PT")));
    assert_eq!(broker.read("purchases.dead")?[0].origin().unwrap().offset, 1);
    Ok(())
}
