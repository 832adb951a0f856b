//! A reset's offsets as CSV: `topic,partition,offset` for one group, and the group first for several.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, Writer};
use lowmark_lag::TopicPartition;

use super::plan::ResetPlans;

const LARGEST_FILE: usize = 64 << 20;
/// A spreadsheet runs a cell that starts with one of these as a formula, so such a cell is written
/// with a quote in front.
const FORMULA_PREFIXES: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

pub(super) fn write(plans: &ResetPlans, is_single: bool) -> Result<String> {
    let mut csv = Writer::from_writer(Vec::new());
    for (group, offsets) in plans {
        for (partition, offset) in offsets {
            let cells = [
                quote(group),
                quote(partition.topic()),
                partition.partition().to_string(),
                offset.to_string(),
            ];
            csv.write_record(&cells[usize::from(is_single)..])?;
        }
    }
    Ok(String::from_utf8(csv.into_inner()?)?)
}

/// Reads a plan. The lines that name no group belong to the group `single`. Spaces around a
/// cell are dropped, unless they are part of the name of one of `groups`.
pub(super) fn read(
    path: &Path,
    single: Option<&str>,
    groups: &BTreeSet<String>,
) -> Result<ResetPlans> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= LARGEST_FILE, "it is over 64 MiB");
    parse(&encoding_rs::UTF_8.decode(&bytes).0, single, groups)
}

/// The first separator that splits the last line into a plan's cells.
fn separator(text: &str) -> u8 {
    let last = text.lines().rfind(|line| line.contains(char::is_alphanumeric)).unwrap_or_default();
    let splits = |&separator: &u8| {
        let mut cells = last.rsplit(char::from(separator)).filter(|cell| !cell.trim().is_empty());
        cells.next().is_some_and(is_number) && cells.count() >= 2
    };
    [b',', b';', b'\t'].into_iter().find(splits).unwrap_or(b',')
}

fn is_number(cell: &str) -> bool {
    cell.trim().trim_matches('"').parse::<f64>().is_ok()
}

fn parse(text: &str, single: Option<&str>, groups: &BTreeSet<String>) -> Result<ResetPlans> {
    let mut plans = ResetPlans::new();
    let mut csv = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator(text))
        .from_reader(text.as_bytes());
    for record in csv.records() {
        let record = record?;
        let line = record.position().map_or(0, csv::Position::line);
        let mut cells = Vec::from_iter(record.iter().map(str::trim));
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        let (group, topic, partition, offset) = match (&cells[..], single) {
            ([], _) => continue,
            // A title, the columns' names, or a spreadsheet's `sep=;`.
            (cells, _)
                if plans.is_empty()
                    && !cells.iter().flat_map(|it| it.split([',', ';', '\t'])).any(is_number) =>
            {
                continue;
            }
            (&[topic, partition, offset], Some(group)) => (group, topic, partition, offset),
            (&[group, topic, partition, offset], _) => {
                let untrimmed = Some(unquote(&record[0])).filter(|&name| groups.contains(name));
                (untrimmed.unwrap_or(unquote(group)), topic, partition, offset)
            }
            _ => bail!(
                "line {line}: expected group,topic,partition,offset, with one kind of separator; with one --group, the group may be left out"
            ),
        };
        let wrong = |what, cell| format!("line {line}: the {what} {cell:?} is not a whole number");
        let partition = TopicPartition::new(
            unquote(topic),
            partition.parse().ok().context(wrong("partition", partition))?,
        );
        let offset = offset.parse().ok().context(wrong("offset", offset))?;
        let earlier = plans.entry(group.to_owned()).or_default().insert(partition.clone(), offset);
        ensure!(
            earlier.is_none_or(|earlier| earlier == offset),
            "line {line}: {partition} has another offset already"
        );
    }
    ensure!(!plans.is_empty(), "it has no line with a partition and an offset");
    Ok(plans)
}

fn quote(name: &str) -> String {
    if name.trim_start_matches('\'').starts_with(FORMULA_PREFIXES) {
        format!("'{name}")
    } else {
        name.to_owned()
    }
}

fn unquote(cell: &str) -> &str {
    cell.strip_prefix('\'')
        .filter(|name| name.trim_start_matches('\'').starts_with(FORMULA_PREFIXES))
        .unwrap_or(cell)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plans(groups: &[&str]) -> ResetPlans {
        let offsets = [(TopicPartition::new("t", 0), 5), (TopicPartition::new("t", 1), 7)];
        groups.iter().map(|&group| (group.to_owned(), offsets.clone().into())).collect()
    }

    #[test]
    fn names_stay_text_and_come_back() {
        let plans = plans(&["=1+1", "'=1", "'a", "a,\"b\"\nc", " a ", "a"]);
        let text = write(&plans, false).unwrap();
        assert!(text.contains("\n'=1+1,t,0,5\n"), "{text}");
        assert_eq!(parse(&text, None, &plans.keys().cloned().collect()).unwrap(), plans);
    }

    #[test]
    fn a_file_as_people_save_it_reads_the_same() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for saved in [
            "t,0,5\nt,1,7",
            "\u{feff}t,0,5\r\n\r\n t , 1 , 7 ,\r\n,,\r\n",
            "TOPIC,PARTITION,NEW-OFFSET\ng,t,0,5\n\"t\",1,7\n",
            "t;0;5\r\nt;1;7;\r\n;;\r\n",
            "sep=;\r\ntopic;part;offset\r\n\"t\";\"0\";\"5\"\r\nt;1;7",
            "Offsets for Monday, 5 January\n\nt\t0\t5\n g \tt\t1\t7\n",
        ] {
            std::fs::write(&file, saved).unwrap();
            assert_eq!(read(file.path(), Some("g"), &BTreeSet::new()).unwrap(), plans(&["g"]));
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, cause) in [
            ("t,0,5\nt;1;7\nt,2,1", "line 2: expected"),
            ("t,0,5\nt;1;7", "line 1: expected"),
            ("t,0,5.5", "line 1: the offset \"5.5\""),
            ("t,0,5\nt,0,6", "line 2: t[0] has another offset"),
        ] {
            let message = parse(text, Some("g"), &BTreeSet::new()).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
