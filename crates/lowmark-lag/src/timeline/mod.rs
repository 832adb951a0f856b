//! When a partition's records arrived. Times are milliseconds since the Unix epoch.
//!
//! An age always comes from an observation: a poll that found the record in the log, or a record's
//! timestamp. Nothing is interpolated, so an age can be too low, but is never made up.

use std::time::Duration;

/// Ages that are closer than this ratio, or than this many milliseconds, are not told apart.
const AGE_PRECISION_RATIO: f64 = 1.1;
const AGE_PRECISION_MS: i64 = 1000;
/// A record's timestamp is not searched for until the record has waited this long after its
/// arrival.
const SEARCH_AFTER_MS: i64 = 60_000;

/// An offset, and a time at which it existed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OffsetAndTimestamp {
    /// The offset.
    pub(crate) offset: i64,
    /// The time.
    pub(crate) time: i64,
}

/// One partition's arrivals, for all groups.
#[derive(Debug, Default)]
pub(crate) struct Timeline {
    /// Whether every offset is known to have a record, as it has without compaction.
    pub(crate) is_dense: bool,
    /// The age at which the topic deletes records. Near it, ages are told apart more finely.
    pub(crate) retention: Option<Duration>,
    /// The newest readable offset at each poll that found a newer one, oldest first.
    seen: Vec<OffsetAndTimestamp>,
    /// The timestamps that were searched for with ListOffsets, each with the first record from that
    /// time on.
    searched: Vec<(i64, Option<OffsetAndTimestamp>)>,
}

impl Timeline {
    /// Records that the offsets below `stable` were readable at `now`.
    pub(crate) fn observe(&mut self, now: i64, stable: i64) {
        // Of the searches for times that retention has passed, only the one for time 0 and the
        // latest still add anything, so the others are dropped.
        let expiry = self.expiry(now);
        let times = self.searched.iter().map(|&(asked, _)| asked);
        let latest = times.filter(|&asked| Some(asked) <= expiry).max();
        self.searched.retain(|&(asked, _)| asked == 0 || Some(asked) >= latest);

        let newest = OffsetAndTimestamp { offset: stable - 1, time: now };
        match self.seen.last() {
            Some(last) if last.offset == newest.offset => return,
            // The log was truncated, or the topic was recreated.
            Some(last) if last.offset > newest.offset => {
                (self.seen, self.searched) = Default::default()
            }
            _ => {}
        }
        self.seen.push(newest);
        let is_redundant =
            |three: &[OffsetAndTimestamp]| is_close(now, three[0].time, three[2].time);
        while let Some(before) = self.seen.windows(3).position(is_redundant) {
            self.seen.remove(before + 1);
        }
    }

    /// How long the record at `offset` has been waiting, at least.
    pub(crate) fn age(&self, offset: i64, now: i64) -> Option<Duration> {
        let seen = self.seen_at(offset)?;
        let since =
            if self.saw_arrive(offset) { seen } else { self.written(offset, now)?.min(seen) };
        Some(Duration::from_millis(now.saturating_sub(since).max(0) as u64))
    }

    /// How long it is until the topic may delete the record at `offset` for its age, at most. The
    /// broker goes by the timestamp, which can be far older than the arrival.
    pub(crate) fn time_left(&self, offset: i64, now: i64) -> Option<Duration> {
        let written = self.needs_search(offset, now).then(|| self.written(offset, now)).flatten();
        let timestamp_age = Duration::from_millis(written.map_or(0, |at| (now - at).max(0) as u64));
        Some(self.retention?.saturating_sub(self.age(offset, now)?.max(timestamp_age)))
    }

