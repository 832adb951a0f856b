//! The connection to a cluster, and one-off queries of its groups.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use lowmark_kafka::admin::Admin;
use lowmark_kafka::{Cause, Login, Properties};
use parking_lot::Mutex;

use crate::error::{Error, ErrorKind};
use crate::properties;
use crate::query::{ReportScope, query_report};
use crate::report::{GroupLag, Report};

/// The longest timeout that the client takes for a request.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

/// A Kafka cluster. Its clones share their connections, and its calls panic outside a tokio
/// runtime.
///
/// The user needs the right to describe the groups and their topics. The time until retention by
/// age also needs the right to describe the topics' configs.
#[derive(Clone)]
pub struct Cluster {
    /// It is replaced when the certificate files have changed.
    admin: Arc<Mutex<Arc<Admin>>>,
    brokers: Arc<str>,
}

/// A cluster's settings; see [`Cluster::builder`].
#[derive(Debug)]
#[must_use]
pub struct ClusterBuilder {
    brokers: String,
    properties: Properties,
    timeout: Duration,
}

impl Cluster {
    /// Returns a builder. `brokers` is `host:port`, or several of them with commas between.
    /// It may be empty if a [properties file](ClusterBuilder::properties_file) has them.
    pub fn builder(brokers: impl Into<String>) -> ClusterBuilder {
        let (properties, timeout) = (Properties::default(), Duration::from_secs(10));
        ClusterBuilder { brokers: brokers.into(), properties, timeout }
    }

    /// One group's lag.
    ///
    /// # Errors
    ///
    /// See [`ErrorKind`]. A partition that cannot be looked up is no error.
    pub async fn group(&self, name: &str) -> Result<GroupLag, Error> {
        let scope = ReportScope { names: Some([name.to_owned()].into()), ..ReportScope::default() };
        let (mut report, errors) = self.ask(move |admin| query_report(admin, &scope, [])).await?;
        if let Some(error) = errors.into_iter().next() {
            return Err(Error::client(error.context(format!("group {name:?}"))));
        }
        let missing =
            || Error::new(ErrorKind::MissingGroup, format!("group {name:?} does not exist"));
        report.groups.pop().ok_or_else(missing)
    }

    /// Every group's lag.
    ///
    /// # Errors
    ///
    /// See [`ErrorKind`]. A group that cannot be looked up is no error.
    pub async fn groups(&self) -> Result<Report, Error> {
        Ok(self.ask(|admin| query_report(admin, &ReportScope::default(), [])).await?.0)
    }

    /// The lag of these groups, as [`groups`](Self::groups) gives that of all.
    ///
    /// # Errors
    ///
    /// See [`ErrorKind`]. A group that does not exist is in [`Report::missing_groups`].
    pub async fn named_groups(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Report, Error> {
        let scope = ReportScope {
            names: Some(names.into_iter().map(Into::into).collect()),
            ..ReportScope::default()
        };
        Ok(self.ask(move |admin| query_report(admin, &scope, [])).await?.0)
    }

    /// Reads only the commits and log ends, which is what Kafka's tool shows, of these groups or
    /// else of all. It is for lowmark's command line.
    #[doc(hidden)]
    pub async fn commits_and_ends(&self, names: Option<BTreeSet<String>>) -> Result<Report, Error> {
        let scope = ReportScope { names, only_ends: true, ..ReportScope::default() };
        Ok(self.ask(move |admin| query_report(admin, &scope, [])).await?.0)
    }

    /// Runs blocking requests, once a broker has answered. It is for lowmark's command line.
    #[doc(hidden)]
    pub async fn ask<T: Send + 'static>(
        &self,
        requests: impl FnOnce(&Admin) -> Result<T, lowmark_kafka::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let Self { admin, brokers } = self.clone();
        let explain = move |error: lowmark_kafka::Error| match error.cause {
            Cause::Refused => error.context(format!("the login to {brokers:?} failed")),
            _ => error.context(format!(
                "no answer from {brokers:?} (are the address and security.protocol right?)"
            )),
        };
        let ask = move || {
            let mut current = admin.lock().clone();
            if let Some(renewed) = current.renewed() {
                current = Arc::new(renewed);
                *admin.lock() = current.clone();
            }
            current.reach().map_err(explain).and_then(|()| requests(&current))
        };
        match tokio::task::spawn_blocking(ask).await.map_err(|error| error.try_into_panic()) {
            Ok(answer) => answer.map_err(Error::client),
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(cancelled)) => Err(Error::new(ErrorKind::Unreachable, cancelled)),
        }
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster").field(&self.brokers).finish()
    }
}

impl ClusterBuilder {
    /// Sets a librdkafka property, such as those of TLS and SASL.
    pub fn set(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.properties.set(name, value);
        self
    }

    /// Takes the connection's settings from a client's properties file, with Java's names or
    /// librdkafka's. Its other settings are left out, and its brokers count only if there are none yet.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with what to do about a setting that librdkafka has no match for.
    pub fn properties_file(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let read = properties::read(path, &mut self.properties);
        let brokers =
            read.map_err(|why| Error::new(ErrorKind::Config, format!("{path:?}: {why}")))?;
        if self.brokers.is_empty() {
            self.brokers = brokers.unwrap_or_default();
        }
        Ok(self)
    }

    /// The brokers so far, for another client of the same cluster.
    #[doc(hidden)]
    pub fn brokers(&self) -> &str {
        &self.brokers
    }

    /// The librdkafka properties so far, with their secrets, for another client of the same cluster.
    #[doc(hidden)]
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.properties.iter()
    }

    /// How long each request may take. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Checks the settings, and starts to connect in the background.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`].
    pub fn build(self) -> Result<Cluster, Error> {
        let Self { brokers, properties, timeout } = self;
        if brokers.split(',').all(|broker| broker.trim().is_empty()) {
            return Err(Error::new(ErrorKind::Config, "the list of brokers is empty"));
        }
        if timeout.as_millis() == 0 || timeout > LONGEST_TIMEOUT {
            return Err(Error::new(ErrorKind::Config, "the timeout must be from 1 ms to an hour"));
        }
        let login = Login::new(properties.iter().chain([("bootstrap.servers", &*brokers)]));
        if login.map_err(Error::client)?.lacks_tokens() {
            let why = "sasl.mechanism=OAUTHBEARER needs sasl.oauthbearer.token.endpoint.url";
            return Err(Error::new(ErrorKind::Config, why));
        }
        let admin = Admin::new(&brokers, &properties, timeout).map_err(Error::client)?;
        Ok(Cluster { admin: Arc::new(Mutex::new(Arc::new(admin))), brokers: brokers.into() })
    }
}
