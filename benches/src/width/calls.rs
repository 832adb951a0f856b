//! Times `Control`'s queries and each `lowmark` command, on a small input and on one with a hundred
//! times its partitions and records. A command is timed from its start to its exit, or to its first
//! result if it does not end.

use std::hint::black_box;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lowmark_testkit::{free_port, http_get, letter_topic, output_topic, until};

use super::fixture::{ADMIN_TOKEN, Fixture};
use super::lowmark_program;
use crate::case::BenchCase;
use crate::contender::Contender;
use crate::meter::Sample;
use crate::runner::CaseResult;
use crate::topic::TopicSpec;
use crate::topics::FilledTopics;

/// A query is too quick to time once, so it is the mean of this many.
const QUERIES: u32 = 100;

/// Makes a call, and returns its time. The second argument is the round.
type Call = fn(&Fixture, u32) -> Result<Duration>;

/// `ctl seek` is last, because the service then runs its records again.
const CALLS: [(&str, Call); 25] = [
    ("status()", |it, _| Ok(query(|| it.service.status()))),
    ("stuck()", |it, _| Ok(query(|| it.service.stuck()))),
    ("completions", |it, _| time(it, "completions bash")),
    ("groups --list", |it, _| on_kafka(it, "groups --list")),
    ("groups --describe", |it, _| {
        on_kafka(it, &format!("groups --describe --group {}", it.groups.join(" --group ")))
    }),
    ("groups --reset-offsets", |it, _| {
        let groups = it.groups.join(" --group ");
        let reset = "groups --reset-offsets --all-topics --to-offset 1 --execute";
        on_kafka(it, &format!("{reset} --group {groups}"))
    }),
    ("lag", |it, _| on_kafka(it, &format!("lag --partitions {}", group_filter(it)))),
    ("top", |it, _| top(it)),
    ("exporter", |it, _| exporter(it)),
    ("show", |it, _| on_kafka(it, &format!("show --group {}", it.groups[0]))),
    ("skip", |it, round| {
        on_kafka(it, &format!("skip --group {} {}", it.groups[0], record(it, round)))
    }),
    ("dead-letters list", |it, _| {
        on_kafka(it, &format!("dead-letters list --topic {}", letter_topic(&it.name)))
    }),
    ("dead-letters replay", |it, round| {
        let topics = format!("--topic {} --to {}", letter_topic(&it.name), output_topic(&it.name));
        let progress = format!("--progress-group {}.replay-{round}", it.name);
        on_kafka(it, &format!("dead-letters replay {topics} {progress} --execute"))
    }),
    ("store migrate", |it, _| time(it, "store migrate")),
    ("store offsets", |it, _| time(it, &format!("store offsets --group {}", it.name))),
    ("store rewind", |it, _| rewind(it)),
    ("store skip", |it, round| {
        // Only an unfinished record can be skipped.
        rewind(it)?;
        on_kafka(it, &format!("store skip --group {} {}", it.name, record(it, round)))
    }),
    ("ctl status", |it, _| time(it, "ctl status")),
    ("ctl stuck", |it, _| time(it, "ctl stuck")),
    ("ctl retry", |it, _| resolve(it, "retry")),
    ("ctl skip", |it, _| resolve(it, "skip")),
    ("ctl dead-letter", |it, _| resolve(it, "dead-letter")),
    ("ctl pause", |it, _| time(it, "ctl pause --execute")),
    ("ctl resume", |it, _| time(it, "ctl resume --execute")),
    ("ctl seek", |it, _| {
        time(it, &format!("ctl seek --topic {} --to earliest --execute", it.topic))
    }),
];

pub(crate) fn cases() -> Vec<BenchCase> {
    let mut cases = Vec::new();
    for (size, partitions) in [("small", 3), ("large", 300)] {
        let usual = TopicSpec::usual(1000 * partitions, 0);
        let topic_spec = TopicSpec { partitions, filled: partitions, ..usual };
        for (call, _) in CALLS {
            cases.push(BenchCase {
                name: format!("{size}: {call}"),
                base: (size == "large").then(|| format!("small: {call}")),
                ..BenchCase::new(Contender::Lowmark, topic_spec)
            });
        }
    }
    cases
}

