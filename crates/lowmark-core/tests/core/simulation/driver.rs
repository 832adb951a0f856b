//! One process: a real [`Member`] and [`Membership`], and a model of the driver around them.
//!
//! The member is ticked only when it asks to be, and must then have nothing left to do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use lowmark_core::{
    Action, Answer, Commit, CommitError, Destination, EndOffsets, Event, Hook, LaneRules, Member,
    Membership, Notice, Query, Stored, StoredCommit, TopicPartition,
};

use super::client::{Client, Protocol};
use super::fetcher::Reader;
use super::hooks::Hooks;
use super::oracle::Sight;
use super::requests::Asked;
use super::workers::Job;
use super::world::{Step, World, ms};
use crate::workers::TestExecutor;

pub(super) struct Node {
    pub(super) number: usize,
    pub(super) member: Member,
    pub(super) executor: Arc<TestExecutor>,
    pub(super) rules: LaneRules,
    pub(super) is_bounded: bool,
    /// Where a bounded run ends, and how many records had been written by then.
    pub(super) end: Option<(usize, EndOffsets)>,
    pub(super) asked: BTreeMap<u64, Asked>,
    pub(super) hooks: Hooks,
    /// Whether its `lane_by` has panicked for a record that had a lane before.
    pub(super) has_lost_lane: bool,
    /// For each partition, the log as the last lookup that was answered saw it.
    pub(super) looked_up: BTreeMap<usize, Sight>,
    /// The same for the lookups on their way, by their serials.
    looking_up: BTreeMap<(u64, usize), Sight>,
    pub(super) membership: Membership,
    pub(super) client: Client,
    pub(super) readers: BTreeMap<usize, Reader>,
    /// The second fetches, for parked lanes.
    pub(super) second_fetches: BTreeMap<usize, Reader>,
    pub(super) jobs: BTreeMap<u64, Job>,
    pub(super) paused: Vec<usize>,
    /// The commit requests that have no answer yet.
    pub(super) requests: Vec<u64>,
    /// What the store has taken of the commit that is in flight.
    pub(super) saved: Vec<Commit>,
    /// What is on its way to the coordinator. It is empty while a save is.
    pub(super) in_flight: Option<Vec<(usize, StoredCommit)>>,
    pub(super) is_writing: bool,
    /// The commits in the last transaction.
    pub(super) transaction: Vec<(usize, StoredCommit)>,
    /// For each partition, the commit that it started from or that was last acknowledged.
    pub(super) known: BTreeMap<usize, StoredCommit>,
    /// The partitions that the member was told are lost, until it has given them up.
    pub(super) lost: Vec<usize>,
    /// The partitions whose `on_revoke` has begun, until the member has given them up.
    pub(super) leaving: Vec<usize>,
    /// The partitions whose stored position differs from Kafka's, until a commit is sent for them
    /// or their ownership ends.
    differing: BTreeSet<usize>,
    /// Where the commit that has not been reported was last sent.
    committing_to: Option<Destination>,
    /// The partitions whose ownership has ended since the last save was sent.
    pub(super) ended_since_save: Vec<usize>,
    /// The jobs whose records were aborted at the last interrupt.
    interrupted: Vec<u64>,
    /// Whether the last commit failed, so that the next one may wait.
    is_backing_off: bool,
    /// Whether the present revoke could not commit all that had finished.
    pub(super) may_repeat_work: bool,
    wake_at: Option<Instant>,
    pub(super) fetching: bool,
    /// Lookups are answered in order, as one thread does them.
    lookups_until: Instant,
    pub(super) stop_by: Option<Instant>,
    closed: bool,
}

