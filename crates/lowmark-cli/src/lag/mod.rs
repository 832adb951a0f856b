//! `lowmark lag`: one report, for a person or a check.

mod json;
pub(crate) mod problems;
pub(crate) mod rows;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use lowmark_lag::{GroupLag, PartitionLag, Report};

use self::problems::problems;
use self::rows::{LagColumn, LagRow, worst_first};
use crate::options::{MonitorArgs, OutputFormat, duration};
use crate::text::{UNKNOWN, printable, table};

const LIMIT_EXCEEDED: u8 = 3;

/// Show how far groups are behind, and whether retention is about to reach them.
#[derive(Args)]
#[command(after_help = "\
Exit codes:
  0  All was looked up, and is within the limits
  1  An error; with a limit, also a lag that is not known, or no group
  2  Wrong arguments
  3  --max-lag or --min-lead is passed

Examples:
  lowmark lag --bootstrap-server localhost:9092
  lowmark lag --bootstrap-server localhost:9092 --group billing --partitions --watch 15s
  lowmark lag --bootstrap-server localhost:9092 --group billing --max-lag 10000 --format json")]
pub(crate) struct LagArgs {
    /// A row for each partition, and not for each topic.
    #[arg(long)]
    partitions: bool,
    /// Watch for this long first. Rates need it, and so does a stall: see --stall-after.
    #[arg(long, value_name = "TIME", value_parser = duration)]
    watch: Option<Duration>,
    /// How to print the report.
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    format: OutputFormat,
    /// Exit with 3 if a group's total lag is above this.
    #[arg(long, value_name = "OFFSETS")]
    max_lag: Option<u64>,
    /// Exit with 3 if a partition has a lead below this and something to read, or has lost records.
    #[arg(long, value_name = "OFFSETS")]
    min_lead: Option<u64>,
    #[command(flatten)]
    monitoring: MonitorArgs,
}

pub(crate) async fn run(options: LagArgs) -> Result<ExitCode> {
    let monitor = options.monitoring.monitor()?.build();
    let mut report = monitor.poll().await?;
    if let Some(watch) = options.watch {
        // A trend needs samples between the first and the last.
        let polls = watch.as_secs().clamp(1, 12) as u32;
        for _ in 0..polls {
            tokio::time::sleep(watch / polls).await;
            report = monitor.poll().await?;
        }
    }
    worst_first(&mut report.groups);
    let text = match options.format {
        OutputFormat::Table => show(&report, options.partitions),
        OutputFormat::Json => format!("{:#}\n", json::report(&report)),
    };
    io::stdout().write_all(text.as_bytes())?;

    let exceeded =
        Vec::from_iter(report.groups.iter().flat_map(|group| options.exceeded_limits(group)));
    let mut problems = problems(&report);
    if problems.is_empty() && options.max_lag.or(options.min_lead).is_some() {
        problems = unchecked(&report);
    }
    problems.iter().for_each(|problem| tell!("Error: {}", printable(problem)));
    exceeded.iter().for_each(|limit| tell!("{}", printable(limit)));
    Ok(match (exceeded.is_empty(), problems.is_empty()) {
        (false, _) => LIMIT_EXCEEDED.into(),
        (true, false) => ExitCode::FAILURE,
        (true, true) => ExitCode::SUCCESS,
    })
}

impl LagArgs {
    fn exceeded_limits(&self, group: &GroupLag) -> Vec<String> {
        let (name, mut exceeded) = (&group.name, Vec::new());
        if let Some((lag, most)) =
            group.totals().lag.zip(self.max_lag).filter(|(lag, most)| lag > most)
        {
            exceeded.push(format!("Group '{name}' has a lag of {lag}, which is above {most}"));
        }
        for row in &group.partitions {
            let is_at_risk = row.offsets.lag() > Some(0) || row.offsets.lost() > Some(0);
            if let Some((lead, least)) = row
                .offsets
                .lead()
                .zip(self.min_lead)
                .filter(|(lead, least)| lead < least && is_at_risk)
            {
                exceeded.push(format!(
                    "Group '{name}' has a lead of {lead} in {}, which is below {least}",
                    row.partition
                ));
            }
        }
        exceeded
    }
}

/// Lists what the limits cannot be checked against, such as a partition without a commit. A check
/// must not report those as healthy.
fn unchecked(report: &Report) -> Vec<String> {
    let mut all = Vec::from_iter(report.groups.is_empty().then(|| "no group was found".to_owned()));
    for GroupLag { name, partitions, .. } in &report.groups {
        // The broker leaves out the commits for a topic that the user may not describe.
        all.extend(partitions.is_empty().then(|| {
            format!("group '{name}' has no commit, or none for a topic that this user may describe")
        }));
        all.extend(partitions.iter().filter_map(|PartitionLag { partition, offsets, .. }| {
            let why = match offsets.lag() {
                None => "has no commit",
                Some(_) if offsets.is_beyond_end() => "has a commit that is beyond the log's end",
                Some(_) => return None,
            };
            Some(format!("group '{name}': {partition} {why}"))
        }));
    }
    all
}

fn show(report: &Report, by_partition: bool) -> String {
    let rows = report.groups.iter().flat_map(if by_partition {
        LagRow::partitions
    } else {
        LagRow::topics
    });
    let rows = Vec::from_iter(rows);
    if rows.is_empty() {
        return "No group was found.\n".to_owned();
    }
    let has_values =
        |field: &LagColumn| field.is_essential() || rows.iter().any(|row| field.of(row) != UNKNOWN);
    let fields = Vec::from_iter(LagColumn::ALL.into_iter().filter(has_values));
    let cells = rows.iter().map(|row| fields.iter().map(|field| field.of(row)).collect());
    table(&Vec::from_iter(fields.iter().map(|field| (field.title(), 0))), cells.collect(), "  ")
}
