//! The entries of a properties file.

use std::collections::BTreeMap;

pub(super) type FileSettings = BTreeMap<String, String>;

/// Removes a setting and returns its value. An empty value counts as absent.
pub(super) fn take(settings: &mut FileSettings, name: &str) -> Option<String> {
    settings.remove(name).filter(|value| !value.is_empty())
}
