//! Decides what the group client's reports mean for ownership: which revokes are losses, when no
//! commit may be sent, and when to join again with a new client.
//!
//! The broker checks a commit's generation, but not whether its sender owns the partitions. So a
//! member that overlooks a loss can overwrite the next owner's commits.

mod missed;
mod session;
mod unanswered;
mod unconfirmed;
mod unowned;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use self::missed::Doubt;
use self::session::GroupSession;
pub use self::unanswered::Answer;
use self::unanswered::Unanswered;
use self::unconfirmed::Unconfirmed;
use self::unowned::Unowned;
use crate::{Cause, ClientError, ClientState, CommitError, Event, Member, State, TopicPartition};

/// The wait before a dead client is replaced, so that a lasting refusal causes no busy loop.
const REPLACEMENT_DELAY: Duration = Duration::from_secs(1);
/// Most rebalances end sooner, and a commit that waits for them needs no second connection.
const BYPASS_AFTER: Duration = Duration::from_millis(500);

/// What to do about a client's error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// Show the error as a problem. The client recovers by itself.
    Wait,
    /// Make a new group client when [`Membership::tick`] says so.
    Replace,
    /// Nothing, because the client is already being replaced.
    Ignore,
    /// Stop the consumer with this error.
    Stop,
}

/// What the group checks a transaction's offsets by (KIP-447).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generation {
    /// The member id.
    pub member_id: String,
    /// The generation, or under `group.protocol=consumer` the member epoch.
    pub number: i32,
}

/// Stands between the group client and the [`Member`]. Give it all that the client reports, and
/// give the member all that [`poll`](Self::poll) returns.
#[derive(Default)]
pub struct Membership {
    /// Whether the group uses `group.protocol=consumer` (KIP-848).
    consumer_protocol: bool,
    unanswered: Unanswered,
    /// Under the eager protocol, the generation of the last assignment.
    eager_generation: Option<i32>,
    /// The client's state at the last assignment or revoke.
    reported: ClientState,
    /// The partitions that it has reported as assigned, and not as revoked.
    held: BTreeSet<TopicPartition>,
    /// Whether it has kept partitions from a session that has ended.
    has_outlived_session: bool,
    unconfirmed: Option<Unconfirmed>,
    /// Set while the broker's description suggests that an assignment was lost on its way.
    doubt: Option<Doubt>,
    unowned: Unowned,
    session: GroupSession,
    /// Set while the client is dead or stuck: the earliest time to replace it.
    replace_at: Option<Instant>,
    /// Whether the client still has its session, but will take part in no further rebalance.
    is_stuck: bool,
    commit_in_flight: bool,
    events: VecDeque<Event>,
}

impl Membership {
    /// The membership of a client that has not joined yet.
    pub fn new(consumer_protocol: bool) -> Self {
        Self { consumer_protocol, ..Self::default() }
    }

