//! A workload's results as a Markdown table.

use crate::contender::Contender;
use crate::meter::Sample;
use crate::workload::Workload;

/// The first contender is the one that the others are compared with, round by round.
pub(crate) fn table(workload: Workload, results: &[(Contender, Vec<Sample>)]) -> String {
    let (reference, reference_samples) = &results[0];
    let mut text = format!(
        "\n| `{workload}` | Records/s | {reference} ÷ this | Utilisation, % | CPU per record, µs \
         | Peak memory, MiB |\n|---|--:|--:|--:|--:|--:|\n"
    );
    for (contender, samples) in results {
        let column = |read: fn(&Sample) -> Option<f64>, decimals| {
            spread(samples.iter().filter_map(read).collect(), decimals)
        };
        let ratios = reference_samples.iter().zip(samples).map(|(a, b)| a.rate / b.rate);
        let columns = [
            contender.to_string(),
            column(|sample| Some(sample.rate), 0),
            spread(ratios.filter(|_| contender != reference).collect(), 2),
            column(|sample| Some(sample.utilisation? * 100.0), 1),
            column(|sample| Some(sample.cpu_micros_per_record), 2),
            column(|sample| Some(sample.peak_mebibytes), 0),
        ];
        text += &format!("| {} |\n", columns.join(" | "));
    }
    text
}

/// The median and the range.
fn spread(mut values: Vec<f64>, decimals: usize) -> String {
    values.sort_by(f64::total_cmp);
    let (Some(low), Some(high)) = (values.first(), values.last()) else { return String::new() };
    let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
    format!("{median:.decimals$} ({low:.decimals$}–{high:.decimals$})")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_median_and_the_range() {
        assert_eq!(spread(vec![9.0, 1.0, 2.0], 0), "2 (1–9)");
        assert_eq!(spread(vec![9.0, 1.0, 2.0, 3.0], 1), "2.5 (1.0–9.0)");
        assert_eq!(spread(vec![], 0), "");
    }
}
