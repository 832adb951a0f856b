//! The fetcher's settings, made from librdkafka's properties. The defaults are librdkafka's,
//! except where a comment says otherwise.

use std::fmt;
use std::time::Duration;

use lowmark_core::Backoff;

use crate::properties::{NeedsFallback, Properties, UnusedProperty};

/// The fetcher may always use this much memory, so that a tiny budget still fetches whole batches.
const LEAST_MEMORY: usize = 8 << 20;
const DEFAULT_PORT: u16 = 9092;

/// A broker's host and port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A name, or an IP address without brackets.
    pub host: String,
    /// The port.
    pub port: u16,
}

impl Address {
    /// Reads `[listener://]host[:port]`, where an IPv6 address with a port is in brackets.
    fn parse(text: &str) -> Option<Self> {
        let text = text.split_once("://").map_or(text, |(_, rest)| rest).split('/').next()?;
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                (host, port.parse().ok()?)
            }
            _ => (text, DEFAULT_PORT),
        };
        Some(Self::new(host, port))
    }

    /// The address of a host, which may be in brackets.
    pub fn new(host: &str, port: u16) -> Self {
        let host = host.trim_start_matches('[').trim_end_matches(']');
        Self { host: if host.is_empty() { "localhost" } else { host }.into(), port }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, port) = (self.host.escape_debug(), self.port);
        if self.host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

