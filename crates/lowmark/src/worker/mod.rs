//! Worker tasks. A worker takes the next ready record when it finishes one, because a task for each
//! record would cost several times as much as the fetch. It ends when there is none.

mod attempt;
mod clock;
mod failure_log;
mod pool;
mod settle;
mod span;
mod work;

pub(crate) use self::attempt::{AttemptContext, Ended, attempt};
pub(crate) use self::clock::Beat;
pub(crate) use self::clock::WorkerClock;
pub(crate) use self::pool::WorkerPool;
pub(crate) use self::settle::Settler;
pub(crate) use self::span::SpanLevels;
pub(crate) use self::work::{Batches, Many, One, Records, Runner, Work};
