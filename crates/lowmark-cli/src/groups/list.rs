//! `--list`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use lowmark_lag::Cluster;

use super::errors::ErrorReporter;
use crate::text::{printable, table, width};

const TYPES: &[&str] = &["Classic", "Consumer"];
const STATES: &[&str] = &[
    "PreparingRebalance",
    "CompletingRebalance",
    "Stable",
    "Dead",
    "Empty",
    "Assigning",
    "Reconciling",
];

/// The value of `--type` or `--state`. `None` hides the column. An empty list shows the column, and
/// filters out no group.
type ColumnFilter = Option<Vec<String>>;

pub(super) async fn run(
    cluster: &Cluster,
    types: ColumnFilter,
    states: ColumnFilter,
    errors: &mut ErrorReporter,
) -> Result<()> {
    check("types", &types, TYPES)?;
    check("states", &states, STATES)?;
    let (groups, unlisted) = cluster.ask(|admin| admin.list_groups()).await?;
    errors.add_unlisted(&unlisted);
    let mut rows = Vec::new();
    for group in groups {
        let cells = [(format!("{:?}", group.protocol), &types), (group.state.to_string(), &states)];
        let shown = Vec::from_iter(
            cells.into_iter().filter_map(|(cell, wanted)| Some((cell, wanted.as_ref()?))),
        );
        if shown
            .iter()
            .all(|(cell, wanted)| wanted.is_empty() || wanted.iter().any(|name| same(name, cell)))
        {
            rows.push(Vec::from_iter(
                [group.name].into_iter().chain(shown.into_iter().map(|(cell, _)| cell)),
            ));
        }
    }
    let text = if types.is_none() && states.is_none() {
        rows.iter().map(|row| printable(&row[0]) + "\n").collect()
    } else {
        let longest = rows.iter().map(|row| width(&row[0])).fold(15, usize::max);
        let columns = [
            Some(("GROUP", longest + 10)),
            types.map(|_| ("TYPE", 20)),
            states.map(|_| ("STATE", 20)),
        ];
        table(&Vec::from_iter(columns.into_iter().flatten()), rows, " ")
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn check(what: &str, wanted: &ColumnFilter, valid: &[&str]) -> Result<()> {
    for name in wanted.iter().flatten() {
        let is_valid = valid.iter().any(|valid| same(name, valid));
        ensure!(is_valid, "Invalid value '{name}'. Valid {what} are: {}", valid.join(", "));
    }
    Ok(())
}

fn same(given: &str, name: &str) -> bool {
    given.trim().eq_ignore_ascii_case(name)
}
