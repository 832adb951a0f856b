//! One process: a real [`Member`], and a model of the driver around it.
//!
//! The member is ticked only when it says so, and must then have nothing left to do.

use std::collections::BTreeMap;
use std::time::Instant;

use lowmark_core::{
    Action, Commit, CommitError, Event, Member, Notice, Position, StoredCommit, TopicPartition,
};

use super::client::Reader;
use super::workers::Job;
use super::world::{Step, World, ms};

pub(super) fn name(partition: usize) -> TopicPartition {
    TopicPartition::new("topic", partition as i32)
}

/// The rebalance that the group waits for an answer to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Asked {
    Assign,
    Revoke { lost: bool },
}

pub(super) struct Node {
    pub(super) number: usize,
    pub(super) member: Member,
    pub(super) holds: Vec<usize>,
    pub(super) asked: Option<Asked>,
    pub(super) evicted: bool,
    pub(super) generation: u32,
    pub(super) readers: BTreeMap<usize, Reader>,
    pub(super) jobs: BTreeMap<u64, Job>,
    /// The commit requests that have no answer yet.
    pub(super) requests: Vec<u64>,
    in_flight: Option<Vec<(usize, StoredCommit)>>,
    /// For each partition, the commit that it started from or that was last acknowledged.
    pub(super) known: BTreeMap<usize, StoredCommit>,
    /// Whether the present revoke cannot hand everything over.
    excused: bool,
    wake_at: Option<Instant>,
    pub(super) fetching: bool,
    /// Lookups are answered in order, as one thread does them.
    lookups_until: Instant,
    pub(super) stop_by: Option<Instant>,
    closed: bool,
}

impl Node {
    pub(super) fn new(number: usize, world: &World) -> Self {
        let (holds, readers, jobs, requests, known) = Default::default();
        let (asked, in_flight, wake_at, stop_by) = Default::default();
        let (evicted, excused, fetching, closed) = Default::default();
        let (member, lookups_until) = (Member::new(world.settings, world.limits), world.now);
        Self {
            number,
            member,
            holds,
            asked,
            evicted,
            generation: 0,
            readers,
            jobs,
            requests,
            in_flight,
            known,
            excused,
            wake_at,
            fetching,
            lookups_until,
            stop_by,
            closed,
        }
    }
}

impl World {
    /// Lets something happen to a node, if it lives, and then all that follows from it.
    pub(super) fn visit(&mut self, number: usize, happen: impl FnOnce(&mut Self, &mut Node)) {
        let Some(mut node) = self.nodes.get_mut(number).and_then(Option::take) else { return };
        happen(self, &mut node);
        for round in 0.. {
            assert!(round < 1000, "the driver spins");
            self.start_jobs(&mut node);
            let is_due = node.wake_at.is_some_and(|at| at <= self.now);
            if !(node.member.pipeline.take_attention() || is_due) || node.closed {
                break;
            }
            node.member.tick(self.now);
            self.drive(&mut node);
        }
        if node.closed {
            return self.node_left();
        }
        assert!(node.member.pipeline.take_roomy().is_empty(), "room appeared without a word");
        let timeout = node.member.timeout();
        assert!(
            timeout.is_none() || node.wake_at.is_some() && node.wake_at <= timeout,
            "overslept"
        );
        if timeout.is_some() && self.random.u8(..4) == 0 {
            node.member.tick(self.now);
            assert!(node.member.poll().is_none(), "something was due, and nothing said so");
            self.drive(&mut node);
            self.start_jobs(&mut node);
        }
        assert!(node.stop_by.is_none_or(|by| self.now <= by), "the shutdown is late");
        self.check_no_stall(&node);
        self.nodes[number] = Some(node);
    }

    pub(super) fn tell(&mut self, node: &mut Node, event: Event) {
        self.narrate(format_args!("node {} hears {event:?}", node.number));
        match &event {
            Event::Assigned(_) => node.asked = Some(Asked::Assign),
            Event::Revoked { partitions, lost } => {
                (node.asked, node.excused) = (Some(Asked::Revoke { lost: *lost }), *lost);
                let readers = partitions.iter().filter_map(|p| node.readers.get(&number(p)));
                readers.for_each(|reader| self.oracle.revoke(reader.ownership, *lost));
            }
            Event::Committed(result) => {
                let commits = node.in_flight.take().expect("a commit was sent");
                node.known.extend(commits.into_iter().filter(|_| result.is_ok()));
                node.excused |= matches!(result, Err(CommitError::Evicted(_)));
            }
            Event::Located(answers) => {
                let commits = answers.iter().filter_map(|(query, facts)| {
                    Some((number(&query.partition), facts.as_ref()?.commit.clone()?))
                });
                node.known.extend(commits);
            }
            Event::Shutdown | Event::Abandon => self.begin_stop(node),
            _ => {}
        }
        node.member.handle(event, self.now);
        self.drive(node);
    }

    fn begin_stop(&self, node: &mut Node) {
        let allowed = self.settings.drain_timeout + self.settings.close_timeout;
        node.stop_by.get_or_insert(self.now + allowed);
    }

