//! Trust stores and key stores: JKS, PKCS12 and PEM.
//!
//! A file's content tells its format, because Java too reads a PKCS12 file whose type is given as
//! JKS, which is the default type.

pub mod jks;
#[cfg(feature = "tls")]
mod read;
#[cfg(feature = "tls")]
mod unlock;

#[cfg(feature = "tls")]
pub use self::read::{Identity, read_key_store, read_trust_store, system_certificates, to_pem};
#[cfg(feature = "oidc")]
pub(crate) use self::read::{read_file, trusted_in};
