//! When a partition's records arrived. Times are milliseconds since the Unix epoch.
//!
//! An age always comes from something that was seen: a look at which the record was there, or a
//! record's timestamp. Nothing is interpolated, so an age can be too low and never absurd.

use std::time::Duration;

/// Ages that are closer than this ratio, or than this many milliseconds, are not told apart.
const RATIO: f64 = 1.1;
const FINEST: i64 = 1000;
/// A record that is read sooner than this after its arrival is not looked up.
const WAITED: i64 = 60_000;

/// An offset, and a time at which it existed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dated {
    /// The offset.
    pub offset: i64,
    /// The time.
    pub time: i64,
}

/// One partition's arrivals, for all groups.
#[derive(Debug, Default)]
pub struct Timeline {
    /// Whether every offset is known to have a record, as it has without compaction.
    pub is_dense: bool,
    /// The age at which the topic deletes records. Near it, ages are told apart more finely.
    pub retention: Option<Duration>,
    /// The newest readable offset, at each look that found a newer one. Oldest first.
    seen: Vec<Dated>,
    /// Times that the broker was asked for, each with the first record from that time on.
    searched: Vec<(i64, Option<Dated>)>,
}

impl Timeline {
    /// Notes a look at which the offsets below `stable` could be read.
    pub fn observe(&mut self, now: i64, stable: i64) {
        // Of the searches that retention has passed, the first and the latest say it all.
        let expiry = self.expiry(now);
        let times = self.searched.iter().map(|&(asked, _)| asked);
        let latest = times.filter(|&asked| Some(asked) <= expiry).max();
        self.searched.retain(|&(asked, _)| asked == 0 || Some(asked) >= latest);

        let newest = Dated { offset: stable - 1, time: now };
        match self.seen.last() {
            Some(last) if last.offset == newest.offset => return,
            // The log was cut, or the topic recreated.
            Some(last) if last.offset > newest.offset => {
                (self.seen, self.searched) = Default::default()
            }
            _ => {}
        }
        self.seen.push(newest);
        let is_needless = |three: &[Dated]| is_close(now, three[0].time, three[2].time);
        while let Some(before) = self.seen.windows(3).position(is_needless) {
            self.seen.remove(before + 1);
        }
    }

    /// How long the record at `offset` has been waiting, at least.
    pub fn age(&self, offset: i64, now: i64) -> Option<Duration> {
        let seen = self.seen_at(offset)?;
        let since =
            if self.saw_arrive(offset) { seen } else { self.written(offset, now)?.min(seen) };
        Some(Duration::from_millis(now.saturating_sub(since).max(0) as u64))
    }

    /// How long it is until the topic may delete the record at `offset` for its age, at most. The
    /// broker goes by the timestamp, which can be far older than the arrival.
    pub fn time_left(&self, offset: i64, now: i64) -> Option<Duration> {
        let written = self.needs_search(offset, now).then(|| self.written(offset, now)).flatten();
        let stamped = Duration::from_millis(written.map_or(0, |at| (now - at).max(0) as u64));
        Some(self.retention?.saturating_sub(self.age(offset, now)?.max(stamped)))
    }

    /// The time to ask the broker for next, to bisect towards the age of the record at `offset`.
    pub fn next_search(&self, offset: i64, now: i64) -> Option<i64> {
        if !self.needs_search(offset, now) {
            return None;
        }
        if self.searched.is_empty() {
            return Some(0);
        }
        // The record is no older than one before it, and older than a time that leads past it.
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
            let middle = ((now - older) as f64 * (now - newer).max(FINEST / 2) as f64).sqrt();
            return Some(now - middle as i64);
        }
        let expiry = self.expiry(now)?;
        let older = older.max(expiry);
        let is_sharp =
            newer - older <= FINEST || (newer - expiry) as f64 <= (older - expiry) as f64 * RATIO;
        (!is_sharp).then(|| older.midpoint(newer))
    }

    /// Notes the broker's answer to a search.
    pub fn searched(&mut self, asked: i64, found: Option<Dated>) {
        self.searched.push((asked, found.filter(|found| found.time >= 0)));
    }

    fn expiry(&self, now: i64) -> Option<i64> {
        Some(now - i64::try_from(self.retention?.as_millis()).ok()?)
    }

    fn seen_at(&self, offset: i64) -> Option<i64> {
        Some(self.seen.iter().find(|seen| seen.offset >= offset)?.time)
    }

    /// The looks do not tell how old a record was at the first, nor what its timestamp is. That
    /// matters once it has waited, unless it or a record before it has most of its time left: a log
    /// is deleted from its start.
    fn needs_search(&self, offset: i64, now: i64) -> bool {
        let is_young = |expiry: i64| {
            let mut found = self.searched.iter().filter_map(|&(_, found)| found);
            found.any(|found| found.offset <= offset && found.time > expiry.midpoint(now))
        };
        let may_be_near =
            |seen| now - seen >= WAITED && self.expiry(now).is_some_and(|at| !is_young(at));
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
        // If a search leads past a record, that is older than the time that was asked for. But
        // compaction can leave a gap of any length, and then only a record that is there may count.
        let dates = self.searched.iter().filter_map(|&(asked, found)| match found {
            Some(found) if found.offset > offset && self.is_dense && asked > 0 => Some(asked),
            Some(found) => (found.offset >= offset).then_some(found.time),
            None => Some(asked),
        });
        Some(dates.min().unwrap_or(now))
    }
}

fn is_close(now: i64, older: i64, newer: i64) -> bool {
    newer.saturating_sub(older) <= FINEST || (now - older) as f64 <= (now - newer) as f64 * RATIO
}
