//! A client's property is honoured, refused by name, or named in the log.

use lowmark::{Builder, Consumer, ErrorKind};
use lowmark_testkit::{Scenario, logged, noted, on_embedded};

use crate::helpers::*;

on_embedded!(a_property_that_only_librdkafka_knows_is_named_in_the_log);

fn a_property_that_only_librdkafka_knows_is_named_in_the_log(s: &Scenario) {
    let properties = [
        ("api.version.request", "false"),
        ("broker.version.fallback", "2.8.0"),
        ("fetch.max.bytes", "0x200000"),
        ("queued.min.messages", "10"),
        ("socket.max.fails", "3"),
        ("ssl.providers", "default"),
    ];
    s.create(1);
    s.fill(0, 5);
    let set = |builder: Builder, (name, value): &(&str, &str)| builder.set(*name, value);
    let member = s.member().with(|b| properties.iter().fold(b, set));
    let member = member.run(succeed);
    s.until_commit(0, 5);
    member.stop();
    assert_eq!(noted(&[&s.group, "socket.max.fails", "not to fetching"]).len(), 1);
    assert!(!logged(&["queued.min.messages has no effect", "memory_budget"]).is_empty());
}

#[test]
fn what_only_librdkafkas_fetcher_could_do_is_refused_by_name() {
    let builder = Consumer::builder("127.0.0.1:1", "group").topic("topic");
    let error = builder.set("test.mock.broker.rtt", 1).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().starts_with("test.mock.broker.rtt starts a cluster"), "{error}");
}
