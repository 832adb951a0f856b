//! Follows `docs/runbook.md`: each step runs the commands that the page has under its heading.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use lowmark::{Failure, Record};
use lowmark_testkit::{
    AccountsDb, Broker, Engine, Gate, Guarantee, Input, Running, Scenario, apply_record, on_kafka,
    until, until_eq,
};
use sqlx::{PgConnection, Postgres};

use crate::helpers::*;

on_kafka!(with_offsets_in_kafka, without_the_admin_routes, the_other_commands_of_ctl);

const RUNBOOK: &str = include_str!("../../../../docs/runbook.md");

/// A service whose record 3 fails until it is mended. Key 1 has that record, and two behind it.
struct Incident<'a> {
    s: &'a Scenario,
    db: Option<&'a AccountsDb<Postgres>>,
    mended: Gate,
    url: String,
}

impl<'a> Incident<'a> {
    fn begin(s: &'a Scenario, db: Option<&'a AccountsDb<Postgres>>) -> (Self, Running) {
        s.create(1);
        s.create_topic(&format!("{}.dead", s.topic), 1, &[]);
        let input = |n: i64| Input::to(0).key(1 + n % 3).payload(format!(r#"{{"order":{n}}}"#));
        s.admin.write(&s.topic, (0..12).map(input), &[], None).unwrap();
        let mut incident = Self { s, db, mended: Gate::default(), url: String::new() };
        let member = incident.start_service();
        s.until_checkpoint(0, 3, [4, 5, 7, 8, 10, 11]);
        // The checkpoint is the same while record 3 still runs, and before the member has its answer.
        until_eq(
            || member.control.stuck().first().map(|it| (it.attempts, it.behind)),
            Some((1, 2)),
        );
        until_eq(|| member.partition(0, |status| status.committed), Some(3));
        (incident, member)
    }

    fn start_service(&mut self) -> Running {
        let (s, mended) = (self.s, self.mended.clone());
        let check = move |record: &Record| match record.payload() {
            Some(br#"{"order":3}"#) if !mended.is_open() => {
                Err(Failure::retry_after("no such price", Duration::from_secs(3600)))
            }
            _ => Ok(()),
        };
        let member = s.member().with(|builder| builder.dead_letter(format!("{}.dead", s.topic)));
        let member = match self.db.map(|db| db.store(4)) {
            None => {
                member.start(|consumer| consumer.run(async move |record: Record| check(&record)))
            }
            Some(store) => member.start(|consumer| {
                store.run(consumer, async move |record: Record, tx: &mut PgConnection| {
                    apply_record::<Postgres>(&record, tx).await.and_then(|()| check(&record))
                })
            }),
        };
        let listener = s.runtime().block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        self.url = format!("http://{}", listener.local_addr().unwrap());
        let routes = lowmark_admin::router(member.control.clone(), Some("s3cret".to_owned()));
        s.runtime().spawn(axum::serve(listener, routes).into_future());
        member
    }

    fn shell(&self, script: &str) -> CommandOutput {
        let folder = Path::new(env!("CARGO_BIN_EXE_lowmark")).parent().unwrap();
        let mut bash = Command::new("bash");
        bash.args(["-euc", script])
            .env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
        bash.envs([
            ("BROKERS", &self.s.brokers),
            ("GROUP", &self.s.group),
            ("TOPIC", &self.s.topic),
        ]);
        bash.envs([("PARTITION", "0"), ("OFFSET", "3"), ("LOWMARK_ADMIN_TOKEN", "s3cret")]);
        bash.env("LOWMARK_ADMIN_URL", &self.url).envs(self.db.map(|db| ("DATABASE_URL", &db.url)));
        bash.output().unwrap().into()
    }

    fn commands(heading: &str) -> &'static str {
        let (_, section) = RUNBOOK.split_once(&format!("# {heading}\n")).unwrap();
        section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
    }

    #[track_caller]
    fn prints(&self, script: &str, parts: &[&str]) {
        let out = self.shell(script).expect(0, "").out;
        let words = Vec::from_iter(out.split_whitespace()).join(" ");
        assert!(parts.iter().all(|part| words.contains(part)), "{out}");
    }

    /// Without `--execute`, a step must change nothing.
    #[track_caller]
    fn plan(&self, heading: &str) {
        self.prints(&Self::commands(heading).replace(" --execute", ""), &["Nothing was changed"]);
    }

    fn until_no_lag(&self) {
        until_eq(|| self.shell(Self::commands("4. Check the lag")).code, 0);
    }

    fn follow(&self) {
        let step = |heading, parts: &[&str]| self.prints(Self::commands(heading), parts);
        step("1. Find the record", &[&format!("{} 0 3 1 1 ", self.s.topic), " 2 no such price"]);
        step("2. Look at it", &["offset 3", "key 1", r#""order": 3"#]);
        self.plan("3. Move it aside");
        assert_eq!(self.shell(Self::commands("4. Check the lag")).code, 3);
        step("3. Move it aside", &["no such price", "Done."]);
        self.until_no_lag();
        self.shell(Self::commands("3. Move it aside")).expect(1, "has finished meanwhile");

        self.mended.open();
        self.plan("5. Replay it after the fix");
        step(
            "5. Replay it after the fix",
            &["resolved by an operator after: no such price", "Replayed 1 letters"],
        );
        self.s.until_commit(0, 13);
        self.until_no_lag();
    }
}

fn applied(offsets: impl Iterator<Item = i64>) -> impl Iterator<Item = (i32, i64, i64)> {
    offsets.filter(|&offset| offset != 3).map(|offset| (0, 1 + offset % 3, offset))
}

fn with_offsets_in_kafka(s: &Scenario) {
    let (incident, member) = Incident::begin(s, None);
    incident.follow();
    member.stop();
}

fn without_the_admin_routes(s: &Scenario) {
    let (mut incident, member) = Incident::begin(s, None);
    incident.shell(Incident::commands("Offsets in Kafka")).expect(1, "has members");
    member.stop();
    incident.plan("Offsets in Kafka");
    incident.prints(Incident::commands("Offsets in Kafka"), &["goes from 3 to 6"]);
    s.until_checkpoint(0, 6, [7, 8, 10, 11]);
    let member = incident.start_service();
    incident.until_no_lag();
    member.stop();
}

#[test]
#[ignore = "needs Apache Kafka and PostgreSQL: run `just test-real`"]
fn with_the_sql_store() {
    let accounts = || AccountsDb::<Postgres>::on(&Engine::Postgres.shared_url()).with_tables();
    Scenario::run(Broker::shared_kafka(), |s| {
        let db = accounts();
        let (incident, member) = Incident::begin(s, Some(&db));
        incident.follow();
        member.stop();
        db.audit(applied(0..13));
    });
    Scenario::run(Broker::shared_kafka(), |s| {
        s.disable_checker(Guarantee::Fenced, "a rewind lowers the commit");
        let db = accounts();
        let (incident, member) = Incident::begin(s, Some(&db));
        incident.plan("Offsets in SQL");
        // Later records have finished, so the store knows by itself that this one exists.
        let skip = Incident::commands("Offsets in SQL").replace(" --bootstrap-server $BROKERS", "");
        incident.prints(&skip, &["It holds the watermark"]);
        incident.until_no_lag();
        db.audit(applied(0..12));
        member.stop();
        incident
            .shell(Incident::commands("Offsets in Kafka"))
            .expect(1, "use `lowmark store skip`");

        let rewind = "lowmark store rewind --group $GROUP --topic $TOPIC --all-partitions --bootstrap-server $BROKERS --to-time 1h";
        incident.prints(rewind, &["from offset 0 on", "Nothing was changed"]);
        incident.prints("lowmark store offsets --group $GROUP", &[&format!("{} 0 12", s.topic)]);
        incident.prints(&format!("{rewind} --execute"), &[&format!("{} 0 0", s.topic)]);
    });
}

fn the_other_commands_of_ctl(s: &Scenario) {
    s.disable_checker(Guarantee::Fenced, "a seek lowers the commit");
    let (incident, member) = Incident::begin(s, None);
    let record = "--topic $TOPIC --partition 0 --offset 3 --execute";
    let attempts = || member.control.stuck().first().map(|record| record.attempts);
    incident.prints("lowmark ctl status", &["running", &format!("{} 0 3 3", s.topic)]);
    incident.prints("lowmark ctl stuck --format json", &[r#""last_error":"no such price""#]);
    incident.shell("LOWMARK_ADMIN_TOKEN=other lowmark ctl stuck").expect(1, "missing or wrong");
    incident
        .shell("lowmark ctl skip --topic $TOPIC --partition 1 --offset 3 --execute")
        .expect(1, "does not have");
    for (command, count) in [(record, 2), ("--all --execute", 3)] {
        incident.prints(&format!("lowmark ctl retry {command}"), &["Done."]);
        until_eq(attempts, Some(count));
    }
    incident.prints(&format!("lowmark ctl skip {record}"), &["Done."]);
    s.until_commit(0, 12);

    incident.prints("lowmark ctl pause --execute", &["Done."]);
    incident.prints(
        "lowmark ctl seek --topic $TOPIC --partition 0 --to 10 --execute",
        &[&format!("{} 0 10", s.topic)],
    );
    assert_eq!(s.committed(0), Some(10));
    incident.prints("lowmark ctl resume --topic $TOPIC --execute", &["Done."]);
    until(|| s.committed(0) == Some(12));
    member.stop();
}
