//! How long topics keep their records.

use std::collections::BTreeMap;
use std::time::Duration;

use lowmark_core::ClientError as Error;

use super::client::Admin;

/// What a topic deletes.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// The age at which it deletes a record, if it does.
    pub age: Option<Duration>,
    /// Whether it deletes a record for a newer one with its key.
    pub compacts: bool,
    /// If it does, the least time for which it keeps a tombstone.
    pub tombstone_age: Duration,
}

impl Admin {
    /// The retention of those of the topics whose settings the user may read.
    pub fn retention(&self, topics: &[&str]) -> Result<BTreeMap<String, Retention>, Error> {
        let configs = self.client.describe_topic_configs(self.live_broker()?, topics)?;
        Ok(configs
            .into_iter()
            .filter_map(|(topic, config)| Some((topic, parse(&config)?)))
            .collect())
    }
}

fn parse(config: &BTreeMap<String, String>) -> Option<Retention> {
    let (policy, age) = (config.get("cleanup.policy")?, config.get("retention.ms")?);
    // An age of -1 means no limit, and does not parse.
    let age = age.parse().ok().map(Duration::from_millis).filter(|_| policy.contains("delete"));
    let tombstone_age = config.get("delete.retention.ms").and_then(|it| it.parse().ok());
    let tombstone_age = tombstone_age.map_or(Duration::ZERO, Duration::from_millis);
    Some(Retention { age, compacts: policy.contains("compact"), tombstone_age })
}
