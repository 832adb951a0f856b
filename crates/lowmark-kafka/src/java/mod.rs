//! Translates the connection settings of Java's client into librdkafka's. A value may be a secret, so no
//! error repeats such a value.

mod sasl;
mod settings;
mod tls;

pub use self::sasl::translate as translate_sasl;
pub use self::settings::JavaSettings;
pub use self::tls::translate as translate_tls;
