//! The model of the driver and the core: it reads when it is told to, and checks what it gets.

use lowmark_core::fetch::{Fetch, Next, Read};
use lowmark_core::{Owner, Position, Room, TopicId, TopicPartition};
use lowmark_wire::decode::ReadJob;

use super::log::Visible;
use super::world::{Step, World, ms};
use crate::batches::records;

pub(super) struct Consumer {
    pub(super) owner: Owner,
    pub(super) position: i64,
    /// The records before the position, as far as it knows.
    pub(super) seen: Visible,
    topic_id: TopicId,
    /// The log's resets when its position was last checked.
    resets: u32,
    is_read_planned: bool,
    /// The room of the job that is out.
    job_room: Option<Room>,
    /// Counts its starts.
    fetch: u64,
}

impl Consumer {
    pub(super) fn new() -> Self {
        let (owner, topic_id) = (Owner::outside_pipeline(0), TopicId(0));
        Self {
            owner,
            position: 0,
            seen: Vec::new(),
            topic_id,
            resets: 0,
            is_read_planned: false,
            job_room: None,
            fetch: 0,
        }
    }
}

impl World {
    /// Moves a consumer back to where it agrees with the log, and starts a new fetch there.
    pub(super) fn restart(&mut self, index: usize) {
        let mut owner = self.consumers[index].owner;
        if self.consumers[index].fetch == 0 || self.random.bool() {
            self.planner.stop(owner);
            owner = Owner::outside_pipeline(self.next_serial() as u32);
        }
        self.consumers[index].fetch += 1;
        let (consumer, log) = (&mut self.consumers[index], &self.logs[index]);
        let position = if consumer.topic_id == log.id() { consumer.position } else { 0 };
        let position = position.clamp(log.start, log.stable);
        let seen = log.visible.iter().copied().filter(|&(offset, _)| offset < position).collect();
        *consumer =
            Consumer { owner, position, seen, topic_id: log.id(), resets: log.resets, ..*consumer };
        self.planner.start(Fetch {
            owner,
            partition: TopicPartition::new(index.to_string(), 0),
            from: Position::at(position),
            leader_epoch: log.epoch,
            topic_id: Some(log.id()),
        });
    }

    pub(super) fn discard(&mut self, index: usize) {
        self.planner.discard(self.consumers[index].owner);
        self.plan_read(index);
    }

    pub(super) fn plan_read(&mut self, index: usize) {
        let is_stuck = index < self.setup.stuck;
        if !is_stuck && !std::mem::replace(&mut self.consumers[index].is_read_planned, true) {
            let longest = if self.happens(10) { 1500 } else { 3 };
            let wait = ms(self.random.u64(..longest));
            self.after(wait, Step::Read(index));
        }
    }

    pub(super) fn read_partition(&mut self, index: usize) {
        self.consumers[index].is_read_planned = false;
        let bytes = [0, 2000, usize::MAX][self.random.usize(..3)];
        let room = Room { records: self.random.usize(1..9), bytes, empty: self.random.bool() };
        let Consumer { owner, fetch, job_room: None, .. } = self.consumers[index] else { return };
        let wants_job = self.random.u8(..4) > 0;
        if wants_job && let Some(job) = self.planner.lend(owner, room) {
            self.consumers[index].job_room = Some(room);
            let longest = if self.happens(8) { 1500 } else { 3 };
            let wait = ms(self.random.u64(..longest));
            return self.after(wait, Step::Decoded(index, fetch, Box::new(job)));
        }
        let read = self.planner.read(owner, room);
        self.check_read(index, room, read);
    }

    pub(super) fn finish_job(&mut self, index: usize, fetch: u64, job: ReadJob) {
        let room = self.consumers[index].job_room.take().expect("it has a job");
        let Some(read) = self.planner.take_back(job.run()) else { return self.plan_read(index) };
        assert_eq!(fetch, self.consumers[index].fetch, "a job outlives its fetch");
        self.check_read(index, room, read);
    }

    fn check_read(&mut self, index: usize, room: Room, read: Read) {
        let (consumer, log) = (&mut self.consumers[index], &self.logs[index]);
        let used: usize = read.slabs.iter().map(|slab| slab.size()).sum();
        let taken = Vec::from_iter(read.slabs.iter().flat_map(records));
        assert!(used <= room.bytes || room.empty && taken.len() == 1, "a read exceeds its room");
        for record in taken {
            assert!(record.offset >= consumer.position, "offset {} is repeated", record.offset);
            let number = u64::from_be_bytes(record.key.unwrap().try_into().unwrap());
            consumer.seen.push((record.offset, number));
            consumer.position = record.offset + 1;
        }
        if let Next::End(offset) = read.next {
            assert!(offset > consumer.position);
            consumer.position = offset;
        }
        let agrees = |visible: &Visible| {
            visible.iter().filter(|&&(offset, _)| offset < consumer.position).eq(&consumer.seen)
        };
        let has_log = log.earlier.iter().chain([&log.visible]).any(agrees);
        assert!(
            has_log,
            "partition {index} was read as no log ever was, up to {}",
            consumer.position
        );
        match read.next {
            Next::Empty => {}
            Next::More | Next::End(_) | Next::NeedsRoom(_) => self.plan_read(index),
            Next::OutOfRange => {
                // A late reply can have the old id of a recreated topic.
                let has_cause = log.resets > consumer.resets || log.is_recreated;
                assert!(has_cause, "partition {index} is reset without a cause");
                self.restart(index);
            }
            other => panic!("{other:?}"),
        }
    }

    pub(super) fn has_read_all(&self) -> bool {
        let mut pairs = self.consumers.iter().zip(&self.logs).skip(self.setup.stuck);
        pairs.all(|(consumer, log)| consumer.position == log.end && consumer.seen == log.visible)
    }
}
