//! The memory for decoded records. An eighth of it is reserved, in equal parts, so that stuck
//! partitions cannot take all of it. The rest is shared, so that one busy partition can use it.

use std::collections::BTreeMap;

/// A partition that holds no record may take one record that does not fit. Once such records add up
/// to this much, the next one waits.
const MOST_OVERSIZE: usize = 16 << 20;

#[derive(Clone, Copy, Default)]
struct Account {
    bytes: usize,
    /// The table of a lane rate limit has bytes without any record.
    has_records: bool,
    /// The size of its first record, if that did not fit.
    oversize: usize,
}

/// Partitions are named by their index in the pipeline.
pub(in crate::pipeline) struct MemoryPool {
    size: usize,
    partitions: usize,
    accounts: Vec<Account>,
    /// Each partition's reserved bytes.
    minimum: usize,
    used: usize,
    /// What the partitions hold beyond their minimums.
    shared_used: usize,
    oversize: usize,
    /// The partitions that wait, with the bytes that each needs.
    waiting: BTreeMap<usize, usize>,
    /// No waiting partition needs fewer of the shared bytes than this.
    least_needed: usize,
}

impl MemoryPool {
    pub(in crate::pipeline) fn new(size: usize) -> Self {
        Self {
            size,
            partitions: 0,
            accounts: Vec::new(),
            minimum: 0,
            used: 0,
            shared_used: 0,
            oversize: 0,
            waiting: BTreeMap::new(),
            least_needed: usize::MAX,
        }
    }

    pub(in crate::pipeline) fn add(&mut self, partition: usize) {
        self.accounts.resize(self.accounts.len().max(partition + 1), Account::default());
        self.share_among(self.partitions + 1);
    }

    pub(in crate::pipeline) fn remove(&mut self, partition: usize) {
        self.stop_waiting(partition);
        self.set_bytes(partition, 0, false);
        self.share_among(self.partitions - 1);
    }

    pub(in crate::pipeline) fn used(&self) -> usize {
        self.used
    }

    pub(in crate::pipeline) fn bytes(&self, partition: usize) -> usize {
        self.accounts[partition].bytes
    }

    /// The partitions that hold more than `bytes`, with the one that holds the most last.
    pub(super) fn holding_over(&self, bytes: usize) -> Vec<usize> {
        let mut holding =
            Vec::from_iter((0..self.accounts.len()).filter(|&it| self.bytes(it) > bytes));
        holding.sort_by_key(|&partition| self.bytes(partition));
        holding
    }

    pub(in crate::pipeline) fn equal_share(&self) -> usize {
        self.size / self.partitions.max(1)
    }

    /// The bytes that a partition may add.
    pub(in crate::pipeline) fn room(&self, partition: usize) -> usize {
        self.reserved_room(partition) + self.shared_room()
    }

    /// The same, if it is to stay within an equal share of the whole pool.
    pub(in crate::pipeline) fn room_in_equal_share(&self, partition: usize) -> usize {
        self.room(partition).min(self.equal_share().saturating_sub(self.bytes(partition)))
    }

    pub(in crate::pipeline) fn takes_any_size(&self, partition: usize) -> bool {
        !self.accounts[partition].has_records && self.oversize < MOST_OVERSIZE
    }

    /// Records what a partition holds now. Returns whether a waiting partition may have room.
    #[inline]
    pub(in crate::pipeline) fn set_bytes(
        &mut self,
        partition: usize,
        bytes: usize,
        has_records: bool,
    ) -> bool {
        let before = &self.accounts[partition];
        (bytes, has_records) != (before.bytes, before.has_records)
            && self.change_bytes(partition, bytes, has_records)
    }

    /// Makes a partition wait for room. Returns whether it has that room already.
    pub(in crate::pipeline) fn wait(&mut self, partition: usize, bytes: usize) -> bool {
        self.waiting.insert(partition, bytes);
        self.least_needed = self.least_needed.min(self.shared_need(partition, bytes));
        self.fits(partition, bytes)
    }

