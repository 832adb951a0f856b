//! What `lowmark-lag` finds.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lowmark_lag::{
    Cluster, ErrorKind, GroupLag, GroupState, Monitor, Protocol, Thresholds, Verdict,
};
use lowmark_testkit::{Guarantee, Input, Scenario, block_on, on_kafka, until, until_eq};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::helpers::*;

on_kafka!(
    each_kind_of_group_is_seen,
    there_is_no_phantom_lag,
    a_group_that_reads_on_never_has_a_negative_lag,
    a_checkpoint_shows_what_is_unfinished_and_what_holds_it,
    time_lag_comes_from_records_that_are_there,
    loss_to_retention_is_predicted,
    a_deleted_group_is_forgotten,
    many_groups_and_partitions_are_all_found,
);

const TIMEOUT: Duration = Duration::from_secs(60);

fn cluster(s: &Scenario) -> Cluster {
    Cluster::builder(&s.brokers).timeout(TIMEOUT).build().unwrap()
}

fn group_lag(s: &Scenario) -> GroupLag {
    block_on(cluster(s).group(&s.group)).unwrap()
}

fn poll(monitor: &Monitor) -> GroupLag {
    block_on(monitor.poll()).unwrap().groups.remove(0)
}

/// Writes records that no member is to run, each so many seconds old.
fn write_aged(s: &Scenario, partition: i32, ages: impl IntoIterator<Item = i64>) {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    let input =
        |age| Input { timestamp: Some(now - age * 1000), ..Input::to(partition).key("one") };
    s.admin.write(&s.topic, ages.into_iter().map(input), &[], None).unwrap();
}

fn each_kind_of_group_is_seen(s: &Scenario) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 5));
    assert_eq!(block_on(cluster(s).group(&s.group)).unwrap_err().kind(), ErrorKind::MissingGroup);
    s.seed_commit(1, 2, "");
    let standalone = group_lag(s);
    assert_eq!((standalone.state, standalone.totals().lag), (GroupState::Empty, Some(3)));

    let modern = s.bare_member().with(|b| b.topic(&s.topic).set("group.protocol", "consumer"));
    for (member, protocol) in [(s.member(), Protocol::Classic), (modern, Protocol::Consumer)] {
        let member = member.with(|builder| builder.set("client.id", "ann")).paused().run(succeed);
        // A shutdown commits the start of a partition only once its assignment has ended.
        until_eq(|| member.partitions().len(), 2);
        until_eq(|| member.control.status().state, lowmark::State::Running);
        until_eq(|| (group_lag(s).state, group_lag(s).partitions.len()), (GroupState::Stable, 2));
        let group = group_lag(s);
        let clients = Vec::from_iter(
            group.partitions.iter().map(|row| &*row.member.as_ref().unwrap().client_id),
        );
        assert_eq!((group.protocol, clients), (protocol, vec!["ann"; 2]));
        member.stop();
    }
    s.disable_checker(Guarantee::NoStall, "the members are paused");
    let all = block_on(cluster(s).groups()).unwrap();
    let group = all.groups.iter().find(|group| group.name == s.group).unwrap();
    assert_eq!(
        Vec::from_iter(group.topics().map(|(topic, sums)| (topic, sums.lag))),
        [(&*s.topic, Some(8))]
    );
}

fn there_is_no_phantom_lag(s: &Scenario) {
    s.create(4);
    for (partition, count) in [(0, 1000), (1, 1000), (2, 200), (3, 100)] {
        write_aged(s, partition, vec![0; count]);
    }
    [(1, 10), (2, 200), (3, 110)]
        .into_iter()
        .for_each(|(partition, at)| s.seed_commit(partition, at, ""));
    s.admin.delete_records(&s.topic, 1, 1000).unwrap();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &s.brokers).set("transactional.id", &s.topic);
    let open: BaseProducer = config.create().unwrap();
    open.init_transactions(TIMEOUT).and_then(|()| open.begin_transaction()).unwrap();
    (0..100).for_each(|_| {
        open.send(BaseRecord::<(), _>::to(&s.topic).partition(2).payload("x")).unwrap()
    });
    open.flush(TIMEOUT).unwrap();
    let member = s.admin.consumer(&s.group).unwrap();
    member.subscribe(&[&s.topic]).unwrap();
    until(|| {
        member.poll(Duration::ZERO);
        group_lag(s).partitions.len() == 4
    });

    let group = group_lag(s);
    let figures = group.partitions.iter().map(|row| row.offsets);
    let figures =
        Vec::from_iter(figures.map(|o| (o.lag(), o.readable(), o.lost(), o.is_beyond_end())));
    let known = |lag, lost, is_beyond| (Some(lag), Some(0), Some(lost), is_beyond);
    assert_eq!(
        figures,
        [(None, None, None, false), known(0, 990, false), known(100, 0, false), known(0, 0, true)]
    );
    assert_eq!((group.totals().lag, group.totals().unknown_partitions), (Some(100), 1));
    open.abort_transaction(TIMEOUT).unwrap();
}

