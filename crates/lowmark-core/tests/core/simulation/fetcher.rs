//! The model fetcher. It reads in small slabs, repeats records, and can go back to a truncation
//! point without reporting it.

use lowmark_core::fetch::{Fetch, Next, Read};
use lowmark_core::{
    Attempt, LaneKey, Member, Owner, Position, RawHeaders, RawRecord, Room, Slab, SlabBuilder,
};

use super::driver::{Node, name, number};
use super::keys::Panics;
use super::workers::tag;
use super::world::{Step, World, ms};

/// A job's part of the room.
const JOB_ROOM: usize = Slab::footprint(4, 4 * 17);

pub(super) struct Reader {
    pub(super) owner: Owner,
    /// The oracle's number for the ownership.
    pub(super) ownership: usize,
    pub(super) position: Position,
    /// Whether it waits for room or for a new fetch.
    pub(super) waits: bool,
    /// The room that a job has got at an earlier step. Anything may have happened since.
    job: Option<Room>,
    pub(super) is_stopped: bool,
    /// Whether its ownership ended without a commit of all that had finished.
    pub(super) may_repeat_work: bool,
}

impl World {
    pub(super) fn start_fetches(&mut self, node: &mut Node, fetches: Vec<Fetch>) {
        for Fetch { partition, owner, from: position, .. } in fetches {
            let partition = number(&partition);
            if owner.is_second_fetch() {
                let Reader { ownership, is_stopped, .. } = node.readers[&partition];
                let reader = Reader {
                    owner,
                    ownership,
                    position,
                    waits: false,
                    job: None,
                    is_stopped,
                    may_repeat_work: false,
                };
                assert!(!is_stopped, "parked lanes are read after their ownership");
                assert!(
                    node.second_fetches.insert(partition, reader).is_none(),
                    "two second fetches"
                );
                continue;
            }
            let ownership = match node.readers.get(&partition) {
                Some(reader) if reader.owner == owner => reader.ownership,
                earlier => {
                    assert!(earlier.is_none_or(|it| it.is_stopped), "an old fetch was not stopped");
                    assert!(
                        !node.second_fetches.contains_key(&partition),
                        "a second fetch goes on"
                    );
                    let lanes = (node.member.order(), node.rules);
                    let start = (node.known.get(&partition), node.looked_up[&partition]);
                    self.oracle.own(&self.logs[partition], start, lanes)
                }
            };
            let reader = Reader {
                owner,
                ownership,
                position,
                waits: false,
                job: None,
                is_stopped: false,
                may_repeat_work: false,
            };
            node.readers.insert(partition, reader);
        }
        self.plan_fetch(node);
    }

    pub(super) fn stop_fetches(&mut self, node: &mut Node, owners: &[Owner]) {
        node.second_fetches.retain(|_, reader| !owners.contains(&reader.owner));
        // A seek goes on when the commit before it takes too long.
        let sought = Vec::from_iter(node.readers.keys().copied().filter(|&it| node.is_seeking(it)));
        for (partition, reader) in node.readers.iter_mut().filter(|it| owners.contains(&it.1.owner))
        {
            reader.is_stopped = true;
            reader.may_repeat_work = node.may_repeat_work || sought.contains(partition);
            // The lookup after the seek may read the group's commit before the overdue one arrives.
            if sought.contains(partition) {
                node.in_flight.iter_mut().for_each(|sent| sent.retain(|it| it.0 != *partition));
            }
            self.oracle.revoke(reader.ownership, true);
        }
    }

    pub(super) fn plan_fetch(&mut self, node: &mut Node) {
        if !std::mem::replace(&mut node.fetching, true) {
            let wait = ms(self.random.u64(..5));
            self.after(wait, Step::Fetch(node.number));
        }
    }

    pub(super) fn fetch(&mut self, node: &mut Node) {
        node.fetching = false;
        let mut has_more = false;
        let jobs =
            node.second_fetches.values().chain(node.readers.values()).filter_map(|it| it.job);
        let mut lent: usize = jobs.map(|room| room.bytes).sum();
        for (&partition, reader) in node.second_fetches.iter_mut().chain(&mut node.readers) {
            if reader.waits || reader.is_stopped {
                continue;
            }
            let job = reader.job.take();
            let Some(room) = job.or_else(|| node.member.room(reader.owner, self.now)) else {
                reader.waits = true;
                continue;
            };
            // As in the driver, reads that overlap never count on the same memory.
            let room = job.unwrap_or(Room { bytes: room.bytes.saturating_sub(lent), ..room });
            lent -= job.map_or(0, |it| it.bytes);
            if job.is_none() && room.bytes < JOB_ROOM && lent > 0 {
                has_more = true;
                continue;
            }
            if job.is_none() && room.bytes >= JOB_ROOM && self.random.u8(..4) == 0 {
                reader.job = Some(Room { bytes: JOB_ROOM, empty: false, ..room });
                lent += JOB_ROOM;
                has_more = true;
                continue;
            }
            let loses_lanes = self.keys.panics == Panics::OnLaterReads
                && node.rules.name.is_some()
                && reader.owner.is_second_fetch()
                && self.happens(30);
            node.has_lost_lane |= loses_lanes;
            let read =
                self.read((&node.member, node.rules.name, loses_lanes), reader, partition, room);
            reader.waits =
                matches!(read.next, Next::NeedsRoom(_) | Next::OutOfRange | Next::Unreadable(_));
            has_more |= read.next == Next::More;
            node.member.admit(reader.owner, read, self.now);
        }
        if has_more {
            self.plan_fetch(node);
        }
    }

