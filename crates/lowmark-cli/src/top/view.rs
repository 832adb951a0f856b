//! Draws the screen of `top`. A narrow terminal gets only the most important columns.

use lowmark_lag::Verdict;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style, Styled, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{self, Cell, Paragraph, Table, Wrap};

use super::state::{HISTORY_LENGTH, TopState};
use crate::lag::rows::{LagColumn, LagRow};
use crate::text::{UNKNOWN, printable, time, width};

const GAP: usize = 2;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// The columns from left to right, each with its rank. Columns with a lower rank get their width
/// first. `None` is the sparkline.
type ColumnRanks = [(Option<LagColumn>, u8)];

const GROUPS: &ColumnRanks = &[
    (Some(LagColumn::Group), 0),
    (Some(LagColumn::Verdict), 2),
    (Some(LagColumn::Lag), 1),
    (None, 3),
    (Some(LagColumn::TimeLag), 4),
    (Some(LagColumn::Unfinished), 7),
    (Some(LagColumn::Produced), 6),
    (Some(LagColumn::Consumed), 5),
    (Some(LagColumn::CatchUp), 8),
    (Some(LagColumn::Lead), 9),
    (Some(LagColumn::Lost), 4),
    (Some(LagColumn::Loss), 10),
    (Some(LagColumn::Reason), 11),
];

const PARTITIONS: &ColumnRanks = &[
    (Some(LagColumn::Topic), 0),
    (Some(LagColumn::Partition), 0),
    (Some(LagColumn::Verdict), 2),
    (Some(LagColumn::Lag), 1),
    (None, 5),
    (Some(LagColumn::TimeLag), 6),
    (Some(LagColumn::Unfinished), 7),
    (Some(LagColumn::HeldBy), 3),
    (Some(LagColumn::Committed), 8),
    (Some(LagColumn::Stable), 12),
    (Some(LagColumn::End), 11),
    (Some(LagColumn::Produced), 10),
    (Some(LagColumn::Consumed), 9),
    (Some(LagColumn::Lead), 13),
    (Some(LagColumn::Lost), 4),
    (Some(LagColumn::Member), 14),
];

struct ScreenColumn {
    field: Option<LagColumn>,
    cells: Vec<String>,
    width: usize,
}

pub(super) fn draw(frame: &mut Frame<'_>, state: &mut TopState) {
    let heights =
        [Constraint::Length(1), Constraint::Fill(1), Constraint::Length(2), Constraint::Length(1)];
    let [head, body, note, foot] = Layout::vertical(heights).areas(frame.area());
    if let Some(record) = &state.record {
        let text =
            Paragraph::new(record.text.as_deref().unwrap_or("Reading…")).wrap(Wrap { trim: false });
        frame.render_widget(text.scroll((record.scroll, 0)), head.union(note));
        return frame.render_widget(Line::from("q quit  ↑↓ scroll  Esc back").dim(), foot);
    }
    let (rows, available) = (state.rows(), usize::from(body.width));
    let selected = state.selected(&rows);
    let paint = |colour| if state.has_colour { Style::new().fg(colour) } else { Style::new() };

    let age = time(Some(state.polled_at.elapsed()));
    let heading = match &state.opened {
        Some(name) => {
            format!("{name}  {}  members: {}", rows[0].group.state, rows[0].group.members.len())
        }
        None => format!("{}  groups: {}", state.brokers, rows.len()),
    };
    let stale = if state.is_stale { format!("STALE for {age}  ") } else { String::new() };
    let heading = [stale.set_style(paint(Color::Red)), printable(&heading).into()];
    frame.render_widget(Line::from_iter(heading).bold(), head);
    let reason = rows.get(selected).map_or("No group was found.", |row| &row.reason);
    let text =
        state.problem.as_deref().filter(|_| state.is_stale || rows.is_empty()).unwrap_or(reason);
    frame.render_widget(Paragraph::new(printable(text)).wrap(Wrap { trim: true }), note);
    let keys = if state.opened.is_some() {
        "q quit  ↑↓ choose  Enter record  Esc back"
    } else {
        "q quit  ↑↓ choose  Enter partitions"
    };
    frame.render_widget(Line::from(format!("{keys}  ·  looked {age} ago")).dim(), foot);

    let columns = columns(state, &rows, available);
    let line = |column: &ScreenColumn, text: String| match column.field {
        Some(
            LagColumn::Group
            | LagColumn::Topic
            | LagColumn::Verdict
            | LagColumn::Member
            | LagColumn::Reason,
        )
        | None => Line::from(text),
        Some(_) => Line::from(text).right_aligned(),
    };
    let lines = rows.iter().enumerate().map(|(at, row)| {
        widgets::Row::new(columns.iter().map(|column| {
            let cell = Cell::new(line(column, shorten(&column.cells[at], column.width)));
            if column.field == Some(LagColumn::Verdict) {
                cell.style(paint(colour(row.verdict)))
            } else {
                cell
            }
        }))
    });
    let titles = columns.iter().map(|column| line(column, title(column.field).to_owned()));
    let table = Table::new(Vec::from_iter(lines), columns.iter().map(|column| column.width as u16))
        .header(widgets::Row::new(titles).bold())
        .column_spacing(GAP as u16)
        .row_highlight_style(Style::new().reversed());
    state.scroll.select(Some(selected));
    frame.render_stateful_widget(table, body, &mut state.scroll);
}

