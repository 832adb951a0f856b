//! Positions that a store keeps, and leases.

use lowmark_core::*;
use proptest::prelude::*;

use crate::helpers::*;

const LEASE: Lease = Lease { generation: 70, id: 7 };
const ID: Option<TopicId> = Some(TopicId(1));

fn leased(offset: i64, topic_id: Option<TopicId>, finished: &[Span]) -> Option<Stored> {
    let progress = StoredProgress::new(Position { offset, epoch: 0 }, topic_id, finished.to_vec());
    Some(Stored::Leased(LEASE, progress))
}

fn assigned(kind: StoreKind, settings: Settings) -> TestMember {
    let mut test = TestMember::new(settings);
    test.member.use_store(kind);
    assert_eq!(test.tell(Event::Assigned(vec![name(0)])), "locate");
    test
}

fn load(test: &mut TestMember, stored: Option<Stored>, found: LookupResult) -> String {
    test.queries[0].stored = stored;
    test.find(Some(found))
}

/// The store and Kafka are at 0, and offsets 0 to 4 are running.
fn running() -> (TestMember, Vec<Started>) {
    let mut test = assigned(StoreKind::Leased, SETTINGS);
    load(&mut test, leased(0, ID, &[]), found(Some((0, ""))));
    assert_eq!(test.end_hook(true), "assign, fetch [0]");
    let started = test.run(0..5);
    (test, started)
}

fn rewind(keep_below: i64, offset: i64, epoch: i32) -> Option<StoreChange> {
    let to = Position { offset, epoch };
    Some(StoreChange::Rewind(LEASE, Rewind { keep_below, to, topic_id: ID }))
}

#[test]
fn the_store_wins_and_kafka_follows_it() {
    let commit = StoredCommit { position: Position::at(20), metadata: Vec::new() };
    for (kind, stored) in
        [(StoreKind::Plain, Some(Stored::Commit(commit))), (StoreKind::Leased, leased(20, ID, &[]))]
    {
        let mut test = assigned(kind, SETTINGS);
        assert_eq!(load(&mut test, stored, found(Some((50, "")))), "Assign hook");
        assert_eq!(test.end_hook(true), "assign, fetch [20], save 20");
        assert_eq!(test.tell(Event::Committed(Ok(()))), "commit 20");
    }
}

#[test]
fn an_empty_plain_store_gets_kafkas_commit() {
    let mut test = assigned(StoreKind::Plain, SETTINGS);
    load(&mut test, None, found(Some((50, ""))));
    assert_eq!(test.end_hook(true), "assign, fetch [50], save 50");
}

#[test]
fn an_empty_leased_store_is_seeded_before_the_assignment_goes_on() {
    let mut test = assigned(StoreKind::Leased, SETTINGS);
    let finished = vec![span(52, 60)];
    let checkpoint = Checkpoint {
        offset: 50,
        order: Order::Key,
        topic_id: ID,
        finished,
        lanes: Vec::new(),
        notes: Default::default(),
    };
    let found = found(Some((50, &checkpoint.encode(4096).text)));
    assert_eq!(load(&mut test, None, found.clone()), "locate");
    let seed =
        StoredProgress::new(Position { offset: 50, epoch: 0 }, ID, checkpoint.finished.clone());
    assert_eq!(test.queries[0].store_change, Some(StoreChange::Seed(seed)));
    assert_eq!(load(&mut test, leased(50, ID, &checkpoint.finished), found), "Assign hook");
    assert_eq!(test.end_hook(true), "assign, fetch [50]");
    assert_eq!(offsets(&test.run(50..61)), [50, 51, 60]);
}