    /// Reads one slab.
    fn read(
        &mut self,
        (member, lane_name, loses_lanes): (&Member, Option<u64>, bool),
        reader: &mut Reader,
        partition: usize,
        room: Room,
    ) -> Read {
        let (repeats, seeks_back) = (self.happens(15), self.happens(2));
        if self.happens(1500) {
            return Read { slabs: Vec::new(), next: Next::Unreadable("a damaged reply".into()) };
        }
        let (log, nothing) = (&self.logs[partition], |next| Read { slabs: Vec::new(), next });
        let mut offset = reader.position.offset;
        match log.diverged_at(reader.position) {
            Some(cut) if seeks_back && cut < log.bounds.end => offset = cut,
            None if (log.bounds.start..=log.bounds.end).contains(&offset) => {
                offset -= if repeats { self.random.i64(1..4) } else { 0 };
            }
            _ => return nothing(Next::OutOfRange),
        }
        let records = log.from(offset);
        let Some(first) = records.first() else {
            // A second fetch that found nothing new would be asked again at once.
            if reader.owner.is_second_fetch() && reader.position.offset == log.bounds.end {
                return nothing(Next::Empty);
            }
            reader.position.offset = log.bounds.end;
            return nothing(Next::End(log.bounds.end));
        };
        let needs = |count| Slab::footprint(count, count * 17);
        let mut count = records.iter().take_while(|record| record.epoch == first.epoch).count();
        count = count.min(room.records).min(self.random.usize(1..8));
        while count > usize::from(room.empty) && needs(count) > room.bytes {
            count -= 1;
        }
        if count == 0 {
            return nothing(Next::NeedsRoom(needs(1)));
        }
        let mut slab = SlabBuilder::new(count, count * 17);
        for record in &records[..count] {
            let raw = RawRecord {
                offset: record.offset,
                timestamp: record.timestamp(),
                key: record.key.map(|_| record.key.as_slice()),
                payload: (!record.is_tombstone()).then_some(&[]),
                headers: RawHeaders(&tag(reader.ownership, record.id)),
            };
            slab.push_hashed(raw, self.keys.lane(record).unwrap_or(0));
        }
        // The member must refuse a new leader's records at offsets that it has already read.
        let diverges = first.offset < reader.position.offset && first.epoch > reader.position.epoch;
        let last = records[count - 1];
        // What a job brings back during a check of the position is fetched again.
        if !diverges && last.offset >= reader.position.offset && member.is_reading(reader.owner) {
            let new = records[..count].iter().filter(|r| r.offset >= reader.position.offset);
            // A second fetch can pass the first one, and its records there are left out.
            let read = || {
                member.assignment().views().into_iter().find(|it| it.partition == name(partition))
            };
            let read = reader.owner.is_second_fetch().then(|| read()?.progress).flatten();
            let end = read.map_or(i64::MAX, |progress| progress.read.offset);
            self.oracle.deliver(
                reader.ownership,
                !reader.owner.is_second_fetch(),
                new.filter(|record| record.offset < end),
            );
            reader.position = Position { offset: last.offset + 1, epoch: last.epoch };
        }
        let mut slab = slab.build(name(partition), first.epoch);
        if lane_name.is_some() {
            let keys = self.keys.named(lane_name);
            let lanes = Attempt::all(&slab).map(|attempt| {
                let record = &log.from(attempt.offset())[0];
                match keys.lane(record).zip(keys.lane_key(record)) {
                    _ if loses_lanes || keys.panics_for(record) => LaneKey::Failed,
                    Some((hash, key)) => LaneKey::Shared { hash, secret_hash: key.into() },
                    None => LaneKey::Own,
                }
            });
            let lanes = lanes.collect();
            slab = slab.with_lanes(lanes);
        }
        Read { slabs: vec![slab], next: Next::More }
    }
}
