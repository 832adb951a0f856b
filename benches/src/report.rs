//! A workload's results as a Markdown table.

use lowmark_bench::Spread;

use crate::meter::Sample;
use crate::runner::CaseResult;
use crate::workload::Workload;

/// Computes a column's value from a sample and the first row's sample of the same round.
type ColumnValue<'a> = &'a dyn Fn(&Sample, &Sample) -> Option<f64>;

/// The first row is the one that the others are compared with, round by round. A column without a
/// value is left out.
pub(crate) fn table(workload: Workload, rows: &[CaseResult]) -> String {
    let rate = |sample: &Sample| Some(sample.rate).filter(|&rate| rate > 0.0);
    let cpu_per_record = |sample: &Sample| Some(1e6 * sample.busy_cores / rate(sample)?);
    let shows_cores = matches!(workload, Workload::Cpu | Workload::Scale);
    let columns: [(&str, ColumnValue<'_>); 16] = [
        ("Records/s", &|sample, _| rate(sample)),
        ("First row ÷ this", &|sample, first| {
            Some(first.rate / rate(sample)?).filter(|_| !std::ptr::eq(sample, first))
        }),
        ("Utilisation, %", &|sample, _| {
            Some(100.0 * sample.busy_slots / workload.usable_slots()? as f64).filter(|&it| it > 0.0)
        }),
        ("p99, ms", &|sample, _| sample.p99_millis),
        ("p99 − the first row's, ms", &|sample, first| {
            Some(sample.p99_millis? - first.p99_millis?).filter(|_| !std::ptr::eq(sample, first))
        }),
        ("Replay, in seconds of work", &|sample, _| Some(sample.replayed? as f64 / sample.rate)),
        ("Records/s after the restart", &|sample, _| sample.catch_up_rate),
        ("CPU, % of a core", &|sample, _| shows_cores.then_some(100.0 * sample.busy_cores)),
        ("CPU per record, µs", &|sample, _| cpu_per_record(sample)),
        ("CPU per record ÷ the first row's", &|sample, first| {
            let is_shown = workload == Workload::NoopThreads && !std::ptr::eq(sample, first);
            Some(cpu_per_record(sample)? / cpu_per_record(first)?).filter(|_| is_shown)
        }),
        ("Fetches/s", &|sample, _| sample.fetches_per_second),
        ("Received bytes/s", &|sample, _| sample.received_bytes_per_second),
        ("Received ÷ handled", &|sample, _| sample.received_per_handled),
        ("Received ÷ the first row's", &|sample, first| {
            let ratio = sample.received_bytes? as f64 / first.received_bytes? as f64;
            Some(ratio).filter(|_| workload == Workload::DeadKey && !std::ptr::eq(sample, first))
        }),
        ("Peak MiB", &|sample, _| sample.peak_mebibytes),
        ("Peak ÷ memory bound", &|sample, _| {
            Some(sample.peak_mebibytes? / sample.memory_bound_mebibytes?)
        }),
    ];
    let mut lines = vec![format!("| `{workload}` |"), "|---|".to_owned()];
    lines.extend(rows.iter().map(|row| format!("| {} |", row.name)));
    for (title, value) in columns {
        let cells = Vec::from_iter(rows.iter().map(|row| {
            let rounds = row.samples.iter().zip(&rows[0].samples);
            Spread::of(rounds.filter_map(|(sample, first)| value(sample, first)))
        }));
        if cells.iter().any(Option::is_some) {
            lines[0] += &format!(" {title} |");
            lines[1] += "--:|";
            for (line, cell) in lines[2..].iter_mut().zip(cells) {
                *line += &cell.map_or(" |".to_owned(), |cell| format!(" {cell} |"));
            }
        }
    }
    lines.join("\n") + "\n"
}
