//! The state of `top`: the latest report, the recent lags, and the selection that the keys move.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;
use std::time::Instant;

use lowmark_lag::{GroupLag, Report, TopicPartition};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;

use crate::lag::problems::problems;
use crate::lag::rows::{LagRow, worst_first};

/// The most polls that a sparkline can show.
pub(super) const HISTORY_LENGTH: usize = 30;
/// The rows that Page Up and Page Down move by.
const PAGE_ROWS: isize = 10;

/// A group, or one of its partitions.
type RowKey = (String, Option<TopicPartition>);

/// The record at a partition's commit.
pub(super) struct OpenedRecord {
    pub(super) place: (TopicPartition, i64),
    /// The record as text, once it has been read.
    pub(super) text: Option<String>,
    pub(super) scroll: u16,
}

pub(super) struct TopState {
    pub(super) brokers: String,
    pub(super) has_colour: bool,
    pub(super) groups: Vec<GroupLag>,
    pub(super) polled_at: Instant,
    /// Why the last poll failed, or what it could not look up.
    pub(super) problem: Option<String>,
    pub(super) is_stale: bool,
    /// The group whose partitions are shown.
    pub(super) opened: Option<String>,
    /// The record that is shown in place of the table.
    pub(super) record: Option<OpenedRecord>,
    /// The selected row. It stays selected when the rows are sorted again. `None` selects the first
    /// row.
    selected: Option<RowKey>,
    pub(super) scroll: TableState,
    lags: HashMap<RowKey, VecDeque<Option<u64>>>,
}

impl TopState {
    pub(super) fn new(brokers: &str, has_colour: bool) -> Self {
        let (groups, problem, opened, selected, scroll, lags) = Default::default();
        let (brokers, polled_at) = (brokers.to_owned(), Instant::now());
        Self {
            brokers,
            has_colour,
            groups,
            polled_at,
            problem,
            is_stale: false,
            opened,
            record: None,
            selected,
            scroll,
            lags,
        }
    }

    pub(super) fn update(&mut self, poll: Result<Report, String>) {
        self.is_stale = poll.is_err();
        let mut report = match poll {
            Ok(report) => report,
            Err(error) => return self.problem = Some(error),
        };
        (self.problem, self.polled_at) = (problems(&report).into_iter().next(), Instant::now());
        worst_first(&mut report.groups);
        self.groups = report.groups;
        let mut before = std::mem::take(&mut self.lags);
        for group in &self.groups {
            for row in LagRow::partitions(group)
                .iter()
                .filter(|row| row.partition.is_some())
                .chain([&LagRow::group(group)])
            {
                let mut lags = before.remove(&key(row)).unwrap_or_default();
                lags.drain(..lags.len().saturating_sub(HISTORY_LENGTH - 1));
                lags.push_back(row.totals.lag);
                self.lags.insert(key(row), lags);
            }
        }
        self.opened.take_if(|name| self.groups.iter().all(|group| group.name != *name));
    }

    /// The rows to show, the worst first.
    pub(super) fn rows(&self) -> Vec<LagRow<'_>> {
        let Some(group) =
            self.groups.iter().find(|group| Some(&group.name) == self.opened.as_ref())
        else {
            return self.groups.iter().map(LagRow::group).collect();
        };
        let mut rows = LagRow::partitions(group);
        rows.sort_by_key(|row| Reverse((row.verdict, row.totals.lag)));
        rows
    }

    pub(super) fn selected(&self, rows: &[LagRow<'_>]) -> usize {
        rows.iter().position(|row| self.selected.as_ref() == Some(&key(row))).unwrap_or(0)
    }

    /// A row's lag at the recent polls, the oldest first.
    pub(super) fn lags(&self, row: &LagRow<'_>) -> Vec<Option<u64>> {
        self.lags.get(&key(row)).into_iter().flatten().copied().collect()
    }

    pub(super) fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        match key.code {
            KeyCode::Char('q') => return ControlFlow::Break(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return ControlFlow::Break(());
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace if self.record.is_some() => {
                self.record = None
            }
            KeyCode::Home if self.record.is_some() => self.move_selection(isize::MIN),
            KeyCode::Enter | KeyCode::Right if self.opened.is_some() && self.record.is_none() => {
                let rows = self.rows();
                let row = rows.get(self.selected(&rows)).and_then(|row| row.partition);
                let place = row.map(|it| (it.partition.clone(), it.offsets.committed.unwrap_or(0)));
                self.record = place.map(|place| OpenedRecord { place, text: None, scroll: 0 });
            }
            KeyCode::Up | KeyCode::Char('k') => self.move_selection(-1),
            KeyCode::Down | KeyCode::Char('j') => self.move_selection(1),
            KeyCode::PageUp => self.move_selection(-PAGE_ROWS),
            KeyCode::PageDown => self.move_selection(PAGE_ROWS),
            KeyCode::Home => self.selected = None,
            KeyCode::End => self.move_selection(isize::MAX),
            KeyCode::Enter | KeyCode::Right if self.opened.is_none() => {
                self.move_selection(0);
                self.opened = self.selected.take().map(|(group, _)| group);
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace if self.opened.is_some() => {
                self.selected = self.opened.take().map(|group| (group, None));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn move_selection(&mut self, step: isize) {
        if let Some(OpenedRecord { text, scroll, .. }) = &mut self.record {
            // Long lines are wrapped, so this may stop short of the end in a very narrow terminal.
            let lines = text
                .iter()
                .flat_map(|it| it.lines())
                .map(|line| line.len() / 80 + 1)
                .sum::<usize>();
            let wanted =
                usize::from(*scroll).saturating_add_signed(step).min(lines.saturating_sub(1));
            return *scroll = wanted.try_into().unwrap_or(u16::MAX);
        }
        let rows = self.rows();
        let at = self.selected(&rows).saturating_add_signed(step);
        self.selected = rows.get(at).or(rows.last()).map(key);
    }
}

fn key(row: &LagRow<'_>) -> RowKey {
    (row.group.name.clone(), row.partition.map(|row| row.partition.clone()))
}
