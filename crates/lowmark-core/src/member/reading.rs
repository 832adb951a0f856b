//! Connects the parts that find each partition's position, and that read from there.

use std::time::Instant;

use super::end::Cut;
use super::locate::{self, LocateStep, Located, NewOwnership};
use super::lookups::{self, LOOKUP_DELAY, START_TIME_DELAY};
use super::seeks::SeekStart;
use super::{Action, Fault, LogState, LookupResult, Member, Notice, OutOfRange, Query, Reset};
use crate::fetch::{Fetch, Next, Read};
use crate::marks::{Mark, mark};
use crate::pipeline::{Missing, SecondFetchChange, SecondFetchStart};
use crate::{Admitted, LaneFault, Owner, Position, Rewind, Room, StoreChange, TopicPartition};

/// # Lookups
impl Member {
    /// Looks up every partition that wants it. Returns the lookup's serial, if any did.
    pub(super) fn locate(&mut self) -> Option<u64> {
        let facts = lookups::Facts {
            rebalances: &self.rebalances,
            commits: &self.commits,
            seeks: &self.seeks,
            end: &self.end,
            pipeline: &self.pipeline,
        };
        let queries = self.lookups.ask(&mut self.assigned, &facts);
        let serial = queries.first()?.serial;
        self.actions.push_back(Action::Locate(queries));
        Some(serial)
    }

    pub(super) fn located(&mut self, answers: Vec<(Query, Option<LookupResult>)>, now: Instant) {
        let Some(serial) = answers.first().map(|(query, _)| query.serial) else { return };
        let mut answered = Vec::new();
        let mut changes_store = false;
        for (query, found) in answers {
            let is_awaited =
                self.assigned.get(&query.partition).is_some_and(|it| it.awaits(query.serial));
            if !is_awaited || self.rebalances.is_shutting_down() {
                continue;
            }
            if let Some(found) = &found {
                if let Some(located) = self.decide_start(&query, found)
                    && located.reset.is_none_or(|reset| self.accept(&query.partition, reset, now))
                {
                    changes_store |= matches!(located.step, LocateStep::ChangeStore(_));
                    self.follow_lookup(located, &query, found, now);
                }
            } else {
                self.ask_again(&query.partition, now + LOOKUP_DELAY);
            }
            answered.push(query.partition);
        }
        self.start_fetching(&answered);
        let follow_up = if changes_store { self.locate() } else { None };
        self.rebalances.lookup_done(serial, follow_up);
    }

    fn decide_start(&mut self, query: &Query, found: &LookupResult) -> Option<Located> {
        let facts = locate::Facts {
            query,
            found,
            partition: &self.assigned[&query.partition],
            start: self.settings.start,
            restorer: &self.restorer,
            committer: self.commits.committer(),
            pipeline: &self.pipeline,
        };
        if let Some(read) = query.position {
            return locate::resume(&facts, read);
        }
        Some(match self.seeks.located(query, found, facts.committer) {
            SeekStart::Stored(answer) => {
                self.actions.extend(answer);
                locate::begin(&facts)
            }
            SeekStart::At(offset) => locate::begin_at(offset, found),
            SeekStart::ChangeStore(change) => LocateStep::ChangeStore(change).into(),
        })
    }

    fn follow_lookup(
        &mut self,
        located: Located,
        query: &Query,
        found: &LookupResult,
        now: Instant,
    ) {
        let name = &query.partition;
        if let Some(chosen) = located.chosen {
            self.assigned[name].note_start(chosen);
        }
        if let Some(why) = located.ignored {
            self.notify(Notice::CheckpointIgnored(name.clone(), why));
        }
        match located.step {
            LocateStep::Own(new) => self.own(new, query, found, now),
            LocateStep::Continue(owner) => {
                self.pipeline.change(owner, |it| it.reading().expire(found.log.bounds.start));
                if self.report_missing(name, owner, &found.log, now) {
                    self.assigned[name].end_check(found);
                }
            }
            LocateStep::Replace(owner, new) => {
                mark(Mark::RewrittenUnderOwner);
                self.restart(name, owner, true);
                self.own(new, query, found, now);
            }
            LocateStep::ChangeStore(change) => self.locate_anew(name, Some(change), now),
            LocateStep::Reload { truncated_at } => {
                if let Some(offset) = truncated_at {
                    self.assigned[name].note_truncation(offset);
                }
                self.locate_anew(name, None, now);
            }
            LocateStep::AwaitStartTime => self.ask_again(name, now + START_TIME_DELAY),
            LocateStep::Fail(fault) => self.fail(fault, now),
        }
    }

