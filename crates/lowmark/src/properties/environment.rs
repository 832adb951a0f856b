//! Turns variables' names into properties' names.

use std::ffi::OsString;

use lowmark_kafka::Properties;
use lowmark_kafka::java::JavaSettings;
use regex::Regex;

use super::{client, refuse};
use crate::{Builder, Error};

/// What follows the prefix in the variables that Kubernetes sets for a service, and in those that
/// `kafka-run-class.sh` reads.
const IGNORED: &str =
    r"^((.*_)?(PORT|PORT_\d+_.*|SERVICE_HOST|SERVICE_PORT_.*|OPTS)|HOME|VERSION)$";

pub(super) fn read(
    prefix: &str,
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Result<Builder, Error> {
    let prefix = format!("{}_", prefix.trim_end_matches('_'));
    let (ignored, mut all) = (Regex::new(IGNORED).expect("it is valid"), JavaSettings::new());
    for (variable, value) in variables {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(&prefix).filter(|it| !ignored.is_match(it)) else {
            continue;
        };
        let name = name.to_lowercase().replace('_', ".").replace("..", "_");
        // Java's names for a login are not librdkafka's, and are translated later.
        let is_setting = || {
            name.starts_with("lowmark.")
                || Properties::is_for_connecting(&name)
                || client::is_known(&name)
        };
        if value.to_str().is_none() && is_setting() {
            return Err(refuse(variable.to_string(), "expected UTF-8"));
        }
        all.insert(name, value.to_string_lossy().trim().to_owned());
    }
    let spell = |name: &str| {
        format!("{prefix}{}", name.replace('_', "__").replace('.', "_").to_uppercase())
    };
    super::read(all, &spell, is_foreign)
}

/// `debug` is librdkafka's, but `KAFKA_DEBUG` is also a switch of `kafka-run-class.sh` and of many
/// services. Only its value tells which is meant.
fn is_foreign(name: &str, value: &str) -> bool {
    !client::is_known(name) || name == "debug" && Properties::check(name, value).is_err()
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    fn read_with(name: &str, value: &[u8]) -> Result<Builder, Error> {
        let needed =
            ["KAFKA_BOOTSTRAP_SERVERS", "KAFKA_GROUP_ID"].map(|it| (it.into(), "x".into()));
        read("KAFKA", needed.into_iter().chain([(name.into(), OsString::from_vec(value.into()))]))
    }

    #[test]
    fn debug_counts_only_with_librdkafkas_values() {
        for (value, kept) in [("1", None), ("true", None), ("cgrp,fetch", Some("cgrp,fetch"))] {
            let builder = read_with("KAFKA_DEBUG", value.as_bytes()).unwrap();
            assert_eq!(builder.settings.properties.get("debug"), kept);
        }
    }

    #[test]
    fn a_settings_wrong_value_is_an_error() {
        for name in [
            "AUTO_OFFSET_RESET",
            "AUTO_COMMIT_INTERVAL_MS",
            "AUTO_COMMIT_ENABLE",
            "FETCH_MAX_WAIT_MS",
            "SECURITY_PROTOCOL",
            "LOWMARK_ORDRE",
        ] {
            let error = read_with(&format!("KAFKA_{name}"), b"wrong").unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }

    #[test]
    fn only_a_setting_must_be_utf_8() {
        drop(read_with("KAFKA_TOPIC", b"\xff").unwrap());
        for name in ["KAFKA_CLIENT_ID", "KAFKA_SASL_JAAS_CONFIG", "KAFKA_LOWMARK_TOPICS"] {
            assert_eq!(
                read_with(name, b"\xff").unwrap_err().to_string(),
                format!("{name}: expected UTF-8")
            );
        }
    }
}
