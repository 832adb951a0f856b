//! Translates the connection settings of Java's client into librdkafka's. A value may be a secret, so no
//! error repeats such a value.

mod jaas;
mod kerberos;
mod sasl;
mod settings;
mod tls;
mod tokens;

pub use self::sasl::{JAVA_LOGIN_PROPERTIES, client_entry, translate as translate_sasl};
pub use self::settings::JavaSettings;
pub use self::tls::translate as translate_tls;
