//! A Kafka consumer that runs thousands of records at once, keeps key or partition order, and
//! never commits past unfinished work.
//!
//! ```no_run
//! use lowmark::{Consumer, Record};
//!
//! # async fn charge(_: Option<&[u8]>) -> std::io::Result<()> { Ok(()) }
//! # async fn run() -> Result<(), lowmark::Error> {
//! let consumer = Consumer::builder("localhost:9092", "billing")
//!     .topic("orders")
//!     .concurrency(1_000)
//!     .shutdown_on(tokio::signal::ctrl_c())
//!     .build()?;
//!
//! consumer
//!     .run(async |record: Record| {
//!         charge(record.payload()).await?; // any error is retried
//!         Ok(())
//!     })
//!     .await
//! # }
//! ```
//!
//! - [`Builder`] has every setting, and reads them from properties or the environment too.
//! - A [`Handler`] gets a [`Record`], and says with a [`Failure`] what went wrong.
//!   [`Consumer::run_batch`] hands over many records at a time.
//! - [`Consumer::run_with_output`] writes each record's outputs to Kafka, exactly once if you ask.
//! - [`Control`] pauses, commits, shuts down and shows the [`Status`]. It also lists and resolves
//!   stuck records, and seeks.
//! - An [`OffsetStore`] keeps offsets outside Kafka. The crate `lowmark-sql` keeps them in your SQL
//!   transaction, for exactly once.
//!
//! Records that must run one after another form a *lane* ([`Order`]). A record is *finished* when
//! its handler returned `Ok`, the dead-letter topic acknowledged it, or your policy skipped it. A
//! partition's *watermark* is its lowest unfinished offset, and is what lowmark commits. Delivery
//! is at least once: a crash repeats what finished after the last commit.
//!
//! # Features
//!
//! - `aws`: the IAM login of Amazon MSK. It turns `tls` on, as `kerberos` and `oidc` do.
//! - `json`: `Record::json`.
//! - `kerberos`: Kerberos, with the system's GSSAPI and Cyrus SASL.
//! - `oidc`: tokens from an OIDC provider.
//! - `opentelemetry`: an attempt's span continues its record's `traceparent`, and outputs carry it on.
//! - `serde`: `Serialize` for [`Status`].
//! - `testing`: the module `testing`, with a broker for your tests.
//! - `tls`: TLS with JKS, PKCS12 or PEM stores, SCRAM and OAUTHBEARER, with the system's OpenSSL.
//! - `tls-vendored`: the same, with OpenSSL built from source and linked statically.

#[doc(hidden)]
#[path = "transactional/mod.rs"]
pub mod __transactional;
mod batch;
mod builder;
mod consumer;
mod control;
mod dead_letter;
mod driver;
mod error;
mod failure;
mod fetcher;
mod handler;
mod hooks;
#[cfg(feature = "json")]
mod json;
mod lanes;
mod metrics;
mod oauth;
mod output;
mod patterns;
mod problems;
mod properties;
mod record;
mod requests;
mod reused;
mod router;
#[cfg(feature = "serde")]
mod serialize;
mod settings;
mod shared;
mod status;
mod store;
mod stuck;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "opentelemetry")]
mod trace_context;
mod worker;

pub use lowmark_core::{
    Decision, End, Order, OutOfRange, ParseSettingError, Resolution, SeekTo, Start, State,
    TopicPartition,
};
pub use tracing::Level;

pub use crate::batch::{Batching, FailedRecords};
pub use crate::builder::Builder;
pub use crate::consumer::Consumer;
pub use crate::control::{Committed, Control, PendingCommit};
pub use crate::dead_letter::DeadLetter;
pub use crate::error::{Error, ErrorKind};
pub use crate::failure::{Failure, FailureError};
pub use crate::handler::{BatchHandler, Handler};
pub use crate::hooks::{Assigned, Revoked};
pub use crate::oauth::OAuthToken;
pub use crate::output::{BatchOutbox, BatchOutputHandler, Message, Outbox, Output, OutputHandler};
pub use crate::record::{Header, Origin, Record, RecordBuilder};
pub use crate::router::Router;
pub use crate::status::{
    LongestAttempt, OldestUnfinished, OutputStatus, PartitionStatus, Status, Throttle,
    ThrottleReason,
};
pub use crate::store::{MemoryStore, OffsetStore, StoredOffset};
pub use crate::stuck::StuckRecord;
