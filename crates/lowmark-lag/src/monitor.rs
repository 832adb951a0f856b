//! Watching groups over time.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use lowmark_core::lag::{History, Presence, Sight};
use lowmark_kafka::admin::Admin;
use parking_lot::Mutex;

use crate::ages::Ages;
use crate::look::{Scope, look};
use crate::{Cluster, Error, GroupLag, Report, Thresholds, TopicPartition, Verdict};

/// Remembers what it has seen of groups, and so gives each partition its [`Trend`](crate::Trend).
/// It forgets a group or a partition that is gone.
pub struct Monitor {
    cluster: Cluster,
    watch: Arc<Mutex<Watch>>,
}

/// A monitor's settings; see [`Monitor::builder`].
#[must_use]
pub struct MonitorBuilder {
    cluster: Cluster,
    watch: Watch,
}

#[derive(Default)]
struct Watch {
    scope: Scope,
    thresholds: Thresholds,
    ages: Ages,
    histories: BTreeMap<String, BTreeMap<TopicPartition, History>>,
}

impl Monitor {
    /// Starts the settings of a monitor of every group.
    pub fn builder(cluster: Cluster) -> MonitorBuilder {
        MonitorBuilder { cluster, watch: Watch::default() }
    }

    /// Takes a look. Call it every few seconds; rates need two looks.
    ///
    /// # Errors
    ///
    /// As for [`Cluster::groups`]. The monitor can be polled again afterwards.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, or if a filter panics.
    pub async fn poll(&self) -> Result<Report, Error> {
        let watch = self.watch.clone();
        self.cluster.ask(move |admin| watch.lock().poll(admin)).await
    }
}

impl MonitorBuilder {
    /// Watches this group, and no group that is not named. Repeat it for more.
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.watch.scope.names.get_or_insert_default().insert(name.into());
        self
    }

    /// Watches only the groups whose names pass.
    pub fn group_filter(mut self, passes: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.watch.scope.groups = Some(Box::new(passes));
        self
    }

    /// Watches only the topics whose names pass, and only the groups that read one.
    pub fn topic_filter(mut self, passes: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.watch.scope.topics = Some(Box::new(passes));
        self
    }

    /// Has [`Report::logs`] cover the topics that no group reads too.
    pub fn all_logs(mut self) -> Self {
        self.watch.scope.all_logs = true;
        self
    }

    /// Sets where verdicts change.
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
        self.watch.thresholds = thresholds;
        self
    }

    /// Makes the monitor.
    pub fn build(self) -> Monitor {
        Monitor { cluster: self.cluster, watch: Arc::new(Mutex::new(self.watch)) }
    }
}

impl Watch {
    fn poll(&mut self, admin: &Admin) -> Result<Report, lowmark_kafka::Error> {
        let (mut report, _) = look(admin, &self.scope, self.histories.keys().cloned())?;
        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.histories));
        self.ages.update(admin, &report);
        for group in &mut report.groups {
            let mut histories = before.remove(&group.name).unwrap_or_default();
            if group.problem.is_none() {
                histories = self.follow(group, histories, now);
            }
            self.histories.insert(group.name.clone(), histories);
        }
        Ok(report)
    }

    fn follow(
        &self,
        group: &mut GroupLag,
        mut before: BTreeMap<TopicPartition, History>,
        now: Instant,
    ) -> BTreeMap<TopicPartition, History> {
        let presence = match (group.members.is_empty(), group.is_standalone) {
            (false, _) => Presence::Members,
            (true, true) => Presence::Standalone,
            (true, false) => Presence::Nobody,
        };
        let rows = group.partitions.iter_mut().map(|row| {
            let mut history = before.remove(&row.partition).unwrap_or_default();
            let (age, time_left) = (self.ages.age(row), self.ages.time_left(row));
            let sight = Sight { offsets: row.offsets, presence, age, time_left };
            row.trend = history.observe(now, &sight, &self.thresholds);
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
