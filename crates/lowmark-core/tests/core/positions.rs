//! Where an ownership starts, and resets.

use std::time::UNIX_EPOCH;

use lowmark_core::fetch::Next;
use lowmark_core::*;

use crate::helpers::*;

fn metadata(offset: i64, topic: u128, finished: &[Span]) -> String {
    let (topic_id, finished) = (Some(TopicId(topic)), finished.into());
    Checkpoint {
        offset,
        order: Order::Key,
        topic_id,
        finished,
        lanes: Vec::new(),
        notes: Default::default(),
    }
    .encode(4096)
    .text
}

fn within(start: i64, end: i64, found: LookupResult) -> LookupResult {
    LookupResult { log: LogState { bounds: LogBounds { start, end }, ..found.log }, ..found }
}

#[test]
fn a_chosen_start_is_committed_at_once_with_the_leaders_epoch() {
    let time = UNIX_EPOCH + ms(5);
    for (start, at_time, asked, expected) in [
        (Start::Earliest, None, None, "assign, fetch [3]"),
        (Start::Latest, None, None, "assign, fetch [100], commit 100"),
        (Start::At(time), Some(40), Some(time), "assign, fetch [40], commit 40"),
    ] {
        let mut test = TestMember::new(Settings { start, commit_interval: None, ..SETTINGS });
        let start = Some(StartFacts { readable_end: 100, at_time, ..StartFacts::default() });
        let found = LookupResult { start, leader_epoch: 6, ..within(3, 100, found(None)) };
        assert_eq!(test.assign(0, found), format!("Assign hook; {expected}"));
        assert_eq!((test.queries[0].time, test.fetches[0].from.epoch), (asked, 6));
    }
    let mut test = TestMember::new(Settings { start: Start::Latest, ..SETTINGS });
    test.tell(Event::Joined);
    test.tell(Event::Assigned(vec![name(0)]));
    assert_eq!(test.queries[0].time, Some(SETTINGS.built_at));
}

#[test]
fn only_a_partition_beyond_those_that_the_group_began_with_is_new() {
    let commit = |first_partitions| {
        let (finished, lanes, notes) =
            (vec![], vec![], Notes { first_partitions, ..Notes::default() });
        let checkpoint =
            Checkpoint { offset: 0, order: Order::Key, topic_id: None, finished, lanes, notes };
        StoredCommit { position: Position::at(0), metadata: checkpoint.encode(4096).text.into() }
    };
    let foreign = StoredCommit { metadata: Vec::new(), ..commit(0) };
    for (commits, partition, start) in [
        (vec![foreign.clone()], 4, 90),
        // Another member of a new group has just committed its starts.
        (vec![commit(5)], 4, 90),
        (vec![foreign, commit(4)], 4, 3),
        (vec![commit(0)], 0, 3),
    ] {
        let mut test = TestMember::new(Settings { start: Start::Latest, ..SETTINGS });
        let first_new = first_new_partition(&commits);
        let facts =
            StartFacts { readable_end: 90, partitions: 5, first_new, ..StartFacts::default() };
        test.assign(partition, LookupResult { start: Some(facts), ..within(3, 100, found(None)) });
        assert_eq!(test.fetches[0].from.offset, start);
    }
}

#[test]
fn a_commit_is_checked_against_the_log() {
    let spans = [span(12, 20)];
    let commit = |metadata: &str| found(Some((10, metadata)));
    let ours = || commit(&metadata(10, 1, &spans));
    let no_epoch = Span { epoch: NO_EPOCH, ..span(12, 20) };
    for (found, notice, start, keeps_spans) in [
        (ours(), "", 10, true),
        (within(10, 20, ours()), "", 10, true),
        (LookupResult { diverged_at: Some(10), ..ours() }, "", 10, true),
        (commit("hello"), "Foreign, ", 10, false),
        (commit(&metadata(9, 2, &spans)), "OtherOffset, ", 10, false),
        (within(0, 10, ours()), "", 10, false),
        (within(0, 15, commit(&metadata(10, 1, &[no_epoch]))), "BeyondEnd, ", 10, false),
        (within(11, 50, ours()), "Expired { from: 10, to: 11 }, ", 11, true),
        (within(2, 9, ours()), "Truncated { from: 10, to: 2 }, ", 2, false),
        (
            LookupResult { diverged_at: Some(6), ..ours() },
            "Truncated { from: 10, to: 6 }, ",
            6,
            false,
        ),
        (commit(&metadata(10, 2, &spans)), "Recreated { from: 10, to: 0 }, ", 0, false),
    ] {
        let mut test = TestMember::new(SETTINGS);
        assert_eq!(test.assign(0, found), format!("{notice}Assign hook; assign, fetch [{start}]"));
        let after = if start == 10 { 20_000 } else { 1000 };
        let finished = if keeps_spans { "+12..20" } else { "" };
        assert_eq!(test.wait(), format!("{after}: commit {start}{finished}"), "{notice}");
    }
}

