//! Prometheus's text format. Each metric family is encoded as soon as it is built, which keeps the
//! memory low.

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// The label values of a series, and its sample value.
pub(super) type Series = (Vec<String>, f64);

#[derive(Default)]
pub(super) struct MetricsPage(String);

impl MetricsPage {
    pub(super) fn gauge(
        &mut self,
        name: &str,
        help: &str,
        labels: &[&str],
        series: impl IntoIterator<Item = Series>,
    ) {
        let label = |(name, value): (&&str, String)| {
            let mut label = LabelPair::default();
            label.set_name(name.to_string());
            label.set_value(value);
            label
        };
        let metric = |(values, value): Series| {
            let (mut metric, mut gauge) = (Metric::default(), Gauge::default());
            gauge.set_value(value);
            metric.set_gauge(gauge);
            metric.set_label(labels.iter().zip(values).map(label).collect());
            metric
        };
        self.family(name, help, MetricType::GAUGE, series.into_iter().map(metric).collect());
    }

    pub(super) fn counter(&mut self, name: &str, help: &str, value: f64) {
        let (mut metric, mut counter) = (Metric::default(), Counter::default());
        counter.set_value(value);
        metric.set_counter(counter);
        self.family(name, help, MetricType::COUNTER, vec![metric]);
    }

    pub(super) fn into_text(self) -> String {
        self.0
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if metrics.is_empty() {
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.set_metric(metrics);
        TextEncoder::new().encode_utf8(&[family], &mut self.0).expect("it has a name and a series");
    }
}
