//! Connects the group client with the core's [`Membership`](lowmark_core::Membership): joining,
//! answering rebalances, replacing a dead client, and leaving.

use std::thread;
use std::time::{Duration, Instant};

use lowmark_core::{Answer, Cause, ClientError, CommitError, Event, LONGEST_WAIT, Recovery, State};
use lowmark_kafka::GroupEvent;

use super::bypass::Bypass;
use super::trace::names;
use super::unassigned::{Found, Search};
use super::{Driver, connect};
use crate::metrics::Count;
use crate::output::OutputWriter;
use crate::problems::Source;
use crate::settings::Settings;
use crate::{Error, ErrorKind, TopicPartition};

/// How often a closing client is asked whether it has left. It sends no event when it has.
const CLOSE_POLL: Duration = Duration::from_millis(10);
/// The time for the client to report its last revoke. If it is destroyed before that is answered,
/// `rd_kafka_thread_main` in rdkafka.c spins.
const SHORTEST_CLOSE: Duration = Duration::from_millis(100);

impl Driver<'_> {
    /// Joins the group once the cluster has answered, or gives up at the start-up deadline.
    pub(super) fn start(&mut self) {
        let Some(start_by) = self.start_by else { return };
        let Settings { sources, brokers, startup_timeout, .. } = &self.setup.settings;
        let outputs = self.setup.outputs.as_ref().map_or(Ok(()), OutputWriter::readiness);
        match self.lookups.readiness().and(outputs) {
            Ok(()) if sources.fixed.is_empty() => {
                self.subscribed.clear();
                self.subscribe();
                // A client cannot subscribe to nothing, and a member without partitions is ready.
                self.events.extend(self.subscribed.is_empty().then_some(Event::Joined));
            }
            Ok(()) => self.events.push(Event::Assigned(sources.fixed.clone())),
            Err(Some(error)) if self.membership.is_refusal_at_start(&error, self.state()) => {
                return self.shared.fail(Error::client(error));
            }
            Err(_) if Instant::now() < start_by => return,
            Err(Some(error)) if error.cause == Cause::Missing => {
                return self.shared.fail(Error::client(error));
            }
            Err(_) => {
                let mut message = format!(
                    "no answer from {brokers:?} within {startup_timeout:?} \
                     (are the address and security.protocol right?)"
                );
                if let Some(problem) = self.shared.problems.list().first() {
                    message = format!("{message}: {problem}");
                }
                return self.shared.fail(Error::new(ErrorKind::Unreachable, message));
            }
        }
        self.start_by = None;
        self.events.push(Event::ClusterAnswered);
        self.shared.problems.note_started();
    }

    /// Changes the subscription when the patterns match other topics.
    pub(super) fn follow_patterns(&mut self) {
        let is_joined = self.start_by.is_none() && !self.membership.is_replacing();
        if is_joined && !self.setup.patterns.is_empty() && self.is_settled() {
            self.subscribe();
        }
    }

    fn subscribe(&mut self) {
        let topics =
            Vec::from_iter(&self.lookups.matching.found() | &self.setup.settings.sources.topics);
        if topics == self.subscribed {
            return;
        }
        let changed = if topics.is_empty() {
            let group = &self.shared.group;
            tracing::info!(target: "lowmark", group, "leaving the group until a topic matches");
            self.lookups.unassigned.set_search(None);
            self.client.unsubscribe()
        } else {
            tracing::debug!(target: "lowmark", "subscribing to {topics:?}");
            self.client.subscribe(&topics)
        };
        if let Some(error) = changed.err().filter(|_| !self.client.is_dead()) {
            let message = format!("cannot subscribe to {topics:?}: {error}");
            self.shared.fail(Error::new(ErrorKind::Config, message));
        }
        self.subscribed = topics;
    }

    /// Replaces a client that is in trouble, if its certificate files have changed.
    pub(super) fn renew_certificates(&mut self) {
        let problems = &self.shared.problems;
        if (problems.has(Source::Lookup)
            || problems.has(Source::Commit)
            || problems.has(Source::Client))
            && self.state() != State::Starting
            && !self.membership.is_replacing()
            && self.client.has_old_certificates()
        {
            let why = "joining again with a new client, because the certificate files have changed";
            problems.set(Source::Group, why.to_owned());
            self.membership.replace(Instant::now());
        }
    }

    /// Takes in what the group client has to report.
    pub(super) fn poll_client(&mut self) {
        while let Some(error) = self.poll_group() {
            self.client_failed(error);
        }
        if let Some(result) = self.bypass.as_mut().and_then(Bypass::poll) {
            self.commit_ended(result);
        }
        self.take_membership_events();
    }

    /// Gives the group client's reports to the membership, up to the next error.
    fn poll_group(&mut self) -> Option<ClientError> {
        loop {
            match self.client.poll()? {
                GroupEvent::Assigned(partitions) => {
                    self.membership.assigned(partitions, &self.client.state(), Instant::now());
                }
                GroupEvent::Revoked(partitions) => {
                    self.membership.revoked(partitions, &self.client.state(), Instant::now());
                }
                GroupEvent::Committed(result) => self.commit_ended(result),
                GroupEvent::WithdrawnCommitTaken => {
                    self.member.repeat_commits(Instant::now());
                }
                GroupEvent::Error(error) => return Some(error),
            }
        }
    }

    fn commit_ended(&mut self, result: Result<(), CommitError>) {
        if let Some(sent) = self.commit_sent.take() {
            self.shared.meters.time_commit(sent.elapsed());
        }
        self.membership.committed(result);
    }

    /// Queues the membership's events for the member, and makes the rebalances visible.
    pub(super) fn take_membership_events(&mut self) {
        let (shared, group) = (self.shared, &self.shared.group);
        while let Some(event) = self.membership.poll() {
            match &event {
                Event::Joined => shared.problems.clear(Source::Group),
                Event::Assigned(partitions) => {
                    if self.setup.config.is_classic_and_static() {
                        let topics = self.subscribed.iter().cloned().collect();
                        self.lookups.unassigned.set_search(Some(Search::WithoutMember(topics)));
                    }
                    shared.problems.clear(Source::Group);
                    self.log_rebalance(partitions);
                    shared.meters.count(Count::Rebalances, 1);
                }
                Event::Revoked { partitions, lost: true } => {
                    tracing::warn!(target: "lowmark", group, "lost: {}", names(partitions));
                }
                Event::Revoked { partitions, lost: false } => {
                    tracing::debug!(target: "lowmark", "the group revokes {}", names(partitions));
                    self.revoked.extend(partitions.iter().cloned());
                }
                _ => {}
            }
            self.events.push(event);
        }
    }

    /// Under every protocol a rebalance ends with an assignment, which may be empty. The line for it
    /// also has what the member has given up.
    fn log_rebalance(&mut self, assigned: &[TopicPartition]) {
        assigned.iter().for_each(|partition| _ = self.revoked.remove(partition));
        let revoked = Vec::from_iter(std::mem::take(&mut self.revoked));
        let changes = [("revoked", &revoked[..]), ("assigned", assigned)];
        let changes = changes.iter().filter(|(_, partitions)| !partitions.is_empty());
        let line = Vec::from_iter(changes.map(|(how, which)| format!("{how}: {}", names(which))));
        if !line.is_empty() {
            tracing::info!(target: "lowmark", group = self.shared.group, "{}", line.join("; "));
        }
    }

    /// Whether the client must be given the member's answer to its oldest rebalance.
    pub(super) fn takes_answer(&mut self) -> bool {
        self.membership.answer(Instant::now()) != Some(Answer::Skip)
    }

    pub(super) fn observe_session(&mut self) {
        self.membership.observe(&self.client.state(), self.state(), Instant::now());
    }

    pub(super) fn client_failed(&mut self, error: ClientError) {
        let problems = &self.shared.problems;
        match self.membership.failed(&error, &self.client.state(), self.state(), Instant::now()) {
            Recovery::Wait => problems.set(Source::Client, error.message),
            Recovery::Replace => {
                problems.set(Source::Group, format!("joining again with a new client: {error}"));
            }
            Recovery::Ignore => {}
            Recovery::Stop => self.shared.fail(Error::client(error)),
        }
    }

    pub(super) fn replace_client_if_due(&mut self) -> Result<(), Error> {
        if !self.membership.is_replacing() || !self.events.is_empty() {
            return Ok(());
        }
        let client = self.client.state();
        let is_due = self.membership.tick(self.member, &client, Instant::now());
        if is_due {
            if !self.client.is_dead() {
                // The rebalances of its closing are not for the member, which has no partitions.
                let next = std::mem::take(&mut self.membership);
                self.leave_group(Instant::now() + self.setup.settings.member.close_timeout);
                self.membership = next;
            }
            (self.client, self.lookups) = connect(self.shared, self.setup, Vec::new())?;
            (self.bypass, self.unanswered_heartbeats) = (None, 0);
            (self.commit_sent, self.start_by) = (None, Some(Instant::now() + LONGEST_WAIT));
        }
        Ok(())
    }

    /// Compares what the clients know with the group as the broker describes it, when there is a
    /// reason to. See [`unassigned`](super::unassigned).
    pub(super) fn check_assignments(&mut self) {
        let unanswered = self.client.unanswered_heartbeats();
        if std::mem::replace(&mut self.unanswered_heartbeats, unanswered) < unanswered {
            self.lookups.unassigned.set_search(self.client.state().member_id.map(Search::OfMember));
        }
        if !self.is_settled() || self.membership.is_replacing() {
            return;
        }
        let (member, now) = (&self.setup.settings.member, Instant::now());
        let longest_revoke = member.drain_timeout + member.hook_timeout + member.close_timeout;
        let is_undecided = match self.lookups.unassigned.take_found() {
            None => return,
            Some(Found::NotInGroup) => false,
            Some(Found::OfMember { listed, is_stable }) => {
                self.membership.compare_assignment(&listed, is_stable, longest_revoke, now)
            }
            Some(Found::WithoutMember { partitions, have_commits }) => {
                let is_needed =
                    self.membership.needs_rebalance(&partitions, have_commits, longest_revoke, now);
                if is_needed == Some(true) {
                    self.rejoin_for(&partitions);
                }
                is_needed.is_none()
            }
        };
        if !is_undecided {
            self.lookups.unassigned.set_search(None);
        }
        if self.membership.is_replacing() {
            let why = "joining again with a new client, because an assignment seems lost";
            self.shared.problems.set(Source::Group, why.to_owned());
        }
    }

    fn rejoin_for(&mut self, without_member: &[TopicPartition]) {
        let (group, names) = (&self.shared.group, names(without_member));
        tracing::warn!(target: "lowmark", group, "no member has {names}: rebalancing");
        let rejoined = self.client.rejoin(&self.subscribed);
        if let Some(error) = rejoined.err().filter(|_| !self.client.is_dead()) {
            self.shared.fail(Error::new(ErrorKind::Client, format!("cannot rejoin: {error}")));
        }
    }

    /// Leaves the group, and waits until the deadline, or for `SHORTEST_CLOSE`. Returns whether it has left.
    pub(super) fn leave_group(&mut self, deadline: Instant) -> bool {
        let deadline = deadline.max(Instant::now() + SHORTEST_CLOSE);
        // The client forgets its member id as it closes. A static member stays in the group (KIP-345).
        let is_static = self.setup.config.is_classic_and_static();
        let mut member_id = self.client.state().member_id.filter(|_| !is_static);
        let closing = self.client.begin_close();
        while closing.is_ok() {
            // The client's own LeaveGroup would wait for the end of the rebalance. The group would then
            // give the member partitions, and wait a whole session for it.
            if let Some(id) = member_id.take_if(|_| self.client.waiting_since().is_some())
                && let Some(bypass) = self.bypass()
            {
                bypass.leave(id);
            }
            while self.poll_group().is_some() {}
            // The member has closed, so its rebalances are answered here. After a failed answer
            // there is nothing to do but wait for the deadline.
            while let Some(answer) = self.membership.answer(Instant::now()) {
                let _ = match answer {
                    Answer::Assign => self.client.assign(&[]),
                    Answer::Unassign(partitions) => self.client.unassign(&partitions),
                    Answer::Skip => Ok(()),
                };
            }
            let is_leaving = self.bypass.as_mut().is_some_and(Bypass::is_leaving);
            if self.client.is_closed() && !is_leaving || deadline <= Instant::now() {
                return self.client.is_closed();
            }
            thread::park_timeout(CLOSE_POLL);
        }
        false
    }

    fn is_settled(&self) -> bool {
        !self.membership.is_rebalancing() && self.member.is_settled()
    }

    pub(super) fn state(&self) -> State {
        self.member.state()
    }
}