#[test]
fn a_checkpoint_counts_as_far_as_a_truncated_log_goes() {
    let mut test = TestMember::new(SETTINGS);
    let found = within(0, 15, found(Some((10, &metadata(10, 1, &[span(12, 20)])))));
    assert_eq!(test.assign(0, found), "Assign hook; assign, fetch [10]");
    assert_eq!(test.wait(), "20000: commit 10+12..15");
}

#[test]
fn a_commit_without_a_topic_id_keeps_no_epoch_from_the_future() {
    let mut found = found(Some((10, "")));
    found.commit.as_mut().unwrap().position.epoch = 5;
    let mut test = TestMember::new(SETTINGS);
    test.assign(0, found);
    assert_eq!(test.fetches[0].from, Position { offset: 10, epoch: 0 });
}

#[test]
fn the_policy_can_stop_the_member() {
    let settings = Settings { out_of_range: OutOfRange::Stop, ..SETTINGS };
    let mut test = TestMember::new(settings);
    test.tell(Event::Assigned(vec![name(0)]));
    let actions = test.find(Some(within(5, 9, found(Some((3, ""))))));
    assert_eq!(actions, "fail Expired { from: 3, to: 5 }, CancelHook, close within 15000");

    let (mut test, _) = TestMember::running(settings, 2);
    test.read(Vec::new(), Next::OutOfRange);
    test.wait();
    assert_eq!(test.find(Some(within(5, 9, found(None)))), "fail Expired { from: 2, to: 5 }");
}

#[test]
fn a_running_ownership_keeps_what_the_log_still_has() {
    let cut = |offset| LookupResult { diverged_at: Some(offset), ..found(None) };
    for (found, actions, commit) in [
        (found(None), "fetch [8]", "1+2..4+5..8"),
        (within(20, 99, found(None)), "Expired { from: 8, to: 20 }, fetch [20]", "1+2..4+5..20"),
        (cut(6), "Truncated { from: 8, to: 6 }, Interrupt; fetch [1]", "1+2..4+5..6"),
        (cut(5), "Truncated { from: 8, to: 5 }, Interrupt; fetch [1]", "1+2..4"),
        (cut(0), "Truncated { from: 8, to: 0 }, Interrupt; fetch [0]", "0"),
    ] {
        let (mut test, started) = TestMember::running(SETTINGS, 8);
        [0, 2, 3, 5, 6, 7].into_iter().for_each(|index| _ = test.finish(&started[index]));
        test.read(Vec::new(), Next::OutOfRange);
        assert_eq!(test.wait(), "250: locate");
        let is_cut = found.diverged_at.is_some();
        let mut taken = test.find(Some(found));
        if is_cut {
            test.finish(&started[1]);
            assert_eq!(test.finish(&started[4]), "Revoke { lost: true } hook");
            assert_eq!(test.end_hook(true), "Assign hook");
            taken = format!("{taken}; {}", test.end_hook(true));
        }
        assert_eq!(taken, actions);
        assert_eq!(test.wait(), format!("750: commit {commit}"));
    }
}

#[test]
fn a_failed_lookup_is_repeated_and_holds_up_no_assignment() {
    let mut test = TestMember::new(SETTINGS);
    test.tell(Event::Assigned(vec![name(0)]));
    assert_eq!([test.find(None), test.end_hook(true)], ["Assign hook", "assign"]);
    assert_eq!(test.wait(), "250: locate");
    assert_eq!(test.find(Some(found(Some((4, ""))))), "fetch [4]");
    assert_eq!(test.find(Some(found(Some((9, ""))))), "");
}

