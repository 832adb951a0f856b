//! How far any Kafka consumer group is behind, whichever client it uses. It neither joins a group
//! nor changes it.
//!
//! ```no_run
//! use lowmark_lag::{Cluster, Monitor};
//!
//! # async fn run() -> Result<(), lowmark_lag::Error> {
//! let cluster = Cluster::builder("localhost:9092").build()?;
//! let group = cluster.group("billing").await?;
//! println!("{:?} records behind", group.totals().lag);
//!
//! // Rates, times and verdicts need repeated polls.
//! let monitor = Monitor::builder(cluster).build();
//! loop {
//!     for group in monitor.poll().await?.groups {
//!         let (verdict, reason) = group.verdict();
//!         println!("{:?} is {verdict}: {reason}", group.name);
//!     }
//!     tokio::time::sleep(std::time::Duration::from_secs(10)).await;
//! }
//! # }
//! ```
//!
//! What is not known is `None`, and never 0. A partition or a group that cannot be looked up has a
//! `problem`, and does not keep the others from being reported.
//!
//! # Features
//!
//! - `aws`: the IAM login of Amazon MSK. It turns `tls` on, as `kerberos` and `oidc` do.
//! - `kerberos`: Kerberos, with the system's Cyrus SASL.
//! - `oidc`: tokens from an OIDC provider.
//! - `tls`: TLS with JKS, PKCS12 or PEM stores, and SCRAM, with the system's OpenSSL.
//! - `tls-vendored`: the same, with OpenSSL built from source and linked statically.

mod ages;
mod cluster;
mod error;
mod history;
mod monitor;
mod offsets;
mod partition_lag;
mod properties;
mod query;
mod report;
mod timeline;
mod totals;
mod verdict;

pub use lowmark_core::TopicPartition;
pub use lowmark_kafka::admin::{GroupMember, GroupState, Protocol};

pub use crate::cluster::{Cluster, ClusterBuilder};
pub use crate::error::{Error, ErrorKind};
pub use crate::history::Trend;
pub use crate::monitor::{Monitor, MonitorBuilder};
pub use crate::offsets::Offsets;
pub use crate::partition_lag::PartitionLag;
pub use crate::report::{GroupLag, Report};
pub use crate::totals::Totals;
pub use crate::verdict::{Thresholds, Verdict};
