//! A workload's results as a Markdown table.

use lowmark_bench::Spread;

use crate::case::BenchCase;
use crate::contender::Contender;
use crate::meter::Sample;
use crate::runner::CaseResult;
use crate::workload::Workload;

/// A row's sample in one round, and those of the other rows that it is compared with.
struct Round<'a> {
    this: &'a Sample,
    /// The table's first row.
    first: Option<&'a Sample>,
    /// lowmark on its defaults, on the same topic.
    plain: Option<&'a Sample>,
    /// The bare loop on the same topic.
    bare: Option<&'a Sample>,
    /// The row that the case names as its base.
    base: Option<&'a Sample>,
}

type ColumnValue = Box<dyn Fn(&Round<'_>) -> Option<f64>>;

struct Column {
    title: &'static str,
    is_shown: bool,
    value: ColumnValue,
}

impl Column {
    fn new(title: &'static str, value: impl Fn(&Round<'_>) -> Option<f64> + 'static) -> Self {
        Self { title, is_shown: true, value: Box::new(value) }
    }

    fn only_if(self, is_shown: bool) -> Self {
        Self { is_shown, ..self }
    }
}

fn rate(sample: &Sample) -> Option<f64> {
    Some(sample.rate).filter(|&rate| rate > 0.0)
}

fn cpu_micros_per_record(sample: &Sample) -> Option<f64> {
    Some(1e6 * sample.busy_cores / rate(sample)?)
}

fn serial_cores(sample: &Sample) -> Option<f64> {
    Some(sample.busiest_thread.as_ref()?.busy_cores)
}

/// The peak memory for each busy slot, less the handler's future. It is an upper bound, because the
/// peak also has the records, the fetched batches and the program.
fn bytes_per_slot(sample: &Sample) -> Option<f64> {
    let peak = sample.peak_mebibytes? * f64::from(1 << 20);
    Some(peak / sample.busy_slots - sample.handler_future_bytes? as f64)
}

fn time_over_base(round: &Round<'_>) -> Option<f64> {
    Some(rate(round.base?)? / rate(round.this)?)
}

fn columns(workload: Workload) -> Vec<Column> {
    use Workload::*;
    if workload.is_width() {
        let title = if workload == Width { "µs a record" } else { "µs a call" };
        return vec![
            Column::new(title, |round| Some(1e6 / rate(round.this)?)),
            Column::new("Time ÷ its base's", time_over_base),
        ];
    }
    let has_many_topics = matches!(workload, Json | Shapes);
    vec![
        Column::new("Records/s", |round| rate(round.this)),
        Column::new("First row ÷ this", |round| Some(round.first?.rate / rate(round.this)?))
            .only_if(!has_many_topics && workload != Await),
        Column::new("This ÷ bare loop", |round| Some(round.this.rate / round.bare?.rate))
            .only_if(has_many_topics || workload == Await),
        Column::new("This ÷ lowmark", |round| Some(round.this.rate / round.plain?.rate))
            .only_if(matches!(workload, Await | Json)),
        Column::new("Utilisation, %", move |round| {
            let slots = workload.usable_slots()? as f64;
            Some(100.0 * round.this.busy_slots / slots).filter(|&percent| percent > 0.0)
        }),
        Column::new("p99, ms", |round| round.this.p99_millis),
        Column::new("p99 − the first row's, ms", |round| {
            Some(round.this.p99_millis? - round.first?.p99_millis?)
        }),
        Column::new("Replay, in seconds of work", |round| {
            Some(round.this.replayed? as f64 / round.this.rate)
        }),
        Column::new("Records/s after the restart", |round| round.this.catch_up_rate),
        Column::new("CPU, % of a core", |round| Some(100.0 * round.this.busy_cores))
            .only_if(matches!(workload, Cpu | Scale)),
        Column::new("CPU per record, µs", |round| cpu_micros_per_record(round.this)),
        Column::new("CPU per record ÷ the first row's", |round| {
            Some(cpu_micros_per_record(round.this)? / cpu_micros_per_record(round.first?)?)
        })
        .only_if(workload == NoopThreads),
        Column::new("Serial, % of CPU", |round| {
            Some(100.0 * serial_cores(round.this)? / round.this.busy_cores)
        })
        .only_if(shows_serial_share(workload)),
        Column::new("Serial, ns a record", |round| {
            Some(1e9 * serial_cores(round.this)? / rate(round.this)?)
        })
        .only_if(shows_serial_share(workload)),
        Column::new("Fetches/s", |round| round.this.fetches_per_second),
        Column::new("Received bytes/s", |round| round.this.received_bytes_per_second),
        Column::new("Received ÷ handled", |round| round.this.received_per_handled),
        Column::new("Received ÷ the first row's", |round| {
            Some(round.this.received_bytes? as f64 / round.first?.received_bytes? as f64)
        })
        .only_if(workload == DeadKey),
        Column::new("Peak MiB", |round| round.this.peak_mebibytes),
        Column::new("Peak ÷ memory bound", |round| {
            Some(round.this.peak_mebibytes? / round.this.memory_bound_mebibytes?)
        }),
        Column::new("Handler's future, bytes", |round| {
            Some(round.this.handler_future_bytes? as f64)
        })
        .only_if(workload == Io1sMillion),
        Column::new("Bytes a slot beyond it", |round| bytes_per_slot(round.this))
            .only_if(workload == Io1sMillion),
    ]
}

