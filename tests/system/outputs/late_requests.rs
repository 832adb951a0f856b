//! A request that reaches the broker during a later transaction neither joins nor ends that one.

use lowmark::Message;
use lowmark_testkit::{CountedKafka, KafkaOptions, Request, Step, Traffic, output_topic, until};

use super::*;

const ROUND: i64 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Late {
    Of(Request),
    /// An EndTxn that aborts.
    Abort,
}

/// What becomes of the later transaction.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Then {
    /// Its outputs would be lost, if the late request had aborted them.
    Commits,
    /// Its outputs would be doubled, if the late request had committed them.
    Fails,
}

fn deliver_late(s: &Scenario, traffic: &Traffic, late: Late, then: Then) {
    s.create(1);
    s.create_outputs(&[("max.message.bytes", "10000")]);
    let held =
        traffic.hold_late(if let Late::Of(request) = late { request } else { Request::EndTxn });
    let handler = async move |record: Record, out: &mut Outbox| {
        if late == Late::Abort && record.offset() == 0 {
            out.send(Message::to(output_topic(record.topic())).payload(noise(20_000)));
        }
        forward(record, out).await
    };
    // The first transaction of a member may have only its start position.
    s.seed_commit(0, 0, "");
    write(s, 1, ROUND);
    let member = run(with_letters(s), Output::exactly_once(), handler);
    until(|| held.is_reached());
    s.until_commit(0, ROUND);

    let later = traffic.hold(Step::Before(Request::TxnOffsetCommit));
    write(s, 1, ROUND);
    until(|| later.is_reached());
    held.deliver();
    let member = match then {
        Then::Commits => {
            drop(later);
            member
        }
        Then::Fails => {
            // The broker refuses the offsets of a member that has left.
            member.abandon();
            let next = run(with_letters(s), Output::exactly_once(), handler);
            s.until_commit(0, 2 * ROUND);
            drop(later);
            next
        }
    };
    finish(s, [member], (1, 2 * ROUND)).assert_exactly_once();
}

fn deliver_each_late(has_kip_890: bool, run: impl Fn(&dyn Fn(&Scenario, &Traffic)) + Sync) {
    let requests =
        Request::of_transaction(has_kip_890).into_iter().chain([Request::InitProducerId]);
    std::thread::scope(|scope| {
        for late in requests.map(Late::Of).chain([Late::Abort]) {
            for then in [Then::Commits, Then::Fails] {
                let (thread, run) =
                    (std::thread::Builder::new().name(format!("{late:?} {then:?}")), &run);
                let scenario = move || run(&|s, traffic| deliver_late(s, traffic, late, then));
                thread.spawn_scoped(scope, scenario).unwrap();
            }
        }
    });
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn with_kip_890() {
    deliver_each_late(true, |scenario| CountedKafka::shared().run(scenario));
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn without_kip_890() {
    let kafka = CountedKafka::start_with(KafkaOptions::default().without_kip_890());
    deliver_each_late(false, |scenario| kafka.run(scenario));
}
