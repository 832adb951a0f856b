//! `lowmark ctl`: looks at and steers a running service, through its admin routes.

mod client;
mod tables;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, Subcommand};
use lowmark::SeekTo;
use serde_json::{Value, json};

use self::client::AdminClient;
use self::tables::{cell, list};
use crate::options::{OutputFormat, RecordArgs, admin_token, confirm, http_url};
use crate::text::{json_line, printable};

/// Look at a running service, and deal with its stuck records. It talks to one member of the group.
#[derive(Args)]
#[command(after_help = "\
The token comes from LOWMARK_ADMIN_TOKEN, or from --token-file.

Examples:
  lowmark ctl --url http://127.0.0.1:8081 stuck
  lowmark ctl --url http://127.0.0.1:8081 dead-letter --topic orders --partition 3 --offset 1200 --execute
  lowmark ctl --url http://127.0.0.1:8081 seek --topic orders --to 2030-01-31T12:00:00Z --execute")]
pub(crate) struct CtlArgs {
    /// Where the service serves the routes of lowmark-admin.
    #[arg(long, env = "LOWMARK_ADMIN_URL", hide_env_values = true, global = true)]
    url: Option<String>,
    /// A file with the token.
    #[arg(long, value_name = "FILE", global = true)]
    token_file: Option<PathBuf>,
    /// Make the change. Without this, only the plan is shown.
    #[arg(long, global = true)]
    execute: bool,
    #[command(subcommand)]
    command: CtlCommand,
}

#[derive(Subcommand)]
enum CtlCommand {
    /// The member's state, problems and partitions.
    Status(FormatArgs),
    /// The records that fail or have run for long, oldest first.
    Stuck(FormatArgs),
    /// Count a record as finished.
    Skip(RecordArgs),
    /// Send a record to the dead-letter topic.
    DeadLetter(RecordArgs),
    /// Run a record again now, or with --all end every back-off.
    #[command(
        group = ArgGroup::new("which").required(true).args(["all", "offset"]),
        mut_arg("topic", |it| it.required(false).requires("offset")),
        mut_arg("partition", |it| it.required(false).requires("offset")),
        mut_arg("offset", |it| it.required(false).requires_all(["topic", "partition"])),
    )]
    Retry {
        #[command(flatten)]
        record: Option<RecordArgs>,
        /// Every record that backs off.
        #[arg(long)]
        all: bool,
    },
    /// Start no more records, in all partitions or in those named.
    Pause(PartitionArgs),
    /// End a pause.
    Resume(PartitionArgs),
    /// Drain partitions, and go on from another position.
    #[command(mut_arg("topic", |it| it.required(true)))]
    Seek {
        #[command(flatten)]
        partitions: PartitionArgs,
        /// An offset, earliest, latest, or a time such as 2030-01-31T12:00:00Z.
        #[arg(long)]
        to: String,
    },
}

#[derive(Args)]
struct FormatArgs {
    /// A table, or the service's JSON.
    #[arg(long, value_enum, default_value = "table")]
    format: OutputFormat,
}

#[derive(Args)]
struct PartitionArgs {
    /// The topic.
    #[arg(long)]
    topic: Option<String>,
    /// A partition of it. Repeat it for more. The default is all that the member has.
    #[arg(long = "partition", value_name = "PARTITION", requires = "topic")]
    partitions: Vec<i32>,
}