    fn ask_again(&mut self, name: &TopicPartition, at: Instant) {
        self.assigned[name].set_unanswered();
        self.lookups.ask_by(at);
    }

    fn own(&mut self, new: NewOwnership, query: &Query, found: &LookupResult, now: Instant) {
        let name = &query.partition;
        let owner = self.pipeline.own(name.clone(), new.start, new.restored);
        self.pipeline.change(owner, |it| it.reading().note_log_end(found.log.bounds.end));
        let partition = &mut self.assigned[name];
        partition.own(owner, self.commits.committer().begin(owner, query, &self.pipeline), found);
        self.commits.note_progress(name, partition, new.first_commit, &self.pipeline, now);
    }

    /// Applies the out-of-range policy, and returns whether to go on.
    fn accept(&mut self, name: &TopicPartition, reset: Reset, now: Instant) -> bool {
        match self.settings.out_of_range {
            OutOfRange::Continue => self.notify(Notice::Reset(name.clone(), reset)),
            OutOfRange::Stop => self.fail(Fault::OutOfRange(name.clone(), reset), now),
        }
        self.settings.out_of_range == OutOfRange::Continue
    }

    /// Reports the missing records of parked lanes that are a loss. Returns whether the ownership goes on.
    fn report_missing(
        &mut self,
        name: &TopicPartition,
        owner: Owner,
        log: &LogState,
        now: Instant,
    ) -> bool {
        let has_own_lanes = self.pipeline.limits().lanes.name.is_some();
        for missing in self.missing(owner) {
            match locate::find_loss(missing, has_own_lanes, log) {
                Ok(None) => {}
                Ok(Some(reset)) => {
                    mark(Mark::TombstoneRemoved);
                    if !self.accept(name, reset, now) {
                        return false;
                    }
                }
                Err(why) => {
                    self.distrust_lanes(name, why, now);
                    return false;
                }
            }
        }
        self.pipeline.change(owner, |it| it.reading().give_up_missing());
        true
    }

    fn missing(&self, owner: Owner) -> Vec<Missing> {
        self.pipeline.read(owner, |it| it.reading().missing()).unwrap_or_default()
    }

    fn distrust_lanes(&mut self, name: &TopicPartition, why: LaneFault, now: Instant) {
        mark(Mark::LanesDistrusted);
        self.fail(Fault::Lanes(name.clone(), why), now);
        self.pipeline.request_wakeup();
    }

    pub(super) fn logs_described(&mut self, logs: Vec<(TopicPartition, LogState)>, now: Instant) {
        for (name, log) in logs {
            let Some(partition) = self.assigned.get_mut(&name) else { continue };
            partition.note_description(&log);
            let Some(owner) = partition.owner() else { continue };
            self.pipeline.change(owner, |it| it.reading().note_log_end(log.bounds.end));
            if partition.needs_check(&log, &self.pipeline, now)
                || self.end.has_stopped_early(&name, partition, &self.pipeline)
            {
                self.check_position(&name, now);
            }
        }
    }

    /// Stops reading a partition until a lookup has checked its read position against the log.
    fn check_position(&mut self, name: &TopicPartition, now: Instant) {
        self.check_position_at(name, now + LOOKUP_DELAY);
    }

    pub(super) fn check_position_at(&mut self, name: &TopicPartition, at: Instant) {
        if let Some(owner) = self.assigned.get_mut(name).and_then(|it| it.begin_check()) {
            self.plan_second_fetch(owner);
            self.lookups.ask_by(at);
            self.pipeline.request_wakeup();
        }
    }
}

