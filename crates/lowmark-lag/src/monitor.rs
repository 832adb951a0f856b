//! Watching groups over time.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use lowmark_core::TopicPartition;
use lowmark_kafka::admin::Admin;
use parking_lot::Mutex;

use crate::ages::RecordAges;
use crate::cluster::Cluster;
use crate::error::Error;
use crate::history::{LagHistory, LagObservation, MemberPresence};
use crate::query::{ReportScope, query_report};
use crate::report::{GroupLag, Report};
use crate::verdict::{Thresholds, Verdict};

/// Remembers what it has seen of groups, and so gives each partition its [`Trend`](crate::Trend).
/// It forgets a group or a partition that is gone.
pub struct Monitor {
    cluster: Cluster,
    state: Arc<Mutex<MonitorState>>,
}

/// A monitor's settings; see [`Monitor::builder`].
#[must_use]
pub struct MonitorBuilder {
    cluster: Cluster,
    state: MonitorState,
}

#[derive(Default)]
struct MonitorState {
    scope: ReportScope,
    thresholds: Thresholds,
    ages: RecordAges,
    histories: BTreeMap<String, BTreeMap<TopicPartition, LagHistory>>,
}

impl Monitor {
    /// Returns a builder for a monitor, which by default watches every group.
    pub fn builder(cluster: Cluster) -> MonitorBuilder {
        MonitorBuilder { cluster, state: MonitorState::default() }
    }

    /// Reads the groups, and updates their trends. Call it every few seconds; rates need two polls.
    ///
    /// # Errors
    ///
    /// As for [`Cluster::groups`]. The monitor can be polled again afterwards.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, or if a filter panics.
    pub async fn poll(&self) -> Result<Report, Error> {
        let state = self.state.clone();
        self.cluster.ask(move |admin| state.lock().poll(admin)).await
    }
}

impl MonitorBuilder {
    /// Watches this group, and no group that is not named. Repeat it for more.
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.state.scope.names.get_or_insert_default().insert(name.into());
        self
    }

    /// Watches only the groups whose names pass.
    pub fn group_filter(mut self, passes: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.state.scope.groups = Some(Box::new(passes));
        self
    }

    /// Watches only the topics whose names pass, and only the groups that read one.
    pub fn topic_filter(mut self, passes: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.state.scope.topics = Some(Box::new(passes));
        self
    }

    /// Makes [`Report::logs`] also cover the topics that no group reads.
    pub fn all_logs(mut self) -> Self {
        self.state.scope.all_logs = true;
        self
    }

    /// Sets the thresholds at which verdicts change.
    ///
    /// ```
    /// # use lowmark_lag::{MonitorBuilder, Thresholds};
    /// # fn example(builder: MonitorBuilder) -> MonitorBuilder {
    /// let mut thresholds = Thresholds::default();
    /// thresholds.stall_after = std::time::Duration::from_secs(300);
    /// builder.thresholds(thresholds)
    /// # }
    /// ```
    pub fn thresholds(mut self, thresholds: Thresholds) -> Self {
        self.state.thresholds = thresholds;
        self
    }

    /// Makes the monitor.
    pub fn build(self) -> Monitor {
        Monitor { cluster: self.cluster, state: Arc::new(Mutex::new(self.state)) }
    }
}

impl MonitorState {
    fn poll(&mut self, admin: &Admin) -> Result<Report, lowmark_kafka::Error> {
        let (mut report, _) = query_report(admin, &self.scope, self.histories.keys().cloned())?;
        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.histories));
        self.ages.update(admin, &report);
        for group in &mut report.groups {
            let mut histories = before.remove(&group.name).unwrap_or_default();
            if group.problem.is_none() {
                histories = self.update_trends(group, histories, now);
            }
            self.histories.insert(group.name.clone(), histories);
        }
        Ok(report)
    }

    fn update_trends(
        &self,
        group: &mut GroupLag,
        mut before: BTreeMap<TopicPartition, LagHistory>,
        now: Instant,
    ) -> BTreeMap<TopicPartition, LagHistory> {
        let presence = match (group.members.is_empty(), group.is_standalone) {
            (false, _) => MemberPresence::Members,
            (true, true) => MemberPresence::Standalone,
            (true, false) => MemberPresence::NoMembers,
        };
        let rows = group.partitions.iter_mut().map(|row| {
            let mut history = before.remove(&row.partition).unwrap_or_default();
            let (age, time_left) = (self.ages.age(row), self.ages.time_left(row));
            let observation = LagObservation {
                offsets: row.offsets,
                checkpoint: row.checkpoint,
                presence,
                age,
                time_left,
            };
            row.trend = history.observe(now, &observation, &self.thresholds);
            if let Some(problem) = &row.problem {
                row.trend.reason.clone_from(problem);
            } else if row.trend.verdict == Verdict::Stalled && row.held_by().is_some() {
                row.trend.reason += ", and later records have finished";
            }
            (row.partition.clone(), history)
        });
        rows.collect()
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Monitor").field(&self.cluster).finish()
    }
}

impl fmt::Debug for MonitorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MonitorBuilder").field(&self.cluster).finish()
    }
}