#[test]
fn a_logs_description_gives_lag_and_lead_and_notices_a_new_topic() {
    let mut test = TestMember::new(SETTINGS);
    test.assign(0, found(Some((30, ""))));
    test.run(30..40);
    let mut describe = |start, end, id: Option<u128>| {
        let log = LogState {
            bounds: LogBounds { start, end },
            topic_id: id.map(TopicId),
            compaction: None,
        };
        test.tell(Event::LogsDescribed(vec![(name(0), log)]));
        let view = test.member.assignment().views().remove(0);
        (view.lag, view.lead, test.member.timeout().map(|at| at - test.now))
    };
    assert_eq!(describe(10, 100, Some(1)), (Some(70), Some(20), Some(ms(1000))));
    assert_eq!(describe(0, 40, None), (Some(10), Some(30), Some(ms(1000))));
    assert_eq!(describe(33, 35, None), (Some(10), Some(0), Some(ms(1000))));
    assert_eq!(describe(0, 40, Some(2)), (Some(10), Some(30), Some(ms(250))));
}

#[test]
fn the_answer_for_an_earlier_assignment_is_ignored() {
    let mut test = TestMember::new(SETTINGS);
    test.tell(Event::Assigned(vec![name(0)]));
    let stale = test.queries[0].clone();
    test.wait();
    test.end_hook(true);
    test.revoke(0, false);
    test.end_hook(true);
    test.tell(Event::Assigned(vec![name(0)]));
    assert_eq!(test.tell(Event::Located(vec![(stale, Some(found(None)))])), "");
}

#[test]
fn a_partition_is_not_read_while_its_position_is_verified() {
    let (mut test, _) = TestMember::running(SETTINGS, 5);
    let owner = test.fetches[0].owner;
    test.read(vec![slab(0, 1, None, 3..8)], Next::More);
    assert_eq!((test.member.room(owner, test.now), test.pipeline.take_wakeup()), (None, true));
    assert_eq!([test.wait(), test.find(Some(found(None)))], ["250: locate", "fetch [5]"]);
    assert!(test.member.room(owner, test.now).is_some());
}

#[test]
fn a_verified_partition_does_not_wait_for_another_ones_assignment() {
    let (mut test, _) = TestMember::running(SETTINGS, 5);
    test.read(Vec::new(), Next::OutOfRange);
    test.wait();
    let verification = (test.queries[0].clone(), Some(found(None)));
    test.tell(Event::Assigned(vec![name(1)]));
    assert_eq!(test.tell(Event::Located(vec![verification])), "fetch [5]");
    assert_eq!(test.find(Some(found(None))), "Assign hook");
    assert_eq!(test.end_hook(true), "assign, fetch [0]");
}

#[test]
fn the_number_of_first_partitions_goes_on_to_the_next_ownership() {
    let notes = Notes { first_partitions: 4, ..Notes::default() };
    let checkpoint = Checkpoint::decode(metadata(5, 1, &[]).as_bytes()).unwrap();
    let text = Checkpoint { notes, ..checkpoint }.encode(4096).text;
    let mut test = TestMember::new(Settings { start: Start::Latest, ..SETTINGS });
    test.assign(0, found(Some((5, &text))));
    test.member.handle(Event::CommitRequested(1), test.now);
    let Some(Action::Commit { commits, .. }) = test.member.poll() else { panic!("no commit") };
    assert_eq!(commits[0].checkpoint.notes, notes);
}

#[test]
fn a_running_member_that_finds_the_mirror_starts_from_its_commit() {
    let (mut test, _) = TestMember::running(MANUAL, 0);
    test.member.adopt_mirrors(vec![TopicId(1)]);
    test.read(Vec::new(), Next::OutOfRange);
    assert_eq!(test.wait(), "250: locate");
    let mut mirror = found(Some((5, &metadata(5, 1, &[]))));
    mirror.log.topic_id = Some(TopicId(2));
    assert_eq!(test.find(Some(mirror.clone())), "Interrupt, locate");
    assert_eq!(test.find(Some(mirror)), "fetch [5], commit 5");
}