/// The settings of a [`NativeFetcher`](crate::NativeFetcher). `Debug` shows no secret.
#[derive(Clone)]
pub struct Config {
    pub(crate) bootstrap: Vec<Address>,
    pub(crate) memory_limit: usize,
    /// The most room that a partition must have before its dropped bytes are fetched again. With
    /// less, they would soon be dropped once more. More might never come free in a small budget.
    pub(crate) refetch_room: usize,
    pub(crate) client_id: String,
    pub(crate) rack: String,
    pub(crate) read_committed: bool,
    pub(crate) check_crcs: bool,
    pub(crate) max_wait: Duration,
    pub(crate) min_bytes: usize,
    pub(crate) max_request_bytes: usize,
    pub(crate) max_partition_bytes: usize,
    /// The limit of a reply, and of a batch once it is opened.
    pub(crate) max_reply_bytes: usize,
    pub(crate) error_backoff: Duration,
    pub(crate) retry_backoff: Backoff,
    pub(crate) reconnect_backoff: Backoff,
    pub(crate) metadata_backoff: Backoff,
    pub(crate) metadata_interval: Option<Duration>,
    /// How long metadata may fail before the bootstrap servers are asked, if they ever are again.
    pub(crate) rebootstrap_after: Option<Duration>,
    pub(crate) socket: SocketConfig,
    pub(crate) tls: Option<TlsConfig>,
    pub(crate) sasl: Option<Sasl>,
    unused: Vec<UnusedProperty>,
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

/// The `ssl.*` properties.
#[derive(Clone)]
#[cfg_attr(not(feature = "tls"), expect(dead_code, reason = "only TLS connections read it"))]
pub(crate) struct TlsConfig {
    pub(crate) verify_certificate: bool,
    pub(crate) verify_host: bool,
    pub(crate) ca_location: Option<String>,
    pub(crate) ca_pem: Option<String>,
    pub(crate) crl_location: Option<String>,
    pub(crate) certificate_location: Option<String>,
    pub(crate) certificate_pem: Option<String>,
    pub(crate) key_location: Option<String>,
    pub(crate) key_pem: Option<String>,
    pub(crate) key_password: Option<String>,
    pub(crate) keystore_location: Option<String>,
    pub(crate) keystore_password: Option<String>,
    pub(crate) cipher_suites: Option<String>,
    pub(crate) curves: Option<String>,
    pub(crate) signature_algorithms: Option<String>,
}

#[derive(Clone)]
pub(crate) enum Sasl {
    Plain { username: String, password: String },
    Scram { mechanism: &'static str, username: String, password: String },
    OAuthBearer,
}

impl Config {
    /// Reads the user's librdkafka properties. `memory_limit` is for all that the fetcher holds,
    /// and is raised to 8 MiB if it is less.
    ///
    /// # Errors
    ///
    /// Names a property that only librdkafka's fetcher can honour. That includes a name or value
    /// that is not known here, which librdkafka will refuse if it does not know it either.
    pub fn new<'a>(
        brokers: &str,
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
        memory_limit: usize,
    ) -> Result<Self, NeedsFallback> {
        let mut set = Properties::new(properties);
        let listed = brokers.split([',', ' ']).filter(|broker| !broker.is_empty());
        let bootstrap = listed.map(Address::parse).collect::<Option<Vec<_>>>();
        let Some(bootstrap) = bootstrap.filter(|list| !list.is_empty()) else {
            return Err(NeedsFallback::new("bootstrap.servers", "is not a list of host:port"));
        };
        if !set.flag("api.version.request", true)? {
            let reason = "is off, which is for brokers that only librdkafka can read";
            return Err(NeedsFallback::new("api.version.request", reason));
        }
        let lookups =
            [("use_all_dns_ips", false), ("resolve_canonical_bootstrap_servers_only", true)];
        if set.choice("client.dns.lookup", false, &lookups)? {
            let reason = "asks for canonical names, which only librdkafka looks up";
            return Err(NeedsFallback::new("client.dns.lookup", reason));
        }
        let protocols = [
            ("plaintext", (false, false)),
            ("ssl", (true, false)),
            ("sasl_plaintext", (false, true)),
            ("sasl_ssl", (true, true)),
        ];
        let (has_tls, has_sasl) = set.choice("security.protocol", (false, false), &protocols)?;
        if has_tls && !cfg!(feature = "tls") {
            let reason = "needs TLS, and lowmark was built without the feature `tls`";
            return Err(NeedsFallback::new("security.protocol", reason));
        }

        let levels = [("read_committed", true), ("read_uncommitted", false)];
        let strategies = [("rebootstrap", true), ("none", false)];
        let rebootstraps = set.choice("metadata.recovery.strategy", true, &strategies)?;
        let rebootstrap_after = set.millis("metadata.recovery.rebootstrap.trigger.ms", 300_000)?;
        // lowmark's default, so that a leader that moved without an error is found soon.
        let metadata_interval = set.number("topic.metadata.refresh.interval.ms", 30_000)?;
        let retry_cap = set.millis("retry.backoff.max.ms", 1000)?;
        let max_request_bytes = set.size("fetch.max.bytes", 50 << 20)?;
        let default_reply_bytes = (max_request_bytes + 512).clamp(100_000_000, i32::MAX as usize);
        Ok(Self {
            bootstrap,
            refetch_room: (memory_limit / 2).min(1 << 20),
            memory_limit: memory_limit.clamp(LEAST_MEMORY, usize::MAX / 16),
            client_id: set.text("client.id").unwrap_or_else(|| "lowmark".into()),
            rack: set.exact_text("client.rack").unwrap_or_default(),
            read_committed: set.choice("isolation.level", true, &levels)?,
            // As in the Java client. Without it a damaged batch reaches the handler.
            check_crcs: set.flag("check.crcs", true)?,
            max_wait: set.millis("fetch.wait.max.ms", 500)?,
            min_bytes: set.size("fetch.min.bytes", 1)?,
            max_request_bytes,
            // Twice librdkafka's, so that a lone partition gets several large batches at a time.
            max_partition_bytes: set.size("max.partition.fetch.bytes", 2 << 20)?,
            max_reply_bytes: set.size("receive.message.max.bytes", default_reply_bytes as i32)?,
            error_backoff: set.millis("fetch.error.backoff.ms", 500)?,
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
            socket: SocketConfig::take(&mut set)?,
            tls: Some(TlsConfig::take(&mut set)?).filter(|_| has_tls),
            sasl: Sasl::take(&mut set, has_sasl)?,
            unused: set.finish()?,
        })
    }

    /// The settings for a fetcher that needs only the first record of each partition.
    pub(crate) fn for_probe(&self) -> Self {
        let (memory_limit, max_partition_bytes) = (LEAST_MEMORY, 16 << 10);
        Self { memory_limit, max_partition_bytes, rack: String::new(), ..self.clone() }
    }

