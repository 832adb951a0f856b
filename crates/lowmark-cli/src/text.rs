//! Names, numbers and tables for a terminal.

use std::fmt::Display;
use std::time::Duration;

use indicatif::HumanCount;
use ratatui::text::Span;

/// What is printed for a value that is not known.
pub(crate) const UNKNOWN: &str = "-";

/// Escapes control and bidirectional characters, so that text from a broker or a file cannot
/// control the terminal or break a line.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if needs_escape(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line of JSON, with escapes for the characters that JSON allows and a terminal obeys.
pub(crate) fn json_line(value: &serde_json::Value) -> String {
    let escape =
        |c: char| if needs_escape(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    value.to_string().chars().map(escape).chain(["\n".to_owned()]).collect()
}

/// Milliseconds since the Unix epoch, in RFC 3339.
pub(crate) fn timestamp(millis: i64) -> String {
    plain(jiff::Timestamp::from_millisecond(millis).ok().filter(|_| millis >= 0))
}

/// Whether the user has not turned colours off.
pub(crate) fn wants_colour() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

pub(crate) fn plain(value: Option<impl Display>) -> String {
    value.map_or_else(|| UNKNOWN.to_owned(), |value| value.to_string())
}

pub(crate) fn count(value: Option<u64>) -> String {
    plain(value.map(HumanCount))
}

pub(crate) fn rate(per_second: Option<f64>) -> String {
    match per_second {
        Some(rate) if 0.0 < rate && rate < 10.0 => format!("{:.1}", rate.max(0.1)),
        _ => count(per_second.map(|rate| rate.round() as u64)),
    }
}

/// Formats a duration in its two largest units, such as `1h01m`.
pub(crate) fn time(duration: Option<Duration>) -> String {
    plain(duration.map(|duration| match duration.as_secs() {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d{:02}h", s / 86_400, s / 3600 % 24),
    }))
}

/// A column's title and its minimum width. The last column is not padded if its minimum width is 0.
pub(crate) type TableColumn = (&'static str, usize);

/// Formats a table of left-aligned cells, with `gap` between the columns.
pub(crate) fn table(columns: &[TableColumn], rows: Vec<Vec<String>>, gap: &str) -> String {
    let titles = columns.iter().map(|(title, _)| title.to_string()).collect();
    let escape = |row: Vec<String>| Vec::from_iter(row.iter().map(|cell| printable(cell)));
    let lines = Vec::from_iter([titles].into_iter().chain(rows).map(escape));
    let widths = Vec::from_iter(columns.iter().enumerate().map(|(at, &(_, least))| {
        let is_unpadded = least == 0 && at + 1 == columns.len();
        if is_unpadded {
            0
        } else {
            lines.iter().map(|line| width(&line[at])).fold(least, usize::max)
        }
    }));
    let pad = |(cell, wanted): (&String, &usize)| {
        cell.clone() + &" ".repeat(wanted.saturating_sub(width(cell)))
    };
    lines
        .iter()
        .map(|line| Vec::from_iter(line.iter().zip(&widths).map(pad)).join(gap) + "\n")
        .collect()
}

/// The width of a text in terminal cells.
pub(crate) fn width(text: &str) -> usize {
    Span::raw(text).width()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_control_the_terminal_or_shift_a_column() {
        let rows = vec![vec!["a\x1b[2J\n".into(), "1".into()], vec!["注文".into(), "2".into()]];
        let expected = "NAME         N\na\\u{1b}[2J\\n 1\n注文         2\n";
        assert_eq!(table(&[("NAME", 0), ("N", 0)], rows, " "), expected);
    }

    #[test]
    fn unknown_is_not_zero_and_neither_is_a_tiny_rate() {
        assert_eq!(
            [None, Some(0.0), Some(0.01), Some(1234.5)].map(rate),
            ["-", "0", "0.1", "1,235"]
        );
        let times =
            [0, 59, 61, 3660, 90_000].map(|seconds| time(Some(Duration::from_secs(seconds))));
        assert_eq!(times, ["0s", "59s", "1m01s", "1h01m", "1d01h"]);
    }
}
