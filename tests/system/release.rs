//! What release 0.1.0 promised to programs: its API, its Cargo features and its metrics. Additions
//! pass. The command's flags and output are checked in `crates/lowmark-cli/tests`.

use std::collections::BTreeSet;
use std::process::Command;

use lowmark_lag::Verdict;
use lowmark_testkit::{Scenario, describe_series, missing_lines, on_embedded, until_eq};
use serde_json::Value;

use crate::helpers::*;

/// These programs stop compiling when the API breaks. They never change, so new lints and
/// deprecations must not apply to them.
#[rustfmt::skip]
#[allow(unused, deprecated, clippy::all, reason = "the programs are frozen, and never run")]
#[path = "fixtures/release-0.1.0"]
mod programs {
    mod lowmark;
    mod lowmark_lag;
    mod lowmark_sql;
}

on_embedded!(the_metrics_keep_their_names_types_and_labels);

fn the_metrics_keep_their_names_types_and_labels(s: &Scenario) {
    let prometheus = prometheus();
    s.create(1);
    s.fill(0, 3);
    let member = s.member().run(succeed);
    let released = include_str!("fixtures/release-0.1.0/metrics.txt");
    until_eq(|| missing_lines(released, &describe_series(&prometheus.render(), &s.group)), [""; 0]);
    s.until_commit(0, 3);
    member.stop();
}

/// The types of sqlx and the recorder of `metrics` are part of the API, and so their versions are.
#[test]
fn the_features_and_the_public_dependencies_remain() {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.args(["metadata", "--no-deps", "--format-version=1"]).output().unwrap();
    let workspace: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut current = BTreeSet::new();
    for package in workspace["packages"].as_array().unwrap() {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let name = text(&package["name"]);
        let features = package["features"].as_object().unwrap().keys();
        current.extend(features.map(|feature| format!("{name} feature {feature}")));
        for dependency in package["dependencies"].as_array().unwrap() {
            // A higher patch version is compatible.
            let version =
                Vec::from_iter(text(&dependency["req"]).split('.').take(2).map(String::from));
            current.insert(format!(
                "{name} dependency {} {}",
                text(&dependency["name"]),
                version.join(".")
            ));
        }
    }
    assert_eq!(missing_lines(include_str!("fixtures/release-0.1.0/cargo.txt"), &current), [""; 0]);
}

/// The names are in the JSON and in a label, and the order says which verdict is the worst.
#[test]
fn the_verdicts_keep_their_names_and_their_order() {
    use Verdict::*;
    let verdicts =
        [Ok, Unknown, FallingBehind, Stalled, Stopped, Rewound, AboutToLoseData, LostData];
    assert!(verdicts.is_sorted());
    assert_eq!(
        verdicts.map(Verdict::name).join(" "),
        "ok unknown falling_behind stalled stopped rewound about_to_lose_data lost_data"
    );
}
