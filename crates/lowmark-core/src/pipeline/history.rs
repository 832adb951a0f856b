//! What has happened to a record, besides the count of its failures.

/// It is one byte, because every record in memory has one.
#[derive(Clone, Copy, Debug)]
pub(super) struct History(u8);

impl History {
    pub(super) const NEW: Self = Self(0);
    const STARTED: u8 = 1 << 7;
    const DEFERRED: u8 = 1 << 6;
    const STRIKES: u8 = Self::DEFERRED - 1;

    /// Whether it has been given to a slot or a batch. Such a record is never dropped.
    #[inline]
    pub(super) fn has_started(self) -> bool {
        self.0 & Self::STARTED != 0
    }

    #[inline]
    pub(super) fn note_start(&mut self) {
        self.0 |= Self::STARTED;
    }

    /// Whether its handler has ever deferred it.
    #[inline]
    pub(super) fn is_deferred(self) -> bool {
        self.0 & Self::DEFERRED != 0
    }

    pub(super) fn note_deferral(&mut self) {
        self.0 |= Self::DEFERRED;
    }

    /// See [`evidence`](crate::evidence).
    pub(super) fn strikes(self) -> u8 {
        self.0 & Self::STRIKES
    }

    pub(super) fn raise_strikes_to(&mut self, strikes: u8) {
        self.0 = self.0 & !Self::STRIKES | self.strikes().max(strikes);
    }
}
