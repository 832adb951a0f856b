//! `--describe`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::Result;
use lowmark_kafka::Cause;
use lowmark_kafka::admin::Group;
use lowmark_lag::{Cluster, GroupLag, GroupMember, GroupState, PartitionLag, TopicPartition};

use super::errors::ErrorReporter;
use crate::text::{TableColumn, UNKNOWN, plain, printable, table};

pub(super) async fn offsets(
    cluster: &Cluster,
    names: Option<BTreeSet<String>>,
    verbose: bool,
    errors: &mut ErrorReporter,
) -> Result<()> {
    let report = cluster.commits_and_ends(names).await?;
    report.problems.iter().for_each(|problem| errors.add(problem));
    report.missing_groups.iter().for_each(|name| errors.add_missing(name));
    for group in &report.groups {
        if let Some(problem) = &group.problem {
            errors
                .add(format!("Consumer group '{}' could not be described: {problem}", group.name));
            continue;
        }
        note_state(&group.name, group.state);
        for PartitionLag { partition, problem, .. } in &group.partitions {
            problem.iter().for_each(|problem| errors.add(format!("{partition}: {problem}")));
        }
        io::stdout().write_all(offset_table(group, verbose).as_bytes())?;
    }
    Ok(())
}

fn offset_table(group: &GroupLag, verbose: bool) -> String {
    let columns = [
        ("GROUP", 15),
        ("TOPIC", 15),
        ("PARTITION", 10),
        ("LEADER-EPOCH", 15),
        ("CURRENT-OFFSET", 15),
        ("LOG-END-OFFSET", 15),
        ("LAG", 15),
        ("CONSUMER-ID", 15),
        ("HOST", 15),
        ("CLIENT-ID", 0),
    ];
    let row = |row: &PartitionLag| {
        let (committed, end, member) =
            (row.offsets.committed, row.offsets.log_end, row.member.as_ref());
        vec![
            group.name.clone(),
            row.partition.topic().to_owned(),
            row.partition.partition().to_string(),
            plain(row.leader_epoch),
            plain(committed),
            plain(end),
            // Kafka's tool shows log end − commit, which counts deleted records too.
            plain(end.zip(committed).map(|(end, committed)| end - committed)),
            plain(member.map(|member| &member.consumer_id)),
            plain(member.map(|member| &member.host)),
            plain(member.map(|member| &member.client_id)),
        ]
    };
    let rows = Vec::from_iter(group.partitions.iter().map(row));
    if rows.is_empty() {
        return String::new();
    }
    chosen_table(&columns, rows, |title| verbose || title != "LEADER-EPOCH")
}

pub(super) async fn groups(
    cluster: &Cluster,
    names: BTreeSet<String>,
    view: fn(&str, &Group, bool) -> String,
    verbose: bool,
    errors: &mut ErrorReporter,
) -> Result<()> {
    for (name, group) in cluster.ask(move |admin| admin.groups(&names)).await? {
        match group {
            Ok(group) => {
                note_state(&name, group.state);
                io::stdout().write_all(view(&name, &group, verbose).as_bytes())?;
            }
            Err(error) if error.cause == Cause::Missing => errors.add_missing(&name),
            Err(error) => {
                errors.add(format!("Consumer group '{name}' could not be described: {error}"))
            }
        }
    }
    Ok(())
}

/// Only the consumer protocol (KIP-848) has epochs and target assignments. `GroupMember` carries
/// neither, and librdkafka's description of a member has no epoch (`rd_kafka_MemberDescription_s`
/// in `rdkafka_admin.h`). So those columns are shown as unknown.
pub(super) fn members(name: &str, group: &Group, verbose: bool) -> String {
    let columns = [
        ("GROUP", 15),
        ("CONSUMER-ID", 15),
        ("GROUP-INSTANCE-ID", 17),
        ("HOST", 15),
        ("CLIENT-ID", 15),
        ("#PARTITIONS", if verbose { 15 } else { 16 }),
        ("CURRENT-EPOCH", 15),
        ("CURRENT-ASSIGNMENT", 20),
        ("TARGET-EPOCH", 15),
        ("TARGET-ASSIGNMENT", 20),
    ];
    let row = |member: &GroupMember| {
        let GroupMember { consumer_id, instance_id, host, client_id, partitions, .. } =
            member.clone();
        let (count, assigned) = (partitions.len().to_string(), assignment(&partitions));
        let unknown = || UNKNOWN.to_owned();
        let instance_id = instance_id.unwrap_or_default();
        vec![
            name.to_owned(),
            consumer_id,
            instance_id,
            host,
            client_id,
            count,
            unknown(),
            assigned,
            unknown(),
            unknown(),
        ]
    };
    let has_static = group.members.iter().any(|member| member.instance_id.is_some());
    chosen_table(&columns, group.members.iter().map(row).collect(), |title| match title {
        "GROUP-INSTANCE-ID" => has_static,
        _ => verbose || !title.starts_with("CURRENT") && !title.starts_with("TARGET"),
    })
}

pub(super) fn state(name: &str, group: &Group, verbose: bool) -> String {
    let columns = [
        ("GROUP", 15),
        ("COORDINATOR (ID)", 25),
        ("ASSIGNMENT-STRATEGY", 20),
        ("STATE", 20),
        ("GROUP-EPOCH", 15),
        ("TARGET-ASSIGNMENT-EPOCH", 25),
        ("#MEMBERS", 0),
    ];
    let row = vec![
        name.to_owned(),
        plain(
            group
                .coordinator
                .as_ref()
                .map(|broker| format!("{}:{}  ({})", broker.host, broker.port, broker.id)),
        ),
        plain(Some(&group.assignor).filter(|assignor| !assignor.is_empty())),
        group.state.to_string(),
        UNKNOWN.to_owned(),
        UNKNOWN.to_owned(),
        group.members.len().to_string(),
    ];
    chosen_table(&columns, vec![row], |title| verbose || !title.ends_with("EPOCH"))
}

/// Returns an empty line, and then a table with the chosen columns.
fn chosen_table(
    columns: &[TableColumn],
    rows: Vec<Vec<String>>,
    is_chosen: impl Fn(&str) -> bool,
) -> String {
    let choose = |row: Vec<String>| {
        row.into_iter()
            .zip(columns)
            .filter(|(_, (title, _))| is_chosen(title))
            .map(|(cell, _)| cell)
            .collect()
    };
    let chosen = Vec::from_iter(columns.iter().copied().filter(|(title, _)| is_chosen(title)));
    format!("\n{}", table(&chosen, rows.into_iter().map(choose).collect(), " "))
}

fn assignment(partitions: &[TopicPartition]) -> String {
    let topics = partitions.chunk_by(|a, b| a.topic() == b.topic()).map(|partitions| {
        let numbers =
            Vec::from_iter(partitions.iter().map(|partition| partition.partition().to_string()));
        format!("{}:{}", partitions[0].topic(), numbers.join(","))
    });
    plain(Some(Vec::from_iter(topics).join(";")).filter(|text| !text.is_empty()))
}

fn note_state(name: &str, state: GroupState) {
    let note = match state {
        GroupState::Empty => {
            format!("\nConsumer group '{}' has no active members.", printable(name))
        }
        GroupState::PreparingRebalance
        | GroupState::CompletingRebalance
        | GroupState::Reconciling => {
            format!("\nWarning: Consumer group '{}' is rebalancing.", printable(name))
        }
        _ => return,
    };
    tell!("{note}");
}
