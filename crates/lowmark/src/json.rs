//! Decodes a record's value, with errors that are safe to log.

use serde::Deserialize;
use serde_json::error::Category;
use serde_path_to_error::{Path, Segment};

use crate::{Failure, Record};

/// The starts of serde's messages that quote the input, and then say what was expected.
const QUOTING: [&str; 5] =
    ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"];
/// The starts of those that only name a field of the type.
const NAMING: [&str; 2] = ["missing field", "duplicate field"];

impl Record {
    /// Decodes its value as JSON. A tombstone counts as `null`, so decode to an `Option` to take those.
    ///
    /// ```
    /// #[derive(Debug, serde::Deserialize)]
    /// struct Order {
    ///     cents: u64,
    /// }
    ///
    /// let record = lowmark::Record::builder().payload(r#"{"cents": "a secret"}"#).build();
    /// let failure = record.json::<Order>().unwrap_err();
    /// assert!(failure.is_permanent());
    /// assert!(failure.to_string().ends_with("at `cents` (line 1, column 20): invalid type, expected u64"));
    /// ```
    ///
    /// # Errors
    ///
    /// A permanent failure that names the field and what was expected, and quotes no value. A map's key
    /// counts as a field's name if it looks like an identifier.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        let text = self.payload().unwrap_or(b"null");
        serde_json::from_slice(text).map_err(|error| {
            // Keeping track of the path is slow, so only a second try does that.
            let again = serde_path_to_error::deserialize::<_, T>(
                &mut serde_json::Deserializer::from_slice(text),
            );
            let field = again.err().map(|it| field(it.path())).filter(|it| !it.is_empty());
            let at = field.map_or_else(String::new, |field| format!(" at `{field}`"));
            let (line, column, why) = (error.line(), error.column(), reason(&error));
            Failure::permanent(match self.payload() {
                Some(_) => {
                    format!("the value cannot be decoded{at} (line {line}, column {column}): {why}")
                }
                None => format!("the record is a tombstone: {why}"),
            })
        })
    }
}

fn field(path: &Path) -> String {
    let is_name = |name: &str| {
        name.len() <= 64
            && !name.starts_with(|c: char| c.is_ascii_digit())
            && name.chars().all(|c| c.is_alphanumeric() || "_-$".contains(c))
    };
    let segments = path.iter().map(|segment| match segment {
        Segment::Seq { index } => format!("[{index}]"),
        Segment::Map { key: name } | Segment::Enum { variant: name } if is_name(name) => {
            format!(".{name}")
        }
        _ => ".*".to_owned(),
    });
    String::from_iter(segments).trim_start_matches('.').to_owned()
}

fn reason(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let place = format!(" at line {} column {}", error.line(), error.column());
    let message = message.strip_suffix(&place).unwrap_or(&message);
    if error.classify() != Category::Data || NAMING.iter().any(|it| message.starts_with(it)) {
        return message.to_owned();
    }
    match QUOTING
        .iter()
        .find(|it| message.starts_with(**it))
        .zip(message.rsplit_once(", expected "))
    {
        Some((what, (_, expected))) => format!("{what}, expected {expected}"),
        // A type's own message may quote the input anywhere.
        None => "its type does not accept it".to_owned(),
    }
}
