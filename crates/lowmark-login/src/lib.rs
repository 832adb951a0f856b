//! The tokens and certificates with which lowmark's two clients log in: librdkafka, and its own.
//!
//! This crate is internal. Depend on `lowmark`; anything here may change in any release.
//!
//! [`TokenHandle::for_properties`] gives the OAUTHBEARER tokens that a client's properties ask for,
//! and [`stores`] reads trust stores and key stores. No error or log line has a secret.

#![forbid(unsafe_code)]

mod aws;
mod handle;
#[cfg(feature = "oidc")]
mod http;
mod oidc;
mod properties;
mod renewal;
mod source;
pub mod stores;
mod token;
mod unsecured;

pub use handle::TokenHandle;
pub use properties::{LoginError, MSK_IAM, TOKEN_PROPERTIES, join_extensions};
pub use source::unused_token_properties;
pub use token::Token;
