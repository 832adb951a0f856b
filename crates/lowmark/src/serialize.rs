//! The forms of the status's fields that serde has none for.

use std::time::{Duration, Instant};

use serde::{Serialize, Serializer};

use crate::{State, TopicPartition};

pub(crate) fn state<S: Serializer>(state: &State, to: S) -> Result<S::Ok, S::Error> {
    format!("{state:?}").to_lowercase().serialize(to)
}

pub(crate) fn seconds<S: Serializer>(time: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.as_millis() as f64 / 1000.0).serialize(to)
}

pub(crate) fn duration<S: Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
    seconds(&Some(*time), to)
}

pub(crate) fn since<S: Serializer>(at: &Option<Instant>, to: S) -> Result<S::Ok, S::Error> {
    seconds(&at.map(|at| at.elapsed()), to)
}

pub(crate) fn partition<S: Serializer>(name: &TopicPartition, to: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Fields<'a> {
        topic: &'a str,
        partition: i32,
    }
    Fields { topic: name.topic(), partition: name.partition() }.serialize(to)
}
