//! Makes a builder from properties or from the environment.
//!
//! A value may be a secret, even under a wrong name, so no error or warning repeats one.

mod client;
mod environment;
mod own;
mod unused;

use std::collections::BTreeMap;
use std::fmt::Display;

use lowmark_kafka::java::JavaSettings;

pub(crate) use self::unused::warn_if_unused_in_set;
use self::unused::{warn_if_unused, warn_of_foreign};
use crate::{Builder, Consumer, Error, ErrorKind};

/// How the user writes a property's name.
type Spelling<'a> = &'a dyn Fn(&str) -> String;

/// Whether a client's property, with this name and value, was meant for something else.
type IsForeign = fn(&str, &str) -> bool;

/// # Settings from outside
impl Builder {
    /// Starts from the properties of an ordinary client, with librdkafka's names or Java's.
    ///
    /// It needs `bootstrap.servers` and `group.id`. lowmark's own settings start with `lowmark.`, and
    /// `docs/configuration.md` lists them. A property that would have no effect gets a warning that names
    /// its replacement, and one with an empty value counts as absent.
    ///
    /// ```
    /// let consumer = lowmark::Builder::from_properties([
    ///     ("bootstrap.servers", "localhost:9092"),
    ///     ("group.id", "billing"),
    ///     ("auto.offset.reset", "latest"),
    ///     ("lowmark.topics", "orders,refunds"),
    /// ])?
    /// .concurrency(1_000)
    /// .build()?;
    /// # Ok::<(), lowmark::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the property's name and what was expected.
    pub fn from_properties(
        properties: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self, Error> {
        // Java's client trims each value too.
        let trim = |text: &str| text.trim().to_owned();
        let all =
            properties.into_iter().map(|(name, value)| (trim(name.as_ref()), trim(value.as_ref())));
        read(all.collect(), &str::to_owned, |_, _| false)
    }

    /// The same, from the variables that start with `prefix` and `_`. With the prefix `KAFKA`,
    /// `KAFKA_BOOTSTRAP_SERVERS` is `bootstrap.servers`, and `KAFKA_LOWMARK_CONCURRENCY` is
    /// `lowmark.concurrency`. Two underscores stand for one.
    ///
    /// It leaves out the variables of Kafka's own scripts, such as `KAFKA_OPTS`, and those that Kubernetes
    /// sets for a service, such as `KAFKA_PORT`. Other programs use the prefix too, so a variable that
    /// names no setting, such as `KAFKA_TOPIC`, gets only a warning. One that starts with `KAFKA_LOWMARK_`
    /// must be right.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the variable's name and what was expected.
    pub fn from_env(prefix: &str) -> Result<Self, Error> {
        environment::read(prefix, std::env::vars_os())
    }
}

fn read(
    mut all: JavaSettings,
    spell: Spelling<'_>,
    is_foreign: IsForeign,
) -> Result<Builder, Error> {
    client::translate(&mut all).map_err(|why| Error::new(ErrorKind::Config, why))?;
    all.retain(|_, value| !value.is_empty());
    let mut need = |name: &str, expected: &str| {
        all.remove(name)
            .ok_or_else(|| refuse(spell(name), format!("it is missing; expected {expected}")))
    };
    let brokers = need("bootstrap.servers", "host:port, or several with commas between")?;
    let mut builder = Consumer::builder(brokers, need("group.id", "the consumer group's name")?);
    // lowmark's own settings come last, so that they replace a client's.
    let (own, others): (BTreeMap<_, _>, BTreeMap<_, _>) =
        all.into_iter().partition(|it| it.0.starts_with("lowmark."));
    for (name, value) in others {
        if warn_if_unused(&name, &spell(&name)) {
            continue;
        }
        if is_foreign(&name, &value) {
            warn_of_foreign(&spell(&name));
            continue;
        }
        builder = client::apply(builder, &name, &value).map_err(|why| refuse(spell(&name), why))?;
    }
    for (name, value) in own {
        builder =
            own::apply(builder, &name, &value, spell).map_err(|why| refuse(spell(&name), why))?;
    }
    Ok(builder)
}

fn refuse(name: String, why: impl Display) -> Error {
    Error::new(ErrorKind::Config, format!("{}: {why}", shown(&name)))
}

/// A name for a message. A whole line of a file may have been taken for one, with its value.
fn shown(name: &str) -> impl Display {
    let name = name.split(['=', ' ', ':']).next().unwrap_or_default();
    name[..name.floor_char_boundary(200)].escape_debug()
}