#[test]
fn markers_are_voided_where_other_records_have_the_offsets() {
    let cut = LookupResult { diverged_at: Some(12), leader_epoch: 4, ..found(None) };
    for (stored, found, said, store_change) in [
        (leased(20, ID, &[]), cut, "Truncated { from: 20, to: 12 }", rewind(12, 12, 4)),
        (leased(200, ID, &[]), found(None), "Truncated { from: 200, to: 0 }", rewind(0, 0, 0)),
        (
            leased(9, Some(TopicId(2)), &[]),
            found(None),
            "Recreated { from: 9, to: 0 }",
            rewind(-1, 0, 0),
        ),
    ] {
        let mut test = assigned(StoreKind::Leased, SETTINGS);
        assert_eq!(load(&mut test, stored.clone(), found.clone()), format!("{said}, locate"));
        assert_eq!(test.queries[0].store_change, store_change);
        // It is not forgotten while the store is down.
        test.find(None);
        test.end_hook(true);
        assert_eq!(test.wait(), "250: locate");
        assert_eq!(test.queries[0].store_change, store_change);

        let stopping = Settings { out_of_range: OutOfRange::Stop, ..SETTINGS };
        let actions = load(&mut assigned(StoreKind::Leased, stopping), stored, found);
        assert!(actions.starts_with(&format!("fail {said}")) && !actions.contains("locate"));
    }
}

#[test]
fn a_cut_under_running_records_rewinds_the_store() {
    let (mut test, started) = running();
    test.read(Vec::new(), Next::OutOfRange);
    test.wait();
    let cut = LookupResult { diverged_at: Some(3), ..found(None) };
    assert_eq!(test.find(Some(cut)), "Truncated { from: 5, to: 3 }, Interrupt, locate");
    assert_eq!((test.queries[0].position, &test.queries[0].store_change), (None, &rewind(3, 3, 0)));
    assert!(started[0].attempt.is_aborted());
}

#[test]
fn a_marker_that_a_record_disproves_rewinds_the_store() {
    let mut test = assigned(StoreKind::Leased, SETTINGS);
    load(&mut test, leased(0, ID, &[span(4, 6)]), found(Some((0, ""))));
    test.end_hook(true);
    test.read(vec![slab(0, 1, None, 0..6)], Next::More);
    let disproved = format!("{:?}", Notice::CheckpointDisproved(name(0)));
    assert_eq!(test.wait(), format!("0: {disproved}, Interrupt, locate"));
    assert_eq!(test.queries[0].store_change, rewind(4, 4, NO_EPOCH));
}

#[test]
fn kafka_gets_nothing_that_the_store_refused() {
    let (mut test, started) = running();
    test.finish(&started[0]);
    assert_eq!(test.tell(Event::CommitRequested(1)), "save 1");
    assert_eq!(test.tell(Event::Committed(Err(CommitError::Other("down".into())))), "failed [1]");
    assert_eq!(test.wait(), "50: save 1");
    test.reload([LEASE]);
    assert_eq!(test.tell(Event::Committed(Ok(()))), "Interrupt, reloading, failed []");
}

#[test]
fn a_reload_ends_only_the_ownership_with_that_lease() {
    let (mut test, started) = running();
    test.reload([Lease { generation: 69, ..LEASE }]);
    let markers = |test: &TestMember| test.pipeline.slots().markers(&started[1].tickets.borrow());
    assert_eq!(markers(&test).unwrap()[0].lease, LEASE);
    assert_eq!(test.member.assignment().leases(), [LEASE]);
    test.reload([LEASE]);
    assert_eq!(test.finish(&started[0]), "Interrupt, reloading");
    assert!(started[1].attempt.is_aborted());
    let ends = Vec::from_iter(started[1..].iter().map(|it| test.finish(it)));
    assert_eq!(ends, ["", "", "", "Revoke { lost: true } hook"]);
    test.end_hook(true);
    assert_eq!(test.wait(), "250: locate");
    assert_eq!(load(&mut test, leased(0, ID, &[span(1, 2)]), found(Some((0, "")))), "Assign hook");
    assert_eq!(test.end_hook(true), "fetch [0]");
    assert_eq!(offsets(&test.run(0..3)), [0, 2]);
}

