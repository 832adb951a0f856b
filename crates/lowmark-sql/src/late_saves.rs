//! Runs saves out of order, as a server does when one that has timed out arrives after all.

use std::sync::Arc;

use lowmark_core::{Checkpoint, Commit, LaneEntry, Lease, Notes, Order, Span, TopicPartition};
use sqlx::{AssertSqlSafe, Connection, Sqlite, SqliteConnection};

use crate::{SqlStore, statements};

const SPAN: Span = Span { start: 1, end: 2000, epoch: 0 };

fn commit(lanes: Vec<LaneEntry>) -> Commit {
    let covered = Vec::from_iter((!lanes.is_empty()).then_some(SPAN.start..SPAN.end));
    let (order, finished, notes) = (Order::Key, vec![SPAN], Notes::default());
    Commit {
        partition: TopicPartition::new("topic", 0),
        epoch: 0,
        checkpoint: Arc::new(Checkpoint {
            offset: 0,
            order,
            topic_id: None,
            finished,
            lanes,
            notes,
        }),
        lease: Some(Lease { id: 1, generation: 1 }),
        serial: 1,
        covered,
        finished_offsets: 0,
    }
}

#[tokio::test]
async fn a_late_checkpoint_keeps_the_marker_that_a_later_save_has_merged() {
    let row = "INSERT INTO lowmark_offsets \
               (id, group_name, topic, partition_id, generation, next_offset, leader_epoch) \
               VALUES (1, 'group', 'topic', 0, 1, 0, 0);";
    let save = |lanes| statements::save::<Sqlite>("group", &[commit(lanes)]);
    let (earlier, later) = (save(vec![LaneEntry { hash: 7, from: 5, records: 9 }]), save(vec![]));

    let mut database = SqliteConnection::connect("sqlite::memory:").await.unwrap();
    let script = [&SqlStore::<Sqlite>::MIGRATIONS.concat(), row, &later, &earlier].concat();
    sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut database).await.unwrap();
    let markers = sqlx::query_as("SELECT first_offset, last_offset FROM lowmark_done");
    let markers: Vec<(i64, i64)> = markers.fetch_all(&mut database).await.unwrap();
    assert_eq!(markers, [(1, 1999)]);
}