/// # Fetches
impl Member {
    /// Gives the fetcher the positions that were located for these partitions. A partition that is
    /// part of a rebalance or a restart waits for the end of that, so that no record runs before
    /// `on_assign`. One that is about to be moved waits too.
    pub(super) fn start_fetching(&mut self, names: &[TopicPartition]) {
        let mut fetches = Vec::new();
        for name in names {
            let must_wait = self.rebalances.changes(name)
                || self.restarts.contains(name)
                || self.seeks.checks().contains(name);
            if let Some(partition) = self.assigned.get_mut(name).filter(|_| !must_wait)
                && let Some(owner) = partition.start_fetching()
            {
                self.pipeline.change(owner, |it| it.reading().request_plan());
                let progress = self.pipeline.progress(owner);
                fetches.extend(progress.map(|it| partition.fetch(name.clone(), owner, it.read)));
            }
        }
        if !fetches.is_empty() {
            self.actions.push_back(Action::Fetch(fetches));
        }
    }

    /// Stops both fetches of these ownerships.
    pub(super) fn stop_fetching(&mut self, owners: &[Owner]) {
        if !owners.is_empty() {
            let second_of = |&owner| self.pipeline.read(owner, |it| it.reading().second_fetch())?;
            let second = owners.iter().filter_map(second_of);
            self.actions
                .push_back(Action::StopFetching(owners.iter().copied().chain(second).collect()));
        }
    }

    /// The second fetch reads parked lanes again. A partition whose position is being checked has none.
    pub(super) fn plan_second_fetch(&mut self, owner: Owner) {
        let Some(name) = self.pipeline.partition(owner) else { return };
        let Some(partition) = self.assigned.get(&name) else { return };
        let SecondFetchChange { stop, start } =
            self.pipeline.intake().plan_second_fetch(owner, partition.is_fetching());
        self.actions.extend(stop.map(|fetch| Action::StopFetching(vec![fetch])));
        if let Some(SecondFetchStart { name: second, from, epoch }) = start {
            let fetch = partition.fetch(name, second, from);
            // The first fetch may have read on under later leaders than the one that was looked up.
            let leader_epoch = fetch.leader_epoch.max(epoch);
            self.actions.push_back(Action::Fetch(vec![Fetch { leader_epoch, ..fetch }]));
        }
    }
}

/// # Records
impl Member {
    /// The partition of a fetch, unless that has ended.
    pub fn partition(&self, fetch: Owner) -> Option<TopicPartition> {
        self.pipeline.partition(self.pipeline.intake().owner_of(fetch)?)
    }

    /// Whether [`admit`](Self::admit) would take a fetch's records now.
    pub fn is_reading(&self, fetch: Owner) -> bool {
        self.fetching(fetch).is_some()
    }

    /// The ownership that a fetch reads for and its partition, unless reading has stopped.
    fn fetching(&self, fetch: Owner) -> Option<(Owner, TopicPartition)> {
        let owner = self.pipeline.intake().owner_of(fetch)?;
        let name = self.pipeline.partition(owner)?;
        let partition = self.assigned.get(&name)?;
        (partition.is_fetching() && partition.owner() == Some(owner)).then_some((owner, name))
    }

    /// How much may be read from a fetch now. After `None`, read again when the fetch shows in
    /// [`take_resumable`](crate::Intake::take_resumable) or is started again. Ask for the second fetches first.
    pub fn room(&mut self, fetch: Owner, now: Instant) -> Option<Room> {
        let (owner, name) = self.fetching(fetch)?;
        match fetch == owner {
            true if self.assigned[&name].is_at_end() => None,
            true => self.pipeline.intake().room(owner, now),
            false => self.pipeline.intake().second_fetch_room(owner),
        }
    }

    /// The room for an ownership's records that the fetcher would otherwise throw away.
    pub fn spare_room(&self, owner: Owner) -> Option<Room> {
        let (reader, name) = self.fetching(owner)?;
        let is_read = reader == owner && !self.assigned[&name].is_at_end();
        self.pipeline.intake().spare_room(owner).filter(|_| is_read)
    }