    fn drive(&mut self, node: &mut Node) {
        while let Some(action) = node.member.poll() {
            self.act(node, action);
        }
        for owner in node.member.pipeline.take_roomy() {
            node.readers.values_mut().filter(|r| r.owner == owner).for_each(|r| r.full = false);
            self.plan_fetch(node);
        }
        let timeout = node.member.timeout();
        if let Some(at) = timeout.filter(|_| timeout != node.wake_at) {
            self.after(at.saturating_duration_since(self.now), Step::Wake(node.number));
        }
        node.wake_at = timeout;
    }

    fn act(&mut self, node: &mut Node, action: Action) {
        assert!(!node.closed, "{action:?} follows the close");
        self.narrate(format_args!("node {} does {action:?}", node.number));
        match action {
            Action::Locate(queries) => {
                let answer = |query: lowmark_core::Query| {
                    let facts = self.logs[number(&query.partition)].locate(&query);
                    (query, Some(facts).filter(|_| !self.strikes(10)))
                };
                let event = Event::Located(queries.into_iter().map(answer).collect());
                self.answer_lookup(node, event);
            }
            Action::RunHook { serial, .. } => {
                let (wait, ok) = (self.delay(), !self.strikes(40));
                self.after(wait, Step::Tell(node.number, Event::HookDone { serial, ok }));
            }
            Action::Assign(fetches) => {
                assert!(node.asked.take() == Some(Asked::Assign), "nobody asked for this");
                self.follow(node, fetches);
                self.plan_coordination();
            }
            Action::Refetch(fetches) => self.follow(node, fetches),
            Action::Unassign(partitions) => self.unassign(node, &partitions),
            Action::Interrupt => self.interrupt(node),
            Action::Commit { commits, limit } => self.commit(node, commits, limit),
            Action::Report { requests, .. } => {
                let open = node.requests.len();
                node.requests.retain(|request| !requests.contains(request));
                assert_eq!(open - node.requests.len(), requests.len(), "answered twice");
            }
            Action::Notify(Notice::Uncommitted(_)) => node.excused = true,
            Action::Fail(_) => {
                node.excused = true;
                self.begin_stop(node);
            }
            Action::Close(deadline) => {
                assert!(self.now <= deadline && Some(deadline) <= node.stop_by);
                node.closed = true;
                self.hand_over(node, &node.holds.clone());
            }
            Action::Save { .. } => unreachable!("there is no store"),
            Action::Notify(_) | Action::CancelHook => {}
        }
    }

    fn answer_lookup(&mut self, node: &mut Node, event: Event) {
        node.lookups_until = node.lookups_until.max(self.now + self.delay());
        self.after(node.lookups_until - self.now, Step::Tell(node.number, event));
    }

    pub(super) fn survey(&mut self, node: &mut Node) {
        self.after(ms(400), Step::Survey(node.number));
        let survey = |p: TopicPartition| (p.clone(), self.logs[number(&p)].survey());
        let event = Event::Surveyed(node.member.assignment().into_iter().map(survey).collect());
        self.answer_lookup(node, event);
    }

    fn unassign(&mut self, node: &mut Node, partitions: &[TopicPartition]) {
        let Some(Asked::Revoke { lost }) = node.asked.take() else { panic!("nobody asked") };
        let partitions: Vec<_> = partitions.iter().map(number).collect();
        self.hand_over(node, &partitions);
        node.holds.retain(|partition| !partitions.contains(partition));
        node.generation += 1;
        node.evicted &= !lost;
        node.excused &= node.stop_by.is_some();
        self.plan_coordination();
    }

    fn hand_over(&mut self, node: &mut Node, partitions: &[usize]) {
        let is_whole = self.settings.checkpoint_limit.min(self.metadata_limit) == 4096;
        for partition in partitions {
            let known = node.known.remove(partition);
            let Some(reader) = node.readers.remove(partition) else { continue };
            if is_whole && !node.excused && !node.evicted {
                self.oracle.check_handed_over(reader.ownership, &self.logs[*partition], known);
            }
            self.oracle.revoke(reader.ownership, true);
        }
    }

    fn commit(&mut self, node: &mut Node, commits: Vec<Commit>, limit: usize) {
        let store = |Commit { partition, epoch, checkpoint, .. }| {
            let position = Position { offset: checkpoint.offset, epoch };
            let commit = StoredCommit { position, metadata: checkpoint.encode(limit).text.into() };
            self.oracle.check_commit(&self.logs[number(&partition)], &commit);
            assert!(node.holds.contains(&number(&partition)), "a commit for another's partition");
            (number(&partition), commit)
        };
        let commits: Vec<_> = commits.into_iter().map(store).collect();
        assert!(node.asked != Some(Asked::Revoke { lost: true }), "a commit after a loss");
        assert!(node.in_flight.replace(commits.clone()).is_none(), "two commits in flight");
        // A commit that fails may be lost, or be stored before or after its failure is known.
        let (fails, number, generation) = (self.strikes(5), node.number, node.generation);
        if fails {
            let (wait, error) = (self.delay(), CommitError::Other("timed out".into()));
            self.after(wait, Step::Tell(number, Event::Committed(Err(error))));
        }
        if !fails || self.random.bool() {
            let wait = self.delay();
            self.after(wait, Step::Store { node: number, generation, commits, answers: !fails });
        }
    }
}

pub(super) fn number(partition: &TopicPartition) -> usize {
    partition.partition() as usize
}
