//! HTTP routes over a lowmark consumer's [`Control`]: its status, probes, and the calls that deal with
//! stuck records. `lowmark ctl` is their client.
//!
//! ```no_run
//! # async fn example(consumer: lowmark::Consumer) -> std::io::Result<()> {
//! let routes = lowmark_admin::router(consumer.control(), std::env::var("LOWMARK_ADMIN_TOKEN").ok());
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:8081").await?;
//! tokio::spawn(axum::serve(listener, routes).into_future());
//! # Ok(())
//! # }
//! ```
//!
//! | Route | Token | Body | Answer |
//! |---|---|---|---|
//! | `GET /live` | | | 200 until the consumer has stopped, and then 503 |
//! | `GET /ready` | | | 200 if [`Status::is_ready`](lowmark::Status::is_ready), or else 503 |
//! | `GET /status` | | | The [`Status`](lowmark::Status) |
//! | `GET /stuck` | Yes | | `{"records": […]}` |
//! | `POST /resolve` | Yes | `{"topic": "t", "partition": 0, "offset": 7, "decision": "skip"}`, or `dead-letter` or `retry` | `{"result": "done"}`, or 409 with another result |
//! | `POST /retry` | Yes | | `{}`, once every back-off has been ended |
//! | `POST /pause`, `/resume` | Yes | `{"partitions": [{"topic": "t", "partition": 0}]}`, or `{}` for all | `{}` |
//! | `POST /seek` | Yes | `{"partitions": […], "to": "earliest"}`, or `latest`, an offset or a time in RFC 3339, as text | `{"partitions": […]}`, each with its `offset` |
//!
//! An error is `{"error": "…"}`. A body may have 256 KiB, and a list 1,000 partitions.

mod refusal;
mod routes;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use lowmark::Control;
use subtle::ConstantTimeEq;

use crate::refusal::Refusal;

const BODY_BYTES: usize = 256 << 10;

/// The routes for a consumer. It listens nowhere: serve it, or nest it in your own router.
///
/// A route that changes something or shows a key needs the header `Authorization: Bearer {token}`. Without
/// a token, or with a blank one, those routes are off. HTTP does not hide the token, so serve them on
/// loopback or behind TLS.
pub fn router(control: Control, token: Option<String>) -> Router {
    let token = token.as_deref().map(str::trim).filter(|it| !it.is_empty()).map(Arc::from);
    Router::new()
        .route("/stuck", get(routes::stuck))
        .route("/resolve", post(routes::resolve))
        .route("/retry", post(routes::retry))
        .route("/pause", post(routes::pause))
        .route("/resume", post(routes::resume))
        .route("/seek", post(routes::seek))
        .route_layer(middleware::from_fn_with_state(token, check_token))
        .route("/live", get(routes::live))
        .route("/ready", get(routes::ready))
        .route("/status", get(routes::status))
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .with_state(control)
}

async fn check_token(
    State(token): State<Option<Arc<str>>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let off = || {
        Refusal::new(
            StatusCode::FORBIDDEN,
            "this route is off, because the service has no admin token",
        )
    };
    let token = token.ok_or_else(off)?;
    let given = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|it| it.as_bytes().split_at_checked(7));
    let is_right = |(scheme, given): (&[u8], &[u8])| {
        scheme.eq_ignore_ascii_case(b"bearer ") && given.ct_eq(token.as_bytes()).into()
    };
    if !given.is_some_and(is_right) {
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, "the bearer token is missing or wrong"));
    }
    Ok(next.run(request).await)
}
