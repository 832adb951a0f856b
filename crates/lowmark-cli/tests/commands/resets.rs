//! What `--reset-offsets` does beyond Kafka's tool.

use lowmark::MemoryStore;
use lowmark_testkit::{Guarantee, Scenario, on_kafka};

use crate::helpers::*;

on_kafka!(a_group_with_a_store_gets_a_warning, a_closed_pipe_stops_no_reset);

fn reset(s: &Scenario) -> String {
    s.disable_checker(Guarantee::Fenced, "the reset moves the commit back");
    format!("groups --reset-offsets --group {} --all-topics --to-offset -1 --execute", s.group)
}

fn a_group_with_a_store_gets_a_warning(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    let member = s.member().with(|b| b.offset_store(MemoryStore::new())).run(succeed);
    s.until_commit(0, 3);
    member.stop();
    lowmark(&s.brokers, &reset(s)).expect(0, "starts from its offset store");
}

/// The offset is below the log's start, so a warning is written before the reset.
fn a_closed_pipe_stops_no_reset(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    s.seed_commit(0, 3, "");
    let (_, writer) = std::io::pipe().unwrap();
    let mut command = command(&s.brokers, &reset(s));
    let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
    assert_eq!((status.code(), s.committed(0)), (Some(141), Some(0)));
}
