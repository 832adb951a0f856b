//! Decides whether a static member (KIP-345) that was fenced may join again.
//!
//! librdkafka treats `FENCED_INSTANCE_ID` as fatal (`rd_kafka_cgrp_handle_Heartbeat` and the
//! other reply handlers in rdkafka_cgrp.c). That is right when a newer process has the same
//! `group.instance.id`, but the error has three other causes:
//!
//! - A coordinator that dies during the first join has not stored the new member id. Its successor
//!   still has the old id, and fences the new one.
//! - The last join of a killed process can arrive after the join of the process that replaces it.
//! - After an outage the client can repeat a request under its old member id, and so fence itself.

use std::time::{Duration, Instant};

use crate::ClientState;

/// For this long after its first join, a member blames a fence on a predecessor that is dead. Two
/// live processes that start together with the same `group.instance.id` also fence each other.
/// Each rejoins only once, so the later one keeps the id.
const REJOIN_AFTER_FIRST_JOIN: Duration = Duration::from_secs(10);
/// For this long after the end of a session, a member blames a fence on its own old member id.
const REJOIN_AFTER_SESSION_END: Duration = Duration::from_secs(60);

/// The history of one client's sessions with the coordinator.
#[derive(Default)]
pub(super) struct GroupSession {
    member_id: Option<String>,
    /// When a session was last seen to have ended.
    ended_at: Option<Instant>,
    has_joined: bool,
    /// When the process's first client joined, for as long as that session lasts.
    first_joined_at: Option<Instant>,
    is_replacement: bool,
}

impl GroupSession {
    /// The history of a client that replaces a fenced one.
    pub(super) fn of_replacement() -> Self {
        Self { is_replacement: true, ..Self::default() }
    }

    /// librdkafka does not report the end of a session during a rebalance, so this compares member
    /// ids. While there is no new id the end moves forward, so a long outage counts from its end.
    pub(super) fn observe(&mut self, client: &ClientState, now: Instant) {
        let is_still_out = client.member_id.is_none() && self.ended_at.is_some();
        if is_still_out || self.member_id.is_some() && self.member_id != client.member_id {
            (self.ended_at, self.first_joined_at) = (Some(now), None);
        }
        self.member_id.clone_from(&client.member_id);
    }

    pub(super) fn joined(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.has_joined, true) && !self.is_replacement {
            self.first_joined_at = Some(now);
        }
    }

    pub(super) fn has_joined(&self) -> bool {
        self.has_joined
    }

    /// A replacement that has joined may not rejoin, or two live processes would keep taking the id
    /// from each other.
    pub(super) fn may_rejoin_when_fenced(&self, now: Instant) -> bool {
        let within = |since: Option<Instant>, span| since.is_some_and(|at| now < at + span);
        !self.has_joined
            || within(self.ended_at, REJOIN_AFTER_SESSION_END)
            || within(self.first_joined_at, REJOIN_AFTER_FIRST_JOIN)
    }
}
