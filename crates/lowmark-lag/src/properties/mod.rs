//! Reads a client's properties file, and translates its connection settings into librdkafka's.
//!
//! A value may be a secret, so no error message repeats such a value, or a line that is not a known
//! setting.

#[cfg(test)]
mod tests;

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use java_properties::PropertiesIter;
use lowmark_kafka::Properties;
use lowmark_kafka::java::{JavaSettings, client_entry, translate_sasl, translate_tls};

const LARGEST_FILE: usize = 1 << 20;

/// The prefixes of the settings that are ignored: Java's tuning of things that librdkafka
/// does in its own way.
const IGNORED_PREFIXES: &[&str] = &[
    "connections.",
    "reconnect.",
    "sasl.login.",
    "security.providers",
    "socket.connection.setup.",
    "ssl.enabled.protocols",
    "ssl.keymanager.algorithm",
    "ssl.protocol",
    "ssl.secure.random.implementation",
    "ssl.trustmanager.algorithm",
];

/// Returns the file's brokers, if it has any.
pub(crate) fn read(path: &Path, into: &mut Properties) -> Result<Option<String>, String> {
    let mut settings = translate(&read_file(path)?, &env::var("KAFKA_OPTS").unwrap_or_default())?;
    let brokers = settings.remove("bootstrap.servers");
    settings.into_iter().for_each(|(name, value)| _ = into.set(name, value));
    Ok(brokers)
}

fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? > LARGEST_FILE {
        return Err("it is over 1 MiB, which no properties file is".to_owned());
    }
    Ok(bytes)
}

/// Kafka's tools take a login that their file lacks from the JAAS file that `KAFKA_OPTS` names.
fn add_jaas_file(settings: &mut JavaSettings, kafka_opts: &str) -> Result<(), String> {
    let has_sasl = settings
        .get("security.protocol")
        .is_some_and(|it| it.to_ascii_uppercase().starts_with("SASL"));
    let logins =
        ["sasl.jaas.config", "sasl.username", "sasl.kerberos.principal", "sasl.oauthbearer.method"];
    let mut options = kafka_opts.split_whitespace();
    let path = options.find_map(|it| it.strip_prefix("-Djava.security.auth.login.config="));
    if let Some(path) =
        path.filter(|_| has_sasl && logins.iter().all(|&it| !settings.contains_key(it)))
    {
        let file = read_file(Path::new(path))
            .map_err(|why| format!("the JAAS file in KAFKA_OPTS: {why}"))?;
        let entry = client_entry(&String::from_utf8_lossy(&file)).map(str::to_owned);
        settings.insert(
            "sasl.jaas.config".to_owned(),
            entry.ok_or("the JAAS file in KAFKA_OPTS has no KafkaClient")?,
        );
    }
    Ok(())
}

fn translate(bytes: &[u8], kafka_opts: &str) -> Result<JavaSettings, String> {
    let mut settings = JavaSettings::new();
    let mut lines = PropertiesIter::new_with_encoding(bytes, encoding_rs::UTF_8);
    // Java's client trims each value too.
    let add = |name: String, value: String| {
        _ = settings.insert(name.trim().to_owned(), value.trim().to_owned())
    };
    lines.read_into(add).map_err(|error| {
        let line = error.line_number().unwrap_or_default();
        format!("line {line} has a broken escape: write a backslash as two")
    })?;
    if settings.contains_key("config.providers") {
        return Err("config.providers is not supported: write the values into the file".to_owned());
    }
    if let Some(brokers) = settings.remove("metadata.broker.list") {
        settings.entry("bootstrap.servers".to_owned()).or_insert(brokers);
    }
    settings.retain(|name, _| Properties::is_for_connecting(name));
    add_jaas_file(&mut settings, kafka_opts)?;
    translate_sasl(&mut settings)?;
    for name in ["sasl.login.callback.handler.class", "sasl.login.class"] {
        if settings.get(name).is_some_and(|class| !class.is_empty()) {
            return Err(format!("{name} names Java code, which lowmark cannot run"));
        }
    }
    translate_tls(&mut settings)?;
    settings.retain(|name, value| {
        !value.is_empty()
            // Java's tools ignore a setting that they do not know, such as a broker's.
            && Properties::is_known(name)
            && name != "ssl.provider"
            // Java's client had this value before Kafka 3.0.
            && (name.as_str(), value.as_str()) != ("client.dns.lookup", "default")
            && !IGNORED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    });
    Ok(settings)
}