fn columns(state: &TopState, rows: &[LagRow<'_>], available: usize) -> Vec<ScreenColumn> {
    let ranks = if state.opened.is_some() { PARTITIONS } else { GROUPS };
    let mut ranked = Vec::from_iter(ranks.iter().enumerate());
    ranked.sort_by_key(|(_, (_, rank))| rank);
    let (mut columns, mut left) = (Vec::new(), available + GAP);
    for (place, &(field, _)) in ranked {
        let samples = (available / 8).clamp(8, HISTORY_LENGTH);
        let cell = |row| {
            field.map_or_else(
                || sparkline(&state.lags(row), samples),
                |field| printable(&field.of(row)),
            )
        };
        let cells = Vec::from_iter(rows.iter().map(cell));
        let wanted = cells.iter().map(|cell| width(cell)).fold(title(field).len(), usize::max);
        let width = match field {
            Some(LagColumn::Group | LagColumn::Topic) => wanted.min(available / 3),
            Some(LagColumn::Reason | LagColumn::Member) => {
                wanted.min(left.saturating_sub(GAP).max(16))
            }
            Some(field) if !field.is_essential() && cells.iter().all(|cell| cell == UNKNOWN) => {
                continue;
            }
            _ => wanted,
        };
        if let Some(rest) = left.checked_sub(width + GAP) {
            columns.push((place, ScreenColumn { field, cells, width }));
            left = rest;
        }
    }
    columns.sort_by_key(|&(place, _)| place);
    columns.into_iter().map(|(_, column)| column).collect()
}

fn title(field: Option<LagColumn>) -> &'static str {
    field.map_or("HISTORY", LagColumn::title)
}

/// Draws the recent lags, scaled to the largest of them. Only a lag of 0 gets the lowest bar.
fn sparkline(lags: &[Option<u64>], samples: usize) -> String {
    let lags = &lags[lags.len().saturating_sub(samples)..];
    let most = lags.iter().flatten().fold(1, |most, &lag| lag.max(most));
    let bar = |lag: &Option<u64>| {
        lag.map_or('?', |lag| BARS[(lag as f64 / most as f64 * 7.0).ceil() as usize])
    };
    format!("{:>samples$}", String::from_iter(lags.iter().map(bar)))
}

/// Names often differ only at their ends, so this cuts out the middle.
fn shorten(text: &str, available: usize) -> String {
    if width(text) <= available {
        return text.to_owned();
    }
    let characters = Vec::from_iter(text.chars());
    let cut = |kept: usize| {
        let (start, end) =
            (&characters[..kept.div_ceil(2)], &characters[characters.len() - kept / 2..]);
        String::from_iter(start.iter().chain(&['…']).chain(end))
    };
    (0..available.min(characters.len()))
        .rev()
        .map(cut)
        .find(|cut| width(cut) <= available)
        .unwrap_or_default()
}

fn colour(verdict: Verdict) -> Color {
    match verdict {
        Verdict::Ok => Color::Green,
        Verdict::Unknown => Color::Reset,
        Verdict::FallingBehind | Verdict::Held | Verdict::Rewound => Color::Yellow,
        _ => Color::Red,
    }
}
