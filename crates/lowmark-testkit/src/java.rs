//! Apache Kafka's own Java clients, in a process that runs `kafka/JavaClient.java`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail};
use lowmark::Record;
use rdkafka::Message;
use rdkafka::message::{Headers, OwnedMessage};

use crate::{Input, tool_command};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kafka/JavaClient.java");

/// An admin client, producers and consumers for one cluster. The process ends with its standard
/// input, so it cannot outlive the test.
pub struct JavaClient {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl JavaClient {
    /// Starts the process. The first call waits until it is ready.
    pub fn start(brokers: &str) -> Result<Self> {
        let mut command = tool_command(SOURCE)?;
        let mut process =
            command.arg(brokers).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().context("no standard output")?);
        Ok(Self { process, answers })
    }

    /// Creates a topic whose partitions all have these replicas. The first one leads.
    pub fn create_topic(
        &mut self,
        topic: &str,
        partitions: i32,
        replicas: &[i32],
        settings: &[(&str, &str)],
    ) -> Result<()> {
        self.run(format!("create {topic} {partitions} {} {}", list(replicas), pairs(settings)))
    }

    /// Reassigns a partition, and elects the first replica. That one must be in sync already.
    pub fn assign(&mut self, topic: &str, partition: i32, replicas: &[i32]) -> Result<()> {
        self.run(format!("assign {topic} {partition} {}", list(replicas)))
    }

    /// Sets or removes the fetch quota of a `client.id`, in bytes per second.
    pub fn set_fetch_quota(&mut self, client_id: &str, rate: Option<u32>) -> Result<()> {
        let rate = rate.map(|rate| rate.to_string()).unwrap_or_default();
        self.run(format!("quota {client_id} {rate}"))
    }

    /// Makes a producer, which the other methods know by its name.
    pub fn add_producer(&mut self, producer: &str, properties: &[(&str, &str)]) -> Result<()> {
        self.run(format!("producer {producer} {}", pairs(properties)))
    }

    /// Begins a transaction.
    pub fn begin_transaction(&mut self, producer: &str) -> Result<()> {
        self.run(format!("begin {producer}"))
    }

    /// Commits or aborts a transaction.
    pub fn end_transaction(&mut self, producer: &str, commit: bool) -> Result<()> {
        self.run(format!("{} {producer}", if commit { "commit" } else { "abort" }))
    }

    /// Writes records, in one batch for each partition if they fit.
    pub fn write(&mut self, producer: &str, topic: &str, inputs: &[Input]) -> Result<()> {
        for input in inputs {
            let headers = input.headers.iter().map(|(n, value)| (n.as_bytes(), value.as_deref()));
            let fields =
                fields(input.timestamp, input.key.as_deref(), input.payload.as_deref(), headers);
            self.run(format!("send {producer} {topic} {} {fields}", input.partition))?;
        }
        self.run(format!("flush {producer}"))
    }

    /// Where a partition ends under an `isolation.level`.
    pub fn end(&mut self, isolation: &str, topic: &str, partition: i32) -> Result<i64> {
        Ok(self.call(format!("end {isolation} {topic} {partition}"))?.concat().parse()?)
    }

    /// Reads a partition from an offset to its end. Each record is a line, as [`record_line`] makes.
    pub fn read(
        &mut self,
        isolation: &str,
        topic: &str,
        partition: i32,
        from: i64,
    ) -> Result<Vec<String>> {
        self.call(format!("read {isolation} {topic} {partition} {from}"))
    }

    fn run(&mut self, command: String) -> Result<()> {
        self.call(command).map(drop)
    }

    fn call(&mut self, command: String) -> Result<Vec<String>> {
        let input = self.process.stdin.as_mut().context("no standard input")?;
        input.write_all(format!("{command}\n").as_bytes())?;
        let mut answer = Vec::new();
        for line in (&mut self.answers).lines() {
            match line? {
                line if line == "ok" => return Ok(answer),
                line if line.starts_with("error ") => bail!("`{command:.200}`: {line}"),
                line => answer.push(line),
            }
        }
        bail!("Java's client has ended")
    }
}

impl Drop for JavaClient {
    fn drop(&mut self) {
        // Each step fails only if the process is gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A record's offset, timestamp, key, value and headers, as [`JavaClient::read`] gives them.
pub fn record_line(record: &Record) -> String {
    let since_epoch = record.timestamp().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let timestamp = since_epoch.map(|time| time.as_millis() as i64);
    let headers = record.headers().map(|header| (header.name, header.value));
    format!("{} {}", record.offset(), fields(timestamp, record.key(), record.payload(), headers))
}

/// The same for a record that librdkafka has read.
pub fn message_line(message: &OwnedMessage) -> String {
    let headers = message.headers().into_iter().flat_map(Headers::iter);
    let headers = headers.map(|header| (header.key.as_bytes(), header.value));
    let timestamp = message.timestamp().to_millis();
    format!("{} {}", message.offset(), fields(timestamp, message.key(), message.payload(), headers))
}

fn fields<'a>(
    timestamp: Option<i64>,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
) -> String {
    let all = [key, value].into_iter().chain(headers.flat_map(|(name, value)| [Some(name), value]));
    let text = |field: Option<&[u8]>| field.map_or("-".into(), |f| format!("x{}", hex::encode(f)));
    format!("{} {}", timestamp.unwrap_or(-1), Vec::from_iter(all.map(text)).join(" "))
}

fn list(nodes: &[i32]) -> String {
    Vec::from_iter(nodes.iter().map(i32::to_string)).join(",")
}

fn pairs(settings: &[(&str, &str)]) -> String {
    Vec::from_iter(settings.iter().flat_map(|&(name, value)| [name, value])).join(" ")
}
