//! The model of librdkafka's group client, with the ways in which it leaves a rebalance or a
//! session. It checks what the real [`Membership`](lowmark_core::Membership) makes of them.

use std::collections::VecDeque;
use std::time::Instant;

use lowmark_core::{Answer, Cause, ClientError, ClientState, Recovery, State};

use super::driver::{Node, names};
use super::world::{World, ms};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Eager,
    Cooperative,
    Consumer,
}

#[derive(Default)]
pub(super) struct Client {
    /// Tells it from the client that it replaces.
    pub(super) number: u64,
    pub(super) state: ClientState,
    /// The partitions that it has reported as assigned, and not yet given up.
    pub(super) assignment: Vec<usize>,
    /// The answers that it needs, in order.
    pub(super) expects: VecDeque<Answer>,
    /// The partitions that the coordinator counts as this client's.
    pub(super) owns: Vec<usize>,
    /// The coordinator refuses a commit from another generation.
    pub(super) generation: i32,
    /// Whether the coordinator has ended its session.
    pub(super) is_evicted: bool,
    /// Whether it is in a new eager generation, and has not reported its assignment there.
    pub(super) is_rejoining: bool,
    pub(super) is_dead: bool,
    /// Whether it has kept partitions from a session that has ended.
    pub(super) has_outlived_session: bool,
    /// Whether it will take part in no further rebalance.
    pub(super) is_stuck: bool,
    /// When it was fenced.
    pub(super) died_at: Option<Instant>,
    /// When it first joined.
    pub(super) joined_at: Option<Instant>,
    /// When it last got a new session after losing one.
    pub(super) rejoined_at: Option<Instant>,
    /// Its last rebalance, if that was an assignment, and when it was answered.
    last_assignment: Option<(Vec<usize>, Instant)>,
    /// The generation of its last assignment.
    pub(super) assigned_in: i32,
    /// Whether its last revoke cannot be told from one whose partitions were given away.
    pub(super) is_revoke_ambiguous: bool,
}

impl Client {
    pub(super) fn new(number: u64, protocol: Protocol) -> Self {
        let is_eager = protocol == Protocol::Eager;
        let state = ClientState { generation: Some(0), is_eager, ..ClientState::default() };
        Self { number, state, ..Self::default() }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.expects.is_empty()
            && !self.is_evicted
            && !self.is_rejoining
            && !self.is_dead
            && !self.is_stuck
            && !self.has_outlived_session
    }

    pub(super) fn next_generation(&mut self) {
        self.generation += 1;
        self.state.generation = Some(self.generation);
    }
}

impl World {
    pub(super) fn report_assignment(&mut self, node: &mut Node, partitions: Vec<usize>) {
        let client = &mut node.client;
        if self.protocol == Protocol::Eager {
            client.expects.clear();
            client.assignment.clear();
        }
        client.is_rejoining = false;
        client.owns.extend(&partitions);
        client.assignment.extend(&partitions);
        client.expects.push_back(Answer::Assign);
        // It cannot be given away before its answer, so the time is set then.
        client.last_assignment = Some((partitions.clone(), self.now));
        client.assigned_in = client.generation;
        node.membership.assigned(names(&partitions), &client.state, self.now);
        self.drive(node);
    }

    pub(super) fn report_revoke(&mut self, node: &mut Node, partitions: Vec<usize>) {
        let client = &mut node.client;
        let is_recent = client.last_assignment.take().is_some_and(|(new, at)| {
            self.now < at + ms(3000) && partitions.iter().all(|partition| new.contains(partition))
        });
        client.is_revoke_ambiguous = self.protocol == Protocol::Consumer
            && is_recent
            && client.generation != client.assigned_in;
        client.expects.push_back(Answer::Unassign(names(&partitions)));
        node.membership.revoked(names(&partitions), &client.state, self.now);
        self.drive(node);
    }

    /// The driver passes one of the member's answers on to the client.
    pub(super) fn answer_client(&mut self, node: &mut Node, answer: Answer) {
        let client = &mut node.client;
        if client.is_dead {
            return;
        }
        assert_eq!(client.expects.pop_front(), Some(answer.clone()), "an answer is misplaced");
        if let Answer::Unassign(revoked) = answer {
            let stays = |partition: &usize| !revoked.contains(&names(&[*partition])[0]);
            client.owns.retain(stays);
            client.assignment.retain(stays);
            // Under `group.protocol=consumer`, a fenced client waits for its rebalance to end, and then
            // reports its other partitions as lost (`rd_kafka_cgrp_consumer_serve` in rdkafka_cgrp.c).
            let has_more_to_report =
                self.protocol == Protocol::Consumer && !client.assignment.is_empty();
            if !has_more_to_report && std::mem::take(&mut client.state.assignment_lost) {
                client.is_evicted = false;
                client.has_outlived_session |= !client.assignment.is_empty();
            }
            // An eager client that is rejoining is in its next generation already.
            if !client.is_evicted && !client.is_rejoining {
                client.next_generation();
            }
        } else if let Some((_, answered_at)) = &mut client.last_assignment {
            *answered_at = self.now;
        }
        self.plan_coordination();
    }

