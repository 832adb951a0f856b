//! Exactly once for [`lowmark`]: a record's writes and the fact that it is finished are one SQL
//! transaction, also when records finish out of order.
//!
//! ```no_run
//! use lowmark::{Consumer, Record};
//! use lowmark_sql::SqlStore;
//! use sqlx::{PgConnection, PgPool};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let store = SqlStore::new(PgPool::connect("postgres://localhost/bank").await?);
//! store.migrate().await?;
//!
//! let consumer = Consumer::builder("localhost:9092", "visits").topic("page-views").build()?;
//! store
//!     .run(consumer, async |record: Record, tx: &mut PgConnection| {
//!         sqlx::query("UPDATE pages SET views = views + 1 WHERE path = $1")
//!             .bind(record.key().map(String::from_utf8_lossy))
//!             .execute(&mut *tx)
//!             .await?;
//!         Ok(())
//!     })
//!     .await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Features
//!
//! - `postgres`: PostgreSQL 12 and later.
//! - `mysql`: MySQL 8.0.16 and later, and MariaDB 10.2.1 and later.
//! - `sqlite`: a local file, with SQLite built in.
//!
//! For TLS to the database, turn on one of sqlx's `tls-*` features.

mod broken_connections;
mod connection_cache;
mod dialect;
mod error;
mod handler;
#[cfg(test)]
mod late_saves;
mod leases;
mod operator;
mod pool;
mod schema;
mod statements;
mod store;
mod transaction;

pub use sqlx;

pub use crate::dialect::SqlDatabase;
pub use crate::error::Error;
pub use crate::handler::{SqlBatchHandler, SqlHandler};
pub use crate::store::SqlStore;
