//! Starts a program's members, and reads back what they have done.

use std::sync::Arc;

use lowmark::{
    BatchOutbox, Batching, Builder, Consumer, Decision, Error, Failure, MemoryStore, Message,
    Order, Outbox, Output, Record,
};
use lowmark_testkit::{AccountsDb, Engine, Running, Scenario, Sql, letter_topic, output_topic};
use rdkafka::Message as _;
use rdkafka::message::{Headers, OwnedMessage};

use super::features::Feature::*;
use super::features::Program;
use super::handler::{MAX_ATTEMPTS, Place, Workload, place};
use crate::helpers::ms;

const SMALL_BUDGET: usize = 48 << 10;
/// It is more than there are lanes, so that a batch has several records of one.
const BATCH_RECORDS: usize = 100;
const MOST_OUTPUT_BYTES: usize = 100_000;

enum Database {
    Sqlite(AccountsDb<sqlx::Sqlite>),
    Postgres(AccountsDb<sqlx::Postgres>),
}

/// All that a program's members share.
pub(super) struct Deployment<'a> {
    s: &'a Scenario,
    program: Program,
    workload: Arc<Workload>,
    offset_store: MemoryStore,
    database: Option<Database>,
}

impl<'a> Deployment<'a> {
    pub(super) fn new(s: &'a Scenario, program: Program, workload: Arc<Workload>) -> Self {
        let database = if program.has(Sqlite) {
            Some(Database::Sqlite(with_table(AccountsDb::in_file(), "INTEGER")))
        } else if program.has(Postgres) {
            let database = AccountsDb::on(&Engine::Postgres.shared_url());
            Some(Database::Postgres(with_table(database, "BIGSERIAL")))
        } else {
            None
        };
        s.create_outputs(&[]);
        s.set_order(match program {
            _ if program.has(PartitionOrder) => Order::Partition,
            _ if program.has(Unordered) => Order::Unordered,
            _ => Order::Key,
        });
        Self { s, program, workload, offset_store: MemoryStore::new(), database }
    }

    pub(super) fn start(&self) -> Running {
        let mut member = self.s.bare_member().with(|builder| self.configure(builder));
        if self.program.has(LaneBy) {
            member = member.by_tenant("tenant");
        }
        if self.program.has(SmallBudget) {
            // A batch of the log is larger than this budget, and so is a refused output.
            member = member.memory_budget(SMALL_BUDGET, 8 * MOST_OUTPUT_BYTES);
        }
        let batching = (!self.program.has(OneByOne)).then(|| Batching::new(BATCH_RECORDS, ms(2)));
        let workload = self.workload.clone();
        match &self.database {
            Some(Database::Sqlite(db)) => member.start(|it| in_sql(it, db, batching, workload)),
            Some(Database::Postgres(db)) => member.start(|it| in_sql(it, db, batching, workload)),
            None if self.program.has_outputs() => {
                let is_exact = self.program.has(ExactlyOnce);
                let output =
                    if is_exact { Output::exactly_once() } else { Output::at_least_once() };
                let output = output.set("message.max.bytes", MOST_OUTPUT_BYTES);
                member.start(|consumer| with_outputs(consumer, output, batching, workload))
            }
            None => member.start(|consumer| in_memory(consumer, batching, workload)),
        }
    }

    fn configure(&self, builder: Builder) -> Builder {
        let builder = super::log::subscribe(self.s, self.program, builder).concurrency(8);
        self.program.features().fold(builder, |builder, feature| match feature {
            OffsetStore => builder.offset_store(self.offset_store.clone()),
            LatestOnly => builder.latest_only(),
            Delay => builder.delay(ms(500)),
            RateLimit => builder.rate_limit(1000),
            LaneRateLimit => builder.lane_rate_limit(500),
            FixedLimit => builder.throttle_on_failure(false),
            Priority => builder.priority(&self.s.topic, 3),
            SkipFailed => builder.max_attempts(MAX_ATTEMPTS).skip_failed(),
            DeadLetters => {
                builder.max_attempts(MAX_ATTEMPTS).dead_letter(letter_topic(&self.s.topic))
            }
            OnFailure => builder.on_failure(|record, failure, usual| {
                let is_hopeless = failure.is_permanent() || record.attempt() >= MAX_ATTEMPTS;
                if is_hopeless { Decision::Skip } else { usual }
            }),
            Hangs => builder.handler_timeout(ms(100)),
            _ => builder,
        })
    }

