//! A property that only librdkafka understands chooses librdkafka's fetcher. The scenarios that run
//! on that fetcher are marked `on_fallback!` in their own files.

use lowmark_testkit::{Scenario, fallback_notices, on_both};

use crate::helpers::*;

on_both!(a_property_chooses_the_fallback, ordinary_properties_do_not);

fn read_with(s: &Scenario, properties: &[(&str, &str)]) {
    s.create(1);
    s.fill(0, 5);
    let member = s.member().with(|b| properties.iter().fold(b, |b, (name, v)| b.set(*name, v)));
    let member = member.run(succeed);
    s.until_commit(0, 5);
    member.stop();
}

fn a_property_chooses_the_fallback(s: &Scenario) {
    s.allow_fallback();
    read_with(s, &[("ssl.providers", "default")]);
    expect_fallback(&s.group, "ssl.providers");
}

fn ordinary_properties_do_not(s: &Scenario) {
    let properties = [
        ("client.rack", "a"),
        ("fetch.max.bytes", "2000000"),
        ("isolation.level", "read_uncommitted"),
        ("max.partition.fetch.bytes", "100000"),
        ("queued.min.messages", "10"),
        ("socket.keepalive.enable", "true"),
    ];
    read_with(s, &properties);
    assert_eq!(fallback_notices(&s.group), [""; 0]);
}