    /// Takes in what the fetcher has read. The partition's fetch may have stopped since it had the room,
    /// and then starts again from before these records.
    pub fn admit(&mut self, fetch: Owner, read: Read, now: Instant) {
        let Some((owner, name)) = self.fetching(fetch) else { return };
        self.pipeline.note_time(now);
        self.assigned[&name].note_readability(fetch, &read, now);
        if fetch == owner {
            self.admit_first(owner, &name, read, now);
        } else {
            self.admit_second(owner, &name, read, now);
        }
        if !self.missing(owner).is_empty() {
            mark(Mark::RecordsMissing);
            self.check_position(&name, now);
        }
    }

    fn admit_first(&mut self, owner: Owner, name: &TopicPartition, read: Read, now: Instant) {
        let Cut { read, reaches_end } =
            self.end.cut(name, &self.assigned[name], &self.pipeline, read);
        let has_records = !read.slabs.is_empty();
        for admitted in self.pipeline.intake().admit(owner, read.slabs) {
            match admitted {
                Admitted::Yes => {}
                Admitted::CheckpointDisproved(offset) => {
                    self.notify(Notice::CheckpointDisproved(name.clone()));
                    mark(Mark::CheckpointDisproved);
                    self.void_markers(name, offset, now);
                    self.pipeline.request_wakeup();
                }
                Admitted::Diverged => return self.check_position(name, now),
                Admitted::Untrusted(why) => return self.distrust_lanes(name, why, now),
            }
        }
        match read.next {
            Next::End(offset) => self.pipeline.intake().advance(owner, offset),
            Next::NeedsRoom(bytes) => self.pipeline.intake().want_room(owner, bytes),
            Next::OutOfRange => self.check_position(name, now),
            _ => {}
        }
        if reaches_end {
            self.assigned[name].stop_at_end(owner);
        } else if has_records {
            self.skip_restored_span(name, owner, now);
        }
    }

    fn admit_second(&mut self, owner: Owner, name: &TopicPartition, read: Read, now: Instant) {
        let Read { slabs, next } = read;
        let (end, needed) = match next {
            Next::End(offset) => (Some(offset), None),
            Next::NeedsRoom(bytes) => (None, Some(bytes)),
            _ if slabs.is_empty() && next != Next::OutOfRange => return,
            _ => (None, None),
        };
        let admitted = self.pipeline.intake().admit_again(owner, slabs, end, needed);
        if let Admitted::Untrusted(why) = admitted {
            self.distrust_lanes(name, why, now);
        } else if admitted == Admitted::Diverged || next == Next::OutOfRange {
            self.check_position(name, now);
        }
    }

    /// Goes on after the restored span that is being read, if that is long. The lookup checks the new
    /// position's leader epoch, and so shows whether the log still has the span's records.
    fn skip_restored_span(&mut self, name: &TopicPartition, owner: Owner, now: Instant) {
        let Some(log_end) = self.assigned[name].may_skip_below() else { return };
        let end = self.end.stop(name).map_or(log_end, |stop| stop.min(log_end));
        let least = self.pipeline.limits().parking.long_span;
        if self.pipeline.change(owner, |it| it.reading().skip_restored_span(end, least))
            == Some(true)
        {
            self.check_position_at(name, now);
        }
    }

    /// The record at `offset` is not the one that an earlier ownership finished there, so the log
    /// was truncated. A store with markers must forget them from there on.
    fn void_markers(&mut self, name: &TopicPartition, offset: i64, now: Instant) {
        let partition = &self.assigned[name];
        if let Some(lease) = partition.lease() {
            // The saved watermark has not passed the record, so it stays, and `to` needs no epoch.
            let to = Position::at(offset);
            let rewind = Rewind { keep_below: offset, to, topic_id: partition.topic_id() };
            self.locate_anew(name, Some(StoreChange::Rewind(lease, rewind)), now);
        }
    }
}
