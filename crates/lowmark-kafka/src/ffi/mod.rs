//! Safe wrappers for librdkafka. Each keeps its instance alive for as long as it needs it.

mod client;
pub(crate) mod codes;
mod consumer;
pub(crate) mod error;
mod list;
mod partition_queue;
mod queue;
mod raw;

pub(crate) use self::client::{Client, Role};
pub(crate) use self::consumer::Consumer;
pub(crate) use self::list::{Element, List, elements};
pub(crate) use self::partition_queue::{Message, PartitionQueue};
pub(crate) use self::queue::{Event, EventKind, Queue};
pub(crate) use self::raw::*;
