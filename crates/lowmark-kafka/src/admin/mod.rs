//! Blocking admin requests, from any thread.

mod commits;
mod coordinators;
mod groups;
mod logs;
mod retention;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowmark_core::TopicPartition;
use rdkafka::bindings::{self as sys, rd_kafka_admin_op_t as Operation};
use rdkafka::types::RDKafkaRespErr as Code;

pub use self::groups::{Coordinator, Group, GroupMember, GroupState, Listing, Protocol};
pub use self::logs::{Found, Point};
pub use self::retention::Retention;
pub use self::topics::Topics;
use crate::ffi::error::unanswered;
use crate::ffi::{Client, ErrorText, Event, Queue, Role, millis};
use crate::{Cause, Error, Properties};

/// One wait for a first answer, after which the client's complaints are read.
const KNOCK: Duration = Duration::from_millis(250);

/// An answer for each partition that was asked about.
pub type Answers<T> = BTreeMap<TopicPartition, Result<T, Error>>;

/// Asks a cluster about its topics and groups.
pub struct Admin {
    /// The client's errors, unless a consumer reads them.
    complaints: Option<Queue>,
    pub(crate) client: Arc<Client>,
    timeout: Duration,
}

impl Admin {
    /// A client of its own, whose requests may each take `timeout`. It joins no group, and creates
    /// none of the topics that it asks about.
    pub fn new(brokers: &str, user: &Properties, timeout: Duration) -> Result<Self, Error> {
        let mut all = Properties::default();
        // A broker that is back is found soon. It is also the time between reports of an outage.
        all.set("client.id", "lowmark").set("reconnect.backoff.max.ms", 1_000);
        // The client crashes on a refused request for commits unless it has a group of its own. It
        // only looks for that group's coordinator, which also makes a new cluster set those up.
        all.set("group.id", "lowmark-lag").set("enable.auto.commit", false);
        user.iter().for_each(|(name, value)| _ = all.set(name, value));
        all.set("allow.auto.create.topics", false).set("bootstrap.servers", brokers);
        let client = Arc::new(Client::new(Role::Consumer, all.iter())?);
        Ok(Self { complaints: Some(Queue::main(&client)), client, timeout })
    }

    pub(crate) fn sharing(client: Arc<Client>, timeout: Duration) -> Self {
        Self { complaints: None, client, timeout }
    }

    /// Waits until a broker answers. It gives up at once on a refused login, and once every broker
    /// has refused the connection.
    pub fn reach(&self) -> Result<(), Error> {
        let complaints = || std::iter::from_fn(|| self.complaints.as_ref()?.poll(Duration::ZERO));
        // What went wrong before this call may be over, so it only explains a new failure.
        let is_outage =
            |event: &Event<'_>| event.code() == Code::RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN;
        let old = complaints().filter(|event| !is_outage(event));
        let mut last = old.filter_map(|event| event.check().err()).last();
        let (deadline, mut wait, mut outages) = (Instant::now() + self.timeout, KNOCK, 0);
        while self.metadata(false, wait.min(deadline - Instant::now())).is_err() {
            for event in complaints() {
                match event.check() {
                    _ if is_outage(&event) => outages += 1,
                    Err(error) if error.cause == Cause::Refused => return Err(error),
                    result => last = result.err().or(last),
                }
            }
            // One outage can be a lone broker that has closed an idle connection.
            if outages > 1 {
                let closed = || Error::new(Cause::Transient, "the broker closes the connection");
                return Err(last.unwrap_or_else(closed));
            }
            if deadline <= Instant::now() {
                return Err(last.unwrap_or_else(unanswered));
            }
            // A distant broker needs longer than one knock for each answer.
            wait = if outages == 0 { self.timeout.min(wait * 2) } else { wait };
        }
        Ok(())
    }

    /// Sends a request through `send`, and waits for its result on `queue`.
    fn request<'q>(
        &self,
        operation: Operation,
        broker: Option<i32>,
        queue: &'q Queue,
        send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t),
    ) -> Result<Event<'q>, Error> {
        self.send(operation, broker, send);
        self.receive(queue)
    }

    /// Sends a request through `send`, to `broker` or else where the client sees fit. A request
    /// about a group must name its broker: see [`Self::send_to_each`].
    fn send(
        &self,
        operation: Operation,
        broker: Option<i32>,
        send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t),
    ) {
        let mut error = ErrorText::new();
        // SAFETY: the options are ours and live until after the request has copied them. A setter
        // fails only for a value out of range, and then leaves the default.
        unsafe {
            let options = sys::rd_kafka_AdminOptions_new(self.client.ptr(), operation);
            let (timeout, error, length) =
                (millis(self.timeout), error.as_mut_ptr(), ErrorText::LENGTH);
            sys::rd_kafka_AdminOptions_set_request_timeout(options, timeout, error, length);
            if let Some(broker) = broker {
                sys::rd_kafka_AdminOptions_set_broker(options, broker, error, length);
            }
            send(options);
            sys::rd_kafka_AdminOptions_destroy(options);
        }
    }

    fn receive<'q>(&self, queue: &'q Queue) -> Result<Event<'q>, Error> {
        let event = queue.poll(self.timeout * 2).ok_or_else(unanswered)?;
        event.check().map(|()| event)
    }
}

/// Borrows the array of results that `list` gives together with its length.
///
/// # Safety
///
/// What `list` returns stays unchanged for `'a`.
unsafe fn results<'a, T>(list: impl FnOnce(&mut usize) -> *mut *const T) -> &'a [*const T] {
    let mut count = 0;
    let first = list(&mut count);
    // SAFETY: the caller's promise.
    unsafe { crate::ffi::array(first, count) }.unwrap_or_default()
}
