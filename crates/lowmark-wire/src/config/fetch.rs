//! The fetcher's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::ClientConfig;
use super::properties::{Properties, PropertyError, UnusedProperty};

/// The fetcher may always use this much memory, so that a tiny budget still fetches whole batches.
pub(crate) const LEAST_MEMORY: usize = 8 << 20;

/// The default of `fetch.max.bytes`. Larger replies would delay the first records.
const USUAL_REQUEST_BYTES: usize = 8 << 20;

/// The settings of a [`Fetcher`](crate::Fetcher). `Debug` shows no secret.
#[derive(Clone)]
pub struct FetchConfig {
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) memory_limit: usize,
    /// The most room that a partition must have before its dropped bytes are fetched again. With
    /// less, they would soon be dropped once more. More might never come free in a small budget.
    pub(crate) refetch_room: usize,
    pub(crate) rack: String,
    pub(crate) read_committed: bool,
    pub(crate) check_crcs: bool,
    pub(crate) max_wait: Duration,
    pub(crate) min_bytes: usize,
    pub(crate) max_request_bytes: usize,
    pub(crate) max_partition_bytes: usize,
    pub(crate) error_backoff: Duration,
    unused: Vec<UnusedProperty>,
}

impl FetchConfig {
    /// Reads the user's librdkafka properties. `memory_limit` is for all that the fetcher holds,
    /// and is raised to 8 MiB if it is less.
    ///
    /// # Errors
    ///
    /// Names a property that cannot be honoured. A name that is not known here is left to librdkafka,
    /// and is among the [`unused`](Self::unused).
    pub fn new<'a>(
        brokers: &str,
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
        memory_limit: usize,
    ) -> Result<Self, PropertyError> {
        let mut set = Properties::new(properties);
        let levels = [("read_committed", true), ("read_uncommitted", false)];
        let is_set =
            ["fetch.max.bytes", "max.partition.fetch.bytes"].map(|name| (name, set.has(name)));
        let min_bytes = set.size("fetch.min.bytes", 1)?;
        // Twice librdkafka's, so that a lone partition gets several large batches at a time.
        let max_partition_bytes = set.size("max.partition.fetch.bytes", 2 << 20)?;
        let usual = USUAL_REQUEST_BYTES.max(min_bytes).max(max_partition_bytes);
        let max_request_bytes = set.size("fetch.max.bytes", usual as i32)?;
        let default_reply_bytes = (2 * max_request_bytes).clamp(100_000_000, i32::MAX as usize);
        let mut this = Self {
            client: ClientConfig::take(brokers, &mut set, default_reply_bytes)?.into(),
            refetch_room: (memory_limit / 2).min(1 << 20),
            memory_limit: memory_limit.clamp(LEAST_MEMORY, usize::MAX / 16),
            rack: set.exact_text("client.rack").unwrap_or_default(),
            read_committed: set.choice("isolation.level", true, &levels)?,
            // As in the Java client. Without it a damaged batch reaches the handler.
            check_crcs: set.flag("check.crcs", true)?,
            max_wait: set.millis("fetch.wait.max.ms", 500)?,
            min_bytes,
            max_request_bytes,
            max_partition_bytes,
            error_backoff: set.millis("fetch.error.backoff.ms", 500)?,
            unused: set.finish()?,
        };
        this.check_min_bytes()?;
        for ((name, is_set), bytes) in
            is_set.into_iter().zip([max_request_bytes, max_partition_bytes])
        {
            let reason = this.why_cut(bytes).filter(|_| is_set);
            this.unused
                .extend(reason.map(|reason| UnusedProperty { property: name.into(), reason }));
        }
        Ok(this)
    }

    fn check_min_bytes(&self) -> Result<(), PropertyError> {
        let reason = if self.min_bytes > self.memory_limit / 4 {
            "is over a sixteenth of the memory budget; raise `memory_budget`"
        } else if self.min_bytes > self.max_request_bytes.max(1) {
            "is over fetch.max.bytes"
        } else if self.min_bytes > self.client.max_reply_bytes / 2 {
            "is over half of receive.message.max.bytes"
        } else {
            return Ok(());
        };
        Err(PropertyError::new("fetch.min.bytes", reason))
    }

    /// Why no request asks for so many bytes, if none does. A smaller one is still within that limit.
    fn why_cut(&self, bytes: usize) -> Option<&'static str> {
        if bytes > self.memory_limit / 8 * 3 {
            Some("is not reached: a fetch asks for at most 3/32 of `memory_budget`")
        } else if bytes > self.client.max_reply_bytes / 2 {
            Some("is not reached: a fetch asks for at most half of receive.message.max.bytes")
        } else {
            None
        }
    }

    /// The settings for a fetcher that needs only the first record of each partition.
    pub(crate) fn for_probe(&self) -> Self {
        Self { max_partition_bytes: 16 << 10, rack: String::new(), ..self.with_least_memory() }
    }

    /// The same with the least memory, for a fetcher of records that are in the log already.
    pub fn with_least_memory(&self) -> Self {
        Self { memory_limit: LEAST_MEMORY, min_bytes: 1, ..self.clone() }
    }

    /// The same for a fetcher that also reads open and aborted transactions.
    pub(crate) fn uncommitted(&self) -> Self {
        Self { read_committed: false, ..self.clone() }
    }

    /// The properties that were set and have no effect on fetching, or not their full one.
    pub fn unused(&self) -> &[UnusedProperty] {
        &self.unused
    }

    /// The bytes that the fetcher may hold.
    pub fn memory_limit(&self) -> usize {
        self.memory_limit
    }
}

impl fmt::Debug for FetchConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetchConfig")
            .field("bootstrap", &self.client.bootstrap)
            .field("memory_limit", &self.memory_limit)
            .finish_non_exhaustive()
    }
}