/// Each sample's rate is in calls a second.
pub(crate) fn run(
    brokers: &str,
    topics: &mut FilledTopics,
    cases: &[BenchCase],
    rounds: u32,
) -> Result<Vec<CaseResult>> {
    let mut rows = Vec::new();
    for cases in cases.chunk_by(|a, b| a.topic_spec == b.topic_spec) {
        let topic_spec = cases[0].topic_spec;
        topics.fill(topic_spec)?;
        let topic = topics.get(topic_spec).expect("it is filled");
        let fixture = Fixture::new(brokers, &topic.name, topic_spec.partitions)?;
        for case in cases {
            let (_, name) = case.name.split_once(": ").expect("it starts with its size");
            let (_, call) = CALLS.iter().find(|(it, _)| *it == name).expect("it names a call");
            let mut row = CaseResult::new(case);
            for round in 0..rounds {
                let time = call(&fixture, round).context(case.name.clone())?;
                eprintln!("width-calls: {}, {time:.1?}", case.name);
                row.samples.push(Sample { rate: time.as_secs_f64().recip(), ..Sample::default() });
            }
            rows.push(row);
        }
    }
    Ok(rows)
}

fn query<T>(call: impl Fn() -> T) -> Duration {
    let began = Instant::now();
    for _ in 0..QUERIES {
        black_box(call());
    }
    began.elapsed() / QUERIES
}

/// `lowmark` with these arguments, none of which has a space.
fn lowmark(fixture: &Fixture, arguments: &str) -> Result<Command> {
    let mut command = Command::new(lowmark_program()?);
    command.args(arguments.split(' ')).stdin(Stdio::null());
    command.env("DATABASE_URL", &fixture.database.url);
    command.env("LOWMARK_ADMIN_URL", &fixture.service_url).env("LOWMARK_ADMIN_TOKEN", ADMIN_TOKEN);
    Ok(command)
}

fn time(fixture: &Fixture, arguments: &str) -> Result<Duration> {
    let mut command = lowmark(fixture, arguments)?;
    let began = Instant::now();
    let output = command.output()?;
    let time = began.elapsed();
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(time)
}

fn on_kafka(fixture: &Fixture, arguments: &str) -> Result<Duration> {
    time(fixture, &format!("{arguments} --bootstrap-server {}", fixture.brokers))
}

fn group_filter(fixture: &Fixture) -> String {
    format!("--group-filter {}-.+", fixture.name)
}

/// The arguments that skip a record, which is another in each round.
fn record(fixture: &Fixture, round: u32) -> String {
    format!("--topic {} --partition 0 --offset {} --execute", fixture.topic, round + 2)
}

fn rewind(fixture: &Fixture) -> Result<Duration> {
    let Fixture { name, topic, .. } = fixture;
    let to = "--all-partitions --to 0 --execute";
    time(fixture, &format!("store rewind --group {name} --topic {topic} {to}"))
}

fn resolve(fixture: &Fixture, decision: &str) -> Result<Duration> {
    let stuck = fixture.service.stuck().pop().context("the service has no stuck record left")?;
    let place = format!("--partition {} --offset {}", stuck.partition.partition(), stuck.offset);
    time(fixture, &format!("ctl {decision} --topic {} {place} --execute", fixture.topic))
}

/// The time until a scrape has the groups.
fn exporter(fixture: &Fixture) -> Result<Duration> {
    let address = format!("127.0.0.1:{}", free_port()?);
    let mut command = lowmark(fixture, &format!("exporter {}", group_filter(fixture)))?;
    command.args(["--listen", &address, "--bootstrap-server", &fixture.brokers]);
    let began = Instant::now();
    let mut exporter = command.stderr(Stdio::null()).spawn()?;
    until(|| http_get(&address, "/metrics").is_ok_and(|(_, it)| it.contains(&fixture.groups[0])));
    let time = began.elapsed();
    exporter.kill().and_then(|()| exporter.wait())?;
    Ok(time)
}

/// The time until the screen shows a group. `script`, of util-linux, gives `top` its terminal.
fn top(fixture: &Fixture) -> Result<Duration> {
    let line = format!(
        "stty cols 200 rows 50; exec \"$PROGRAM\" top --bootstrap-server \"$BROKERS\" {}",
        group_filter(fixture)
    );
    let mut script = Command::new("script");
    script.args(["--quiet", "--flush", "--command", &line, "/dev/null"]);
    script.env("SHELL", "/bin/sh").env("PROGRAM", lowmark_program()?);
    script.env("BROKERS", &fixture.brokers).stdin(Stdio::piped()).stdout(Stdio::piped());
    let began = Instant::now();
    let mut top = script.spawn().context("`top` needs the script command")?;
    let output = top.stdout.as_mut().expect("it is piped");
    let (mut screen, mut chunk) = (String::new(), [0; 4096]);
    while !screen.contains(&fixture.groups[0]) {
        let bytes = output.read(&mut chunk)?;
        ensure!(bytes > 0, "it ended before it showed a group: {screen}");
        screen += &String::from_utf8_lossy(&chunk[..bytes]);
    }
    let time = began.elapsed();
    top.stdin.as_mut().expect("it is piped").write_all(b"q")?;
    top.wait_with_output()?;
    Ok(time)
}
