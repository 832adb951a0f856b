//! Help, and what is refused without a cluster.

use std::process::Command;

use lowmark_testkit::free_port;

use crate::helpers::*;

fn plain(arguments: &[&str]) -> CommandOutput {
    Command::new(env!("CARGO_BIN_EXE_lowmark")).args(arguments).output().unwrap().into()
}

fn x() -> String {
    format!("127.0.0.1:{}", free_port().unwrap())
}

#[test]
fn every_command_has_examples_and_completions() {
    let completions = plain(&["completions", "bash"]).expect(0, "").out;
    for name in [
        "groups",
        "lag",
        "top",
        "exporter",
        "show",
        "skip",
        "dead-letters",
        "ctl",
        "store",
        "relay",
        "demo",
        "completions",
    ] {
        let help = plain(&["help", name]).expect(0, "").out;
        assert!(
            help.contains("Examples:") && completions.contains(&format!("lowmark,{name})")),
            "{help}"
        );
    }
}

/// The timeout is an hour, so the refused connection is what ends the wait.
#[test]
fn an_unreachable_broker_is_named_without_waiting_for_the_timeout() {
    let address = x();
    for line in ["lag", "groups --list"] {
        let output =
            lowmark(&address, &format!("{line} --timeout 3600000")).expect(1, "Connection refused");
        assert!(output.err.contains(&address) && output.out.is_empty(), "{output:?}");
    }
}

#[test]
fn wrong_arguments_are_explained() {
    for (line, code, error_text) in [
        ("groups", 2, "--list"),
        ("groups --describe", 2, "--all-groups"),
        ("groups --describe --group g --members --state", 2, "cannot be used with"),
        ("groups --describe --group g --to-earliest", 2, "cannot be used with"),
        ("groups --reset-offsets --group g --all-topics", 2, "--to-earliest"),
        (
            "groups --reset-offsets --group g --all-topics --to-latest --to-offset 1",
            2,
            "cannot be used with",
        ),
        (
            "groups --reset-offsets --group g --all-topics --to-latest --dry-run --execute",
            2,
            "cannot be used with",
        ),
        (
            "groups --reset-offsets --group g --all-topics --to-datetime yesterday",
            2,
            "2026-01-31T08:00",
        ),
        ("groups --reset-offsets --group g --all-topics --by-duration P1M", 2, "in days or less"),
        ("groups --reset-offsets --group g --to-latest", 1, "One of the reset scopes"),
        ("groups --reset-offsets --group g --from-file /nowhere.csv", 1, "nowhere.csv"),
        ("groups --list --all-groups", 1, "Connection refused"),
        ("groups --describe --group g --all-topics", 1, "Connection refused"),
        ("groups --list --execute", 2, "cannot be used with"),
        ("groups --list --state Sleepy", 1, "Valid states are"),
        ("lag --command-config /nowhere.properties", 1, "nowhere.properties"),
        ("lag --group-filter (", 2, "unclosed group"),
        ("lag --timeout 0", 2, "is not in 1..="),
        ("lag -X sasl.password:hunter2=", 1, "NAME=VALUE"),
        ("groups --reset-offsets --group g --topic t --from-file f", 2, "cannot be used with"),
        ("lag -X sasl.pasword=hunter2", 1, "sasl.pasword"),
        ("exporter --interval 0s", 2, "at least 10ms"),
        ("top", 1, "needs a terminal"),
    ] {
        let output = lowmark(&x(), line).expect(code, error_text);
        assert!(!output.err.contains("hunter2"), "{output:?}");
    }
}
