//! The admin client, and its first contact with the cluster.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use lowmark_core::{Cause, ClientError as Error, TopicPartition};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::certificates::Certificates;
use crate::config::Properties;
use crate::connector::Connector;
use crate::ffi::error::unanswered;
use crate::ffi::{AdminClient, Consumer, Event, Queue, Role};

/// How long [`Admin::reach`] first waits for an answer before it reads the client's errors.
const FIRST_WAIT: Duration = Duration::from_millis(250);

/// An answer for each partition that was asked about.
pub type Answers<T> = BTreeMap<TopicPartition, Result<T, Error>>;

/// Asks a cluster about its topics and groups.
pub struct Admin {
    /// The client's error events, unless a consumer reads them.
    errors: Option<Queue>,
    certificates: Option<Certificates>,
    pub(crate) client: AdminClient,
}

impl Admin {
    /// A client of its own, whose requests may each take `timeout`. It joins no group, and creates
    /// none of the topics that it asks about.
    pub fn new(brokers: &str, user: &Properties, timeout: Duration) -> Result<Self, Error> {
        let mut all = Properties::default();
        // A short backoff finds a restarted broker soon, and reports an outage once a second.
        all.set("client.id", "lowmark").set("reconnect.backoff.max.ms", 1_000);
        all.set("enable.auto.commit", false);
        user.iter().for_each(|(name, value)| _ = all.set(name, value));
        // An `AdminClient` needs a group of its own. It never joins it and only looks for its
        // coordinator, which also makes a new cluster create the offsets topic.
        if all.get("group.id").is_none_or(str::is_empty) {
            all.set("group.id", "lowmark-lag");
        }
        all.set("allow.auto.create.topics", false).set("bootstrap.servers", brokers);
        Self::connect(&all, timeout)
    }

    /// A new client in its place, if its certificate files have changed since it was made.
    pub fn renewed(&self) -> Option<Self> {
        let certificates = self.certificates.as_ref().filter(|it| it.are_renewed())?;
        Self::connect(certificates.properties(), self.client.timeout()).ok()
    }

    fn connect(properties: &Properties, timeout: Duration) -> Result<Self, Error> {
        let certificates = Some(Certificates::read(properties, Role::Consumer));
        let (client, errors) = AdminClient::new(properties.iter(), timeout)?;
        Connector::default().supply(client.client());
        Ok(Self { errors: Some(errors), certificates, client })
    }

    pub(crate) fn sharing(consumer: &Consumer, timeout: Duration) -> Self {
        Self { errors: None, certificates: None, client: AdminClient::sharing(consumer, timeout) }
    }

    /// Waits until a broker answers. It gives up at once on a refused login, and once every broker
    /// has refused the connection.
    pub fn reach(&self) -> Result<(), Error> {
        let Some(tokens) = self.client.client().tokens() else { return self.reach_broker() };
        match tokens.wait(Duration::ZERO) {
            Ok(_) => self.reach_broker(),
            // A connection can outlast its token, so there may be no need for a new one.
            Err(_) if self.client.metadata(false, FIRST_WAIT).is_ok() => Ok(()),
            Err(_) => tokens.wait(self.client.timeout()).and_then(|_| self.reach_broker()),
        }
    }

    fn reach_broker(&self) -> Result<(), Error> {
        let errors = || std::iter::from_fn(|| self.errors.as_ref()?.poll(Duration::ZERO));
        let is_outage =
            |event: &Event<'_>| event.code() == Code::RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN;
        // An error from before this call may be out of date, so it only explains a new failure.
        let mut last = errors().filter_map(|event| event.error_to_report()).last();
        let timeout = self.client.timeout();
        let (deadline, mut wait, mut outages) = (Instant::now() + timeout, FIRST_WAIT, 0);
        while self.client.metadata(false, wait.min(deadline - Instant::now())).is_err() {
            for event in errors() {
                match event.check() {
                    _ if is_outage(&event) => outages += 1,
                    Err(error) if error.cause == Cause::Refused => return Err(error),
                    result => last = result.err().or(last),
                }
            }
            // A cluster's only broker causes one `ALL_BROKERS_DOWN` just by closing an idle
            // connection, so it takes two to give up.
            if outages > 1 {
                let closed = || Error::new(Cause::Transient, "the broker closes the connection");
                return Err(last.unwrap_or_else(closed));
            }
            if deadline <= Instant::now() {
                return Err(last.unwrap_or_else(unanswered));
            }
            // A distant broker needs longer than the first wait for each answer.
            wait = if outages == 0 { timeout.min(wait * 2) } else { wait };
        }
        Ok(())
    }

    /// The id of every broker.
    pub(super) fn brokers(&self) -> Result<Vec<i32>, Error> {
        Ok(self.client.metadata(false, self.client.timeout())?.brokers)
    }

    /// A broker that is up, for a request that any broker can answer. librdkafka would send such a
    /// request to the controller (`rd_kafka_admin_request_op_new` in rdkafka_admin.c), which may be
    /// down, and which the mock cluster lacks.
    pub(super) fn live_broker(&self) -> Result<i32, Error> {
        Ok(self.client.metadata(false, self.client.timeout())?.broker)
    }
}
