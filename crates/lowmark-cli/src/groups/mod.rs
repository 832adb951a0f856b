//! `lowmark groups`, with the flags, columns and messages of `kafka-consumer-groups.sh`.

mod describe;
mod errors;
mod list;
mod plan;
mod plan_file;
mod reset;

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use lowmark_lag::Cluster;

use self::errors::ErrorReporter;
use crate::options::ConnectionArgs;

/// List, describe and reset consumer groups, as kafka-consumer-groups.sh does.
#[derive(Args)]
#[command(
    group = ArgGroup::new("action").required(true),
    group = ArgGroup::new("chosen"),
    after_help = "\
Examples:
  lowmark groups --bootstrap-server localhost:9092 --list
  lowmark groups --bootstrap-server localhost:9092 --describe --all-groups
  lowmark groups --bootstrap-server kafka:9093 --command-config client.properties \\
      --describe --group billing --members
  lowmark groups --bootstrap-server localhost:9092 --reset-offsets --group billing \\
      --topic orders:0,1 --by-duration PT2H --execute"
)]
pub(crate) struct GroupsArgs {
    /// List the groups.
    #[arg(long, group = "action")]
    list: bool,
    /// Describe groups: their offsets and lag, or their members, or their state.
    #[arg(long, group = "action", requires = "chosen")]
    describe: bool,
    /// Move the offsets of groups that have no members.
    #[arg(long, group = "action", requires_all = ["chosen", "target"], conflicts_with_all = ["state", "view"])]
    reset_offsets: bool,
    /// A group. Repeat it for more.
    #[arg(long = "group", value_name = "NAME", group = "chosen", conflicts_with = "list")]
    groups: Vec<String>,
    /// Every group.
    #[arg(long, group = "chosen")]
    all_groups: bool,
    /// With --describe: the offsets, which are the default.
    #[arg(long, group = "view", conflicts_with_all = ["list", "state"])]
    offsets: bool,
    /// With --describe: the members.
    #[arg(long, group = "view", conflicts_with_all = ["list", "state"])]
    members: bool,
    /// With --describe: the state. With --list: show the state, or list only these states.
    #[arg(long, value_name = "STATES", num_args = 0..=1, value_delimiter = ',')]
    state: Option<Vec<String>>,
    /// With --list: show the type, or list only these types.
    #[arg(long = "type", value_name = "TYPES", num_args = 0..=1, value_delimiter = ',', conflicts_with_all = ["describe", "reset_offsets"])]
    types: Option<Vec<String>>,
    /// With --describe: more columns.
    #[arg(long, conflicts_with_all = ["list", "reset_offsets"])]
    verbose: bool,
    #[command(flatten)]
    reset: reset::ResetArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(crate) async fn run(options: GroupsArgs) -> Result<ExitCode> {
    let has_states = options.state.as_ref().is_some_and(|states| !states.is_empty());
    ensure!(options.list || !has_states, "Option [describe] does not take a value for [state]");
    let (cluster, mut errors) = (options.connection.cluster()?, ErrorReporter::default());
    if options.list {
        list::run(&cluster, options.types, options.state, &mut errors).await?;
    } else if options.reset_offsets {
        let (names, is_single) =
            (names(&cluster, &options, &mut errors).await?, options.groups.len() == 1);
        reset::run(&cluster, names, is_single, options.reset, &mut errors).await?;
    } else if options.members || options.state.is_some() {
        let names = names(&cluster, &options, &mut errors).await?;
        let view = if options.members { describe::members } else { describe::state };
        describe::groups(&cluster, names, view, options.verbose, &mut errors).await?;
    } else {
        let names = (!options.all_groups).then(|| options.groups.into_iter().collect());
        describe::offsets(&cluster, names, options.verbose, &mut errors).await?;
    }
    Ok(if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn names(
    cluster: &Cluster,
    options: &GroupsArgs,
    errors: &mut ErrorReporter,
) -> Result<BTreeSet<String>> {
    if !options.all_groups {
        return Ok(options.groups.iter().cloned().collect());
    }
    let (groups, unlisted) = cluster.ask(|admin| admin.list_groups()).await?;
    errors.add_unlisted(&unlisted);
    Ok(groups.into_iter().map(|group| group.name).collect())
}
