//! Draws the board. A narrow terminal gets the most telling columns.

use lowmark_lag::Verdict;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style, Styled, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{self, Cell, Paragraph, Table, Wrap};

use super::board::{Board, REMEMBERED};
use crate::lag::rows::{Field, Row};
use crate::text::{UNKNOWN, printable, time, width};

const GAP: usize = 2;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// The columns in their order, each with its rank: the lowest get their room first. `None` is the
/// sparkline.
type Choice = [(Option<Field>, u8)];

const GROUPS: &Choice = &[
    (Some(Field::Group), 0),
    (Some(Field::Verdict), 2),
    (Some(Field::Lag), 1),
    (None, 3),
    (Some(Field::TimeLag), 4),
    (Some(Field::Unfinished), 7),
    (Some(Field::Produced), 6),
    (Some(Field::Consumed), 5),
    (Some(Field::CatchUp), 8),
    (Some(Field::Lead), 9),
    (Some(Field::Lost), 4),
    (Some(Field::Loss), 10),
    (Some(Field::Reason), 11),
];

const PARTITIONS: &Choice = &[
    (Some(Field::Topic), 0),
    (Some(Field::Partition), 0),
    (Some(Field::Verdict), 2),
    (Some(Field::Lag), 1),
    (None, 5),
    (Some(Field::TimeLag), 6),
    (Some(Field::Unfinished), 7),
    (Some(Field::HeldBy), 3),
    (Some(Field::Committed), 8),
    (Some(Field::Stable), 12),
    (Some(Field::End), 11),
    (Some(Field::Produced), 10),
    (Some(Field::Consumed), 9),
    (Some(Field::Lead), 13),
    (Some(Field::Lost), 4),
    (Some(Field::Member), 14),
];

struct Column {
    field: Option<Field>,
    cells: Vec<String>,
    width: usize,
}

pub(super) fn draw(frame: &mut Frame<'_>, board: &mut Board) {
    let heights =
        [Constraint::Length(1), Constraint::Fill(1), Constraint::Length(2), Constraint::Length(1)];
    let [head, body, note, foot] = Layout::vertical(heights).areas(frame.area());
    let (rows, room) = (board.rows(), usize::from(body.width));
    let chosen = board.chosen(&rows);
    let paint = |colour| if board.has_colour { Style::new().fg(colour) } else { Style::new() };

    let age = time(Some(board.looked_at.elapsed()));
    let heading = match &board.opened {
        Some(name) => {
            format!("{name}  {}  members: {}", rows[0].group.state, rows[0].group.members.len())
        }
        None => format!("{}  groups: {}", board.brokers, rows.len()),
    };
    let stale = if board.is_stale { format!("STALE for {age}  ") } else { String::new() };
    let heading = [stale.set_style(paint(Color::Red)), printable(&heading).into()];
    frame.render_widget(Line::from_iter(heading).bold(), head);
    let reason = rows.get(chosen).map_or("No group was found.", |row| &row.reason);
    let text =
        board.trouble.as_deref().filter(|_| board.is_stale || rows.is_empty()).unwrap_or(reason);
    frame.render_widget(Paragraph::new(printable(text)).wrap(Wrap { trim: true }), note);
    let keys = if board.opened.is_some() {
        "q quit  ↑↓ choose  Esc back"
    } else {
        "q quit  ↑↓ choose  Enter partitions"
    };
    frame.render_widget(Line::from(format!("{keys}  ·  looked {age} ago")).dim(), foot);

    let columns = columns(board, &rows, room);
    let line = |column: &Column, text: String| match column.field {
        Some(Field::Group | Field::Topic | Field::Verdict | Field::Member | Field::Reason)
        | None => Line::from(text),
        Some(_) => Line::from(text).right_aligned(),
    };
    let lines = rows.iter().enumerate().map(|(at, row)| {
        widgets::Row::new(columns.iter().map(|column| {
            let cell = Cell::new(line(column, shorten(&column.cells[at], column.width)));
            if column.field == Some(Field::Verdict) {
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
    board.scroll.select(Some(chosen));
    frame.render_stateful_widget(table, body, &mut board.scroll);
}

fn columns(board: &Board, rows: &[Row<'_>], room: usize) -> Vec<Column> {
    let choice = if board.opened.is_some() { PARTITIONS } else { GROUPS };
    let mut ranked = Vec::from_iter(choice.iter().enumerate());
    ranked.sort_by_key(|(_, (_, rank))| rank);
    let (mut columns, mut left) = (Vec::new(), room + GAP);
    for (place, &(field, _)) in ranked {
        let looks = (room / 8).clamp(8, REMEMBERED);
        let cell = |row| {
            field.map_or_else(
                || sparkline(&board.lags(row), looks),
                |field| printable(&field.of(row)),
            )
        };
        let cells = Vec::from_iter(rows.iter().map(cell));
        let wanted = cells.iter().map(|cell| width(cell)).fold(title(field).len(), usize::max);
        let width = match field {
            Some(Field::Group | Field::Topic) => wanted.min(room / 3),
            Some(Field::Reason | Field::Member) => wanted.min(left.saturating_sub(GAP).max(16)),
            Some(field) if !field.is_essential() && cells.iter().all(|cell| cell == UNKNOWN) => {
                continue;
            }
            _ => wanted,
        };
        if let Some(rest) = left.checked_sub(width + GAP) {
            columns.push((place, Column { field, cells, width }));
            left = rest;
        }
    }
    columns.sort_by_key(|&(place, _)| place);
    columns.into_iter().map(|(_, column)| column).collect()
}

fn title(field: Option<Field>) -> &'static str {
    field.map_or("HISTORY", Field::title)
}

/// The last lags, against the largest of them. Only a lag of 0 has the lowest bar.
fn sparkline(lags: &[Option<u64>], looks: usize) -> String {
    let lags = &lags[lags.len().saturating_sub(looks)..];
    let most = lags.iter().flatten().fold(1, |most, &lag| lag.max(most));
    let bar = |lag: &Option<u64>| {
        lag.map_or('?', |lag| BARS[(lag as f64 / most as f64 * 7.0).ceil() as usize])
    };
    format!("{:>looks$}", String::from_iter(lags.iter().map(bar)))
}

/// Names often differ only at their ends, so the middle goes.
fn shorten(text: &str, room: usize) -> String {
    if width(text) <= room {
        return text.to_owned();
    }
    let characters = Vec::from_iter(text.chars());
    let cut = |kept: usize| {
        let (start, end) =
            (&characters[..kept.div_ceil(2)], &characters[characters.len() - kept / 2..]);
        String::from_iter(start.iter().chain(&['…']).chain(end))
    };
    (0..room.min(characters.len()))
        .rev()
        .map(cut)
        .find(|cut| width(cut) <= room)
        .unwrap_or_default()
}

fn colour(verdict: Verdict) -> Color {
    match verdict {
        Verdict::Ok => Color::Green,
        Verdict::Unknown => Color::Reset,
        Verdict::FallingBehind | Verdict::Rewound => Color::Yellow,
        _ => Color::Red,
    }
}
