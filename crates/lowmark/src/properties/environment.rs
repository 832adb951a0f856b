//! Turns variables' names into properties' names.

use std::ffi::OsString;

use lowmark_kafka::java::JavaSettings;
use regex::Regex;

use super::refuse;
use crate::{Builder, Error};

/// What follows the prefix in the variables that Kubernetes sets for a service, and in those that
/// `kafka-run-class.sh` reads.
const FOREIGN: &str =
    r"^((.*_)?(PORT|PORT_\d+_.*|SERVICE_HOST|SERVICE_PORT_.*|OPTS)|HOME|VERSION)$";

pub(super) fn read(
    prefix: &str,
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Result<Builder, Error> {
    let prefix = format!("{}_", prefix.trim_end_matches('_'));
    let (foreign, mut all) = (Regex::new(FOREIGN).expect("it is valid"), JavaSettings::new());
    for (variable, value) in variables {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(&prefix).filter(|it| !foreign.is_match(it)) else {
            continue;
        };
        let value = value.to_str().ok_or_else(|| refuse(variable.to_string(), "expected UTF-8"))?;
        all.insert(
            name.to_lowercase().replace('_', ".").replace("..", "_"),
            value.trim().to_owned(),
        );
    }
    let spell = |name: &str| {
        format!("{prefix}{}", name.replace('_', "__").replace('.', "_").to_uppercase())
    };
    super::read(all, &spell)
}
