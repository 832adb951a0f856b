//! The handler that every strategy calls.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::messages::ChildEvent;
use super::orders::CustomerOrder;

const RETRY_WAIT: Duration = Duration::from_millis(100);

static IS_FAILING: AtomicBool = AtomicBool::new(false);

/// Makes the dead key's orders fail in this process.
pub(super) fn set_failing(is_failing: bool) {
    IS_FAILING.store(is_failing, Ordering::Relaxed);
}

/// Reads an order. It fails for the dead key.
pub(super) fn accept(payload: Option<&[u8]>) -> Result<CustomerOrder> {
    static STARTED: Once = Once::new();
    // An error is ignored here, because a broken pipe also fails the next write.
    STARTED.call_once(|| _ = ChildEvent::Started.write());
    let order: CustomerOrder = serde_json::from_slice(payload.unwrap_or_default())?;
    ensure!(!(order.has_dead_key() && IS_FAILING.load(Ordering::Relaxed)), "the customer is down");
    Ok(order)
}

/// Waits for as long as the order says, reports it as finished, and returns its id.
pub(super) async fn handle(payload: Option<&[u8]>) -> Result<usize> {
    let order = accept(payload)?;
    if order.millis > 0 {
        tokio::time::sleep(Duration::from_millis(order.millis)).await;
    }
    ChildEvent::Finished(order.id).write().map(|()| order.id)
}

/// The same for a plain consumer, which must retry by itself if it is not to lose the order.
pub(super) async fn handle_with_retries(payload: Option<&[u8]>) -> Result<usize> {
    while accept(payload).is_err() {
        tokio::time::sleep(RETRY_WAIT).await;
    }
    handle(payload).await
}
