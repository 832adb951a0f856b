//! The broker that the demo runs on, and the topics and groups that it makes there.

use std::cell::RefCell;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use lowmark_kafka::EmbeddedBroker;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientContext, TopicPartitionList};

use super::access::ClusterAccess;
use super::orders::{CustomerOrder, PARTITIONS};

const TIMEOUT: Duration = Duration::from_secs(10);
/// How long one attempt to reach a broker waits. The call blocks, so it delays Ctrl-C by this long.
const CONNECT_WAIT: Duration = Duration::from_millis(500);
const CONNECT_ATTEMPTS: u32 = 10;

pub(super) struct DemoCluster {
    pub(super) access: ClusterAccess,
    prefix: String,
    /// The topics and groups that may have been created, and so must be deleted at the end.
    created: RefCell<Vec<String>>,
    embedded: Option<EmbeddedBroker>,
}

/// Keeps the reason of librdkafka's latest connection error, for the message to the user.
#[derive(Default)]
struct LastErrorContext(Mutex<Option<String>>);

impl ClientContext for LastErrorContext {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.0.lock().expect("nothing panics under this lock") = Some(reason.to_owned());
        }
    }
}

impl DemoCluster {
    pub(super) fn new(brokers: Option<String>, properties: Vec<(String, String)>) -> Result<Self> {
        let (brokers, embedded) = match brokers {
            Some(brokers) => (brokers, None),
            None => EmbeddedBroker::start().map(|broker| (broker.address(), Some(broker)))?,
        };
        // rdkafka's error for a refused property includes the value, which may be a password
        // (`KafkaError::ClientConfig` in rdkafka's `src/error.rs`). So lowmark's builder checks the
        // properties first.
        let builder = lowmark::Consumer::builder(&brokers, "demo").topic("demo");
        drop(properties.iter().fold(builder, |b, (name, value)| b.set(name, value)).build()?);
        let prefix = format!("lowmark-demo-{:08x}", fastrand::u32(..));
        Ok(Self {
            access: ClusterAccess { brokers, properties },
            prefix,
            created: RefCell::default(),
            embedded,
        })
    }

    /// The name of a strategy's topic, and of its group.
    pub(super) fn name(&self, strategy: impl Display) -> String {
        format!("{}-{strategy}", self.prefix)
    }

    pub(super) async fn create_topics(&self, strategies: &[impl Display]) -> Result<()> {
        let (names, partitions) =
            (Vec::from_iter(strategies.iter().map(|it| self.name(it))), PARTITIONS as i32);
        if let Some(embedded) = &self.embedded {
            return Ok(names
                .iter()
                .try_for_each(|name| embedded.create_topic(name, partitions))?);
        }
        self.check_connection().await?;
        let topics = Vec::from_iter(
            names.iter().map(|n| NewTopic::new(n, partitions, TopicReplication::Fixed(-1))),
        );
        let admin = self.admin()?;
        self.created.replace(names.clone());
        // An interrupt at an `await` here would clean up before the topics exist, and leave them
        // behind. So this call blocks.
        let created = futures::executor::block_on(admin.create_topics(&topics, &options()));
        for result in created.context("cannot create the demo's topics")? {
            result.map_err(|(topic, code)| anyhow!("cannot create the topic {topic}: {code}"))?;
        }
        for name in &names {
            self.await_coordinator(name).await?;
        }
        Ok(())
    }

    pub(super) async fn write(
        &self,
        strategy: impl Display,
        orders: &[CustomerOrder],
    ) -> Result<()> {
        let settings = [
            ("enable.idempotence", "true"),
            ("queue.buffering.max.messages", "0"),
            ("message.timeout.ms", "30000"),
        ];
        let producer =
            self.access.connect(&settings, DefaultClientContext, FutureProducer::<_>::client)?;
        let topic = self.name(strategy);
        let mut deliveries = Vec::new();
        for order in orders {
            let (key, value) = (format!("customer-{}", order.customer), serde_json::to_vec(order)?);
            let record = FutureRecord::to(&topic).key(&key).payload(&value);
            let record = record.partition(order.partition() as i32);
            deliveries.push(producer.send_result(record).map_err(|(error, _)| error)?);
        }
        for delivery in deliveries {
            delivery.await?.map_err(|(error, _)| error).context("cannot write the orders")?;
        }
        Ok(())
    }

    pub(super) async fn clean_up(self) -> Result<()> {
        let names = self.created.take();
        if names.is_empty() {
            return Ok(());
        }
        let (admin, names) = (self.admin()?, Vec::from_iter(names.iter().map(String::as_str)));
        let left = || format!("topics or groups named {}-* may be left", self.prefix);
        // The broker deletes a group whose topics are gone only later, so the groups are deleted
        // first.
        let groups = admin.delete_groups(&names, &options()).await;
        let topics = admin.delete_topics(&names, &options()).await;
        for result in [groups.with_context(left)?, topics.with_context(left)?].concat() {
            match result {
                Ok(_) | Err((_, Code::GroupIdNotFound | Code::UnknownTopicOrPartition)) => {}
                Err((name, code)) => bail!("cannot delete {name}: {code}"),
            }
        }
        Ok(())
    }

    /// Checks that a broker answers, and says why if none does.
    async fn check_connection(&self) -> Result<()> {
        let client =
            self.access.connect(&[], LastErrorContext::default(), BaseProducer::<_>::client)?;
        for _ in 0..CONNECT_ATTEMPTS {
            if client.client().fetch_cluster_id(CONNECT_WAIT).is_some() {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
        client.poll(CONNECT_WAIT);
        let last_error = client.context().0.lock().expect("nothing panics under this lock").take();
        bail!(
            "no answer from {:?}: {}",
            self.access.brokers,
            last_error.as_deref().unwrap_or("are the address and security.protocol right?")
        )
    }

    /// A new cluster creates `__consumer_offsets` on first use, and a plain rdkafka consumer fails
    /// until it exists. So this waits until the group's coordinator answers.
    async fn await_coordinator(&self, group: &str) -> Result<()> {
        let client = self.access.connect(
            &[("group.id", group)],
            LastErrorContext::default(),
            BaseConsumer::client,
        )?;
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition(group, 0);
        let give_up_at = Instant::now() + 3 * TIMEOUT;
        while let Err(error) = client.committed_offsets(partitions.clone(), 4 * CONNECT_WAIT) {
            ensure!(Instant::now() < give_up_at, "cannot read the offsets of {group}: {error}");
            tokio::time::sleep(CONNECT_WAIT).await;
        }
        Ok(())
    }

    fn admin(&self) -> Result<AdminClient<LastErrorContext>> {
        self.access.connect(&[], LastErrorContext::default(), AdminClient::inner)
    }
}

impl ConsumerContext for LastErrorContext {}

impl rdkafka::producer::ProducerContext for LastErrorContext {
    type DeliveryOpaque = ();

    fn delivery(&self, _: &rdkafka::producer::DeliveryResult<'_>, (): ()) {}
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}
