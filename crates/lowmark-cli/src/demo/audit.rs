//! Counts the lost, duplicated and reordered orders. The parent keeps the ledger of finished
//! orders, so that it outlives the children.

use std::collections::HashMap;
use std::time::Duration;

use serde::Serialize;

use super::orders::CustomerOrder;
use super::strategy::Strategy;

/// One strategy's result.
#[derive(Debug, PartialEq, Serialize)]
pub(super) struct AuditResult {
    pub(super) strategy: Strategy,
    /// Distinct orders finished, per second in which a child was at work.
    pub(super) records_per_second: f64,
    /// Orders that never finished.
    pub(super) lost: usize,
    /// How many times an order finished again after its first time.
    pub(super) duplicates: usize,
    /// How many times an order finished after a later order of the same customer. An order that is
    /// replayed after the restart is a duplicate, and is out of order only if it is so within the
    /// replay.
    pub(super) out_of_order: usize,
    /// With a dead key: how many in a hundred of the other orders finished while it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) others_finished_percent: Option<f64>,
}

/// What one child process did.
#[derive(Default)]
pub(super) struct ChildRun {
    /// The ids of the orders that it finished, in that order.
    pub(super) finished: Vec<usize>,
    /// The time from its first record to the last one that it finished before it ended or was
    /// killed.
    pub(super) time: Duration,
}

pub(super) fn audit(
    strategy: Strategy,
    orders: &[CustomerOrder],
    runs: &[ChildRun],
) -> AuditResult {
    let mut done = vec![false; orders.len()];
    let (mut duplicates, mut out_of_order) = (0, 0);
    let mut latest_ever = HashMap::new();
    for run in runs {
        let mut latest_in_run = HashMap::new();
        for &id in &run.finished {
            let is_behind = |latest: &mut HashMap<usize, usize>| {
                let latest = latest.entry(orders[id].customer).or_insert(id);
                *latest = id.max(*latest);
                id < *latest
            };
            let repeated = std::mem::replace(&mut done[id], true);
            let (ever, in_run) = (is_behind(&mut latest_ever), is_behind(&mut latest_in_run));
            duplicates += usize::from(repeated);
            out_of_order += usize::from(if repeated { in_run } else { ever });
        }
    }
    let lost = done.iter().filter(|&&done| !done).count();
    let time: Duration = runs.iter().map(|run| run.time).sum();
    let records_per_second = ((orders.len() - lost) as f64 / time.as_secs_f64()).round();
    AuditResult {
        strategy,
        records_per_second,
        lost,
        duplicates,
        out_of_order,
        others_finished_percent: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Audits two child runs over four orders of one customer.
    fn faults(first: &[usize], second: &[usize]) -> (usize, usize, usize, f64) {
        let orders = Vec::from_iter((0..4).map(|id| CustomerOrder { id, customer: 9, millis: 0 }));
        let run =
            |ids: &[usize]| ChildRun { finished: ids.into(), time: Duration::from_millis(500) };
        let row = audit(Strategy::Lowmark, &orders, &[run(first), run(second)]);
        (row.lost, row.duplicates, row.out_of_order, row.records_per_second)
    }

    #[test]
    fn tells_loss_replay_and_disorder_apart() {
        assert_eq!(faults(&[0, 1], &[2, 3]), (0, 0, 0, 4.0));
        assert_eq!(faults(&[0], &[2, 3]), (1, 0, 0, 3.0));
        assert_eq!(faults(&[0, 1, 2], &[1, 2, 3]), (0, 2, 0, 4.0));
        assert_eq!(faults(&[1, 0], &[2, 3]), (0, 0, 1, 4.0));
        assert_eq!(faults(&[0, 2], &[1, 2, 3]), (0, 1, 1, 4.0));
        assert_eq!(faults(&[0, 1, 2], &[2, 1, 3]), (0, 2, 1, 4.0));
    }
}