    /// The same with the least memory, for a second fetcher that reads a few partitions again.
    pub fn with_least_memory(&self) -> Self {
        Self { memory_limit: LEAST_MEMORY, ..self.clone() }
    }

    /// The properties that were set and have no effect on fetching.
    pub fn unused(&self) -> &[UnusedProperty] {
        &self.unused
    }

    /// The bytes that the fetcher may hold.
    pub fn memory_limit(&self) -> usize {
        self.memory_limit
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("bootstrap", &self.bootstrap)
            .field("memory_limit", &self.memory_limit)
            .finish_non_exhaustive()
    }
}

impl SocketConfig {
    fn take(set: &mut Properties<'_>) -> Result<Self, NeedsFallback> {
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

impl TlsConfig {
    pub(crate) fn has_certificate(&self) -> bool {
        [&self.certificate_location, &self.certificate_pem, &self.keystore_location]
            .iter()
            .any(|source| source.is_some())
    }

    #[cfg(feature = "tls")]
    pub(crate) fn without_certificate(&self) -> Self {
        Self {
            certificate_location: None,
            certificate_pem: None,
            key_location: None,
            key_pem: None,
            keystore_location: None,
            ..self.clone()
        }
    }

    fn take(set: &mut Properties<'_>) -> Result<Self, NeedsFallback> {
        let algorithms = [("https", true), ("none", false)];
        Ok(Self {
            verify_certificate: set.flag("enable.ssl.certificate.verification", true)?,
            verify_host: set.choice("ssl.endpoint.identification.algorithm", true, &algorithms)?,
            ca_location: set.text("ssl.ca.location"),
            ca_pem: set.text("ssl.ca.pem"),
            crl_location: set.text("ssl.crl.location"),
            certificate_location: set.text("ssl.certificate.location"),
            certificate_pem: set.text("ssl.certificate.pem"),
            key_location: set.text("ssl.key.location"),
            key_pem: set.text("ssl.key.pem"),
            key_password: set.text("ssl.key.password"),
            keystore_location: set.text("ssl.keystore.location"),
            keystore_password: set.text("ssl.keystore.password"),
            cipher_suites: set.text("ssl.cipher.suites"),
            curves: set.text("ssl.curves.list"),
            signature_algorithms: set.text("ssl.sigalgs.list"),
        })
    }
}

impl Sasl {
    fn take(set: &mut Properties<'_>, is_used: bool) -> Result<Option<Self>, NeedsFallback> {
        let mechanism = set.text("sasl.mechanism");
        let username = set.text("sasl.username").unwrap_or_default();
        let password = set.text("sasl.password").unwrap_or_default();
        let methods = [("default", false), ("oidc", true)];
        let is_oidc = set.choice("sasl.oauthbearer.method", false, &methods)?;
        let is_unsecured = set.flag("enable.sasl.oauthbearer.unsecure.jwt", false)?;
        let (property, reason) = match mechanism.as_deref().unwrap_or("GSSAPI") {
            _ if !is_used => return Ok(None),
            "PLAIN" => return Ok(Some(Self::Plain { username, password })),
            "SCRAM-SHA-256" => {
                return Ok(Some(Self::Scram { mechanism: "SCRAM-SHA-256", username, password }));
            }
            "SCRAM-SHA-512" => {
                return Ok(Some(Self::Scram { mechanism: "SCRAM-SHA-512", username, password }));
            }
            "OAUTHBEARER" if is_oidc => {
                ("sasl.oauthbearer.method", "asks for OIDC, which only librdkafka has")
            }
            "OAUTHBEARER" if is_unsecured => (
                "enable.sasl.oauthbearer.unsecure.jwt",
                "asks for unsecured tokens, which only librdkafka makes",
            ),
            "OAUTHBEARER" => return Ok(Some(Self::OAuthBearer)),
            "GSSAPI" => ("sasl.mechanism", "is GSSAPI (Kerberos), which only librdkafka has"),
            _ => ("sasl.mechanism", "names a mechanism that lowmark's fetcher does not have"),
        };
        Err(NeedsFallback::new(property, reason))
    }
}
