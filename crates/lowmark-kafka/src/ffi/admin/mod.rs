//! Admin requests. Each kind is a method of [`AdminClient`] that copies its results into Rust
//! values.

mod commits;
mod configs;
mod groups;
mod offsets;
mod request;
mod topics;

pub(crate) use self::request::{AdminClient, Replies};
pub(crate) use self::topics::TopicDescription;
