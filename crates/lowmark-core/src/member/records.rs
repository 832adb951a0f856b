//! What the member makes of the records that the driver reads.

use std::time::{Duration, Instant};

use super::assigned::Unreadable;
use super::end::Cut;
use super::{AssignedPartition, Member, Notice};
use crate::fetch::{Next, Read};
use crate::marks::{Mark, mark};
use crate::{Admitted, Owner, Room, TopicPartition};

/// The wait before a batch that could not be decoded is fetched again.
const UNREADABLE_RETRY: Duration = Duration::from_secs(10);

impl Member {
    /// How much may be read from a fetch now. After `None`, read again when the fetch shows in
    /// [`take_resumable`](crate::Intake::take_resumable) or is started again. Ask for the second fetches first.
    pub fn room(&mut self, fetch: Owner) -> Option<Room> {
        let owner =
            self.pipeline.intake().owner_of(fetch).filter(|&owner| self.is_fetching(owner))?;
        match fetch == owner {
            true if self.is_at_end(owner) => None,
            true => self.pipeline.intake().room(owner),
            false => self.pipeline.intake().second_fetch_room(owner),
        }
    }

    /// The room for an ownership's records that the fetcher would otherwise throw away.
    pub fn spare_room(&self, owner: Owner) -> Option<Room> {
        let is_read = self.is_fetching(owner) && !self.is_at_end(owner);
        self.pipeline.intake().spare_room(owner).filter(|_| is_read)
    }

    /// Takes in what the fetcher has read. The partition's fetch may have stopped since it had the room,
    /// and then starts again from before these records.
    pub fn admit(&mut self, fetch: Owner, read: Read, now: Instant) {
        let owner = self.pipeline.intake().owner_of(fetch).filter(|&owner| self.is_fetching(owner));
        let Some((owner, partition)) = owner.zip(self.partition(fetch)) else { return };
        self.pipeline.note_time(now);
        self.note_readability(fetch, &partition, &read, now);
        if fetch == owner {
            self.admit_first(owner, &partition, read, now);
        } else {
            self.admit_again(owner, &partition, read, now);
        }
        if !self.pipeline.read(owner, |it| it.reading().missing()).unwrap_or_default().is_empty() {
            mark(Mark::RecordsMissing);
            self.check_position(&partition, now);
        }
    }

    fn note_readability(
        &mut self,
        fetch: Owner,
        partition: &TopicPartition,
        read: &Read,
        now: Instant,
    ) {
        let Some(ownership) =
            self.assigned.get_mut(partition).and_then(AssignedPartition::ownership_mut)
        else {
            return;
        };
        let is_catch_up = fetch.is_catch_up();
        if let Next::Unreadable(why) = &read.next {
            mark(Mark::Unreadable);
            let (why, retry_at) = (why.as_str().into(), now + UNREADABLE_RETRY);
            ownership.unreadable = Some(Unreadable { why, is_catch_up, retry_at });
        } else if !read.slabs.is_empty() || matches!(read.next, Next::End(_)) {
            ownership.unreadable.take_if(|it| it.is_catch_up == is_catch_up);
        }
    }

    fn admit_first(&mut self, owner: Owner, partition: &TopicPartition, read: Read, now: Instant) {
        let Cut { read, reaches_end } =
            self.end.cut(partition, &self.assigned[partition], &self.pipeline, read);
        let has_records = !read.slabs.is_empty();
        for admitted in self.pipeline.intake().admit(owner, read.slabs) {
            match admitted {
                Admitted::Yes => {}
                Admitted::CheckpointDisproved(offset) => {
                    self.notify(Notice::CheckpointDisproved(partition.clone()));
                    mark(Mark::CheckpointDisproved);
                    self.void_markers(partition, offset, now);
                    self.pipeline.request_wakeup();
                }
                Admitted::Diverged => return self.check_position(partition, now),
                Admitted::Untrusted(why) => return self.distrust_lanes(partition, why, now),
            }
        }
        match read.next {
            Next::End(offset) => self.pipeline.intake().advance(owner, offset),
            Next::NeedsRoom(bytes) => self.pipeline.intake().want_room(owner, bytes),
            Next::OutOfRange => self.check_position(partition, now),
            _ => {}
        }
        if reaches_end {
            self.assigned[partition].stop_at_end(owner);
        } else if has_records {
            self.skip_restored_span(partition, now);
        }
    }

    /// The partition of a fetch, unless that has ended.
    pub fn partition(&self, fetch: Owner) -> Option<TopicPartition> {
        self.pipeline.partition(self.pipeline.intake().owner_of(fetch)?)
    }

    fn is_at_end(&self, owner: Owner) -> bool {
        let assigned = self.settings.end.and_then(|_| self.assigned.get(&self.partition(owner)?));
        assigned.is_some_and(AssignedPartition::is_at_end)
    }

    fn is_fetching(&self, owner: Owner) -> bool {
        let assigned = self.partition(owner).and_then(|partition| self.assigned.get(&partition));
        assigned.is_some_and(|assigned| assigned.is_fetching() && assigned.owner() == Some(owner))
    }
}