#[test]
fn reloads_in_a_row_wait_longer_each_time() {
    let mut test = assigned(StoreKind::Leased, SETTINGS);
    load(&mut test, leased(0, ID, &[]), found(Some((0, ""))));
    test.end_hook(true);
    for (quiet, wait) in [(0, 250), (0, 500), (0, 1000), (0, 2000), (0, 4000), (0, 4000), (6, 250)]
    {
        test.now += ms(quiet * 1000);
        test.reload([LEASE]);
        assert_eq!(test.tell(Event::Joined), "Interrupt, reloading");
        assert_eq!(test.wait(), format!("{wait}: locate"));
        load(&mut test, leased(0, ID, &[]), found(Some((0, ""))));
    }
}

#[test]
fn a_partition_that_is_going_is_not_loaded_again() {
    let (mut test, started) = running();
    test.revoke(0, false);
    test.reload([LEASE]);
    assert_eq!(test.wait(), "250: Interrupt, reloading");
    let ends = Vec::from_iter(started.iter().map(|it| test.finish(it)));
    assert_eq!(ends, ["", "", "", "", "Revoke { lost: true } hook"]);
    assert_eq!(test.end_hook(true), "unassign");
}

#[test]
fn a_drain_that_ends_before_the_driver_hears_of_a_reload_is_a_loss() {
    let (mut test, started) = running();
    test.revoke(0, false);
    test.pipeline.abort_leases(&[LEASE]);
    assert!(started.iter().all(|it| test.finish(it).is_empty()));
    let actions = test.tell(Event::Reload(vec![LEASE]));
    assert!(actions.contains("Revoke { lost: true } hook"), "{actions}");
}

/// The store is at 0, and has a checkpoint of serial 4 in which 10 to 19 are finished.
fn with_checkpoint(lanes: Vec<LaneEntry>, lane_name: Option<u64>) -> Option<Stored> {
    let (order, finished) = (Order::Key, vec![span(10, 20)]);
    let notes = Notes { lane_name, ..Notes::default() };
    let checkpoint = Some(Checkpoint { offset: 0, order, topic_id: ID, finished, lanes, notes });
    let mut progress = StoredProgress::new(Position { offset: 0, epoch: 0 }, ID, Vec::new());
    progress.saved = SavedCheckpoint { serial: 4, checkpoint };
    Some(Stored::Leased(LEASE, progress))
}

#[test]
fn the_save_before_a_seek_has_a_serial_of_its_own() {
    let mut test = assigned(StoreKind::Leased, MANUAL);
    let stored = with_checkpoint(vec![LaneEntry { hash: 1, from: 12, records: 2 }], None);
    load(&mut test, stored, found(Some((0, ""))));
    test.end_hook(true);
    let started = test.run(0..1);
    assert_eq!(test.tell(Event::CommitRequested(1)), "save 0+10..20");
    let first = test.commits[0].serial;
    test.answer(Err(CommitError::Other("timed out".into())));
    test.finish(&started[0]);
    test.seek(2, 500);
    assert_eq!(test.wait(), "50: save 1+10..20");
    assert!(4 < first && first < test.commits[0].serial);
}

/// A rewind can cut a checkpoint's entries off, and leave spans whose markers are gone.
#[test]
fn a_checkpoint_of_other_lanes_is_refused_without_entries_too() {
    let mut test = assigned(StoreKind::Leased, SETTINGS);
    let actions = load(&mut test, with_checkpoint(Vec::new(), Some(9)), found(Some((0, ""))));
    assert!(actions.starts_with("fail StoredUnderOtherLanes"), "{actions}");
}

