//! Continues the traces in records' W3C Trace Context headers.

use lowmark_core::{Attempt, OutputRecord, RawHeaders, Ticket, encode_header};
use opentelemetry::Context;
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

struct Headers<T>(T);

impl Extractor for Headers<RawHeaders<'_>> {
    fn get(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.0.filter(|header| header.0 == name.as_bytes()).last()?.1?).ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.filter_map(|header| str::from_utf8(header.0).ok()).collect()
    }
}

impl Injector for Headers<&mut Vec<u8>> {
    fn set(&mut self, name: &str, value: String) {
        if !value.is_empty() {
            encode_header(self.0, name.as_bytes(), Some(value.as_bytes()));
        }
    }
}

fn context_of(attempt: &Attempt) -> Context {
    TraceContextPropagator::new()
        .extract_with_context(&Context::new(), &Headers(attempt.record().headers))
}

/// A record's span gets its producer's as its parent. A batch has many producers, so it gets links.
pub(crate) fn continue_traces(span: &Span, records: &[Ticket], is_batch: bool) {
    for context in records.iter().map(|record| context_of(&record.attempt)) {
        if is_batch {
            span.add_link(context.span().span_context().clone());
        } else if context.has_active_span() {
            // It fails only if no OpenTelemetry layer has the span.
            let _ = span.set_parent(context);
        }
    }
}

/// Gives each output that has no `traceparent` that of the span, or else that of its record.
pub(crate) fn carry_on(span: &Span, attempt: &Attempt, outputs: &mut [OutputRecord]) {
    let own =
        (!span.is_none()).then(|| span.context()).filter(|it| it.span().span_context().is_valid());
    let has_parent = |headers: RawHeaders<'_>| Headers(headers).get("traceparent").is_some();
    let Some(context) =
        own.or_else(|| has_parent(attempt.record().headers).then(|| context_of(attempt)))
    else {
        return;
    };
    for output in outputs.iter_mut().filter(|it| !has_parent(RawHeaders(&it.headers))) {
        TraceContextPropagator::new().inject_context(&context, &mut Headers(&mut output.headers));
    }
}
