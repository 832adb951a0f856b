//! A cluster of which a part is down.

use std::time::Duration;

use lowmark_testkit::{Admin, Cluster, Input, block_on, tool, until};

use crate::helpers::*;

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_partition_without_a_leader_hides_nothing_else() {
    let mut cluster = Cluster::start(0).unwrap();
    let (brokers, first) = (cluster.brokers(), cluster.nodes[0].address());
    let create = [
        "--bootstrap-server",
        &first,
        "--create",
        "--topic",
        "split",
        "--replica-assignment",
        "1,2",
    ];
    let create = [&create[..], &["--config", "min.insync.replicas=1"]].concat();
    tool("org.apache.kafka.tools.TopicCommand", &create).unwrap();
    let admin = Admin::new(&brokers);
    admin.create_topic("whole", 1, &[]).unwrap();
    admin.write("split", (0..24).map(|n| Input::to(n % 2)), &[], None).unwrap();
    admin.write("whole", vec![Input::to(0); 4], &[], None).unwrap();
    admin.commit_all("half-offline", "split", 2, 5).unwrap();
    admin.commit_all("other", "whole", 1, 1).unwrap();

    // Each of these goes to all three brokers, of which two refuse.
    let reset = "groups --reset-offsets --group other --all-topics --shift-by 1 --execute";
    lowmark(&brokers, reset).expect(0, "");
    assert_eq!(admin.committed("other", "whole", 1).unwrap(), [Some(2)]);
    lowmark(&brokers, "groups --describe --group nobody").expect(1, "does not exist");

    cluster.nodes[1].kill();
    let lag =
        lowmark_lag::Cluster::builder(&brokers).timeout(Duration::from_secs(2)).build().unwrap();
    until(|| {
        let Ok(report) = block_on(lag.groups()) else { return false };
        let rows = Vec::from_iter(report.groups.iter().flat_map(|group| &group.partitions));
        Vec::from_iter(rows.iter().map(|row| row.offsets.lag())) == [Some(7), None, Some(2)]
            && rows[1].problem.as_deref() == Some("the partition has no leader")
            && report.problems.is_empty()
    });
    let table = lowmark(&brokers, "lag").expect(1, "split[1]: the partition has no leader").out;
    assert!(table.contains("7+?") && table.contains("other"), "{table}");
    let table = lowmark(&brokers, "groups --describe --all-groups").expect(1, "has no leader").out;
    let rows =
        Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert!(rows.contains(&"half-offline split 1 5 - - - - -".to_owned()), "{table}");
    lowmark(
        &brokers,
        "groups --reset-offsets --group half-offline --all-topics --to-earliest --execute",
    )
    .expect(1, "split-1: the partition has no leader");
}
