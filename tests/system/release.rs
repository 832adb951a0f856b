//! What the releases promised to programs: their API, Cargo features and metrics. Additions
//! pass. The command's flags and output are checked in `crates/lowmark-cli/tests`.

use std::collections::BTreeSet;
use std::process::Command;

use lowmark::Output;
use lowmark_lag::Verdict;
use lowmark_testkit::{Scenario, describe_series, missing_lines, on_embedded, until_eq};
use serde_json::Value;

use crate::helpers::*;
use crate::outputs::{finish, forward, prepare, run};

/// These programs stop compiling when the API breaks. They never change, so new lints and
/// deprecations must not apply to them.
#[rustfmt::skip]
#[allow(unused, deprecated, clippy::all, reason = "the programs are frozen, and never run")]
#[path = "fixtures/release-0.1.0"]
mod programs_0_1 {
    mod lowmark;
    mod lowmark_lag;
    mod lowmark_sql;
}

#[rustfmt::skip]
#[allow(unused, deprecated, clippy::all, reason = "the programs are frozen, and never run")]
#[path = "fixtures/release-0.2.0"]
mod programs_0_2 {
    mod lowmark;
    mod others;
}

/// The lines of the file with this name in every release's folder.
macro_rules! released {
    ($name:literal) => {
        concat!(
            include_str!(concat!("fixtures/release-0.1.0/", $name)),
            include_str!(concat!("fixtures/release-0.2.0/", $name)),
        )
    };
}

on_embedded!(
    the_metrics_keep_their_names_types_and_labels,
    the_metrics_of_outputs_keep_their_names_types_and_labels,
);

fn the_metrics_keep_their_names_types_and_labels(s: &Scenario) {
    let prometheus = prometheus();
    s.create(1);
    s.fill(0, 3);
    let member = s.member().run(succeed);
    let released = released!("metrics.txt");
    until_eq(|| missing_lines(released, &describe_series(&prometheus.render(), &s.group)), [""; 0]);
    s.until_commit(0, 3);
    member.stop();
}

fn the_metrics_of_outputs_keep_their_names_types_and_labels(s: &Scenario) {
    let prometheus = prometheus();
    prepare(s, 1, 3);
    let member = run(s.member(), Output::at_least_once(), forward);
    let released = include_str!("fixtures/release-0.2.0/output-metrics.txt");
    until_eq(|| missing_lines(released, &describe_series(&prometheus.render(), &s.group)), [""; 0]);
    finish(s, [member], (1, 3));
}

/// The types of sqlx and axum and the recorder of `metrics` are part of the API, and so their versions are.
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
    assert_eq!(missing_lines(released!("cargo.txt"), &current), [""; 0]);
}

/// The names are in the JSON and in a label, and the order says which verdict is the worst.
#[test]
fn the_verdicts_keep_their_names_and_their_order() {
    use Verdict::*;
    let verdicts =
        [Ok, Unknown, FallingBehind, Held, Stalled, Stopped, Rewound, AboutToLoseData, LostData];
    assert!(verdicts.is_sorted());
    assert_eq!(
        verdicts.map(Verdict::name).join(" "),
        "ok unknown falling_behind held stalled stopped rewound about_to_lose_data lost_data"
    );
}
