//! Positions that a store keeps, and leases.

use lowmark_core::*;
use proptest::prelude::*;

use crate::helpers::*;

const LEASE: Lease = Lease { generation: 70, id: 7 };
const ID: Option<TopicId> = Some(TopicId(1));

fn leased(offset: i64, topic_id: Option<TopicId>, finished: &[Span]) -> Option<Kept> {
    let holding = Holding::new(Position { offset, epoch: 0 }, topic_id, finished.to_vec());
    Some(Kept::Leased(LEASE, holding))
}

fn assigned(kind: StoreKind, settings: Settings) -> Rig {
    let mut rig = Rig::new(settings);
    rig.member.use_store(kind);
    assert_eq!(rig.tell(Event::Assigned(vec![name(0)])), "locate");
    rig
}

fn load(rig: &mut Rig, kept: Option<Kept>, facts: Facts) -> String {
    rig.queries[0].kept = kept;
    rig.find(Some(facts))
}

/// The store and Kafka are at 0, and offsets 0 to 4 are running.
fn running() -> (Rig, Vec<Started>) {
    let mut rig = assigned(StoreKind::Leased, SETTINGS);
    load(&mut rig, leased(0, ID, &[]), facts(Some((0, ""))));
    assert_eq!(rig.end_hook(true), "assign [0]");
    let started = rig.run(0..5);
    (rig, started)
}

fn rewind(keep_below: i64, to: i64) -> Option<Amendment> {
    Some(Amendment::Rewind(LEASE, Rewind { keep_below, to, topic_id: ID }))
}

#[test]
fn the_store_wins_and_kafka_follows_it() {
    let commit = StoredCommit { position: Position::at(20), metadata: Vec::new() };
    for (kind, kept) in
        [(StoreKind::Plain, Some(Kept::Commit(commit))), (StoreKind::Leased, leased(20, ID, &[]))]
    {
        let mut rig = assigned(kind, SETTINGS);
        assert_eq!(load(&mut rig, kept, facts(Some((50, "")))), "Assign hook");
        assert_eq!(rig.end_hook(true), "assign [20], save 20");
        assert_eq!(rig.tell(Event::Saved(Ok(()))), "commit 20");
    }
}

#[test]
fn an_empty_plain_store_gets_kafkas_commit() {
    let mut rig = assigned(StoreKind::Plain, SETTINGS);
    load(&mut rig, None, facts(Some((50, ""))));
    assert_eq!(rig.end_hook(true), "assign [50], save 50");
}

#[test]
fn an_empty_leased_store_is_seeded_before_the_assignment_goes_on() {
    let mut rig = assigned(StoreKind::Leased, SETTINGS);
    let finished = vec![span(52, 60)];
    let checkpoint = Checkpoint { offset: 50, order: Order::Key, topic_id: ID, finished };
    let facts = facts(Some((50, &checkpoint.encode(4096).text)));
    assert_eq!(load(&mut rig, None, facts.clone()), "locate");
    let seed = Holding::new(Position { offset: 50, epoch: 0 }, ID, checkpoint.finished.clone());
    assert_eq!(rig.queries[0].amendment, Some(Amendment::Seed(seed)));
    assert_eq!(load(&mut rig, leased(50, ID, &checkpoint.finished), facts), "Assign hook");
    assert_eq!(rig.end_hook(true), "assign [50]");
    assert_eq!(offsets(&rig.run(50..61)), [50, 51, 60]);
}

#[test]
fn markers_are_voided_where_other_records_have_the_offsets() {
    let cut = Facts { diverged_at: Some(12), ..facts(None) };
    for (kept, facts, said, amendment) in [
        (leased(20, ID, &[]), cut, "Truncated { from: 20, to: 12 }", rewind(12, 12)),
        (leased(200, ID, &[]), facts(None), "Truncated { from: 200, to: 0 }", rewind(0, 0)),
        (
            leased(9, Some(TopicId(2)), &[]),
            facts(None),
            "Recreated { from: 9, to: 0 }",
            rewind(-1, 0),
        ),
    ] {
        let mut rig = assigned(StoreKind::Leased, SETTINGS);
        assert_eq!(load(&mut rig, kept.clone(), facts.clone()), format!("{said}, locate"));
        assert_eq!(rig.queries[0].amendment, amendment);
        // It is not forgotten while the store is down.
        rig.find(None);
        rig.end_hook(true);
        assert_eq!(rig.wait(), "250: locate");
        assert_eq!(rig.queries[0].amendment, amendment);

        let stopping = Settings { out_of_range: OutOfRange::Stop, ..SETTINGS };
        let actions = load(&mut assigned(StoreKind::Leased, stopping), kept, facts);
        assert!(actions.starts_with(&format!("fail {said}")) && !actions.contains("locate"));
    }
}

#[test]
fn a_cut_under_running_records_rewinds_the_store() {
    let (mut rig, started) = running();
    rig.tell(Event::Displaced(name(0)));
    rig.wait();
    let cut = Facts { diverged_at: Some(3), ..facts(None) };
    assert_eq!(rig.find(Some(cut)), "Truncated { from: 5, to: 3 }, Interrupt, locate");
    assert_eq!((rig.queries[0].position, &rig.queries[0].amendment), (None, &rewind(3, 3)));
    assert!(started[0].attempt.is_aborted());
}

#[test]
fn a_marker_that_a_record_disproves_rewinds_the_store() {
    let (mut rig, _) = running();
    rig.member.disproved(&name(0), 4, rig.now);
    assert_eq!(rig.wait(), "0: Interrupt, locate");
    assert_eq!(rig.queries[0].amendment, rewind(4, 4));
}

