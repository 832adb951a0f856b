//! Settings, made from librdkafka's properties. The defaults are librdkafka's, except where a comment
//! says otherwise.

mod address;
mod client;
mod fetch;
mod produce;
mod properties;
mod sasl;
mod tls;

pub use self::address::Address;
pub(crate) use self::client::ClientConfig;
pub use self::fetch::FetchConfig;
pub(crate) use self::fetch::LEAST_MEMORY;
pub use self::produce::{ProduceConfig, Purpose, TransactionConfig};
pub use self::properties::{PropertyError, UnusedProperty};
pub(crate) use self::sasl::Sasl;
pub(crate) use self::tls::TlsConfig;