    /// Returns the next timestamp to search for, in a bisection towards the age of the record at
    /// `offset`. `None` means that no more searches are needed.
    pub(crate) fn next_search(&self, offset: i64, now: i64) -> Option<i64> {
        if !self.needs_search(offset, now) {
            return None;
        }
        if self.searched.is_empty() {
            return Some(0);
        }
        // The searches so far bound the record's time. It is no older than a record before it, and
        // it is older than any time whose search returned a later offset.
        let (mut older, mut newer) = (None, now);
        for &(asked, found) in &self.searched {
            match found {
                Some(found) if found.offset == offset => return None,
                Some(found) if found.offset < offset => {
                    older = older.max(Some(found.time.max(asked)))
                }
                _ => newer = newer.min(asked),
            }
        }
        let older = older?;
        if !is_close(now, older, newer) {
            let middle =
                ((now - older) as f64 * (now - newer).max(AGE_PRECISION_MS / 2) as f64).sqrt();
            return Some(now - middle as i64);
        }
        let expiry = self.expiry(now)?;
        let older = older.max(expiry);
        let is_precise = newer - older <= AGE_PRECISION_MS
            || (newer - expiry) as f64 <= (older - expiry) as f64 * AGE_PRECISION_RATIO;
        (!is_precise).then(|| older.midpoint(newer))
    }

    /// Records the broker's answer to a search.
    pub(crate) fn record_search(&mut self, asked: i64, found: Option<OffsetAndTimestamp>) {
        self.searched.push((asked, found.filter(|found| found.time >= 0)));
    }

    fn expiry(&self, now: i64) -> Option<i64> {
        Some(now - i64::try_from(self.retention?.as_millis()).ok()?)
    }

    fn seen_at(&self, offset: i64) -> Option<i64> {
        Some(self.seen.iter().find(|seen| seen.offset >= offset)?.time)
    }

    /// Whether the record's timestamp must be searched for. Polls cannot tell the age of a record
    /// that was already there at the first poll, so that one always needs a search. Nor do they
    /// tell a timestamp, which retention goes by, so a record that has waited needs one too. The
    /// exception is when it or a record before it has most of its retention left, because a log is
    /// deleted from its start.
    fn needs_search(&self, offset: i64, now: i64) -> bool {
        let is_far_from_expiry = |expiry: i64| {
            let mut found = self.searched.iter().filter_map(|&(_, found)| found);
            found.any(|found| found.offset <= offset && found.time > expiry.midpoint(now))
        };
        let may_be_near = |seen| {
            now - seen >= SEARCH_AFTER_MS
                && self.expiry(now).is_some_and(|at| !is_far_from_expiry(at))
        };
        self.seen_at(offset).is_some_and(|seen| !self.saw_arrive(offset) || may_be_near(seen))
    }

    fn saw_arrive(&self, offset: i64) -> bool {
        self.seen.first().is_some_and(|first| first.offset < offset)
    }

    /// The time by which the record at `offset` was written, once its search has ended.
    fn written(&self, offset: i64, now: i64) -> Option<i64> {
        let has_timestamps = self.searched.iter().any(|(_, found)| found.is_some());
        if !has_timestamps || self.next_search(offset, now).is_some() {
            return None;
        }
        // If a search returns a later offset, the record is older than the time that was searched
        // for. But compaction can leave a gap of any length, so on a compacted topic only the
        // timestamp of a record that still exists is used.
        let dates = self.searched.iter().filter_map(|&(asked, found)| match found {
            Some(found) if found.offset > offset && self.is_dense && asked > 0 => Some(asked),
            Some(found) => (found.offset >= offset).then_some(found.time),
            None => Some(asked),
        });
        // An earlier record with a timestamp in the future is the answer to every search.
        let mut found = self.searched.iter().filter_map(|&(_, found)| found);
        let is_hidden =
            found.any(|found| found.offset < offset && found.time > now + AGE_PRECISION_MS);
        dates.min().or((!is_hidden).then_some(now))
    }
}

fn is_close(now: i64, older: i64, newer: i64) -> bool {
    newer.saturating_sub(older) <= AGE_PRECISION_MS
        || (now - older) as f64 <= (now - newer) as f64 * AGE_PRECISION_RATIO
}

#[cfg(test)]
mod tests;