impl Node {
    pub(super) fn new(number: usize, world: &mut World) -> Self {
        let (settings, limits) = (world.choose_settings(), world.choose_limits());
        let mut member = Member::new(settings, limits);
        let executor = TestExecutor::attach(member.pipeline(), world.random.usize(1..4));
        member.pipeline().set_clock(world.now, UNIX_EPOCH + world.elapsed());
        world.store.iter().for_each(|store| member.use_store(store.kind()));
        if let Some(mode) = world.output {
            let linger = std::time::Duration::from_millis(world.random.u64(..2) * 3);
            member.use_outputs(mode, world.settings.commit_interval, linger);
        }
        Self {
            number,
            member,
            executor,
            rules: limits.lanes,
            is_bounded: settings.end.is_some(),
            end: None,
            asked: BTreeMap::new(),
            hooks: Hooks::default(),
            has_lost_lane: false,
            looked_up: BTreeMap::new(),
            looking_up: BTreeMap::new(),
            membership: Membership::new(world.protocol == Protocol::Consumer),
            client: Client::new(0, world.protocol),
            readers: BTreeMap::new(),
            second_fetches: BTreeMap::new(),
            jobs: BTreeMap::new(),
            paused: Vec::new(),
            requests: Vec::new(),
            saved: Vec::new(),
            in_flight: None,
            is_writing: false,
            transaction: Vec::new(),
            known: BTreeMap::new(),
            lost: Vec::new(),
            leaving: Vec::new(),
            differing: BTreeSet::new(),
            committing_to: None,
            ended_since_save: Vec::new(),
            interrupted: Vec::new(),
            is_backing_off: false,
            may_repeat_work: false,
            wake_at: None,
            fetching: false,
            lookups_until: world.now,
            stop_by: None,
            closed: false,
        }
    }

    /// The jobs that have an aborted record.
    fn aborted_jobs(&self) -> Vec<u64> {
        let is_aborted = |job: &Job| job.records.iter().any(|it| it.attempt.is_aborted());
        self.jobs.iter().filter(|(_, job)| is_aborted(job)).map(|(&serial, _)| serial).collect()
    }

    /// A start position from the store goes to Kafka without waiting for a timer or a request.
    fn check_kafka_follows_store(&self) {
        let may_wait = self.committing_to.is_some()
            || self.is_backing_off
            || !self.client.is_settled()
            || self.stop_by.is_some();
        let is_read = |partition| self.readers.get(partition).is_some_and(|it| !it.is_stopped);
        assert!(may_wait || !self.differing.iter().any(is_read), "Kafka does not follow the store");
    }
}

impl World {
    /// Lets something happen to a node, if it still runs, and then all that follows from it.
    pub(super) fn visit(&mut self, number: usize, happen: impl FnOnce(&mut Self, &mut Node)) {
        let Some(mut node) = self.nodes.get_mut(number).and_then(Option::take) else { return };
        happen(self, &mut node);
        for round in 0.. {
            assert!(round < 1000, "the driver spins");
            self.start_jobs(&mut node);
            let is_due = node.wake_at.is_some_and(|at| at <= self.now);
            if !(node.executor.take_wakeup() || is_due) || node.closed {
                break;
            }
            node.member.tick(self.now);
            self.drive(&mut node);
        }
        node.member.verify();
        if node.closed {
            return self.node_left();
        }
        assert!(
            node.member.pipeline().intake().take_resumable().is_empty(),
            "room appeared without a wake-up"
        );
        let timeout = node.member.timeout();
        assert!(
            timeout.is_none() || node.wake_at.is_some() && node.wake_at <= timeout,
            "the timeout moved closer without a wake-up"
        );
        if timeout.is_some() && self.random.u8(..4) == 0 {
            node.member.tick(self.now);
            let due = node.member.poll();
            assert!(due.is_none(), "something was due without a wake-up: {due:?}");
            self.drive(&mut node);
            self.start_jobs(&mut node);
        }
        assert!(node.stop_by.is_none_or(|by| self.now <= by), "the shutdown is late");
        node.member.pipeline().verify();
        self.check_no_stall(&node);
        node.check_kafka_follows_store();
        let are_interrupted = node.aborted_jobs().iter().all(|job| node.interrupted.contains(job));
        assert!(are_interrupted, "an aborted handler runs on");
        self.nodes[number] = Some(node);
    }

    pub(super) fn tell(&mut self, node: &mut Node, event: Event) {
        self.handle(node, event);
        self.drive(node);
    }

