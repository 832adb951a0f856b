//! One workload's rounds, in each of which every entry has a turn.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use lowmark_testkit::Admin;
use rustix::process::Signal;
use serde::Serialize;

use crate::contender::Contender;
use crate::meter::{Heat, Sample, Work};
use crate::topic::Shape;
use crate::workload::{Entry, Workload};

/// An entry's samples, one for each round.
#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) samples: Vec<Sample>,
}

struct Topic {
    name: String,
    shape: Shape,
    ends: Vec<i64>,
}

/// It deletes its topics when it is dropped.
pub(crate) struct Race<'a> {
    brokers: &'a str,
    admin: Admin,
    workload: Workload,
    topics: Vec<Topic>,
}

impl<'a> Race<'a> {
    pub(crate) fn new(brokers: &'a str, workload: Workload) -> Self {
        Self { brokers, admin: Admin::new(brokers), workload, topics: Vec::new() }
    }

    pub(crate) fn run(mut self, entries: &[Entry], rounds: u32) -> Result<Vec<Row>> {
        let workload = self.workload;
        let row = |entry: &Entry| Row { name: entry.name.clone(), samples: Vec::new() };
        let mut rows = Vec::from_iter(entries.iter().map(row));
        for entry in entries {
            self.prepare(entry)?;
        }
        for round in 1..=rounds {
            for (entry, row) in entries.iter().zip(&mut rows) {
                let sample = self.heat(entry).context(format!("{workload}: {}", entry.name))?;
                eprintln!(
                    "{workload} {round}/{rounds}: {}, {:.0} records/s",
                    entry.name, sample.rate
                );
                row.samples.push(sample);
            }
        }
        Ok(rows)
    }

    /// Fills the entry's topic if it is new, and warms the broker up on it.
    fn prepare(&mut self, entry: &Entry) -> Result<()> {
        let (workload, shape) = (self.workload, entry.shape);
        if self.topics.iter().all(|topic| topic.shape != shape) {
            eprintln!("{workload}: writing {} records", shape.records);
            let name = format!("lowmark-bench-{workload}-{:08x}", fastrand::u32(..));
            let ends = shape.create(&self.admin, &name)?;
            self.topics.push(Topic { name, shape, ends });
            self.heat(entry)?;
        }
        Ok(())
    }

    fn heat(&mut self, entry: &Entry) -> Result<Sample> {
        let Self { brokers, admin, workload, topics } = self;
        let topic =
            topics.iter_mut().find(|topic| topic.shape == entry.shape).expect("it is prepared");
        let (from, to) = workload.window(entry);
        let heat = Heat {
            brokers: brokers.to_owned(),
            topic: topic.name.clone(),
            group: format!("{}-{:08x}", topic.name, fastrand::u32(..)),
            work: workload.work(),
            slots: workload.slots(),
            records: entry.records,
            from,
            to,
        };
        let (is_live, each) =
            (heat.work == Work::Stamp, (entry.records / entry.shape.filled) as i64);
        let start = match is_live {
            true => topic.ends[0],
            false if entry.records == entry.shape.records => 0,
            false => topic.ends[0] - each,
        };
        let partitions = entry.shape.partitions as i32;
        admin.commit_all(&heat.group, &heat.topic, partitions, start)?;

        let run = |contender: Contender| -> Result<Sample> {
            let mut command = contender.command(*workload, &heat)?;
            let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
            if is_live {
                entry.shape.feed(admin, &heat.topic, heat.records)?;
            }
            let output = child.wait_with_output()?;
            let is_killed = output.status.signal() == Some(Signal::KILL.as_raw());
            let is_planned = is_killed && contender == Contender::LowmarkStuck;
            ensure!(output.status.success() || is_planned, "it failed ({})", output.status);
            serde_json::from_slice(&output.stdout).context("it printed no sample")
        };
        let mut sample = run(entry.contender)?;
        if entry.contender == Contender::LowmarkStuck {
            let both = sample.handled + run(Contender::LowmarkRestarted)?.handled;
            sample.replayed = Some(both.saturating_sub(heat.records));
        } else {
            ensure!(sample.handled == heat.records, "it handled {} records", sample.handled);
        }
        topic.ends.iter_mut().filter(|_| is_live).for_each(|end| *end += each);
        let commits = admin.committed(&heat.group, &heat.topic, partitions)?;
        let is_at_end = commits.iter().zip(&topic.ends).all(|(&commit, &end)| commit == Some(end));
        ensure!(is_at_end, "it committed {commits:?}, and not the log's end");
        Ok(sample)
    }
}

impl Drop for Race<'_> {
    fn drop(&mut self) {
        for Topic { name, .. } in &self.topics {
            if let Err(error) = self.admin.delete_topic(name) {
                eprintln!("{name} was not deleted: {error}");
            }
        }
    }
}
