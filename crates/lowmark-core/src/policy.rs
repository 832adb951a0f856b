//! The settings about failures, and the words that [`decide`](crate::decide) uses for them.

use std::time::Duration;

use crate::{Backoff, LONGEST_WAIT};

/// What the handler said about its failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Another attempt may succeed.
    Retry,
    /// Another attempt may succeed after this long.
    RetryAfter(Duration),
    /// It is no failure: the record is to run again after this long.
    Defer(Duration),
    /// No attempt at this record will succeed.
    Permanent,
    /// The consumer must stop.
    Fatal,
}

/// What to do with a record whose attempt failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// Run it again after a back-off. Its lane waits.
    Retry,
    /// Write it to the dead-letter topic. It is finished once the topic acknowledges it.
    DeadLetter,
    /// Count it as finished, and go on.
    Skip,
    /// Leave it unfinished, and stop the consumer with an error.
    Stop,
}

/// The settings that decide about failures.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The wait between attempts.
    pub backoff: Backoff,
    /// The attempt after which a failure counts as permanent.
    pub max_attempts: Option<u32>,
    /// What a permanent failure leads to.
    pub give_up: Decision,
}

impl Policy {
    /// Whether the failure counts as permanent. A batch that fails like this is halved.
    pub(crate) fn gives_up(&self, class: Class, attempt: u32) -> bool {
        match class {
            Class::Fatal | Class::Defer(_) => false,
            Class::Permanent => true,
            Class::Retry | Class::RetryAfter(_) => {
                self.max_attempts.is_some_and(|limit| attempt >= limit)
            }
        }
    }

    /// The wait before the attempt after `attempt`.
    pub(crate) fn delay(&self, class: Class, attempt: u32, jitter: f64) -> Duration {
        match class {
            Class::RetryAfter(delay) | Class::Defer(delay) => delay.min(LONGEST_WAIT),
            _ => self.backoff.delay(attempt, jitter),
        }
    }
}