    fn handle(&mut self, node: &mut Node, event: Event) {
        self.print(format_args!("node {} hears {event:?}", node.number));
        match &event {
            Event::Revoked { partitions, lost } => {
                let partitions = Vec::from_iter(partitions.iter().map(number));
                let client = &node.client;
                let is_gone = |p| {
                    client.is_evicted || client.has_outlived_session || !client.owns.contains(p)
                };
                // Under the eager protocol, the next generation may have assigned it again.
                let is_loss = partitions.iter().all(is_gone) || self.protocol == Protocol::Eager;
                assert!(
                    is_loss || client.is_revoke_ambiguous || !lost,
                    "an ordinary revoke is taken for a loss"
                );
                // A stuck client's partitions are given up unasked, perhaps before it hears of an
                // eviction.
                let is_unheard = client.is_stuck && client.is_evicted;
                let is_known_loss = client.is_dead
                    || client.state.assignment_lost
                    || !is_unheard && partitions.iter().any(|p| !client.owns.contains(p));
                assert!(*lost || !is_known_loss, "a loss is taken for an ordinary revoke");
                node.may_repeat_work |= lost;
                let readers = partitions.iter().filter_map(|p| node.readers.get(p));
                readers.for_each(|reader| self.oracle.revoke(reader.ownership, *lost));
                node.lost.extend(partitions.iter().filter(|_| *lost));
            }
            Event::Committed(result) => {
                let mut commits = node.in_flight.take().expect("a commit was sent");
                // The next ownership starts from the store, where a late save may have replaced it.
                commits.retain(|it| self.store.is_none() || !node.ended_since_save.contains(&it.0));
                node.known.extend(commits.into_iter().filter(|(partition, _)| match result {
                    Err(CommitError::Refused(all)) => {
                        all.iter().all(|it| it.partition != name(*partition))
                    }
                    _ => result.is_ok(),
                }));
                node.may_repeat_work |= matches!(result, Err(CommitError::Evicted(_)));
            }
            Event::Written(written) => {
                node.is_writing = false;
                let commits = std::mem::take(&mut node.transaction);
                node.known.extend(commits.into_iter().filter(|_| written.result.is_ok()));
                node.may_repeat_work |= matches!(
                    written.result,
                    Err(CommitError::Evicted(_) | CommitError::InDoubt(_))
                );
            }
            Event::Located(answers) => {
                for (query, found) in answers {
                    let partition = number(&query.partition);
                    let sight = node.looking_up.remove(&(query.serial, partition));
                    node.looked_up
                        .extend(sight.filter(|_| found.is_some()).map(|it| (partition, it)));
                    if query.is_seek && query.position.is_none() && found.is_some() {
                        self.oracle.allow_repeats(&self.logs[partition]);
                        node.known.remove(&partition);
                        continue;
                    }
                    let start = match &query.stored {
                        Some(Stored::Commit(commit)) => Some(commit.clone()),
                        // The oracle checks each of its transactions.
                        Some(Stored::Leased(..)) => None,
                        None => found.as_ref().and_then(|found| found.commit.clone()),
                    };
                    node.known.extend(start.map(|commit| (number(&query.partition), commit)));
                    if let (Some(stored), Some(found)) = (&query.stored, found) {
                        let committed = found.commit.as_ref().map(|commit| commit.position.offset);
                        if committed == Some(stored.position().offset) {
                            node.differing.remove(&number(&query.partition));
                        } else {
                            node.differing.insert(number(&query.partition));
                        }
                    }
                }
            }
            Event::Shutdown | Event::Abandon => self.begin_stop(node),
            _ => {}
        }
        node.member.handle(event, self.now);
    }

    fn begin_stop(&self, node: &mut Node) {
        let allowed = self.settings.drain_timeout + self.settings.close_timeout;
        node.stop_by.get_or_insert(self.now + allowed);
    }