pub(crate) async fn run(options: CtlArgs) -> Result<()> {
    let url = http_url(&options.url.context("give --url, or set LOWMARK_ADMIN_URL")?)?;
    let (client, execute) =
        (&AdminClient::new(url, admin_token(options.token_file.as_deref())?)?, options.execute);
    let text = match options.command {
        CtlCommand::Status(it) => it.show(&client.get("status").await?, tables::status),
        CtlCommand::Stuck(it) => {
            it.show(&client.get("stuck").await?, |it| tables::stuck(list(&it["records"])))
        }
        CtlCommand::Skip(record) => resolve(client, &record, ("Skip", "skip"), execute).await?,
        CtlCommand::DeadLetter(record) => {
            resolve(client, &record, ("Dead-letter", "dead-letter"), execute).await?
        }
        CtlCommand::Retry { record: Some(record), .. } => {
            resolve(client, &record, ("Retry", "retry"), execute).await?
        }
        CtlCommand::Retry { .. } => {
            change(client, "End every back-off.", ("retry", json!({})), execute).await?
        }
        CtlCommand::Pause(partitions) => {
            pause(client, &partitions, ("Pause", "pause"), execute).await?
        }
        CtlCommand::Resume(partitions) => {
            pause(client, &partitions, ("Resume", "resume"), execute).await?
        }
        CtlCommand::Seek { partitions, to } => seek(client, &partitions, &to, execute).await?,
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

impl FormatArgs {
    fn show(&self, answer: &Value, table: fn(&Value) -> String) -> String {
        if self.format == OutputFormat::Json { json_line(answer) } else { table(answer) }
    }
}

impl PartitionArgs {
    /// The chosen partitions of a topic, and a line of the plan for each.
    async fn choose(&self, client: &AdminClient, topic: &str) -> Result<(Value, String)> {
        let status = client.get("status").await?;
        let is_chosen = |it: &&Value| {
            it["topic"] == topic
                && (self.partitions.is_empty()
                    || self.partitions.iter().any(|&n| it["partition"] == n))
        };
        let chosen = Vec::from_iter(list(&status["partitions"]).iter().filter(is_chosen));
        let missing =
            self.partitions.iter().find(|&&n| chosen.iter().all(|it| it["partition"] != n));
        let which =
            missing.map_or("any partition".to_owned(), |number| format!("partition {number}"));
        ensure!(
            missing.is_none() && !chosen.is_empty(),
            "this member does not have {which} of {topic:?}"
        );
        let line = |it: &&Value| {
            format!(
                "\n  {}[{}], at offset {}",
                printable(topic),
                it["partition"],
                cell(&it["watermark"])
            )
        };
        let names = chosen.iter().map(|it| json!({ "topic": topic, "partition": it["partition"] }));
        Ok((names.collect(), chosen.iter().map(line).collect()))
    }
}

async fn change(
    client: &AdminClient,
    plan: &str,
    (route, body): (&str, Value),
    execute: bool,
) -> Result<String> {
    if !confirm(plan, execute)? {
        return Ok(String::new());
    }
    Ok(match list(&client.post(route, body).await?["partitions"]) {
        [] => "Done.\n".to_owned(),
        moved => tables::positions(moved),
    })
}

async fn resolve(
    client: &AdminClient,
    record: &RecordArgs,
    (verb, decision): (&str, &str),
    execute: bool,
) -> Result<String> {
    let (partition, offset) = (record.partition(), record.offset);
    let (topic, number) = (partition.topic(), partition.partition());
    let stuck = client.get("stuck").await?;
    let is_named =
        |it: &&Value| it["topic"] == topic && it["partition"] == number && it["offset"] == offset;
    let about = match list(&stuck["records"]).iter().find(is_named) {
        Some(listed) => tables::stuck(std::slice::from_ref(listed)),
        None => "It is not among this member's stuck records.".to_owned(),
    };
    let body =
        json!({ "topic": topic, "partition": number, "offset": offset, "decision": decision });
    change(
        client,
        &format!("{verb} {partition} offset {offset}.\n{about}"),
        ("resolve", body),
        execute,
    )
    .await
}

async fn pause(
    client: &AdminClient,
    chosen: &PartitionArgs,
    (verb, route): (&str, &str),
    execute: bool,
) -> Result<String> {
    let (body, which) = match &chosen.topic {
        None => (json!({}), " every partition of this member.".to_owned()),
        Some(topic) => chosen
            .choose(client, topic)
            .await
            .map(|(names, lines)| (json!({ "partitions": names }), format!(":{lines}")))?,
    };
    change(client, &format!("{verb}{which}"), (route, body), execute).await
}

async fn seek(
    client: &AdminClient,
    chosen: &PartitionArgs,
    to: &str,
    execute: bool,
) -> Result<String> {
    let target: SeekTo = to.parse().context("--to")?;
    ensure!(
        !matches!(target, SeekTo::Offset(_)) || chosen.partitions.len() == 1,
        "an offset needs exactly one --partition"
    );
    let (names, lines) =
        chosen.choose(client, chosen.topic.as_deref().context("give --topic")?).await?;
    let plan = format!(
        "Move to {to}. The records before that never run, and all from there on run, again if they had:{lines}"
    );
    change(client, &plan, ("seek", json!({ "partitions": names, "to": to })), execute).await
}
