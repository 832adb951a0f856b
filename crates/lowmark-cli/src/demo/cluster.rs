//! The broker that the demo runs on, and the topics and groups that it makes there.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use lowmark_kafka::EmbeddedBroker;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientContext, TopicPartitionList};

use super::child::Access;
use super::orders::{Order, PARTITIONS};
use super::strategies::Strategy;

const TIMEOUT: Duration = Duration::from_secs(10);
/// One wait of the first contact. It blocks, so an interrupt waits for it.
const KNOCK: Duration = Duration::from_millis(500);
const KNOCKS: u32 = 10;

pub(super) struct Cluster {
    pub(super) access: Access,
    prefix: String,
    /// Whether there may be something to delete.
    dirty: Cell<bool>,
    embedded: Option<EmbeddedBroker>,
}

/// Keeps the client's last word on why it has no connection.
#[derive(Default)]
struct Complaint(Mutex<Option<String>>);

impl ClientContext for Complaint {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.0.lock().expect("nothing panics under this lock") = Some(reason.to_owned());
        }
    }
}

impl Cluster {
    pub(super) fn new(brokers: Option<String>, properties: Vec<(String, String)>) -> Result<Self> {
        let (brokers, embedded) = match brokers {
            Some(brokers) => (brokers, None),
            None => EmbeddedBroker::start().map(|broker| (broker.address(), Some(broker)))?,
        };
        // rdkafka's own error would repeat the value of a property that it refuses.
        let builder = lowmark::Consumer::builder(&brokers, "demo").topic("demo");
        drop(properties.iter().fold(builder, |b, (name, value)| b.set(name, value)).build()?);
        let prefix = format!("lowmark-demo-{:08x}", fastrand::u32(..));
        Ok(Self { access: Access { brokers, properties }, prefix, dirty: false.into(), embedded })
    }

    /// The name of a strategy's topic, and of its group.
    pub(super) fn name(&self, strategy: Strategy) -> String {
        format!("{}-{strategy}", self.prefix)
    }

    pub(super) async fn create_topics(&self) -> Result<()> {
        let (names, partitions) = (self.names(), PARTITIONS as i32);
        if let Some(embedded) = &self.embedded {
            return Ok(names
                .iter()
                .try_for_each(|name| embedded.create_topic(name, partitions))?);
        }
        self.knock().await?;
        let topics =
            names.each_ref().map(|n| NewTopic::new(n, partitions, TopicReplication::Fixed(-1)));
        let admin = self.admin()?;
        self.dirty.set(true);
        // Blocking keeps an interrupt from cleaning up before the topics are there.
        let created = futures::executor::block_on(admin.create_topics(&topics, &options()));
        for result in created.context("cannot create the demo's topics")? {
            result.map_err(|(topic, code)| anyhow!("cannot create the topic {topic}: {code}"))?;
        }
        for name in &names {
            self.await_coordinator(name).await?;
        }
        Ok(())
    }

    pub(super) async fn write(&self, strategy: Strategy, orders: &[Order]) -> Result<()> {
        let producer: FutureProducer = self
            .access
            .config()
            .set("enable.idempotence", "true")
            .set("queue.buffering.max.messages", "0")
            .set("message.timeout.ms", "30000")
            .create()?;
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
        if !self.dirty.get() {
            return Ok(());
        }
        let (admin, names) = (self.admin()?, self.names());
        let names = names.each_ref().map(String::as_str);
        let left = || format!("topics or groups named {}-* may be left", self.prefix);
        // Groups first: one whose topics are gone is deleted only later.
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
    async fn knock(&self) -> Result<()> {
        let client: rdkafka::producer::BaseProducer<_> =
            self.access.config().create_with_context(Complaint::default())?;
        for _ in 0..KNOCKS {
            if client.client().fetch_cluster_id(KNOCK).is_some() {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
        client.poll(KNOCK);
        let complaint = client.context().0.lock().expect("nothing panics under this lock").take();
        bail!(
            "no answer from {:?}: {}",
            self.access.brokers,
            complaint.as_deref().unwrap_or("are the address and security.protocol right?")
        )
    }

    /// A new cluster makes its offsets topic on first use, and a plain consumer fails meanwhile.
    async fn await_coordinator(&self, group: &str) -> Result<()> {
        let client: BaseConsumer<_> =
            self.access.config().set("group.id", group).create_with_context(Complaint::default())?;
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition(group, 0);
        let give_up_at = Instant::now() + 3 * TIMEOUT;
        while let Err(error) = client.committed_offsets(partitions.clone(), 4 * KNOCK) {
            ensure!(Instant::now() < give_up_at, "cannot read the offsets of {group}: {error}");
            tokio::time::sleep(KNOCK).await;
        }
        Ok(())
    }

    fn names(&self) -> [String; Strategy::ALL.len()] {
        Strategy::ALL.map(|strategy| self.name(strategy))
    }

    fn admin(&self) -> Result<AdminClient<Complaint>> {
        Ok(self.access.config().create_with_context(Complaint::default())?)
    }
}

impl ConsumerContext for Complaint {}

impl rdkafka::producer::ProducerContext for Complaint {
    type DeliveryOpaque = ();

    fn delivery(&self, _: &rdkafka::producer::DeliveryResult<'_>, (): ()) {}
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}