    /// Passes events and actions between the membership, the member and the models, until there
    /// are no more.
    pub(super) fn drive(&mut self, node: &mut Node) {
        for round in 0.. {
            assert!(round < 1000, "the member and the membership spin");
            if let Some(action) = node.member.poll() {
                self.act(node, action);
            } else if let Some(event) = node.membership.poll() {
                self.handle(node, event);
            } else if node.membership.tick(&node.member, &node.client.state, self.now) {
                assert!(node.member.assigned_names().is_empty());
                let has_waited = node.client.died_at.is_some_and(|at| at + ms(1000) <= self.now);
                assert!(
                    has_waited || node.client.is_stuck || node.client.has_outlived_session,
                    "it is replaced too soon, or for nothing"
                );
                node.client = Client::new(node.client.number + 1, self.protocol);
                self.plan_coordination();
            } else if let Some(event) = node.membership.poll() {
                self.handle(node, event);
            } else {
                break;
            }
        }
        for owner in node.member.pipeline().intake().take_resumable() {
            let readers = node.readers.values_mut().chain(node.second_fetches.values_mut());
            readers.filter(|r| r.owner == owner).for_each(|r| r.waits = false);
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
        self.print(format_args!("node {} does {action:?}", node.number));
        match action {
            Action::Locate(queries) => {
                for partition in queries.iter().map(|query| number(&query.partition)) {
                    let is_going =
                        node.leaving.contains(&partition) || node.lost.contains(&partition);
                    assert!(!is_going, "a load could take the lease from the next owner");
                }
                for query in &queries {
                    let partition = number(&query.partition);
                    node.looking_up
                        .insert((query.serial, partition), Sight::of(&self.logs[partition]));
                }
                let answers = queries.into_iter().map(|query| self.locate(query)).collect();
                self.answer_lookup(node, Event::Located(answers));
            }
            Action::RunHook { serial, hook, partitions } => {
                partitions.iter().for_each(|partition| node.hooks.run(hook, number(partition)));
                // A restart runs `on_revoke` too, once the partition's fetch has stopped.
                let is_read = |it: &usize| node.readers.get(it).is_some_and(|it| !it.is_stopped);
                if hook != Hook::Assign {
                    node.leaving.extend(partitions.iter().map(number).filter(is_read));
                }
                let (wait, ok) = (self.delay(), !self.happens(40));
                self.after(wait, Step::Tell(node.number, Event::HookDone { serial, ok }));
            }
            Action::Assign(_) => self.answer(node, Answer::Assign),
            Action::Unassign(partitions) => {
                self.check_handed_over(node, &Vec::from_iter(partitions.iter().map(number)));
                node.may_repeat_work &= node.stop_by.is_some() || !node.lost.is_empty();
                self.answer(node, Answer::Unassign(partitions));
            }
            Action::Fetch(fetches) => self.start_fetches(node, fetches),
            Action::StopFetching(owners) => {
                let ended =
                    node.readers.iter().filter(|(_, reader)| owners.contains(&reader.owner));
                for (partition, _) in ended {
                    node.ended_since_save.push(*partition);
                    node.differing.remove(partition);
                }
                self.stop_fetches(node, &owners);
            }
            Action::Interrupt => {
                node.interrupted = node.aborted_jobs();
                self.interrupt(node);
            }
            Action::Commit { to, commits, limit } => {
                assert!(node.in_flight.replace(Vec::new()).is_none(), "two commits in flight");
                (node.committing_to, node.is_backing_off) = (Some(to), false);
                if to == Destination::Store {
                    node.ended_since_save.clear();
                    node.differing.retain(|&it| commits.iter().all(|c| number(&c.partition) != it));
                }
                match to {
                    Destination::Group => self.commit(node, &commits, limit),
                    Destination::Store => self.save(node, commits, limit),
                }
            }
            Action::Resolve(step) => self.resolve(node, step),
            Action::SeekEnded(request, result) => self.seek_ended(node, request, result),
            Action::FindEnds(_) => self.find_ends(node),
            Action::DescribeGroup(partitions) => self.describe_group(node, partitions),
            Action::FindBounds(serial, partitions) => {
                let bounds = |it: TopicPartition| (it.clone(), self.logs[number(&it)].bounds);
                let mut found = BTreeMap::from_iter(partitions.into_iter().map(bounds));
                found.retain(|_, _| !self.happens(10));
                self.answer_lookup(node, Event::BoundsFound(serial, found));
            }
            Action::CaughtUp(request) => self.caught_up(node, request),
            Action::EndReached => {
                self.check_finished(node.end.as_ref().expect("it was found").0);
                self.begin_stop(node);
            }
            Action::Write(write) => self.write(node, write),
            Action::SettleRefused(refused) => self.settle_refused(node, refused),
            Action::Report { requests, result, .. } => {
                let is_only_saved = node.committing_to.take() == Some(Destination::Store);
                assert!(result.is_err() || !is_only_saved, "a commit counts before Kafka has it");
                node.is_backing_off |= result.is_err();
                let open = node.requests.len();
                node.requests.retain(|request| !requests.contains(request));
                assert_eq!(open - node.requests.len(), requests.len(), "answered twice");
            }
            Action::Notify(Notice::Uncommitted(_) | Notice::Reloading(_)) => {
                node.may_repeat_work = true;
            }
            Action::Fail(fault) => {
                self.check_fault(node, fault);
                node.may_repeat_work = true;
                self.begin_stop(node);
            }
            Action::Close(deadline) => {
                assert!(self.now <= deadline && Some(deadline) <= node.stop_by);
                node.closed = true;
                self.check_handed_over(node, &Vec::from_iter(node.readers.keys().copied()));
            }
            Action::Notify(Notice::Reset(partition, reset)) => {
                self.check_reset(node, number(&partition), reset)
            }
            Action::Notify(_) | Action::CancelHook | Action::ShowOpenTransaction(_) => {}
        }
    }

    fn answer(&mut self, node: &mut Node, answer: Answer) {
        if node.membership.answer(self.now) != Some(Answer::Skip) {
            self.answer_client(node, answer);
        }
    }

    fn locate(&mut self, mut query: Query) -> (Query, Option<lowmark_core::LookupResult>) {
        if let Some(store) = self.store.as_mut().filter(|_| query.position.is_none()) {
            self.serial += 1;
            query.stored = store.load(&query, self.serial as i64);
        }
        let log = &self.logs[number(&query.partition)];
        let (found, is_stable) = (log.locate(&query), log.open_transactions == 0);
        let start = match &query.stored {
            Some(Stored::Commit(commit)) => Some(commit),
            Some(Stored::Leased(..)) => None,
            None => found.commit.as_ref(),
        };
        start.into_iter().for_each(|commit| self.oracle.excuse_blind_commit(log, commit));
        let is_found = (is_stable || query.position.is_some()) && !self.happens(10);
        (query, Some(found).filter(|_| is_found))
    }

    pub(super) fn answer_lookup(&mut self, node: &mut Node, event: Event) {
        node.lookups_until = node.lookups_until.max(self.now + self.delay());
        self.after(node.lookups_until - self.now, Step::Tell(node.number, event));
    }

    /// What the driver does on timers: it describes the logs, and checks the session and the leases.
    pub(super) fn observe(&mut self, node: &mut Node) {
        self.after(ms(400), Step::Observe(node.number));
        let describe = |p: TopicPartition| (p.clone(), self.logs[number(&p)].state());
        let logs = node.member.assigned_names().into_iter().map(describe).collect();
        self.answer_lookup(node, Event::LogsDescribed(logs));
        self.check_leases(node, &node.member.assignment().leases());
        node.membership.observe(&node.client.state, node.member.state(), self.now);
        node.member.tick(self.now);
        self.drive(node);
    }
}

pub(super) fn name(partition: usize) -> TopicPartition {
    TopicPartition::new("topic", partition as i32)
}

/// Sorted, as the member's answers are.
pub(super) fn names(partitions: &[usize]) -> Vec<TopicPartition> {
    let mut names = Vec::from_iter(partitions.iter().copied().map(name));
    names.sort();
    names
}

pub(super) fn number(partition: &TopicPartition) -> usize {
    partition.partition() as usize
}
