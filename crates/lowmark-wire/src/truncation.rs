//! Finds out whether, and where, a log was truncated below a position from an earlier leader.
//!
//! The leader's reply to a fetch says where the position's epoch ended (KIP-320). That is also
//! below the position if only transaction markers or aborted records lie between the two. So the
//! answer is the first record from there on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use lowmark_core::fetch::{Fetch, FirstOffsets, Next};
use lowmark_core::{Cause, ClientError, NO_EPOCH, Owner, Position, Room, TopicPartition};

use crate::TokenHandle;
use crate::config::FetchConfig;
use crate::fetcher::Fetcher;
use crate::plan::Planner;

const ONE_RECORD: Room = Room { records: 1, bytes: 0, empty: true };

/// The search in one partition.
struct Search<'a> {
    partition: &'a TopicPartition,
    offset: i64,
    /// Once the leader has refused the position: no record lies between the cut and this offset.
    reached: Option<i64>,
}

/// For each position, the first offset to read from it on, which is lower if the log was truncated.
pub fn find_truncations(
    config: &FetchConfig,
    token: TokenHandle,
    positions: &[(&TopicPartition, Position)],
    timeout: Duration,
) -> FirstOffsets {
    let mut fetcher = Fetcher::new(Arc::new(config.for_probe()), token);
    let mut searches = BTreeMap::new();
    for (number, &(partition, from)) in positions.iter().enumerate() {
        let owner = Owner::outside_pipeline(number as u32);
        fetcher.planner().start(fetch(owner, partition, from));
        searches.insert(owner, Search { partition, offset: from.offset, reached: None });
    }
    let (mut found, deadline) = (FirstOffsets::new(), Instant::now() + timeout);
    while !searches.is_empty() && Instant::now() < deadline {
        fetcher.poll(Instant::now());
        if fetcher.planner().take_readable().is_empty() {
            let wake_at = fetcher.state().timeout().map_or(deadline, |at| at.min(deadline));
            thread::park_timeout(wake_at.saturating_duration_since(Instant::now()));
        }
        searches.retain(|&owner, search| {
            let Some(answer) = search.advance(fetcher.planner(), owner) else { return true };
            fetcher.planner().stop(owner);
            found.push((search.partition.clone(), answer));
            false
        });
    }
    let why = fetcher.state().problem().unwrap_or("the leader did not answer in time");
    let unanswered = Err(ClientError::new(Cause::Transient, why));
    found.extend(searches.into_values().map(|it| (it.partition.clone(), unanswered.clone())));
    found
}

impl Search<'_> {
    fn advance(&mut self, planner: &mut Planner, owner: Owner) -> Option<Result<i64, ClientError>> {
        if self.reached.is_none() && planner.cursor(self.partition).is_checked() {
            return Some(Ok(self.offset));
        }
        loop {
            let read = planner.read(owner, ONE_RECORD);
            if let Some(slab) = read.slabs.first() {
                return Some(Ok(slab.offsets().start));
            }
            match (read.next, planner.cursor(self.partition).truncated_at()) {
                (Next::End(offset), _) => self.reached = Some(offset),
                (Next::More, _) => {}
                (Next::OutOfRange, Some(cut)) if self.reached.is_none() => {
                    planner.start(fetch(owner, self.partition, Position::at(cut)));
                    self.reached = Some(cut);
                    return None;
                }
                // The leader does not know the epoch, so any record may be new.
                (Next::OutOfRange, _) => return Some(Ok(self.reached.unwrap_or(0))),
                // The consumer will report that batch when it reaches it.
                (Next::Unreadable(_), _) => return Some(Ok(self.reached.unwrap_or(self.offset))),
                _ => {
                    let is_at_end = planner.cursor(self.partition).is_caught_up();
                    return self.reached.filter(|&at| is_at_end || at >= self.offset).map(Ok);
                }
            }
        }
    }
}

fn fetch(owner: Owner, partition: &TopicPartition, from: Position) -> Fetch {
    Fetch { owner, partition: partition.clone(), from, leader_epoch: NO_EPOCH, topic_id: None }
}
