//! The fetcher's decisions: which partitions go in which request, what each reply leads to, and
//! what may be held in memory. There is no I/O, clock or thread here.
//!
//! Only the [`Planner`] changes its parts. A cursor reads the connections, and the sizes read the cursors.

mod buffers;
mod connections;
mod cursor;
mod epoch_ends;
mod messages;
mod planner;
mod session;
mod sizes;

pub use self::epoch_ends::EpochEnds;
pub use self::messages::*;
pub use self::planner::Planner;
