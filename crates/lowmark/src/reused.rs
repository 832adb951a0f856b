//! A handler's reference to its slab, which the thread's next record takes over.
//!
//! A handler owns its record, so each record would add to its slab's reference count and take from it
//! again. Those two atomic changes are a tenth of a quick record's cost. The next record on a thread is
//! nearly always in the same slab, so each thread keeps the last reference that was dropped on it.

use std::cell::Cell;
use std::ops::Deref;

use lowmark_core::Attempt;

thread_local!(static SPARE: Cell<Option<Attempt>> = const { Cell::new(None) });

/// It is `None` only while it is dropped.
#[derive(Clone)]
pub(crate) struct Reused(Option<Attempt>);

impl Reused {
    pub(crate) fn new(attempt: Attempt) -> Self {
        Self(Some(attempt))
    }

    #[inline]
    pub(crate) fn clone_of(attempt: &Attempt) -> Self {
        let Some(mut spare) = SPARE.take() else { return Self(Some(attempt.clone())) };
        spare.clone_from(attempt);
        Self(Some(spare))
    }

    /// Drops it, and leaves no reference behind.
    pub(crate) fn release(mut self) {
        self.0 = None;
    }
}

impl Deref for Reused {
    type Target = Attempt;

    #[inline]
    fn deref(&self) -> &Attempt {
        self.0.as_ref().expect("it has not been dropped")
    }
}

impl Drop for Reused {
    #[inline(always)]
    fn drop(&mut self) {
        // A spare is outside the memory budget, and may stay for long.
        if let Some(attempt) = self.0.take().filter(|it| !it.is_large()) {
            // A thread that is ending keeps none.
            let _ = SPARE.try_with(|spare| spare.set(Some(attempt)));
        }
    }
}