/// A member that has asked the store to move to 50.
fn seeking() -> TestMember {
    let mut test = assigned(StoreKind::Leased, MANUAL);
    load(&mut test, leased(0, ID, &[]), found(Some((0, ""))));
    test.end_hook(true);
    test.seek(1, 50);
    let start = Some(StartFacts { readable_end: 100, ..StartFacts::default() });
    assert_eq!(
        load(&mut test, leased(0, ID, &[]), LookupResult { start, ..found(None) }),
        "locate"
    );
    assert_eq!(test.queries[0].store_change, rewind(-1, 50, 0));
    test
}

#[test]
fn a_seek_that_the_store_has_is_done_whatever_follows() {
    let moved = || {
        let mut test = seeking();
        assert_eq!(load(&mut test, leased(50, ID, &[]), found(None)), "fetch [50], save 50");
        test
    };
    let mut lost = moved();
    lost.revoke(0, true);
    assert!(lost.end_hook(true).contains("SeekEnded(1, Ok(50))"));

    let mut reloaded = moved();
    reloaded.reload([LEASE]);
    reloaded.tell(Event::Joined);
    assert_eq!(reloaded.wait(), "250: locate");
    assert!(load(&mut reloaded, leased(52, ID, &[]), found(None)).contains("SeekEnded(1, Ok(50))"));
}

#[test]
fn a_rewind_that_the_store_ignored_is_no_seek() {
    let actions = load(&mut seeking(), leased(50, ID, &[span(52, 55)]), found(None));
    assert!(actions.contains("SeekEnded(1, Err(Replaced))"), "{actions}");
}

#[test]
fn a_seek_that_the_store_may_have_says_so() {
    let mut test = seeking();
    test.revoke(0, true);
    assert!(test.end_hook(true).contains("SeekEnded(1, Err(TimedOut))"));
}

#[test]
fn the_cap_on_slots_outlasts_later_settings() {
    let pipeline = TestPipeline::new(LIMITS);
    pipeline.cap_concurrency(3);
    assert_eq!(pipeline.usage().concurrency, 3);
    pipeline.set_concurrency(50);
    assert_eq!(pipeline.usage().concurrency, 3);
}

#[test]
fn a_batch_has_one_marker_for_each_run_of_one_lease_and_epoch() {
    let other = Lease { generation: 71, id: 8 };
    let marker = |start| {
        let (span, lease) = (span(start, start + 1), if start == 2 { other } else { LEASE });
        Marker { lease, span: Span { epoch: (start >= 6).into(), ..span }, serial: 0 }
    };
    let markers = Marker::merge([2, 7, 0, 1, 3, 5, 6].map(marker).into());
    let spans = [span(0, 2), span(3, 4), span(5, 6), Span { epoch: 1, ..span(6, 8) }, span(2, 3)];
    assert_eq!(Vec::from_iter(markers.iter().map(|marker| marker.span)), spans);
    assert_eq!(Marker::leases(&markers), [LEASE, other]);
}

#[test]
fn the_position_does_not_move_over_a_marker_from_before_a_cut() {
    let new = Span { epoch: 2, ..span(45, 50) };
    let progress = StoredProgress::new(
        Position { offset: 40, epoch: 0 },
        ID,
        vec![span(50, 61), new, span(40, 45)],
    );
    assert_eq!(
        (progress.position, progress.finished),
        (Position { offset: 50, epoch: 2 }, vec![span(50, 61)])
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn stored_progress_has_exactly_the_marked_offsets(
        saved in 0..20i64,
        markers in prop::collection::vec((0..50i64, 1..8i64, 0..2), 0..12),
    ) {
        let spans = markers.iter().map(|&(start, n, epoch)| Span { start, end: start + n, epoch });
        let spans = Vec::from_iter(spans);
        let StoredProgress { position, finished, .. } = StoredProgress::new(Position::at(saved), None, spans.clone());
        let marked = |offset: &i64| spans.iter().any(|span| (span.start..span.end).contains(offset));
        let held = (saved..position.offset).chain(finished.iter().flat_map(|s| s.start..s.end));
        prop_assert_eq!(Vec::from_iter(held), Vec::from_iter((saved..60).filter(marked)));
    }
}
