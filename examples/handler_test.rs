//! A handler is an async function, so its unit test needs no broker.
//!
//! `cargo test --test handler_test`

use std::sync::atomic::{AtomicU64, Ordering};

use lowmark::{Failure, Handler, Record};

#[derive(Default)]
struct PaymentHandler {
    cents: AtomicU64,
}

impl Handler for PaymentHandler {
    async fn handle(&self, record: Record) -> Result<(), Failure> {
        if record.header("currency") != Some(b"EUR") {
            return Err(Failure::permanent("only euros are taken"));
        }
        let text = str::from_utf8(record.payload().unwrap_or_default());
        let cents = text.map_err(Failure::permanent)?.parse().map_err(Failure::permanent)?;
        self.cents.fetch_add(cents, Ordering::Relaxed);
        Ok(())
    }
}

#[tokio::test]
async fn a_payment_is_added() {
    let handler = PaymentHandler::default();
    let record = Record::builder().key("ann").payload("250").header("currency", "EUR").build();
    handler.handle(record).await.unwrap();
    assert_eq!(handler.cents.into_inner(), 250);
}

#[tokio::test]
async fn a_bad_amount_is_not_retried() {
    let record = Record::builder().payload("plenty").header("currency", "EUR").build();
    let failure = PaymentHandler::default().handle(record).await.unwrap_err();
    assert!(failure.is_permanent());
    assert!(failure.downcast_ref::<std::num::ParseIntError>().is_some());
}
