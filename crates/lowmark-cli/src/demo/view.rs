//! What the demo shows: progress on a terminal, and the table.

use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::audit::AuditResult;
use super::orders::{CustomerOrder, PARTITIONS};
use super::strategy::Strategy;

const CELLS: usize = 40;

/// A progress bar on standard error. lowmark's strategies also get a bar for each partition. If
/// standard error is not a terminal, each phase prints one line instead.
pub(super) struct ProgressDisplay<'a> {
    bar: ProgressBar,
    is_visible: bool,
    phase: &'static str,
    orders: &'a [CustomerOrder],
    finished: Vec<bool>,
}

impl<'a> ProgressDisplay<'a> {
    pub(super) fn new(strategy: Strategy, orders: &'a [CustomerOrder], is_visible: bool) -> Self {
        let target =
            if is_visible { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let style = ProgressStyle::with_template("{prefix:12}{bar:20} {human_pos:>7}  {msg}");
        let bar = ProgressBar::with_draw_target(Some(orders.len() as u64), target)
            .with_style(style.expect("the template is valid").progress_chars("█·"))
            .with_prefix(strategy.to_string())
            .with_finish(ProgressFinish::AndClear);
        Self { bar, is_visible, phase: "", orders, finished: vec![false; orders.len()] }
    }

    pub(super) fn set_phase(&mut self, phase: &'static str) {
        self.phase = phase;
        self.bar.set_message(phase);
        if self.is_visible && self.bar.is_hidden() {
            tell!("{}: {phase}", self.bar.prefix());
        }
    }

    pub(super) fn finish(&mut self, id: usize) {
        if !std::mem::replace(&mut self.finished[id], true) {
            self.bar.inc(1);
        }
    }

    pub(super) fn set_watermarks(&self, watermarks: &[i64]) {
        if self.bar.is_hidden() || watermarks.len() < PARTITIONS {
            return;
        }
        let mut logs = [const { Vec::new() }; PARTITIONS];
        for (order, &finished) in self.orders.iter().zip(&self.finished) {
            logs[order.partition()].push(finished);
        }
        let mut text = format!("{}\n", self.phase);
        for (partition, (log, &watermark)) in logs.iter().zip(watermarks).enumerate() {
            let cells = cells(log, watermark as usize);
            text += &format!("  partition {partition} {cells} watermark {watermark}\n");
        }
        self.bar.set_message(text + "  █ safe to commit  ▒ finished beyond the watermark  · to do");
    }

    pub(super) fn end(&self) {
        self.bar.abandon_with_message("done");
        if !self.bar.is_hidden() {
            tell!("");
        }
    }
}

/// Draws a partition, given whether each of its records is finished.
fn cells(log: &[bool], watermark: usize) -> String {
    let cell = |cell: usize| {
        let (start, end) = (cell * log.len() / CELLS, (cell + 1) * log.len() / CELLS);
        match log[start..end].contains(&true) {
            _ if end <= watermark => '█',
            true => '▒',
            false => '·',
        }
    };
    (0..CELLS).map(cell).collect()
}

pub(super) fn table(rows: &[AuditResult]) -> String {
    let line = |[strategy, rate, lost, duplicates, disorder]: [String; 5]| {
        format!("{strategy:<12}{rate:>11}{lost:>7}{duplicates:>13}{disorder:>15}")
    };
    let has_dead_key = rows.iter().any(|row| row.others_finished_percent.is_some());
    let speed = if has_dead_key { "other keys" } else { "records/s" };
    let heading = ["strategy", speed, "lost", "duplicates", "out of order"].map(String::from);
    let rows = rows.iter().map(|row| {
        let counts = [row.records_per_second as usize, row.lost, row.duplicates, row.out_of_order];
        let [rate, lost, duplicates, disorder] = counts.map(|n| HumanCount(n as u64).to_string());
        let rate = row.others_finished_percent.map_or(rate, |percent| format!("{percent:.1}%"));
        [row.strategy.to_string(), rate, lost, duplicates, disorder]
    });
    Vec::from_iter([heading].into_iter().chain(rows).map(line)).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_watermark_is_drawn_behind_the_finished_records() {
        let log = Vec::from_iter((0..400).map(|offset| offset < 200 && offset != 105));
        assert_eq!(cells(&log, 105), "█".repeat(10) + &"▒".repeat(10) + &"·".repeat(20));
    }
}
