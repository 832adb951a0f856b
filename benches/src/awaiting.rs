//! The cases of `await`, `json` and `shapes`, in which lowmark's handler reads the value and awaits
//! once. The other contenders poll and read the value.

use crate::case::BenchCase;
use crate::contender::Contender::{self, *};
use crate::rule::Rule;
use crate::topic::{Batches, TopicSpec};

/// The bare loop takes about 2 s for these.
const RECORDS: u64 = 6_400_000;

/// Each codec, with the number of records that the bare loop reads in about 2 s.
const CODECS: [(&str, u64); 4] =
    [("gzip", 960_000), ("snappy", 2_400_000), ("lz4", 2_400_000), ("zstd", 1_600_000)];

/// lowmark on its defaults, the bare loop, lowmark with each rule, and with all of them.
pub(crate) fn rules(topic_spec: TopicSpec) -> Vec<BenchCase> {
    let case = |contender| BenchCase { records: RECORDS, ..BenchCase::new(contender, topic_spec) };
    let mut cases = vec![case(Lowmark), case(BareLoop)];
    for rule in Rule::COMBINABLE {
        cases.push(case(Lowmark).named(rule.name()).with_rules(&[rule]));
    }
    cases.push(case(Lowmark).named("all at once").with_rules(&Rule::COMBINABLE));
    cases
}

pub(crate) fn json() -> Vec<BenchCase> {
    let mut cases = Vec::new();
    for (codec, records) in CODECS {
        for (size, batches) in [("20", Batches::Of20Records), ("64 KiB", Batches::Of64KiB)] {
            let topic_spec = TopicSpec { batches, ..TopicSpec::json(records, codec) };
            let case = |contender| on(&format!("{codec} in {size}"), topic_spec, contender);
            cases.extend([Lowmark, BareLoop, FranzGo, Krafka].map(case));
            cases.push(BenchCase { is_optional: true, ..case(KafkaClientsPoll) });
        }
    }
    cases
}

pub(crate) fn shapes() -> Vec<BenchCase> {
    let usual = TopicSpec::usual(RECORDS, 0);
    let shapes = [
        ("one partition", TopicSpec { partitions: 1, filled: 1, ..usual }),
        ("one beside 63 idle", TopicSpec { partitions: 64, filled: 1, ..usual }),
        ("64 keys", TopicSpec { keys: 64, ..usual }),
        ("1,000 partitions", TopicSpec { partitions: 1000, filled: 1000, ..usual }),
        ("100 KB values", TopicSpec { records: 16_000, value_bytes: 100_000, ..usual }),
    ];
    let mut cases = Vec::new();
    for (shape, topic_spec) in shapes {
        cases.extend([Lowmark, BareLoop].map(|contender| on(shape, topic_spec, contender)));
    }
    cases
}

/// A case that is named after its topic and its contender.
fn on(topic: &str, topic_spec: TopicSpec, contender: Contender) -> BenchCase {
    BenchCase::new(contender, topic_spec).named(&format!("{topic}: {contender}"))
}
