//! `lowmark groups` beside Kafka's tool, and the exporter's memory. `docs/performance.md` has the
//! method. It needs the `lowmark` binary beside itself.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use lowmark_bench::Spread;
use lowmark_testkit::{Admin, Input, Kafka, KafkaOptions, free_port, http_get, tool_command};
use rdkafka::consumer::{BaseConsumer, Consumer};

const GROUPS: usize = 200;
const PARTITIONS_EACH: i32 = 10;
const ROUNDS: usize = 5;
const WARM_UP_ROUNDS: usize = 2;
const EXPORTER_RUNS_FOR: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let kafka = Kafka::start(KafkaOptions { optimize: true, ..KafkaOptions::default() })?;
    let (brokers, lowmark) = (kafka.address(), env::current_exe()?.with_file_name("lowmark"));
    eprintln!("making {GROUPS} groups, each with a topic of {PARTITIONS_EACH} partitions");
    fill(&Admin::new(&brokers))?;

    let (mut ours, mut kafkas) = (
        Command::new(&lowmark),
        tool_command("org.apache.kafka.tools.consumer.group.ConsumerGroupCommand")?,
    );
    ours.arg("groups");
    for command in [&mut ours, &mut kafkas] {
        command.args(["--bootstrap-server", &brokers, "--describe", "--all-groups"]);
    }
    println!("| Groups | `lowmark groups`, s | Kafka's tool, s | Ratio |\n|---|--:|--:|--:|");
    println!("| Without members | {} |", compare(&mut ours, &mut kafkas)?);
    let members = join(&Admin::new(&brokers))?;
    println!("| Each with a member | {} |", compare(&mut ours, &mut kafkas)?);
    let megabytes = exporter_megabytes(Command::new(&lowmark), &brokers)?;
    println!("\nThe exporter's peak memory is {megabytes:.0} MB.");
    // A member takes a moment to leave its group, so they are all dropped in parallel.
    thread::scope(|scope| members.into_iter().for_each(|member| _ = scope.spawn(|| drop(member))));
    Ok(())
}

/// The cells of a row: the two times and their ratio, each as the median and the range.
fn compare(ours: &mut Command, kafkas: &mut Command) -> Result<String> {
    let mut rounds = Vec::new();
    for round in 0..WARM_UP_ROUNDS + ROUNDS {
        let ((our_time, our_rows), (kafkas_time, kafkas_rows)) = (time(ours)?, time(kafkas)?);
        ensure!(
            our_rows == kafkas_rows && our_rows.len() > GROUPS * PARTITIONS_EACH as usize,
            "the tables differ"
        );
        eprintln!("round {round}: lowmark {our_time:.3} s, Kafka {kafkas_time:.3} s");
        rounds.extend((round >= WARM_UP_ROUNDS).then_some([
            our_time,
            kafkas_time,
            kafkas_time / our_time,
        ]));
    }
    let cell = |at: usize| {
        Spread::of(rounds.iter().map(|round| round[at])).expect("there are rounds").to_string()
    };
    Ok([0, 1, 2].map(cell).join(" | "))
}

fn name(number: usize) -> String {
    format!("bench-{number:03}")
}

/// Gives each group a member that has its partitions, and does not read them.
fn join(admin: &Admin) -> Result<Vec<BaseConsumer>> {
    let mut members = Vec::new();
    for name in (0..GROUPS).map(name) {
        let member = admin.consumer(&name)?;
        member.subscribe(&[&name])?;
        members.push(member);
    }
    for member in &members {
        while member.assignment()?.count() == 0 {
            member.poll(Duration::from_millis(1)).transpose()?;
        }
        member.pause(&member.assignment()?)?;
    }
    Ok(members)
}

fn fill(admin: &Admin) -> Result<()> {
    let make = |number: usize| {
        let name = name(number);
        admin.create_topic(&name, PARTITIONS_EACH, &[])?;
        let inputs = (0..10 * PARTITIONS_EACH).map(|n| Input::to(n % PARTITIONS_EACH));
        admin.write(&name, inputs, &[("enable.idempotence", "false")], None)?;
        admin.commit_all(&name, &name, PARTITIONS_EACH, 5)
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(
            (0..8).map(|first| scope.spawn(move || (first..GROUPS).step_by(8).try_for_each(make))),
        );
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })
}

/// The seconds from a command's start to its end, and the lines that it printed.
fn time(command: &mut Command) -> Result<(f64, Vec<String>)> {
    let began = Instant::now();
    let output = command.output()?;
    let seconds = began.elapsed().as_secs_f64();
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut lines = Vec::from_iter(
        String::from_utf8(output.stdout)?.lines().filter(|l| !l.is_empty()).map(str::to_owned),
    );
    lines.sort();
    Ok((seconds, lines))
}

/// Returns the exporter's peak memory with every metric on, and a poll and a scrape each second.
fn exporter_megabytes(mut lowmark: Command, brokers: &str) -> Result<f64> {
    let address = format!("127.0.0.1:{}", free_port()?);
    lowmark.args([
        "exporter",
        "--bootstrap-server",
        brokers,
        "--listen",
        &address,
        "--interval",
        "1s",
    ]);
    let mut exporter = lowmark.arg("--kafka-lag-exporter").stderr(Stdio::null()).spawn()?;
    let (began, mut page) = (Instant::now(), String::new());
    while began.elapsed() < EXPORTER_RUNS_FOR {
        thread::sleep(Duration::from_secs(1));
        page = http_get(&address, "/metrics").map(|(_, page)| page).unwrap_or_default();
    }
    let status = fs::read_to_string(format!("/proc/{}/status", exporter.id()));
    exporter.kill().and_then(|()| exporter.wait())?;
    let series = page.matches("\nlowmark_partition_time_lag_seconds{").count();
    ensure!(
        series == GROUPS * PARTITIONS_EACH as usize,
        "the exporter has timed {series} partitions"
    );
    let peak = status?.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse::<f64>().ok()
    });
    Ok(peak.context("the kernel gives no peak memory")? * 1024.0 / 1e6)
}
