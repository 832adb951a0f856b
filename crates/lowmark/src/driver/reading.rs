//! Moves records from the client's queues into the pipeline, as far as there is room.
//!
//! A full partition is simply not read. The client stops fetching it when its queue is full too,
//! so brief back-pressure needs no pause, which would throw the prefetch away.

use std::time::Instant;

use lowmark_core::{Admitted, Event, Owner, TopicPartition};
use lowmark_kafka::{Next, Read};

use super::Driver;
use crate::{Error, ErrorKind};

impl Driver<'_> {
    /// Gives each readable partition one turn.
    pub(super) fn read(&mut self) {
        self.readable.append(&mut self.consumer.take_readable());
        for owner in std::mem::take(&mut self.readable) {
            let room = self.shared.core.lock().member.pipeline.room(owner);
            if let Some((partition, read)) = room.and_then(|room| self.consumer.read(owner, room)) {
                self.admit(owner, partition, read);
            }
        }
    }

    fn admit(&mut self, owner: Owner, partition: TopicPartition, Read { slabs, mut next }: Read) {
        let mut disproved = false;
        self.shared.with(|core| {
            for slab in slabs {
                match core.member.pipeline.admit(owner, slab) {
                    Admitted::Yes => {}
                    Admitted::CheckpointDisproved(offset) => {
                        disproved = true;
                        core.member.disproved(&partition, offset, Instant::now());
                    }
                    Admitted::Diverged => return next = Next::Displaced,
                }
            }
            match next {
                Next::End(offset) => core.member.pipeline.advance(owner, offset),
                Next::Room(bytes) => core.member.pipeline.want_room(owner, bytes),
                _ => {}
            }
        });
        if disproved {
            self.shared.wake_driver();
            let group = &self.shared.group;
            tracing::warn!(target: "lowmark", group, "{partition} was cut under its checkpoint, whose rest is ignored");
        }
        match next {
            Next::Empty | Next::Room(_) => {}
            Next::More | Next::End(_) => _ = self.readable.insert(owner),
            Next::Trouble(error) => {
                self.readable.insert(owner);
                self.trouble(error.context(partition));
            }
            Next::Displaced => {
                self.consumer.halt(owner);
                self.events.push(Event::Displaced(partition));
            }
            Next::Unreadable(why) => {
                let message = format!("{partition} has records that cannot be read: {why}");
                self.shared.fail(Error::about(
                    ErrorKind::Unreadable,
                    Some(partition),
                    None,
                    None,
                    message,
                ));
            }
        }
    }
}
