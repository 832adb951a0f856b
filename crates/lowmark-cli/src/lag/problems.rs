//! The parts of a report that could not be looked up.

use lowmark_lag::Report;

/// Returns a message for each broker, group and partition that could not be looked up.
pub(crate) fn problems(report: &Report) -> Vec<String> {
    let mut problems = report.problems.clone();
    problems.extend(
        report.missing_groups.iter().map(|name| format!("Consumer group '{name}' does not exist.")),
    );
    for group in &report.groups {
        let of_partitions = group
            .partitions
            .iter()
            .filter_map(|p| Some(format!("{}: {}", p.partition, p.problem.as_ref()?)));
        let all = group.problem.iter().cloned().chain(of_partitions);
        problems.extend(all.map(|problem| format!("group '{}': {problem}", group.name)));
    }
    problems
}
