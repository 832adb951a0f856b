//! The settings that are being translated.

use std::collections::BTreeMap;

/// Names and their values.
pub type JavaSettings = BTreeMap<String, String>;

/// Removes a setting and returns its value. An empty value counts as absent.
pub(super) fn take(settings: &mut JavaSettings, name: &str) -> Option<String> {
    settings.remove(name).filter(|value| !value.is_empty())
}