    /// The group gives some of a node's partitions to others, without waiting for its answer.
    pub(super) fn move_on_without(&mut self, node: &mut Node) {
        let client = &mut node.client;
        if client.is_dead || client.is_evicted || client.is_rejoining {
            return;
        }
        match (self.protocol, client.expects.back().cloned(), client.last_assignment.clone()) {
            // A subscribed topic changes, and the client joins the next generation at once.
            (Protocol::Eager, Some(_), _) => {
                client.owns.clear();
                client.is_rejoining = true;
                client.next_generation();
            }
            (Protocol::Cooperative, Some(Answer::Unassign(revoked)), _) => {
                client.owns.retain(|partition| !revoked.contains(&names(&[*partition])[0]));
                client.next_generation();
                match self.random.choice(client.owns.clone()).filter(|_| self.random.bool()) {
                    Some(partition) => self.report_revoke(node, vec![partition]),
                    None => {
                        client.is_stuck = true;
                        self.report_assignment(node, Vec::new());
                    }
                }
            }
            // Another member's change raises the epoch, and leaves this assignment as it is.
            (Protocol::Consumer, None, Some(_)) if self.random.bool() => client.next_generation(),
            // A heartbeat failed during the last assignment.
            (Protocol::Consumer, None, Some((new, at))) if self.now < at + ms(2000) => {
                let Some(partition) = self.random.choice(new) else { return };
                client.owns.retain(|&owned| owned != partition);
                client.next_generation();
                self.report_revoke(node, vec![partition]);
            }
            _ => {}
        }
        self.plan_coordination();
    }

    /// A login or a permission is refused. The node must stop only if it has never joined.
    pub(super) fn refuse(&mut self, node: &mut Node) {
        let (client, state) = (&node.client, node.member.state());
        let expected = match (state, client.joined_at) {
            _ if client.is_dead || client.is_stuck || client.has_outlived_session => return,
            (State::Starting, None) => Recovery::Stop,
            // The node sees a join without an assignment a little late.
            (State::Starting, Some(_)) if client.last_assignment.is_none() => return,
            _ => Recovery::Wait,
        };
        let error = ClientError::new(Cause::Refused, "refused");
        let recovery = node.membership.failed(&error, &client.state, state, self.now);
        assert_eq!(recovery, expected, "after a refusal");
        if recovery == Recovery::Stop {
            self.tell(node, lowmark_core::Event::Shutdown);
        }
    }

    /// The coordinator refuses a static member. The cause is chosen from those that are possible
    /// now, and the node must stop only if it is a live process with the same `group.instance.id`.
    pub(super) fn fence(&mut self, node: &mut Node) {
        let client = &node.client;
        let seconds = |since: Option<Instant>| since.map(|at| (self.now - at).as_secs());
        let first_session = client.joined_at.filter(|_| client.number == 0);
        let (cause, expected) = match (self.protocol, seconds(client.rejoined_at)) {
            _ if client.is_dead
                || client.is_stuck
                || client.has_outlived_session
                || client.is_evicted =>
            {
                return;
            }
            (Protocol::Consumer, _) if client.joined_at.is_some() => return,
            (Protocol::Consumer, _) => (Cause::InstanceTaken, Recovery::Replace),
            // The coordinator died during the first join.
            _ if client.joined_at.is_none() => (Cause::Fenced, Recovery::Replace),
            // The client repeats a request under the member id of its last session.
            _ if client.state.member_id.is_none() => (Cause::Fenced, Recovery::Replace),
            (_, Some(..58)) => (Cause::Fenced, Recovery::Replace),
            // The node sees the end of a session a little late, so this is close to the limit.
            (_, Some(..62)) => return,
            // A killed predecessor's last join arrives late.
            (_, None) if seconds(first_session).is_some_and(|age| age < 10) => {
                (Cause::Fenced, Recovery::Replace)
            }
            _ => (Cause::Fenced, Recovery::Stop),
        };
        let (error, state) = (ClientError::new(cause, "fenced"), node.member.state());
        let recovery = node.membership.failed(&error, &client.state, state, self.now);
        assert_eq!(recovery, expected, "after {cause:?}");
        let again = node.membership.failed(&error, &client.state, state, self.now);
        assert!(again == Recovery::Ignore || expected == Recovery::Stop, "it is replaced twice");
        (node.client.is_dead, node.client.is_evicted) = (true, true);
        node.client.died_at = Some(self.now);
        if recovery == Recovery::Stop {
            self.tell(node, lowmark_core::Event::Shutdown);
        }
        self.drive(node);
        self.plan_coordination();
    }
}