#[test]
fn kafka_gets_nothing_that_the_store_refused() {
    let (mut rig, started) = running();
    rig.finish(&started[0]);
    assert_eq!(rig.tell(Event::CommitRequested(1)), "save 1");
    assert_eq!(rig.tell(Event::Saved(Err(CommitError::Other("down".into())))), "failed [1]");
    assert_eq!(rig.wait(), "50: save 1");
    rig.member.reload(&[LEASE], rig.now);
    assert_eq!(rig.tell(Event::Saved(Ok(()))), "Interrupt, reloading, failed []");
}

#[test]
fn a_reload_ends_only_the_ownership_with_that_lease() {
    let (mut rig, started) = running();
    rig.member.reload(&[Lease { generation: 69, ..LEASE }], rig.now);
    assert_eq!((rig.member.lease(&started[0]), rig.member.leases()), (Some(LEASE), vec![LEASE]));
    rig.member.reload(&[LEASE], rig.now);
    assert_eq!(rig.finish(&started[0]), "Interrupt, reloading");
    assert_eq!(rig.wait(), "250: locate");
    assert_eq!(load(&mut rig, leased(0, ID, &[span(1, 2)]), facts(Some((0, "")))), "refetch [0]");
    assert_eq!(rig.member.lease(&started[1]), None);
    assert_eq!(offsets(&rig.run(0..3)), [0, 2]);
}

#[test]
fn reloads_in_a_row_wait_longer_each_time() {
    let (mut rig, _) = running();
    for (calm, wait) in [(0, 250), (0, 500), (0, 1000), (0, 2000), (0, 4000), (0, 4000), (6, 250)] {
        rig.now += ms(calm * 1000);
        rig.member.reload(&[LEASE], rig.now);
        assert_eq!(rig.tell(Event::Joined), "Interrupt, reloading");
        assert_eq!(rig.wait(), format!("{wait}: locate"));
        load(&mut rig, leased(0, ID, &[]), facts(Some((0, ""))));
    }
}

#[test]
fn a_partition_that_is_going_is_not_loaded_again() {
    let (mut rig, _) = running();
    rig.revoke(0, false);
    rig.member.reload(&[LEASE], rig.now);
    assert_eq!(rig.wait(), "250: Interrupt, reloading, Revoke { lost: false } hook");
}

#[test]
fn the_cap_on_slots_outlasts_later_settings() {
    let mut pipeline = Pipeline::new(LIMITS);
    pipeline.cap_concurrency(3);
    assert_eq!(pipeline.limits().concurrency, 3);
    pipeline.set_concurrency(50);
    assert_eq!(pipeline.limits().concurrency, 3);
}

#[test]
fn a_batch_has_one_marker_for_each_run_of_one_lease_and_epoch() {
    let mut pipeline = Pipeline::new(LIMITS);
    let owner = fill(&mut pipeline, 0, None, 6);
    pipeline.admit(owner, slab(0, 1, None, 6..8));
    let (started, other) = (start_all(&mut pipeline), Lease { generation: 71, id: 8 });
    let records = [7, 0, 1, 3, 5, 6].map(|index| (LEASE, &started[index]));
    let markers = Marker::covering([(other, &started[2])].into_iter().chain(records));
    let spans = [span(0, 2), span(3, 4), span(5, 6), Span { epoch: 1, ..span(6, 8) }, span(2, 3)];
    assert_eq!(Vec::from_iter(markers.iter().map(|marker| marker.span)), spans);
    assert_eq!(Marker::leases(&markers), [LEASE, other]);
}

#[test]
fn a_failed_record_takes_the_rest_of_its_lane_out_of_a_batch() {
    let mut pipeline = Pipeline::new(Limits { order: Order::Unordered, ..LIMITS });
    let owner = fill(&mut pipeline, 0, Some("a"), 3);
    pipeline.admit(owner, slab(0, 0, Some("b"), 3..4));
    pipeline.admit(owner, slab(0, 0, None, 4..6));
    let batch = start_all(&mut pipeline);
    let failed = |record: &Started| [1, 4].contains(&record.attempt.record().offset);
    assert_eq!(offsets(&unaffected(Order::Key, &batch, failed)), [0, 3, 5]);
    assert_eq!(offsets(&unaffected(Order::Partition, &batch, failed)), [0]);
    assert_eq!(offsets(&unaffected(Order::Unordered, &batch, failed)), [0, 2, 3, 5]);
}

#[test]
fn the_position_does_not_move_over_a_marker_from_before_a_cut() {
    let new = Span { epoch: 2, ..span(45, 50) };
    let holding =
        Holding::new(Position { offset: 40, epoch: 0 }, ID, vec![span(50, 61), new, span(40, 45)]);
    assert_eq!(
        (holding.position, holding.finished),
        (Position { offset: 50, epoch: 2 }, vec![span(50, 61)])
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_holding_has_exactly_the_marked_offsets(
        saved in 0..20i64,
        markers in prop::collection::vec((0..50i64, 1..8i64, 0..2), 0..12),
    ) {
        let spans = markers.iter().map(|&(start, n, epoch)| Span { start, end: start + n, epoch });
        let spans = Vec::from_iter(spans);
        let Holding { position, finished, .. } = Holding::new(Position::at(saved), None, spans.clone());
        let marked = |offset: &i64| spans.iter().any(|span| (span.start..span.end).contains(offset));
        let held = (saved..position.offset).chain(finished.iter().flat_map(|s| s.start..s.end));
        prop_assert_eq!(Vec::from_iter(held), Vec::from_iter((saved..60).filter(marked)));
    }
}
