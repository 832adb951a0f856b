//! Moves records from the fetcher into the member, as far as there is room. A full partition is
//! not read, and the fetcher stops fetching it when its own buffer is full too.

use std::time::Instant;

use lowmark_core::fetch::Next;
use lowmark_core::{Owner, TopicPartition};

use super::Driver;
use crate::{Error, ErrorKind};

impl Driver<'_> {
    /// Reads each readable partition once.
    pub(super) fn read(&mut self) {
        self.readable.append(&mut self.fetcher.take_readable());
        for owner in std::mem::take(&mut self.readable) {
            let Some(room) = self.shared.core.lock().member.room(owner) else { continue };
            let read = self.fetcher.read(owner, room);
            let next = read.next.clone();
            if next != Next::Empty || !read.slabs.is_empty() {
                self.shared.with(|core| core.member.admit(owner, read, Instant::now()));
            }
            self.continue_after(owner, next);
        }
    }

    fn continue_after(&mut self, owner: Owner, next: Next) {
        match next {
            Next::Empty | Next::NeedsRoom(_) => {}
            Next::More | Next::End(_) => _ = self.readable.insert(owner),
            Next::Failed(error) => {
                self.readable.insert(owner);
                if let Some(partition) = self.partition(owner) {
                    self.client_failed(error.context(partition));
                }
            }
            Next::OutOfRange => {
                if let Some(partition) = self.partition(owner) {
                    tracing::debug!(target: "lowmark", "{partition} may have left its log");
                }
            }
            Next::Unreadable(why) => {
                if let Some(partition) = self.partition(owner) {
                    let message = format!("{partition} has records that cannot be read: {why}");
                    let kind = ErrorKind::Unreadable;
                    self.shared.fail(Error::about(kind, Some(partition), None, None, message));
                }
            }
        }
    }

    fn partition(&self, owner: Owner) -> Option<TopicPartition> {
        self.shared.core.lock().member.partition(owner).cloned()
    }
}