fn shows_serial_share(workload: Workload) -> bool {
    use Workload::*;
    matches!(workload, Noop | Await | Json | Shapes | Io1sMillion)
}

fn rounds<'a>(row: &'a CaseResult, rows: &'a [CaseResult]) -> impl Iterator<Item = Round<'a>> {
    let on_same_topic = |is_wanted: fn(&BenchCase) -> bool| {
        rows.iter().find(|it| it.case.topic_spec == row.case.topic_spec && is_wanted(&it.case))
    };
    let plain =
        on_same_topic(|case| case.contender == Contender::Lowmark && case.setup.rules.is_empty());
    let bare = on_same_topic(|case| case.contender == Contender::BareLoop);
    let base = rows.iter().find(|it| Some(&it.name) == row.case.base.as_ref());
    row.samples.iter().enumerate().map(move |(round, this)| {
        let sample = |other: Option<&'a CaseResult>| {
            other.filter(|&other| !std::ptr::eq(other, row)).map(|other| &other.samples[round])
        };
        Round {
            this,
            first: sample(rows.first()),
            plain: sample(plain),
            bare: sample(bare),
            base: sample(base),
        }
    })
}

/// The names of the threads that were a row's busiest in some round.
fn busiest_threads(row: &CaseResult) -> String {
    let threads = row.samples.iter().filter_map(|sample| sample.busiest_thread.as_ref());
    let mut names = Vec::from_iter(threads.map(|thread| thread.name.as_str()));
    names.sort_unstable();
    names.dedup();
    names.join(", ")
}

/// Rows are compared round by round. A column without a value is left out. The tables of width
/// have their worst ratio first.
pub(crate) fn table(workload: Workload, rows: &[CaseResult]) -> String {
    let mut ordered = Vec::from_iter(rows);
    if workload.is_width() {
        let ratio = |row| {
            let spread = Spread::of(rounds(row, rows).filter_map(|round| time_over_base(&round)));
            spread.map_or(0.0, |spread| spread.median)
        };
        ordered.sort_by(|a, b| ratio(b).total_cmp(&ratio(a)));
    }
    let mut lines = vec![format!("| `{workload}` |"), "|---|".to_owned()];
    lines.extend(ordered.iter().map(|row| format!("| {} |", row.name)));
    let mut add_column = |title: &str, cells: Vec<String>| {
        if cells.iter().all(String::is_empty) {
            return;
        }
        lines[0] += &format!(" {title} |");
        lines[1] += "--:|";
        for (line, cell) in lines[2..].iter_mut().zip(cells) {
            *line += &if cell.is_empty() { " |".to_owned() } else { format!(" {cell} |") };
        }
    };
    for column in columns(workload).iter().filter(|column| column.is_shown) {
        let cell = |row| {
            let spread = Spread::of(rounds(row, rows).filter_map(|round| (column.value)(&round)));
            spread.map_or_else(String::new, |spread| spread.to_string())
        };
        add_column(column.title, ordered.iter().copied().map(cell).collect());
    }
    if shows_serial_share(workload) {
        add_column("Serial thread", ordered.iter().copied().map(busiest_threads).collect());
    }
    add_column(
        "Base",
        ordered.iter().map(|row| row.case.base.clone().unwrap_or_default()).collect(),
    );
    lines.join("\n") + "\n"
}
