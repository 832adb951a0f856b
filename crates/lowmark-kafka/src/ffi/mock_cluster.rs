//! librdkafka's mock cluster, as a broker for the demo and the quick tests.

use std::time::Duration;

use lowmark_core::{Cause, ClientError as Error};
use rdkafka::bindings as sys;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Code};

use super::client::{Client, Role};
use super::error::check;
use super::raw::{array, c_string, millis, text};

const BROKER: i32 = 1;

/// One broker in this process, on a loopback port. It is not Kafka: it keeps only 5 MiB of each
/// partition, delivers aborted records, and refuses commits while its group rebalances.
pub struct EmbeddedBroker {
    cluster: *mut sys::rd_kafka_mock_cluster_t,
    _host: Client,
}

// SAFETY: the mock's calls take its lock or go through its thread's queue.
unsafe impl Send for EmbeddedBroker {}
// SAFETY: as above.
unsafe impl Sync for EmbeddedBroker {}

impl EmbeddedBroker {
    /// Starts it on a free port.
    pub fn start() -> Result<Self, Error> {
        let host = Client::new(Role::Producer, [("log_level", "0")])?;
        // SAFETY: the instance is live, and outlives the cluster.
        let cluster = unsafe { sys::rd_kafka_mock_cluster_new(host.ptr(), 1) };
        if cluster.is_null() {
            return Err(Error::new(Cause::Fatal, "the embedded broker cannot listen on loopback"));
        }
        // SAFETY: the cluster is live.
        unsafe {
            sys::rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0);
            sys::rd_kafka_mock_set_group_consumer_heartbeat_interval_ms(cluster, 200);
        }
        Ok(Self { cluster, _host: host })
    }

    /// Its `host:port`.
    pub fn address(&self) -> String {
        // SAFETY: the cluster is live, and owns the text.
        unsafe { text(sys::rd_kafka_mock_cluster_bootstraps(self.cluster)) }
    }

    /// Creates a topic.
    pub fn create_topic(&self, name: &str, partitions: i32) -> Result<(), Error> {
        let name = c_string(name, "the topic")?;
        // SAFETY: the cluster is live, and copies the name.
        check(unsafe {
            sys::rd_kafka_mock_topic_create(self.cluster, name.as_ptr(), partitions, 1)
        })
    }

    /// Makes its metadata say that a topic does not exist. The mock cannot delete one.
    pub fn hide_topic(&self, name: &str) -> Result<(), Error> {
        let (name, error) =
            (c_string(name, "the topic")?, Code::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART);
        // SAFETY: the cluster is live, and copies the name.
        unsafe { sys::rd_kafka_mock_topic_set_error(self.cluster, name.as_ptr(), error) };
        Ok(())
    }

    /// Drops its connections and refuses new ones, or takes them again.
    pub fn set_up(&self, up: bool) -> Result<(), Error> {
        let set =
            if up { sys::rd_kafka_mock_broker_set_up } else { sys::rd_kafka_mock_broker_set_down };
        // SAFETY: the cluster is live.
        check(unsafe { set(self.cluster, BROKER) })
    }

    /// Delays every answer.
    pub fn set_delay(&self, delay: Duration) -> Result<(), Error> {
        // SAFETY: the cluster is live.
        check(unsafe { sys::rd_kafka_mock_broker_set_rtt(self.cluster, BROKER, millis(delay)) })
    }

    /// Answers the next requests of one kind with these errors.
    pub fn fail_next(&self, request: RDKafkaApiKey, errors: &[Code]) {
        self.fail_next_with(request, &Vec::from_iter(errors.iter().map(|&code| code as i32)));
    }

    /// The same, with codes that the client need not know.
    pub fn fail_next_with(&self, request: RDKafkaApiKey, errors: &[i32]) {
        // SAFETY: the cluster is live, and copies the array of `int`s, whose length is given.
        unsafe {
            sys::rd_kafka_mock_push_request_errors_array(
                self.cluster,
                request.into(),
                errors.len(),
                errors.as_ptr().cast(),
            );
        }
    }

    /// Starts to record the requests that arrive, and forgets the earlier ones.
    pub fn track_requests(&self) {
        // SAFETY: the cluster is live.
        unsafe { sys::rd_kafka_mock_start_request_tracking(self.cluster) }
    }

    /// How many requests with this API key have arrived since
    /// [`track_requests`](Self::track_requests).
    pub fn count_requests(&self, key: i16) -> usize {
        let mut length = 0;
        // SAFETY: the cluster is live. The array holds copies, and is ours. It is null if empty.
        unsafe {
            let first = sys::rd_kafka_mock_get_requests(self.cluster, &mut length);
            let Some(all) = array(first, length) else { return 0 };
            let count =
                all.iter().filter(|&&r| sys::rd_kafka_mock_request_api_key(r) == key).count();
            sys::rd_kafka_mock_request_destroy_array(first, length);
            count
        }
    }

    /// Drops the errors that are left for one kind of request.
    pub fn stop_failing(&self, request: RDKafkaApiKey) {
        // SAFETY: the cluster is live.
        unsafe { sys::rd_kafka_mock_clear_request_errors(self.cluster, request.into()) }
    }
}

impl Drop for EmbeddedBroker {
    fn drop(&mut self) {
        // SAFETY: the cluster is ours, and its host is dropped after it.
        unsafe { sys::rd_kafka_mock_cluster_destroy(self.cluster) }
    }
}
