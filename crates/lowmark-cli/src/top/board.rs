//! What `top` knows, and what the keys do to it.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;
use std::time::Instant;

use lowmark_lag::{GroupLag, Report, TopicPartition};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;

use crate::lag::problems;
use crate::lag::rows::{Row, worst_first};

/// The looks that a sparkline can show, and the rows that a page key moves by.
pub(super) const REMEMBERED: usize = 30;
const PAGE: isize = 10;

/// A group, or one of its partitions.
type Key = (String, Option<TopicPartition>);

pub(super) struct Board {
    pub(super) brokers: String,
    pub(super) has_colour: bool,
    pub(super) groups: Vec<GroupLag>,
    pub(super) looked_at: Instant,
    /// Why the last look failed, or what it could not look up.
    pub(super) trouble: Option<String>,
    pub(super) is_stale: bool,
    /// The group whose partitions are shown.
    pub(super) opened: Option<String>,
    /// The chosen row, which keeps its mark as the order changes. Without one it is the first.
    chosen: Option<Key>,
    pub(super) scroll: TableState,
    lags: HashMap<Key, VecDeque<Option<u64>>>,
}

impl Board {
    pub(super) fn new(brokers: &str, has_colour: bool) -> Self {
        let (groups, trouble, opened, chosen, scroll, lags) = Default::default();
        let (brokers, looked_at) = (brokers.to_owned(), Instant::now());
        Self {
            brokers,
            has_colour,
            groups,
            looked_at,
            trouble,
            is_stale: false,
            opened,
            chosen,
            scroll,
            lags,
        }
    }

    pub(super) fn update(&mut self, look: Result<Report, String>) {
        self.is_stale = look.is_err();
        let mut report = match look {
            Ok(report) => report,
            Err(error) => return self.trouble = Some(error),
        };
        (self.trouble, self.looked_at) = (problems(&report).into_iter().next(), Instant::now());
        worst_first(&mut report.groups);
        self.groups = report.groups;
        let mut before = std::mem::take(&mut self.lags);
        for group in &self.groups {
            for row in Row::partitions(group)
                .iter()
                .filter(|row| row.partition.is_some())
                .chain([&Row::group(group)])
            {
                let mut lags = before.remove(&key(row)).unwrap_or_default();
                lags.drain(..lags.len().saturating_sub(REMEMBERED - 1));
                lags.push_back(row.totals.lag);
                self.lags.insert(key(row), lags);
            }
        }
        self.opened.take_if(|name| self.groups.iter().all(|group| group.name != *name));
    }

    /// The rows to show, the worst first.
    pub(super) fn rows(&self) -> Vec<Row<'_>> {
        let Some(group) =
            self.groups.iter().find(|group| Some(&group.name) == self.opened.as_ref())
        else {
            return self.groups.iter().map(Row::group).collect();
        };
        let mut rows = Row::partitions(group);
        rows.sort_by_key(|row| Reverse((row.verdict, row.totals.lag)));
        rows
    }

    pub(super) fn chosen(&self, rows: &[Row<'_>]) -> usize {
        rows.iter().position(|row| self.chosen.as_ref() == Some(&key(row))).unwrap_or(0)
    }

    /// A row's lag at the last looks, the oldest first.
    pub(super) fn lags(&self, row: &Row<'_>) -> Vec<Option<u64>> {
        self.lags.get(&key(row)).into_iter().flatten().copied().collect()
    }

    pub(super) fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        match key.code {
            KeyCode::Char('q') => return ControlFlow::Break(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return ControlFlow::Break(());
            }
            KeyCode::Up | KeyCode::Char('k') => self.choose(-1),
            KeyCode::Down | KeyCode::Char('j') => self.choose(1),
            KeyCode::PageUp => self.choose(-PAGE),
            KeyCode::PageDown => self.choose(PAGE),
            KeyCode::Home => self.chosen = None,
            KeyCode::End => self.choose(isize::MAX),
            KeyCode::Enter | KeyCode::Right if self.opened.is_none() => {
                self.choose(0);
                self.opened = self.chosen.take().map(|(group, _)| group);
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace if self.opened.is_some() => {
                self.chosen = self.opened.take().map(|group| (group, None));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn choose(&mut self, step: isize) {
        let rows = self.rows();
        let at = self.chosen(&rows).saturating_add_signed(step);
        self.chosen = rows.get(at).or(rows.last()).map(key);
    }
}

fn key(row: &Row<'_>) -> Key {
    (row.group.name.clone(), row.partition.map(|row| row.partition.clone()))
}
