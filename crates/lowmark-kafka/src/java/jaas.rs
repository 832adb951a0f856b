//! The options of `sasl.jaas.config`.

use regex::{Captures, Regex};

use super::settings::{JavaSettings, take};

/// The options that have not been translated yet.
#[derive(Default)]
pub(super) struct Jaas(JavaSettings);

impl Jaas {
    /// Finds each `name=word`, `name="text"` or `name='text'` outside comments.
    pub(super) fn parse(entry: &str) -> Result<Self, String> {
        let option = r#"([\w.]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;"']+))"#;
        let token = format!(r"(?s:/\*.*?\*/)|//.*|{option}|[\x22']");
        let [token, escape] =
            [&token, r"\\(.)"].map(|pattern| Regex::new(pattern).expect("it is valid"));
        let option = |found: Captures<'_>| {
            let mut parts = found.iter().skip(1).flatten().map(|part| part.as_str());
            Some((parts.next()?.to_owned(), escape.replace_all(parts.next()?, "$1").into_owned()))
        };
        // The rest of such a value could pass for an option's name, and be shown in an error.
        if token.find_iter(entry).any(|found| found.len() == 1) {
            return Err(
                "sasl.jaas.config has a quote that is not closed, or a backslash before one"
                    .to_owned(),
            );
        }
        Ok(Self(token.captures_iter(entry).filter_map(option).collect()))
    }

    pub(super) fn is_blank(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| value.is_empty())
    }

    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        take(&mut self.0, name)
    }

    /// Unlike [`take`](Self::take), it accepts an empty value.
    pub(super) fn need(&mut self, name: &str) -> Result<String, String> {
        self.0.remove(name).ok_or_else(|| {
            format!(
                "sasl.jaas.config has no {name}=\"…\": if it has several lines, end each but the \
                 last with a backslash"
            )
        })
    }

    pub(super) fn flag(&mut self, name: &str) -> bool {
        self.take(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// Takes the options whose names start with one of these, and gives the rest of each name.
    pub(super) fn take_prefixed(&mut self, prefixes: &[&str]) -> Vec<(String, String)> {
        let rest =
            |name: &str| prefixes.iter().find_map(|it| Some(name.strip_prefix(it)?.to_owned()));
        let taken = self.0.extract_if(.., |name, _| rest(name).is_some());
        taken.filter_map(|(name, value)| Some((rest(&name)?, value))).collect()
    }

    /// Moves options to the properties that mean the same. A property that is set already stays,
    /// as in Java.
    pub(super) fn rename(&mut self, names: &[(&str, &str)], settings: &mut JavaSettings) {
        for (option, property) in names {
            if let Some(value) = self.take(option) {
                let value = take(settings, property).unwrap_or(value);
                settings.insert((*property).to_owned(), value);
            }
        }
    }

    /// Warns of the options that only tune Java's code, and refuses any other that is left.
    pub(super) fn finish(self, login: &str, tuning: &[&str]) -> Result<(), String> {
        for name in self.0.keys() {
            if !tuning.contains(&name.as_str()) {
                return Err(format!(
                    "sasl.jaas.config has the option {name}, which lowmark lacks for {login}"
                ));
            }
            tracing::warn!(target: "lowmark", "{name} in sasl.jaas.config has no effect");
        }
        Ok(())
    }
}
