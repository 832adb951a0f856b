//! Reading from a second implementation of Kafka's protocol, in each version of Fetch.

use lowmark_testkit::{Broker, Input, Kfake, Scenario};

use crate::helpers::*;

#[test]
#[ignore = "needs Go: run `just test-real`"]
fn kfake_is_read_in_its_newest_versions() {
    let kfake = Kfake::start(3, &[]).unwrap();
    Scenario::run(Broker::Kafka(kfake.address()), a_backlog_and_new_records_run_once);
}

fn a_backlog_and_new_records_run_once(s: &Scenario) {
    s.create(3);
    let write = |codec, transaction| {
        let inputs = (0..30).map(|n| Input::to(n % 3).key(n).payload([7; 100]));
        s.write_to(&s.topic, inputs, &[("compression.type", codec)], transaction);
    };
    write("gzip", None);
    write("none", Some(false));
    write("lz4", Some(true));
    let member = s.member().run(succeed);
    // Each transaction's marker takes an offset.
    (0..3).for_each(|partition| s.until_commit(partition, 32));
    write("snappy", None);
    (0..3).for_each(|partition| s.until_commit(partition, 42));
    member.stop();
    for partition in 0..3 {
        assert_eq!(s.calls(partition), all((0..10).chain(21..31).chain(32..42)));
    }
}
