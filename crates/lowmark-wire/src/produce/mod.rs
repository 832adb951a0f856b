//! Writes records, with or without a transaction.
//!
//! [`Sender`] makes every decision, without I/O. [`Producer`] connects it with one thread for each
//! connection, and those threads encode and compress the batches.

mod batch;
mod brokers;
mod clock;
mod codec;
mod coordinators;
mod deliveries;
mod destinations;
mod errors;
mod identity;
mod messages;
mod partitioner;
mod producer;
mod queue;
mod queues;
mod route;
mod sender;
mod topics;
mod transaction;

pub(crate) use self::batch::BatchEncoder;
pub use self::codec::Codec;
pub use self::messages::{
    Batch, BatchReply, Channel, Command, CoordinatorKind, Denied, Failure, Granted, Item,
    ProduceReply, ProduceRequest, ProducerId, Report, Request,
};
pub(crate) use self::partitioner::Partitioner;
pub use self::producer::{Producer, Watch};
pub use self::sender::Sender;
