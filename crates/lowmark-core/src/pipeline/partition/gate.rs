//! Whether a partition's records may start, and whether their results count.

/// It only moves forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RunState {
    #[default]
    Open,
    /// No record starts; the running ones still count.
    Draining,
    /// No result counts any more.
    Aborted,
    /// Its records are gone, though workers may still have tickets for them.
    Released,
}

#[derive(Default)]
pub(super) struct Gate {
    state: RunState,
    is_paused: bool,
    /// Whether a record has come back since the last report, after the drain began.
    has_returned: bool,
}

impl Gate {
    #[inline]
    pub(super) fn state(&self) -> RunState {
        self.state
    }

    pub(super) fn move_to(&mut self, state: RunState) {
        self.state = self.state.max(state);
    }

    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    #[inline]
    pub(super) fn may_start(&self) -> bool {
        self.state == RunState::Open && !self.is_paused
    }

    /// A record has come back from a worker or a batch.
    #[inline]
    pub(super) fn note_return(&mut self) {
        self.has_returned |= self.state != RunState::Open;
    }

    /// Whether one has during the drain, since the last call.
    pub(super) fn take_returned(&mut self) -> bool {
        std::mem::take(&mut self.has_returned)
    }
}
