//! The model client: it reads in small slabs, repeats itself, and can go back without a word.

use lowmark_core::{Admitted, Event, Fetch, Member, Owner, Position, RawRecord, Slab, SlabBuilder};

use super::driver::{Node, name, number};
use super::workers::tag;
use super::world::{Step, World, ms};

pub(super) struct Reader {
    pub(super) owner: Owner,
    /// The oracle's number for the ownership.
    pub(super) ownership: usize,
    position: Position,
    halted: bool,
    pub(super) full: bool,
}

impl World {
    pub(super) fn follow(&mut self, node: &mut Node, fetches: Vec<Fetch>) {
        for Fetch { partition, from, moved } in fetches {
            let partition = number(&partition);
            let Some((owner, position)) = from.filter(|_| moved) else { continue };
            let ownership = match node.readers.get(&partition) {
                Some(reader) if reader.owner == owner => reader.ownership,
                earlier => {
                    earlier.inspect(|reader| self.oracle.revoke(reader.ownership, true));
                    self.oracle.own(&self.logs[partition], node.known.get(&partition))
                }
            };
            let reader = Reader { owner, ownership, position, halted: false, full: false };
            node.readers.insert(partition, reader);
        }
        self.plan_fetch(node);
    }

    pub(super) fn plan_fetch(&mut self, node: &mut Node) {
        if !std::mem::replace(&mut node.fetching, true) {
            let wait = ms(self.random.u64(..5));
            self.after(wait, Step::Fetch(node.number));
        }
    }

    pub(super) fn fetch(&mut self, node: &mut Node) {
        node.fetching = false;
        for partition in Vec::from_iter(node.readers.keys().copied()) {
            let reader = node.readers.get_mut(&partition).expect("it was listed");
            if !reader.halted && !reader.full && self.read(&mut node.member, reader, partition) {
                self.plan_fetch(node);
            } else if node.readers[&partition].halted && !node.readers[&partition].full {
                node.readers.entry(partition).and_modify(|reader| reader.full = true);
                self.tell(node, Event::Displaced(name(partition)));
            }
        }
    }

    /// Reads one slab, and returns whether there may be more.
    fn read(&mut self, member: &mut Member, reader: &mut Reader, partition: usize) -> bool {
        let (repeats, seeks_back) = (self.strikes(15), self.strikes(2));
        let (log, pipeline) = (&self.logs[partition], &mut member.pipeline);
        let Some(room) = pipeline.room(reader.owner) else {
            reader.full = true;
            return false;
        };
        let mut offset = reader.position.offset;
        match log.diverged_at(reader.position) {
            // The client may go back to the cut without a word.
            Some(cut) if seeks_back && cut < log.bounds.end => offset = cut,
            None if (log.bounds.start..=log.bounds.end).contains(&offset) => {
                offset -= if repeats { self.random.i64(1..4) } else { 0 };
            }
            _ => reader.halted = true,
        }
        let records = log.from(offset);
        let Some(first) = records.first().filter(|_| !reader.halted) else {
            if !reader.halted {
                reader.position.offset = log.bounds.end;
                pipeline.advance(reader.owner, log.bounds.end);
            }
            return false;
        };
        let needs = |count| Slab::footprint(count, count * 17);
        let mut count = records.iter().take_while(|record| record.epoch == first.epoch).count();
        count = count.min(room.records).min(self.random.usize(1..8));
        while count > usize::from(room.empty) && needs(count) > room.bytes {
            count -= 1;
        }
        if count == 0 {
            reader.full = true;
            pipeline.want_room(reader.owner, needs(1));
            return false;
        }
        let mut slab = SlabBuilder::new(count, count * 17);
        for record in &records[..count] {
            let (key, payload) = (record.key.as_slice(), tag(reader.ownership, record.id));
            let (key, payload) = (record.key.map(|_| key), Some(&payload[..]));
            slab.push(RawRecord { offset: record.offset, key, payload, ..RawRecord::default() });
        }
        let slab = slab.build(name(partition), first.epoch);
        reader.halted = pipeline.admit(reader.owner, slab) == Admitted::Diverged;
        let last = records[count - 1];
        if !reader.halted && last.offset >= reader.position.offset {
            let new = records[..count].iter().filter(|r| r.offset >= reader.position.offset);
            self.oracle.deliver(reader.ownership, log, new);
            reader.position = Position { offset: last.offset + 1, epoch: last.epoch };
        }
        !reader.halted
    }
}
