//! `lowmark show`.

use lowmark_testkit::{Input, Scenario, on_kafka};
use serde_json::{Value, json};

use crate::helpers::*;

on_kafka!(any_record_is_safe_in_a_terminal, it_shows_what_holds_a_group_and_changes_nothing);

fn any_record_is_safe_in_a_terminal(s: &Scenario) {
    s.create(1);
    let escapes = "\x1b[2J\u{9b}31m\u{202e}\r\nkey     forged\x07";
    let headers = vec![(escapes.to_owned(), Some(escapes.into())), ("empty".to_owned(), None)];
    let inputs = [
        Input { headers, ..Input::to(0).key(escapes).payload(escapes) },
        Input::to(0).payload([0xff, 0x1b, 0]),
        Input::to(0).payload(vec![b'x'; 900_000]),
        Input::to(0).payload("{\"z\":[1.50,\"\u{9b}\"],\"a\":{}}"),
        Input::to(0).payload("[".repeat(8000) + &"]".repeat(8000)),
        Input { payload: None, ..Input::to(0) },
    ];
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
    s.admin.write(&s.topic, [Input::to(0)], &[], Some(false)).unwrap();
    let show = |flags: &str| lowmark(&s.brokers, &format!("show --topic {} {flags}", s.topic));

    let text = show("--partition 0 --offset 0 --count 9").expect(0, "").out;
    let lines = show("--partition 0 --offset 0 --count 9 --format json").expect(0, "").out;
    for out in [&text, &lines] {
        assert!(!out.chars().any(|c| c != '\n' && c.is_control() || c == '\u{202e}'), "{out:?}");
    }
    assert!(text.len() < 40_000 && text.lines().filter(|it| it.starts_with("key ")).count() == 6);
    for part in [
        r"\xff\x1b\x00",
        "(900000 bytes in all)",
        "value   {\n          \"z\": [\n            1.50,",
        "value   (null)",
    ] {
        assert!(text.contains(part), "{part}: {}", text.replace("xx", ""));
    }
    let records =
        Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!((records.len(), &records[0]["key"]), (6, &json!(escapes)));
    assert_eq!(records[1]["value"], json!({ "base64": "/xsA" }));
    assert_eq!(records[2]["value"].as_str().unwrap().len(), 900_000);

    show("--partition 0 --offset 99").expect(1, "has no offset 99");
    show("--partition 1 --offset 0").expect(1, "[1]");
    lowmark_testkit::until(|| show("--partition 0 --offset 6").err.contains("aborted"));
}

fn it_shows_what_holds_a_group_and_changes_nothing(s: &Scenario) {
    let member = stuck_member(s);
    let groups = || {
        lowmark(&s.brokers, &format!("groups --describe --group {} --members --verbose", s.group))
            .out
    };
    let before = groups();
    let out = lowmark(&s.brokers, &format!("show --group {}", s.group)).expect(0, "").out;
    assert!(out.starts_with(&format!("{}[0] offset 3\n", s.topic)), "{out}");
    assert_eq!((groups(), s.calls(0).len()), (before, 20));
    member.stop();
    s.until_checkpoint(0, 3, 4..20);
    lowmark(&s.brokers, "show --group nobody").expect(1, "has no commits");
    let all = lowmark(&s.brokers, "groups --list").expect(0, "").out;
    assert!(!all.lines().any(|group| ["nobody", "lowmark-lag"].contains(&group)), "{all}");
}