    /// The next event for the member.
    pub fn poll(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The client reports an assignment.
    pub fn assigned(
        &mut self,
        partitions: Vec<TopicPartition>,
        client: &ClientState,
        now: Instant,
    ) {
        self.session.observe(client, now);
        self.session.joined(now);
        self.unowned.assigned();
        self.held.retain(|_| !client.is_eager);
        self.note_rebalance(client, now);
        self.held.extend(partitions.iter().cloned());
        self.eager_generation = client.generation.filter(|_| client.is_eager);
        self.unconfirmed = (client.generation.filter(|_| self.consumer_protocol))
            .map(|epoch| Unconfirmed::new(partitions.clone(), epoch));
        if let Some(lost) = self.unanswered.assigned(&partitions, client.is_eager) {
            self.lose_overtaken(lost);
            // librdkafka keeps the second half of the cooperative rebalance that was overtaken
            // (`rkcg_rebalance_incr_assignment` in rdkafka_cgrp.c). It then believes that it is
            // still rebalancing, and the group's next rebalance would wait for it until it times out.
            if !client.is_eager && !self.consumer_protocol && self.replace_at.is_none() {
                tracing::debug!(target: "lowmark", "the group client is stuck, and will be replaced");
                (self.replace_at, self.is_stuck) = (Some(now), true);
            }
        }
        self.events.push_back(Event::Assigned(partitions));
    }

    /// The client reports a revoke.
    pub fn revoked(&mut self, partitions: Vec<TopicPartition>, client: &ClientState, now: Instant) {
        partitions.iter().for_each(|partition| _ = self.held.remove(partition));
        let is_new_session = self.note_rebalance(client, now);
        let last = self.unconfirmed.take().zip(client.generation);
        let given_away =
            last.is_some_and(|(last, epoch)| last.was_given_away(&partitions, epoch, now));
        if given_away {
            tracing::debug!(target: "lowmark", "a revoke of unconfirmed partitions is a loss");
        }
        if let Some(lost) = self.unanswered.revoked(&partitions) {
            self.lose_overtaken(lost);
        }
        let lost = given_away || is_new_session || self.is_lost(client);
        self.events.push_back(Event::Revoked { partitions, lost });
    }

    /// Takes the oldest rebalance that waits for an answer, if any does. Call it for each
    /// [`Assign`](crate::Action::Assign) and [`Unassign`](crate::Action::Unassign) of the member.
    pub fn answer(&mut self, now: Instant) -> Option<Answer> {
        let answer = self.unanswered.answer();
        if let (Some(Answer::Assign), Some(assignment)) = (&answer, &mut self.unconfirmed) {
            assignment.answered(now);
        }
        answer
    }

    /// Whether a rebalance waits for its answer.
    pub fn is_rebalancing(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Whether a commit may be sent now. If it may, report its result to
    /// [`committed`](Self::committed). If it may not, the member is told that it failed.
    pub fn begin_commit(&mut self, client: &ClientState) -> bool {
        // librdkafka sends a commit with explicit offsets even after a loss
        // (`rd_kafka_cgrp_offsets_commit` in rdkafka_cgrp.c), which can fence a static member.
        self.commit_in_flight = !self.is_lost(client);
        if !self.commit_in_flight {
            self.events.push_back(Event::Committed(Err(CommitError::lost())));
        }
        self.commit_in_flight
    }

    /// The generation to send with a transaction's offsets, unless the partitions are lost.
    ///
    /// The client can be in a newer generation before it reports what the member has lost there. The
    /// group would accept that one, so this is the last generation whose assignment the member knows.
    pub fn generation(&self, client: &ClientState, now: Instant) -> Option<Generation> {
        let number = match self.consumer_protocol {
            // The member epoch also rises without a report, when other members change.
            true => self.unconfirmed.as_ref().and_then(|it| it.epoch(now)).or(client.generation),
            false => {
                self.reported.generation.filter(|_| self.reported.member_id == client.member_id)
            }
        };
        // The group checks nothing in offsets that have neither a member id nor a generation.
        let (member_id, number) = client.member_id.clone().zip(number.filter(|&it| it >= 0))?;
        (!self.is_lost(client)).then_some(Generation { member_id, number })
    }

    /// A commit waits for a JoinGroup that was sent at `join_sent`. Returns the generation with which
    /// to send it on a second connection, once that is due.
    ///
    /// The broker answers a JoinGroup when every member has joined or timed out, and takes the old
    /// generation's commits until then. It refuses them once any partition can have a new owner.
    ///
    /// A commit that `is_sent` already is repeated by the client if its connection breaks, and could then
    /// replace a newer one. So it is passed only in a shutdown, which would otherwise commit nothing.
    pub fn bypass_commit(
        &self,
        client: &ClientState,
        join_sent: Instant,
        is_sent: bool,
        state: State,
        now: Instant,
    ) -> Option<Generation> {
        let is_due = join_sent + BYPASS_AFTER <= now && (!is_sent || state == State::Stopping);
        self.generation(client, now).filter(|_| is_due)
    }

    /// A static member has found these partitions without a member in its stable classic group. Returns
    /// whether to make the group rebalance, or `None` if the group must be described again.
    ///
    /// A cooperative group is stable while a partition's old owner drains (KIP-429). Such a partition
    /// has a commit, so those with commits are given `longest_revoke` to get their next owner.
    pub fn needs_rebalance(
        &mut self,
        without_member: &[TopicPartition],
        have_commits: bool,
        longest_revoke: Duration,
        now: Instant,
    ) -> Option<bool> {
        let may_be_draining = have_commits && !self.reported.is_eager;
        let wait = if may_be_draining { longest_revoke } else { Duration::ZERO };
        self.unowned.need_rebalance(without_member, wait, now)
    }

    /// The client reports a commit's result.
    pub fn committed(&mut self, result: Result<(), CommitError>) {
        self.commit_in_flight = false;
        self.events.push_back(Event::Committed(result));
    }

    /// Looks for the changes that the client does not report. Call it about once a second.
    pub fn observe(&mut self, client: &ClientState, state: State, now: Instant) {
        // Under `group.protocol=consumer`, librdkafka reports an assignment only if it differs
        // from the present one (`rd_kafka_cgrp_consumer_handle_next_assignment` in rdkafka_cgrp.c).
        // So an empty first assignment shows only as a member epoch.
        if self.consumer_protocol && state == State::Starting && client.generation > Some(0) {
            self.session.joined(now);
            self.events.push_back(Event::Joined);
        }
        self.session.observe(client, now);
    }

    /// Decides about an error of the group client.
    pub fn failed(
        &mut self,
        error: &ClientError,
        client: &ClientState,
        state: State,
        now: Instant,
    ) -> Recovery {
        if self.replace_at.is_some() {
            return Recovery::Ignore;
        }
        self.session.observe(client, now);
        let recovery = match error.cause {
            Cause::InstanceTaken => Recovery::Replace,
            Cause::Fenced if self.session.may_rejoin_when_fenced(now) => Recovery::Replace,
            Cause::Fenced | Cause::Fatal => Recovery::Stop,
            _ if self.is_refusal_at_start(error, state) => Recovery::Stop,
            _ => Recovery::Wait,
        };
        self.replace_at = (recovery == Recovery::Replace).then_some(now + REPLACEMENT_DELAY);
        recovery
    }

    /// Gives up a client that is stuck where a new one would not be. Its partitions are drained, and
    /// their commit is tried.
    pub fn replace(&mut self, now: Instant) {
        if self.replace_at.is_none() {
            (self.replace_at, self.is_stuck) = (Some(now), true);
        }
    }

    /// Whether an error is a refusal that stops the consumer, because it has never joined. After
    /// a join, a refusal is waited out: a rotation of tokens or permissions can cause it.
    pub fn is_refusal_at_start(&self, error: &ClientError, state: State) -> bool {
        matches!(error.cause, Cause::Refused | Cause::Config)
            && !self.session.has_joined()
            && state == State::Starting
    }

    /// Whether the client is dead or stuck, and waits for its replacement.
    pub fn is_replacing(&self) -> bool {
        self.replace_at.is_some()
    }

    /// Makes the member give up the partitions of a dead or stuck client. Returns `true` once it has,
    /// and the caller must then close that client and make a new one.
    pub fn tick(&mut self, member: &Member, client: &ClientState, now: Instant) -> bool {
        let Some(replace_at) = self.replace_at else { return false };
        if !member.is_settled() || !self.events.is_empty() {
            return false;
        }
        let partitions = member.assigned_names();
        if !partitions.is_empty() {
            if self.is_stuck {
                self.unanswered.revoked_unasked();
            }
            let lost = !self.is_stuck || self.is_lost(client);
            self.events.push_back(Event::Revoked { partitions, lost });
            return false;
        }
        if now < replace_at {
            return false;
        }
        let session = GroupSession::of_replacement();
        let old = std::mem::replace(self, Self { session, ..Self::new(self.consumer_protocol) });
        if old.commit_in_flight {
            self.committed(Err(CommitError::Other("the client was replaced".to_owned())));
        }
        true
    }

    /// A client whose session ends during a rebalance keeps its other partitions, and joins with a new
    /// member id (`rd_kafka_cgrp_revoke_all_rejoin_maybe` in rdkafka_cgrp.c). Another member may have them
    /// by then, and the group would take commits from both. Only a new client gives them up.
    ///
    /// Returns whether the session has changed since the last rebalance.
    fn note_rebalance(&mut self, client: &ClientState, now: Instant) -> bool {
        self.doubt = None;
        let before = std::mem::replace(&mut self.reported, client.clone());
        let is_new_session = before.generation.is_some() && before.member_id != client.member_id;
        if is_new_session && !self.held.is_empty() {
            tracing::debug!(target: "lowmark", "the group client has kept partitions from an ended session");
            self.has_outlived_session = true;
            self.replace(now);
        }
        is_new_session
    }

    /// An eager assignment ends with its generation. librdkafka can join the next generation
    /// without reporting a revoke (`rd_kafka_cgrp_revoke_all_rejoin` in rdkafka_cgrp.c).
    fn is_lost(&self, client: &ClientState) -> bool {
        let generations = self.eager_generation.zip(client.generation);
        client.assignment_lost
            || self.has_outlived_session
            || generations.is_some_and(|(assigned, now)| assigned != now)
    }

    fn lose_overtaken(&mut self, partitions: Vec<TopicPartition>) {
        tracing::debug!(target: "lowmark", "a new rebalance began before the last one had ended");
        self.events.push_back(Event::Revoked { partitions, lost: true });
    }
}