    pub(in crate::pipeline) fn stop_waiting(&mut self, partition: usize) {
        self.waiting.remove(&partition);
    }

    /// Whether a waiting partition has the room that it needs.
    pub(in crate::pipeline) fn has_needed_room(&self, partition: usize) -> bool {
        self.fits(partition, self.waiting[&partition])
    }

    pub(in crate::pipeline) fn waiting(&self) -> impl Iterator<Item = usize> {
        self.waiting.keys().copied()
    }

    /// Ends the wait of one partition that has room: the one that holds the least, so that the
    /// shares even out. It may take all that is free, so the others are asked about again after its
    /// read. The flag says whether any of them has room now.
    pub(in crate::pipeline) fn resume_one(&mut self) -> Option<(usize, bool)> {
        let (mut chosen, mut with_room, mut least_needed) = (None, 0, usize::MAX);
        for (&partition, &bytes) in &self.waiting {
            least_needed = least_needed.min(self.shared_need(partition, bytes));
            if self.fits(partition, bytes) {
                let rank = (self.accounts[partition].bytes, partition);
                chosen = Some(chosen.map_or(rank, |best| rank.min(best)));
                with_room += 1;
            }
        }
        self.least_needed = least_needed;
        let (_, partition) = chosen?;
        self.stop_waiting(partition);
        Some((partition, with_room > 1))
    }

    pub(super) fn verify(&self) {
        let sum = |of: &dyn Fn(&Account) -> usize| self.accounts.iter().map(of).sum::<usize>();
        assert_eq!(self.used, sum(&|it| it.bytes));
        assert_eq!(self.oversize, sum(&|it| it.oversize));
        assert_eq!(self.shared_used, sum(&|it| it.bytes.saturating_sub(self.minimum)));
    }

    fn change_bytes(&mut self, partition: usize, bytes: usize, has_records: bool) -> bool {
        let before = self.accounts[partition];
        let is_oversize =
            has_records && !before.has_records && bytes > before.bytes + self.room(partition);
        let has_shrunk = bytes < before.bytes || before.has_records && !has_records;
        let oversize = match is_oversize {
            true => bytes - before.bytes,
            false if has_shrunk => 0,
            false => before.oversize,
        };
        self.accounts[partition] = Account { bytes, has_records, oversize };
        self.oversize = self.oversize - before.oversize + oversize;
        self.used = self.used - before.bytes + bytes;
        self.shared_used = self.shared_used - before.bytes.saturating_sub(self.minimum)
            + bytes.saturating_sub(self.minimum);
        if !has_shrunk || self.waiting.is_empty() {
            return false;
        }
        let has_room =
            self.waiting.get(&partition).copied().is_some_and(|n| self.wait(partition, n));
        has_room || before.oversize > 0 || self.shared_room() >= self.least_needed
    }

    fn share_among(&mut self, partitions: usize) {
        self.partitions = partitions;
        self.minimum = self.size / 8 / partitions.max(1);
        let beyond_minimum = |account: &Account| account.bytes.saturating_sub(self.minimum);
        self.shared_used = self.accounts.iter().map(beyond_minimum).sum();
        self.least_needed = 0;
    }

    pub(in crate::pipeline) fn fits(&self, partition: usize, bytes: usize) -> bool {
        bytes <= self.room(partition) || self.takes_any_size(partition)
    }

    fn shared_need(&self, partition: usize, bytes: usize) -> usize {
        bytes.saturating_sub(self.reserved_room(partition))
    }

    fn reserved_room(&self, partition: usize) -> usize {
        self.minimum.saturating_sub(self.accounts[partition].bytes)
    }

    fn shared_room(&self) -> usize {
        (self.size - self.size / 8).saturating_sub(self.shared_used)
    }
}
