//! The properties files that vendors hand out, against Apache Kafka, a token endpoint and a KDC.

mod aws;
mod client;
mod cluster;
mod http;
mod issuer;
mod kerberos;
mod oidc;
mod stores;
