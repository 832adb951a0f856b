//! The span of one attempt, with OpenTelemetry's messaging attributes.

use lowmark_core::Ticket;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span, field};

use crate::TopicPartition;

/// The levels of the `process` span.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpanLevels {
    pub(crate) first_attempt: Level,
    pub(crate) retry: Level,
}

impl SpanLevels {
    /// A subscriber spends several times as long on a span as lowmark does on its record. So under the
    /// usual filter, a first attempt has a span only in a program that exports traces.
    pub(crate) const DEFAULT: Self = Self {
        first_attempt: if cfg!(feature = "opentelemetry") { Level::INFO } else { Level::DEBUG },
        retry: Level::INFO,
    };

    /// The level of an attempt's span, unless no subscriber wants that.
    #[inline]
    pub(super) fn enabled_for(&self, records: &[Ticket]) -> Option<Level> {
        let is_retry = records.iter().any(|record| record.attempt.number() > 1);
        let level = if is_retry { self.retry } else { self.first_attempt };
        // With tracing's feature `log`, which sqlx and axum turn on, the macro would format its fields
        // even without a subscriber (`if_log_enabled!` in tracing's macros.rs).
        (level <= LevelFilter::current()).then_some(level)
    }
}

/// A batch has the attributes that all of its records share.
pub(super) fn span(group: &str, level: Level, records: &[Ticket], is_batch: bool) -> Span {
    let span = new_span(group, level, records, is_batch);
    #[cfg(feature = "opentelemetry")]
    if !span.is_none() {
        crate::trace_context::continue_traces(&span, records, is_batch);
    }
    span
}

fn new_span(group: &str, level: Level, records: &[Ticket], is_batch: bool) -> Span {
    let first = &records[0].attempt;
    let all = |same: fn(&TopicPartition, &TopicPartition) -> bool| {
        records.iter().all(|record| same(record.attempt.partition(), first.partition()))
    };
    let topic = || all(|a, b| a.topic() == b.topic()).then(|| first.partition().topic());
    // tracing needs a constant level, because a span's metadata is a static.
    macro_rules! at {
        ($level:expr) => {
            tracing::span!(
                target: "lowmark",
                parent: None,
                $level,
                "process",
                otel.name = topic().map(|topic| format!("process {topic}")),
                otel.kind = "consumer",
                otel.status_code = field::Empty,
                error.type = field::Empty,
                messaging.system = "kafka",
                messaging.operation.name = "process",
                messaging.operation.type = "process",
                messaging.consumer.group.name = group,
                messaging.destination.name = topic(),
                messaging.destination.partition.id =
                    all(TopicPartition::eq).then(|| first.partition().partition().to_string()),
                messaging.kafka.offset = (!is_batch).then(|| first.record().offset),
                messaging.batch.message_count = is_batch.then_some(records.len() as i64),
                lowmark.attempt = (!is_batch).then_some(i64::from(first.number())),
            )
        };
    }
    match level {
        Level::ERROR => at!(Level::ERROR),
        Level::WARN => at!(Level::WARN),
        Level::INFO => at!(Level::INFO),
        Level::DEBUG => at!(Level::DEBUG),
        Level::TRACE => at!(Level::TRACE),
    }
}
