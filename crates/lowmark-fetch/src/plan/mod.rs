//! The fetcher's decisions: which partitions go in which request, what each reply leads to, and
//! what may be held in memory. There is no I/O, clock or thread here.
//!
//! The [`Planner`] calls its parts, and they do not call each other.

mod buffers;
mod cluster;
mod connections;
mod cursor;
mod messages;
mod planner;
mod session;
mod sizes;

pub use self::messages::*;
pub use self::planner::Planner;
