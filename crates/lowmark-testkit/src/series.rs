//! Describes the series on a Prometheus page, for comparison with those of a release.

use std::collections::{BTreeSet, HashMap};

/// The labels whose values lowmark chooses from a fixed list, and which alerts therefore spell out.
const ENUMERATED_LABELS: [&str; 2] = ["cause", "outcome"];

/// A line for each kind of series whose text contains `filter`: the metric's name, its type, and its
/// labels in alphabetical order. Label values must not contain commas.
pub fn describe_series(page: &str, filter: &str) -> BTreeSet<String> {
    let declarations = page.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let types: HashMap<_, _> = declarations.filter_map(|rest| rest.split_once(' ')).collect();
    let describe = |line: &str| {
        let (series, _value) = line.rsplit_once(' ')?;
        let (name, labels) = series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
        // The Prometheus recorder shows a histogram of the `metrics` crate as a summary. Its `_sum`
        // and `_count` have no type of their own, and are left out.
        let kind = types.get(name)?.replace("summary", "histogram");
        let labels = labels.split(',').filter_map(|label| label.split_once('='));
        let labels = labels.filter(|&(label, _)| label != "quantile").map(|(label, value)| {
            match ENUMERATED_LABELS.contains(&label) {
                true => format!(" {label}={}", value.trim_matches('"')),
                false => format!(" {label}"),
            }
        });
        Some(format!("{name} {kind}{}", String::from_iter(BTreeSet::from_iter(labels))))
    };
    let samples = page.lines().filter(|line| !line.starts_with('#') && line.contains(filter));
    samples.filter_map(describe).collect()
}

/// The lines of a release's list that `current` lacks. Additions do not matter.
pub fn missing_lines<'a>(released: &'a str, current: &BTreeSet<String>) -> Vec<&'a str> {
    assert!(!released.is_empty());
    released.lines().filter(|line| !current.contains(*line)).collect()
}
