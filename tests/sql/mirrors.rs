//! A store whose topic has moved to a mirror: the same records and offsets, under another id.

use lowmark_testkit::{AccountsDb, Scenario, Sql, tool, until, until_eq};

use crate::helpers::*;

on!([sqlite_on_kafka postgres mysql mariadb]: nothing_is_applied_twice_on_a_named_mirror);

fn nothing_is_applied_twice_on_a_named_mirror<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) {
    create(s, 5, 20);
    let first = run(member(s), &db.store(4), TestHandler::stuck_on(|offset| offset == 7));
    until_eq(|| db.applied_count(), 17);
    first.stop();

    let describe = ["--bootstrap-server", &s.brokers, "--describe", "--topic", &s.topic];
    let description = tool("org.apache.kafka.tools.TopicCommand", &describe).unwrap();
    let id = description.split_whitespace().skip_while(|&word| word != "TopicId:").nth(1).unwrap();
    s.admin.delete_topic(&s.topic).unwrap();
    until(|| !s.admin.topics().unwrap().contains(&s.topic));
    until(|| s.admin.create_topic(&s.topic, 1, &[]).is_ok());
    write(s, 5, 0..25);
    db.query(
        "UPDATE lowmark_offsets SET leader_epoch = 9; UPDATE lowmark_done SET leader_epoch = 9",
    );

    // The first member adopts the id, and the second needs no setting.
    let handler = TestHandler::stuck_on(|offset| offset == 12);
    let second = run(member(s).with(|b| b.mirror_of(id)), &db.store(4), handler);
    until_eq(|| db.applied_count(), 22);
    second.stop();
    let third = run(member(s), &db.store(4), TestHandler::new());
    s.until_commit(0, 25);
    third.stop();
    db.audit(records(5, 0..25));
}