/// Each record is written and committed at once, so an end that was read first would be too low.
fn a_group_that_reads_on_never_has_a_negative_lag(s: &Scenario) {
    s.create(1);
    s.seed_commit(0, 0, "");
    let (is_over, cluster, admin) = (&AtomicBool::new(false), cluster(s), &s.admin);
    let (brokers, group, topic) = (&s.brokers, &s.group, &s.topic);
    let samples = std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut config = ClientConfig::new();
            let producer: BaseProducer =
                config.set("bootstrap.servers", brokers).set("linger.ms", "0").create().unwrap();
            let committer = admin.consumer(group).unwrap();
            for end in 1..=100 {
                producer.send(BaseRecord::<(), _>::to(topic).payload("x")).unwrap();
                while producer.in_flight_count() > 0 {
                    producer.poll(Duration::from_millis(1));
                }
                let mut list = rdkafka::TopicPartitionList::new();
                list.add_partition_offset(topic, 0, rdkafka::Offset::Offset(end)).unwrap();
                committer.commit(&list, CommitMode::Sync).unwrap();
            }
            is_over.store(true, Ordering::Relaxed);
        });
        let next_sample =
            || (!is_over.load(Ordering::Relaxed)).then(|| block_on(cluster.group(group)).unwrap());
        Vec::from_iter(std::iter::from_fn(next_sample).map(|group| group.partitions[0].offsets))
    });
    assert!(
        !samples.is_empty() && !samples.iter().any(|offsets| offsets.is_beyond_end()),
        "{samples:?}"
    );
}

fn a_checkpoint_shows_what_is_unfinished_and_what_holds_it(s: &Scenario) {
    let member = stuck_member(s);
    let mut thresholds = Thresholds::default();
    thresholds.stall_after = Duration::from_millis(200);
    let monitor = Monitor::builder(cluster(s)).group(&s.group).thresholds(thresholds).build();
    until_eq(|| poll(&monitor).verdict().0, Verdict::Held);
    let group = poll(&monitor);
    let (totals, reason) = (group.totals(), group.verdict().1);
    assert_eq!(
        (totals.lag, totals.unfinished, group.partitions[0].held_by()),
        (Some(17), Some(1), Some(3))
    );
    assert!(reason.contains("has stood at 3") && reason.contains("later records"), "{reason}");
    assert_eq!((totals.consume_rate, totals.time_to_catch_up), (Some(0.0), None));
    member.stop();
    assert_eq!(poll(&monitor).verdict().0, Verdict::Stopped);
}

fn time_lag_comes_from_records_that_are_there(s: &Scenario) {
    s.create(3);
    // An hour's backlog, a burst after a quiet day, and nothing yet.
    write_aged(s, 0, (0..200).rev().map(|minutes| minutes * 60));
    write_aged(s, 1, [86_400, 86_400, 600, 600]);
    [(0, 139), (1, 2), (2, 0)]
        .into_iter()
        .for_each(|(partition, at)| s.seed_commit(partition, at, ""));
    let monitor = Monitor::builder(cluster(s)).group(&s.group).build();
    let minutes = || {
        let rows = poll(&monitor).partitions.into_iter();
        Vec::from_iter(rows.map(|row| row.trend.time_lag.map(|time| time.as_secs() / 60)))
    };
    until(|| minutes().iter().all(Option::is_some));
    // Records from years ago are written again.
    write_aged(s, 2, [100_000_000; 3]);
    let found = minutes().into_iter().flatten().zip([54..=62, 10..=12, 0..=0]);
    assert_eq!(
        found.filter(|(minutes, right)| right.contains(minutes)).count(),
        3,
        "{:?}",
        minutes()
    );
}

fn loss_to_retention_is_predicted(s: &Scenario) {
    s.create_topic(&s.topic, 1, &[("retention.ms", "86400000")]);
    write_aged(s, 0, [85_000, 84_000, 0]);
    s.seed_commit(0, 1, "");
    let monitor = Monitor::builder(cluster(s)).group(&s.group).build();
    until_eq(|| poll(&monitor).verdict().0, Verdict::AboutToLoseData);
    let left = poll(&monitor).totals().time_to_loss.unwrap().as_secs();
    assert!((2200..=2400).contains(&left), "{left}");
    s.admin.delete_records(&s.topic, 0, 2).unwrap();
    assert_eq!(poll(&monitor).verdict().0, Verdict::LostData);
}

pub(crate) fn delete_group(brokers: &str, group: &str) {
    let admin: AdminClient<_> =
        ClientConfig::new().set("bootstrap.servers", brokers).create().unwrap();
    block_on(admin.delete_groups(&[group], &AdminOptions::new())).unwrap().remove(0).unwrap();
}

fn a_deleted_group_is_forgotten(s: &Scenario) {
    s.create(1);
    write_aged(s, 0, [0; 9]);
    let group = format!("{}-other", s.group);
    let commit = |offset| s.admin.commit(&group, &s.topic, 0, offset, "").unwrap();
    let topic = s.topic.clone();
    let monitor = Monitor::builder(cluster(s)).topic_filter(move |name| name == topic).build();
    let verdicts = || {
        Vec::from_iter(
            block_on(monitor.poll()).unwrap().groups.iter().map(|group| group.verdict().0),
        )
    };
    commit(9);
    assert_eq!(verdicts(), [Verdict::Ok]);
    commit(5);
    assert_eq!(verdicts(), [Verdict::Rewound]);
    delete_group(&s.brokers, &group);
    assert_eq!(verdicts(), []);
    commit(9);
    assert_eq!(verdicts(), [Verdict::Ok]);
}

/// The groups are asked for by their likely coordinator, and the logs in several requests.
fn many_groups_and_partitions_are_all_found(s: &Scenario) {
    s.admin.create_topic(&s.topic, 210, &[]).unwrap();
    s.admin.write(&s.topic, (0..210).map(Input::to), &[], None).unwrap();
    let names = Vec::from_iter((0..17).map(|number| format!("{}-{number}", s.group)));
    names.iter().for_each(|name| s.admin.commit_all(name, &s.topic, 210, 0).unwrap());
    let groups = block_on(cluster(s).named_groups(names)).unwrap().groups;
    assert_eq!(Vec::from_iter(groups.iter().map(|group| group.totals().lag)), [Some(210); 17]);
}
