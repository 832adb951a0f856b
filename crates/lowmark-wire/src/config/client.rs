//! The settings that a fetcher and a producer share: how to reach the brokers.

use std::time::Duration;

use lowmark_core::Backoff;

use super::properties::{Properties, PropertyError};
use super::{Address, Sasl, TlsConfig};

#[derive(Clone)]
pub(crate) struct ClientConfig {
    pub(crate) bootstrap: Vec<Address>,
    /// Whether the bootstrap servers go by their canonical names in TLS and Kerberos (KIP-235).
    pub(crate) has_aliases: bool,
    pub(crate) client_id: String,
    /// The limit of a reply, and of a batch once it is opened.
    pub(crate) max_reply_bytes: usize,
    pub(crate) retry_backoff: Backoff,
    pub(crate) reconnect_backoff: Backoff,
    pub(crate) metadata_backoff: Backoff,
    pub(crate) metadata_interval: Option<Duration>,
    /// How long metadata may fail before the bootstrap servers are asked, if they ever are again.
    pub(crate) rebootstrap_after: Option<Duration>,
    pub(crate) socket: SocketConfig,
    pub(crate) tls: Option<TlsConfig>,
    pub(crate) sasl: Option<Sasl>,
}

impl ClientConfig {
    pub(super) fn take(
        brokers: &str,
        set: &mut Properties<'_>,
        default_reply_bytes: usize,
    ) -> Result<Self, PropertyError> {
        let listed = brokers.split([',', ' ']).filter(|broker| !broker.is_empty());
        let bootstrap = listed.map(Address::parse).collect::<Option<Vec<_>>>();
        let Some(bootstrap) = bootstrap.filter(|list| !list.is_empty()) else {
            return Err(PropertyError::new("bootstrap.servers", "is not a list of host:port"));
        };
        let lookups =
            [("use_all_dns_ips", false), ("resolve_canonical_bootstrap_servers_only", true)];
        let has_aliases = set.choice("client.dns.lookup", false, &lookups)?;
        let protocols = [
            ("plaintext", (false, false)),
            ("ssl", (true, false)),
            ("sasl_plaintext", (false, true)),
            ("sasl_ssl", (true, true)),
        ];
        let (has_tls, has_sasl) = set.choice("security.protocol", (false, false), &protocols)?;
        if has_tls && !cfg!(feature = "tls") {
            let reason = "needs TLS, and lowmark was built without the feature `tls`";
            return Err(PropertyError::new("security.protocol", reason));
        }

        let strategies = [("rebootstrap", true), ("none", false)];
        let rebootstraps = set.choice("metadata.recovery.strategy", true, &strategies)?;
        let rebootstrap_after = set.millis("metadata.recovery.rebootstrap.trigger.ms", 300_000)?;
        // lowmark's default, so that a leader that moved without an error is found soon.
        let metadata_interval = set.number("topic.metadata.refresh.interval.ms", 30_000)?;
        let retry_cap = set.millis("retry.backoff.max.ms", 1000)?;
        Ok(Self {
            bootstrap,
            has_aliases,
            client_id: set.text("client.id").unwrap_or_else(|| "lowmark".into()),
            max_reply_bytes: set.size("receive.message.max.bytes", default_reply_bytes as i32)?,
            retry_backoff: Backoff { first: set.millis("retry.backoff.ms", 100)?, cap: retry_cap },
            reconnect_backoff: Backoff {
                first: set.millis("reconnect.backoff.ms", 100)?,
                cap: set.millis("reconnect.backoff.max.ms", 10_000)?,
            },
            metadata_backoff: Backoff {
                first: set.millis("topic.metadata.refresh.fast.interval.ms", 100)?,
                cap: retry_cap,
            },
            metadata_interval: (metadata_interval > 0)
                .then(|| Duration::from_millis(metadata_interval as u64)),
            rebootstrap_after: rebootstraps.then_some(rebootstrap_after),
            socket: SocketConfig::take(set)?,
            tls: Some(TlsConfig::take(set)?).filter(|_| has_tls),
            sasl: Sasl::take(brokers, set, has_sasl)?,
        })
    }

    /// Whether a property is for another protocol or mechanism.
    pub(super) fn login_ignores(&self, name: &str) -> bool {
        let has_password = matches!(self.sasl, Some(Sasl::Plain { .. } | Sasl::Scram { .. }));
        match name {
            "sasl.username" | "sasl.password" => !has_password,
            _ if name.starts_with("sasl.") => self.sasl.is_none(),
            _ => name.contains("ssl.") && self.tls.is_none(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct SocketConfig {
    pub(crate) timeout: Duration,
    pub(crate) setup_timeout: Duration,
    pub(crate) max_idle: Duration,
    pub(crate) send_buffer: usize,
    pub(crate) receive_buffer: usize,
    pub(crate) keepalive: bool,
    pub(crate) no_delay: bool,
    /// Whether to use only IPv4 or only IPv6, if not both.
    pub(crate) only_ipv4: Option<bool>,
}

impl SocketConfig {
    fn take(set: &mut Properties<'_>) -> Result<Self, PropertyError> {
        let families = [("any", None), ("v4", Some(true)), ("v6", Some(false))];
        // Azure's load balancers drop a connection without notice after four idle minutes.
        let max_idle = set.millis("connections.max.idle.ms", 230_000)?;
        Ok(Self {
            timeout: set.millis("socket.timeout.ms", 60_000)?,
            setup_timeout: set.millis("socket.connection.setup.timeout.ms", 30_000)?,
            max_idle: if max_idle.is_zero() { Duration::MAX } else { max_idle },
            send_buffer: set.size("socket.send.buffer.bytes", 0)?,
            receive_buffer: set.size("socket.receive.buffer.bytes", 0)?,
            keepalive: set.flag("socket.keepalive.enable", false)?,
            no_delay: set.flag("socket.nagle.disable", true)?,
            only_ipv4: set.choice("broker.address.family", None, &families)?,
        })
    }
}
