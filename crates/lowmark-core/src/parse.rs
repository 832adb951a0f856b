//! Settings from text. Case does not matter, and no error repeats the text.

use std::str::FromStr;
use std::time::SystemTime;

use crate::{Decision, End, Order, OutOfRange, SeekTo, Start};

/// Says what a setting's text should have been.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {0}")]
pub struct ParseSettingError(String);

/// The choice that has this name. `_` and `.` may stand for `-`.
pub fn parse_choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, ParseSettingError> {
    let text = text.trim().replace(['_', '.'], "-");
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
    let names = || Vec::from_iter(choices.iter().map(|choice| choice.0)).join(" or ");
    found.map(|choice| choice.1).ok_or_else(|| ParseSettingError(names()))
}

fn or_time<T>(
    choice: Result<T, ParseSettingError>,
    text: &str,
    at: fn(SystemTime) -> T,
) -> Result<T, ParseSettingError> {
    choice.or_else(|ParseSettingError(names)| {
        let time = text.trim().parse::<jiff::Timestamp>().ok();
        time.and_then(|time| time.try_into().ok()).map(at).ok_or_else(|| {
            ParseSettingError(format!("{names}, or a time such as 2030-01-31T12:00:00Z"))
        })
    })
}

/// `key`, `partition` or `unordered`.
impl FromStr for Order {
    type Err = ParseSettingError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_choice(
            text,
            &[("key", Self::Key), ("partition", Self::Partition), ("unordered", Self::Unordered)],
        )
    }
}

/// `earliest`, `latest`, or a time in RFC 3339.
impl FromStr for Start {
    type Err = ParseSettingError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        or_time(
            parse_choice(text, &[("earliest", Self::Earliest), ("latest", Self::Latest)]),
            text,
            Self::At,
        )
    }
}

/// `at-start`, or a time in RFC 3339.
impl FromStr for End {
    type Err = ParseSettingError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        or_time(parse_choice(text, &[("at-start", Self::AtStart)]), text, Self::At)
    }
}

/// `earliest`, `latest`, an offset, or a time in RFC 3339.
impl FromStr for SeekTo {
    type Err = ParseSettingError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(offset @ 0..) = text.trim().parse() {
            return Ok(Self::Offset(offset));
        }
        let end = parse_choice(text, &[("earliest", Self::Earliest), ("latest", Self::Latest)]);
        or_time(end.map_err(|it| ParseSettingError(format!("an offset, {}", it.0))), text, Self::At)
    }
}

/// `continue` or `stop`.
impl FromStr for OutOfRange {
    type Err = ParseSettingError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_choice(text, &[("continue", Self::Continue), ("stop", Self::Stop)])
    }
}

/// `retry`, `dead-letter`, `skip` or `stop`.
impl FromStr for Decision {
    type Err = ParseSettingError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_choice(
            text,
            &[
                ("retry", Self::Retry),
                ("dead-letter", Self::DeadLetter),
                ("skip", Self::Skip),
                ("stop", Self::Stop),
            ],
        )
    }
}
