//! What the releases promised to programs: the manual's code, Cargo features and metrics. Additions
//! pass. The command's flags and output are checked in `crates/lowmark-cli/tests`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use lowmark::Output;
use lowmark_lag::Verdict;
use lowmark_testkit::{Scenario, describe_series, missing_lines, on_embedded, until_eq};
use serde_json::Value;

use crate::helpers::*;
use crate::outputs::{finish, forward, prepare, run};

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

/// rustdoc compiles the pages that `worker/manual.rs` names, and passes over a block with `ignore`.
#[test]
fn every_rust_block_of_the_manual_is_a_doctest() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut pages = vec!["README.md".to_owned()];
    for entry in fs::read_dir(root.join("docs")).unwrap() {
        pages.push(format!("docs/{}", entry.unwrap().file_name().display()));
    }
    let doctests = include_str!("../worker/manual.rs");
    for page in pages.iter().filter(|page| page.ends_with(".md")) {
        let text = fs::read_to_string(root.join(page)).unwrap();
        for fence in text.lines().map(str::trim).filter(|line| line.starts_with("```rust")) {
            assert!(["```rust", "```rust,no_run"].contains(&fence), "{page} has {fence}");
            assert!(doctests.contains(&format!("../../{page}")), "add {page} to worker/manual.rs");
        }
    }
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
