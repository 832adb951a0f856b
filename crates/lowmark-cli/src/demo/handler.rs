//! The handler that every strategy calls.

use std::sync::Once;
use std::time::Duration;

use anyhow::Result;

use super::messages::ChildEvent;
use super::orders::CustomerOrder;

/// Waits for as long as the order says, reports it as finished, and returns its id.
pub(super) async fn handle(payload: Option<&[u8]>) -> Result<usize> {
    static STARTED: Once = Once::new();
    // An error is ignored here, because a broken pipe also fails the next write.
    STARTED.call_once(|| _ = ChildEvent::Started.write());
    let order: CustomerOrder = serde_json::from_slice(payload.unwrap_or_default())?;
    tokio::time::sleep(Duration::from_millis(order.millis)).await;
    ChildEvent::Finished(order.id).write().map(|()| order.id)
}
