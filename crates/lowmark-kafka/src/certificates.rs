//! Notices that a client's certificate files have changed. librdkafka reads them only when a client
//! is made (`rd_kafka_ssl_ctx_init` in rdkafka_ssl.c), so it takes a new client to use the new ones.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::config::Properties;
use crate::ffi::Role;

const FILES: [&str; 6] = [
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.crl.location",
    "ssl.key.location",
    "ssl.keystore.location",
    "ssl.truststore.location",
];

/// The certificate files as they were at one moment. Take it before the client is made.
pub(crate) struct Certificates {
    properties: Properties,
    role: Role,
    /// A hash of the files, so that no key is kept.
    seen: u64,
}

impl Certificates {
    pub(crate) fn read(properties: &Properties, role: Role) -> Self {
        Self { properties: properties.clone(), role, seen: hash_files(properties) }
    }

    /// Whether the files have changed, and can be used. In the middle of a renewal they cannot.
    pub(crate) fn are_renewed(&self) -> bool {
        hash_files(&self.properties) != self.seen && self.properties.validate(self.role).is_ok()
    }

    pub(crate) fn properties(&self) -> &Properties {
        &self.properties
    }
}

fn hash_files(properties: &Properties) -> u64 {
    let mut hasher = DefaultHasher::new();
    FILES.map(|name| fs::read(properties.get(name)?).ok()).hash(&mut hasher);
    hasher.finish()
}
