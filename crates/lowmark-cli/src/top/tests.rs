use lowmark_lag::{GroupLag, Offsets, PartitionLag, Report, TopicPartition, Verdict};
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::style::Color;

use super::state::TopState;
use super::view::draw;

/// Groups with two partitions, of which the second has the lag and the verdict.
fn report(groups: &[(&str, i64, Verdict)]) -> Result<Report, String> {
    let mut report = Report::default();
    for &(name, lag, verdict) in groups {
        let mut group = GroupLag::default();
        group.name = name.to_owned();
        for (number, lag, verdict) in [(0, 0, Verdict::Ok), (1, lag, verdict)] {
            let mut offsets = Offsets::default();
            (offsets.committed, offsets.log_start, offsets.log_end) =
                (Some(40), Some(0), Some(40 + lag));
            let mut row = PartitionLag::new(TopicPartition::new("orders", number), offsets);
            (row.trend.verdict, row.trend.reason) = (verdict, format!("why {name}"));
            row.unfinished = Some(lag.min(1) as u64);
            group.partitions.push(row);
        }
        report.groups.push(group);
    }
    Ok(report)
}

fn buffer(state: &mut TopState, width: u16, height: u16) -> Buffer {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| draw(frame, state)).unwrap().buffer.clone()
}

/// The screen's lines, each with single spaces.
fn screen(state: &mut TopState, width: u16) -> Vec<String> {
    let buffer = buffer(state, width, 8);
    let lines = buffer
        .content
        .chunks(width.into())
        .map(|line| String::from_iter(line.iter().map(|cell| cell.symbol())));
    lines.map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

fn sample_state(has_colour: bool) -> TopState {
    let mut state = TopState::new("kafka:9092", has_colour);
    for lag in [0, 100, 700] {
        state.update(report(&[
            ("audit", 5000, Verdict::Ok),
            ("billing-of-the-north", lag, Verdict::Stalled),
        ]));
    }
    state
}

#[test]
fn the_worst_group_is_first_and_a_narrow_screen_keeps_what_matters() {
    let wide = screen(&mut sample_state(true), 120);
    assert_eq!(wide[1], "GROUP VERDICT LAG HISTORY TIME-LAG UNFINISHED LEAD REASON");
    assert_eq!(
        wide[2],
        "billing-of-the-north stalled 700 ▁▂█ - 1 40 orders[1]: why billing-of-the-north"
    );
    assert_eq!(
        screen(&mut sample_state(true), 40)[1..4],
        ["GROUP VERDICT LAG HISTORY", "billin…-north stalled 700 ▁▂█", "audit ok 5,000 ███"]
    );
}

#[test]
fn the_selection_follows_its_group_and_opens_its_partitions() {
    let mut state = sample_state(true);
    assert!(state.press(KeyCode::Down.into()).is_continue());
    state.update(report(&[
        ("audit", 9, Verdict::LostData),
        ("billing-of-the-north", 1, Verdict::Ok),
    ]));
    assert!(state.press(KeyCode::Enter.into()).is_continue());
    let lines = screen(&mut state, 50);
    assert_eq!(
        lines[..3],
        [
            "audit Unknown members: 0",
            "TOPIC PART VERDICT LAG HISTORY HELD-BY",
            "orders 1 lost data 9 ███▂ 40"
        ]
    );
    state.update(report(&[]));
    assert_eq!(screen(&mut state, 50)[5], "No group was found.");
    assert!(state.press(KeyCode::Char('q').into()).is_break());
}

#[test]
fn a_failed_poll_marks_the_old_figures() {
    let mut state = sample_state(true);
    state.update(Err("no answer\x1b[2J".to_owned()));
    let lines = screen(&mut state, 80);
    assert!(lines[0].starts_with("STALE for") && lines[2].contains("700"), "{lines:?}");
    assert_eq!(lines[5], "no answer\\u{1b}[2J");
}

#[test]
fn any_size_draws_and_colour_can_be_off() {
    let coloured = |buffer: Buffer| buffer.content.iter().any(|cell| cell.fg != Color::Reset);
    assert!(coloured(buffer(&mut sample_state(true), 80, 8)));
    for (width, height) in [(0, 0), (1, 1), (3, 20), (80, 8), (500, 2)] {
        assert!(!coloured(buffer(&mut sample_state(false), width, height)));
    }
}

#[test]
fn enter_opens_the_record_that_holds_the_selected_partition() {
    let mut state = TopState::new("brokers", false);
    state.update(report(&[("billing", 7, Verdict::Stalled)]));
    (0..2).for_each(|_| _ = state.press(KeyCode::Enter.into()));
    assert_eq!(screen(&mut state, 80)[0], "Reading…");
    let record = state.record.as_mut().unwrap();
    assert_eq!(record.place, (TopicPartition::new("orders", 1), 40));
    record.text = Some("first\nsecond\n".to_owned());
    (0..3).for_each(|_| _ = state.press(KeyCode::Down.into()));
    assert_eq!(screen(&mut state, 80)[0], "second");
    let _ = state.press(KeyCode::Esc.into());
    assert!(state.record.is_none() && screen(&mut state, 80)[0].starts_with("billing"));
}
