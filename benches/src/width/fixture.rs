//! What the calls and commands work on: a topic's lagging groups, its dead letters, a SQL store with
//! its offsets, and a running service with stuck records.

use std::time::Duration;

use anyhow::Result;
use lowmark::{Batching, Consumer, Control, End, Failure, Record};
use lowmark_testkit::{AccountsDb, Admin, block_on, letter_topic, output_topic, until};
use sqlx::{Sqlite, SqliteConnection};
use tokio::net::TcpListener;

use super::runs::is_failing;

pub(super) const ADMIN_TOKEN: &str = "a-token-for-the-benchmark";
/// There is one lagging group for this many partitions.
const PARTITIONS_PER_GROUP: u64 = 15;
/// No record is retried by itself while the calls are timed.
const BACKOFF: Duration = Duration::from_secs(3600);

pub(super) struct Fixture {
    admin: Admin,
    pub(super) brokers: String,
    pub(super) topic: String,
    /// What the names of its groups and of its own topics start with. It is short enough for `top`.
    pub(super) name: String,
    /// Groups without members, which have committed offset 1 in each partition.
    pub(super) groups: Vec<String>,
    /// It has the offsets of the group `name`.
    pub(super) database: AccountsDb<Sqlite>,
    pub(super) service: Control,
    pub(super) service_url: String,
}

impl Fixture {
    pub(super) fn new(brokers: &str, topic: &str, partitions: u64) -> Result<Self> {
        let (admin, name) = (Admin::new(brokers), format!("w{:06x}", fastrand::u32(..1 << 24)));
        let builder = |group: &str| Consumer::builder(brokers, group).topic(topic);
        let numbers = 0..partitions.div_ceil(PARTITIONS_PER_GROUP);
        let groups = Vec::from_iter(numbers.map(|number| format!("{name}-{number}")));

        admin.create_topic(&letter_topic(&name), 1, &[])?;
        admin.create_topic(&output_topic(&name), 1, &[])?;
        // This also gives the first group a past member. Without one, `lowmark skip` would watch it for 45 s.
        let writer = builder(&groups[0]).dead_letter(letter_topic(&name));
        block_on(writer.until(End::AtStart).build()?.run(async |record: Record| {
            if is_failing(&record) { Err(Failure::permanent("it is invalid")) } else { Ok(()) }
        }))?;
        for group in &groups {
            admin.commit_all(group, topic, partitions as i32, 1)?;
        }

        let database = AccountsDb::in_file();
        let (store, consumer) = (database.store(2), builder(&name).until(End::AtStart).build()?);
        block_on(store.migrate())?;
        let batching = Batching::new(1000, Duration::from_millis(5));
        let ignore = async |_: Vec<Record>, _: &mut SqliteConnection| Ok(());
        block_on(store.run_batch(consumer, batching, ignore))?;

        let service = builder(&format!("{name}.service")).dead_letter(letter_topic(&name));
        let consumer = service.backoff(BACKOFF, BACKOFF).build()?;
        let service = consumer.control();
        let service_url = block_on(serve(consumer))?;
        let fixture = Self {
            admin,
            brokers: brokers.to_owned(),
            topic: topic.to_owned(),
            name,
            groups,
            database,
            service,
            service_url,
        };
        fixture.await_idle_service(partitions);
        Ok(fixture)
    }

    /// Waits until the service has a stuck record in each partition, and runs no more.
    fn await_idle_service(&self, partitions: u64) {
        until(|| {
            let status = self.service.status();
            let stuck = status.partitions.iter().filter(|partition| partition.failing > 0);
            stuck.count() as u64 == partitions && status.busy_slots == 0
        });
    }
}

/// Runs a consumer whose failing records are stuck, and returns the URL of its admin routes.
async fn serve(consumer: Consumer) -> Result<String> {
    let routes = lowmark_admin::router(consumer.control(), Some(ADMIN_TOKEN.to_owned()));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let stopped = consumer.control().stopped();
    tokio::spawn(axum::serve(listener, routes).with_graceful_shutdown(stopped).into_future());
    tokio::spawn(consumer.run(async |record: Record| {
        if is_failing(&record) { Err(Failure::from("it is stuck")) } else { Ok(()) }
    }));
    Ok(url)
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.service.shutdown();
        block_on(self.service.stopped());
        for topic in [letter_topic(&self.name), output_topic(&self.name)] {
            if let Err(error) = self.admin.delete_topic(&topic) {
                eprintln!("{topic} was not deleted: {error}");
            }
        }
    }
}
