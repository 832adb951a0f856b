//! The model coordinator. It moves partitions between nodes, and checks the generation of a commit.
//! Like Kafka's, it does not check that the sender owns the partitions.

use lowmark_core::{CommitError, Refusal, StoredCommit};

use super::client::Protocol;
use super::driver::{Node, name};
use super::world::{Step, World, ms};

pub(super) struct CommitRequest {
    pub(super) node: usize,
    pub(super) client: u64,
    pub(super) generation: i32,
    pub(super) commits: Vec<(usize, StoredCommit)>,
    /// Whether the sender still waits for the result.
    pub(super) answers: bool,
}

impl World {
    pub(super) fn start_node(&mut self) {
        let number = self.nodes.len();
        let node = Node::new(number, self);
        self.nodes.push(Some(Box::new(node)));
        self.after(ms(0), Step::Observe(number));
        self.reassign();
    }

    /// A crash, or the end of a shutdown. The last node is replaced.
    pub(super) fn remove_node(&mut self, node: usize) {
        if self.nodes.get_mut(node).and_then(Option::take).is_some() {
            self.node_left();
        }
    }

    pub(super) fn node_left(&mut self) {
        if self.running_nodes().is_empty() {
            let wait = self.delay();
            self.after(wait, Step::Start);
        }
        self.reassign();
    }

    /// The node's session ends. It runs on until its client finds out.
    pub(super) fn evict(&mut self, node: usize) {
        if let Some(Node { client, .. }) = self.nodes.get_mut(node).and_then(Option::as_deref_mut)
            && client.state.member_id.is_some()
            && !client.is_rejoining
        {
            client.is_evicted = true;
            client.generation += 1;
            self.reassign();
        }
    }

    pub(super) fn reassign(&mut self) {
        let nodes = self.running_nodes();
        self.targets.fill_with(|| self.random.choice(&nodes).copied());
        self.plan_coordination();
    }

    pub(super) fn plan_coordination(&mut self) {
        let wait = self.delay();
        self.after(wait, Step::Coordinate);
    }

    pub(super) fn coordinate(&mut self) {
        for number in self.running_nodes() {
            let clients = self.nodes.iter().flatten().map(|node| &node.client);
            let members = clients.filter(|client| !client.is_evicted);
            let taken: Vec<_> = members.flat_map(|client| client.owns.clone()).collect();
            self.visit(number, |world, node| world.coordinate_node(node, &taken));
        }
    }

    fn coordinate_node(&mut self, node: &mut Node, taken: &[usize]) {
        let is_target = |partition: &usize| self.targets[*partition] == Some(node.number);
        let free = (0..self.logs.len()).filter(|p| is_target(p) && !taken.contains(p));
        let (free, client) = (Vec::from_iter(free), &mut node.client);
        let surplus = Vec::from_iter(client.owns.iter().copied().filter(|p| !is_target(p)));
        if client.is_dead {
            return;
        }
        if client.is_evicted {
            // The client knows of the loss at once, and reports it after any earlier rebalance.
            (client.state.assignment_lost, client.state.member_id) = (true, None);
            if client.expects.is_empty() {
                let assignment = client.assignment.clone();
                self.report_revoke(node, assignment);
            }
            return;
        }
        if !client.expects.is_empty() && !client.is_rejoining {
            return;
        }
        let joins = client.state.member_id.is_none();
        if joins && self.is_outage() {
            return;
        }
        if joins {
            self.serial += 1;
            client.state.member_id = Some(self.serial.to_string());
            client.rejoined_at = client.joined_at.map(|_| self.now);
            client.joined_at.get_or_insert(self.now);
            client.next_generation();
        }
        // Under `group.protocol=consumer` the client does not report an empty assignment.
        let is_new_generation = joins || client.assigned_in != client.generation;
        let reports_join =
            is_new_generation && self.protocol != Protocol::Consumer || client.is_rejoining;
        let is_changing = free.len() + surplus.len() > 0;
        if self.protocol == Protocol::Eager && !client.owns.is_empty() && is_changing {
            let all = client.owns.clone();
            self.report_revoke(node, all);
        } else if !surplus.is_empty() {
            self.report_revoke(node, surplus);
        } else if !free.is_empty() || reports_join {
            self.report_assignment(node, free);
        }
    }

    /// Whether the coordinator takes offsets with so much metadata, unless their client is gone.
    pub(super) fn check_sender(
        &self,
        (node, client, generation): (usize, u64, i32),
        longest: usize,
    ) -> Option<Result<(), CommitError>> {
        let sender = Some(&self.nodes[node].as_ref()?.client).filter(|it| it.number == client)?;
        Some(if sender.is_evicted {
            Err(CommitError::Evicted("unknown member".into()))
        } else if sender.generation != generation {
            Err(CommitError::Other("stale".into()))
        } else if longest > self.metadata_limit {
            Err(CommitError::TooLarge(longest))
        } else {
            Ok(())
        })
    }

    /// A commit reaches the coordinator, perhaps long after its sender has given up on it.
    pub(super) fn coordinator_commits(&mut self, request: CommitRequest) {
        let CommitRequest { node, client, generation, commits, answers } = request;
        let longest = commits.iter().map(|(_, commit)| commit.metadata.len()).max().unwrap_or(0);
        let Some(result) = self.check_sender((node, client, generation), longest) else { return };
        // The broker may refuse one partition, and take the others.
        let refused = commits.first().map(|first| first.0).filter(|_| self.happens(8));
        let taken = Vec::from_iter(
            commits.into_iter().filter(|it| result.is_ok() && Some(it.0) != refused),
        );
        let result = result.and_then(|()| match refused.map(name) {
            None => Ok(()),
            Some(_) if self.random.bool() => Err(CommitError::SomeTopicRefused),
            Some(partition) => Err(CommitError::Refused(vec![Refusal {
                partition,
                is_deleted: false,
                why: "forbidden".into(),
            }])),
        });
        for (partition, commit) in taken {
            self.oracle.check_commit(&self.logs[partition], &commit);
            self.logs[partition].commit = Some(commit);
        }
        if answers {
            let wait = self.delay();
            self.after(wait, Step::CommitResult { node, client, result });
        }
    }
}
