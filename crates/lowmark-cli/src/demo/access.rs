//! How the demo's plain rdkafka clients reach the cluster, and log in as lowmark does.

use std::time::Duration;

use anyhow::Result;
use lowmark_kafka::{Login, set_rdkafka_token};
use rdkafka::client::Client;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::{ClientConfig, ClientContext};
use serde::{Deserialize, Serialize};

const TOKEN_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ClusterAccess {
    pub(super) brokers: String,
    pub(super) properties: Vec<(String, String)>,
}

impl ClusterAccess {
    /// Makes a client with more settings. It lives for seconds, so it gets only one token.
    pub(super) fn connect<C, T, Inner>(
        &self,
        settings: &[(&str, &str)],
        context: C,
        instance: impl FnOnce(&T) -> &Client<Inner>,
    ) -> Result<T>
    where
        C: ClientContext,
        T: FromClientConfigAndContext<C>,
        Inner: ClientContext,
    {
        let own = self.properties.iter().map(|(name, value)| (&**name, &**value));
        let all =
            own.chain([("bootstrap.servers", &*self.brokers)]).chain(settings.iter().copied());
        let Login { properties, tokens } = Login::new(all)?;
        let owned = properties.iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
        let client = ClientConfig::from_iter(owned).create_with_context(context)?;
        if let Some(tokens) = tokens {
            set_rdkafka_token(instance(&client), &tokens.wait(TOKEN_WAIT)?)?;
        }
        Ok(client)
    }
}