    /// The records whose work has taken effect, in that order and as often as it has.
    pub(super) fn applied(&self) -> Vec<Place> {
        let query = "SELECT source, position FROM work ORDER BY id";
        let rows = match &self.database {
            Some(Database::Sqlite(db)) => db.query(query),
            Some(Database::Postgres(db)) => db.query(query),
            None if self.program.has_outputs() => {
                return self.s.outputs().into_iter().map(|(place, _)| place).collect();
            }
            None => return self.workload.history.lock().unwrap().succeeded.clone(),
        };
        rows.iter().map(|row| (row[0] as i32, row[1])).collect()
    }

    pub(super) fn dead_letters(&self) -> Vec<Place> {
        let number = |letter: &OwnedMessage, name: &str| -> i64 {
            let header = letter.headers().unwrap().iter().find(|it| it.key == name).unwrap();
            str::from_utf8(header.value.unwrap()).unwrap().parse().unwrap()
        };
        let origin = |letter| {
            let partition = number(letter, "lowmark.origin.partition");
            (partition as i32, number(letter, "lowmark.origin.offset"))
        };
        self.s.admin.read(&letter_topic(&self.s.topic), 0).unwrap().iter().map(origin).collect()
    }
}

fn with_table<DB: Sql>(database: AccountsDb<DB>, id_type: &str) -> AccountsDb<DB> {
    lowmark_testkit::block_on(database.store(1).migrate()).unwrap();
    database.query(format!(
        "CREATE TABLE work (id {id_type} PRIMARY KEY, source BIGINT, position BIGINT)"
    ));
    database
}

async fn in_memory(
    consumer: Consumer,
    batching: Option<Batching>,
    workload: Arc<Workload>,
) -> Result<(), Error> {
    let Some(batching) = batching else {
        return consumer.run(async move |record| workload.call(&[record]).await.finish()).await;
    };
    let handler = async move |records: Vec<Record>| workload.call(&records).await.finish();
    consumer.run_batch(batching, handler).await
}

async fn with_outputs(
    consumer: Consumer,
    output: Output,
    batching: Option<Batching>,
    workload: Arc<Workload>,
) -> Result<(), Error> {
    let Some(batching) = batching else {
        let handler = async move |record: Record, out: &mut Outbox| {
            send(&workload, &[record], |_, message| out.send(message)).await
        };
        return consumer.run_with_output(output, handler).await;
    };
    let handler = async move |records: Vec<Record>, out: &mut BatchOutbox| {
        send(&workload, &records, |record, message| out.of(record).send(message)).await
    };
    consumer.run_batch_with_output(output, batching, handler).await
}

async fn send(
    workload: &Workload,
    records: &[Record],
    mut send: impl FnMut(&Record, Message),
) -> Result<(), Failure> {
    let call = workload.call(records).await;
    let message = |it: &Record| Message::to(output_topic(it.topic())).partition(it.partition());
    for &record in &call.good {
        let (partition, offset) = place(record);
        send(record, message(record).payload(format!("{partition} {offset} 0")));
    }
    for &record in &call.refused {
        send(record, message(record).payload(vec![0; MOST_OUTPUT_BYTES + 1]));
    }
    call.finish()
}

fn in_sql<DB: Sql>(
    consumer: Consumer,
    database: &AccountsDb<DB>,
    batching: Option<Batching>,
    workload: Arc<Workload>,
) -> impl Future<Output = Result<(), Error>> + Send + use<DB> {
    let store = database.store(5);
    async move {
        let Some(batching) = batching else {
            let handler = async move |record: Record, tx: &mut DB::Connection| {
                insert::<DB>(&workload, &[record], tx).await
            };
            return store.run(consumer, handler).await;
        };
        let handler = async move |records: Vec<Record>, tx: &mut DB::Connection| {
            insert::<DB>(&workload, &records, tx).await
        };
        store.run_batch(consumer, batching, handler).await
    }
}

async fn insert<DB: Sql>(
    workload: &Workload,
    records: &[Record],
    tx: &mut DB::Connection,
) -> Result<(), Failure> {
    let call = workload.call(records).await;
    for record in &call.good {
        DB::run(tx, format!("INSERT INTO work (source, position) VALUES {:?}", place(record)))
            .await?;
    }
    call.finish()
}