#[test]
fn a_topic_without_a_commit_is_new_if_the_subscription_is_the_same() {
    let set = |subscription, topics| TopicSet { subscription, topics };
    for (committed, is_new) in [
        (Some(set(1, 7)), [false, false]),
        (Some(set(1, 8)), [true, true]),
        (Some(set(1, 0)), [true, true]),
        (Some(set(2, 8)), [false, false]),
        (None, [true, false]),
    ] {
        let mut checkpoint = Checkpoint::decode(metadata(0, 1, &[]).as_bytes()).unwrap();
        checkpoint.notes.first_topics = committed;
        let commit = found(Some((0, &checkpoint.encode(4096).text))).commit;
        let matched_and_named = [false, true].map(|it| set(1, 7).has_new_topic(it, &commit));
        assert_eq!(matched_and_named, is_new, "{committed:?}");
    }
}

#[test]
fn a_wait_that_is_dropped_asks_nothing_more() {
    let (mut test, _) = TestMember::running(Settings { commit_interval: None, ..SETTINGS }, 1);
    for request in 0..3 {
        assert_eq!(test.tell(Event::CatchUpRequested(request)), "FindEnds(None)");
        let end = LogEnd { position: Position::at(1), topic_id: None };
        let ends = EndOffsets { goals: [(name(0), end)].into(), stops: [(name(0), 1)].into() };
        test.tell(Event::CatchUpDropped(request));
        assert_eq!(test.tell(Event::EndsFound(Some(ends))), "");
    }
    assert_eq!(test.wait(), "20000: commit 0");
}

#[test]
fn a_watermark_from_an_earlier_leader_is_checked_before_it_reaches_a_goal() {
    for (diverged_at, follows) in [(None, "CaughtUp(1)"), (Some(5), "Truncated")] {
        let mut test = TestMember::new(MANUAL);
        test.assign(0, found(Some((10, ""))));
        test.tell(Event::CatchUpRequested(1));
        let end = LogEnd { position: Position { offset: 10, epoch: 1 }, topic_id: None };
        let ends = EndOffsets { goals: [(name(0), end)].into(), stops: [(name(0), 10)].into() };
        let actions = test.tell(Event::EndsFound(Some(ends)));
        assert!(actions.ends_with("locate") && !actions.contains("CaughtUp"), "{actions}");
        let found = LookupResult { leader_epoch: 1, diverged_at, ..found(None) };
        let actions = test.find(Some(found)) + &test.wait();
        assert!(actions.contains(follows), "{actions}");
        assert_eq!(actions.contains("CaughtUp"), diverged_at.is_none(), "{actions}");
    }
}

#[test]
fn the_ends_are_looked_up_as_soon_as_the_cluster_has_answered() {
    let mut test = TestMember::new(MANUAL);
    assert_eq!(test.tell(Event::CatchUpRequested(1)), "FindEnds(None)");
    assert_eq!(test.tell(Event::EndsFound(None)), "");
    assert_eq!(test.tell(Event::ClusterAnswered), "FindEnds(None)");
}

#[test]
fn a_cut_that_a_seek_has_overtaken_spares_later_checkpoints() {
    let mut test = TestMember::new(SETTINGS);
    test.member.use_outputs(OutputMode::ExactlyOnce, Some(ms(1000)), ms(0));
    test.assign(0, found(Some((10, ""))));
    let started = test.run(10..11);
    test.read(Vec::new(), Next::OutOfRange);
    assert_eq!(test.wait(), "250: locate");
    test.tell(Event::Seek(vec![(1, name(0))], SeekTo::Earliest));
    test.find(Some(LookupResult { diverged_at: Some(5), ..found(None) }));
    test.finish(&started[0]);
    test.end_hook(true);
    assert!(test.queries[0].is_seek);
    test.find(Some(LookupResult { start: Some(StartFacts::default()), ..found(None) }));
    test.end_hook(true);

    let result = Err(CommitError::InDoubt("no answer".into()));
    let actions = test.tell(Event::Written(Written { deliveries: Vec::new(), result }));
    assert!(actions.ends_with("locate"), "{actions}");
    assert!(
        test.find(Some(found(Some((0, &metadata(0, 1, &[span(1, 9)])))))).contains("fetch [0]")
    );
    assert_eq!(offsets(&test.run(0..10)), [0, 9]);
}
