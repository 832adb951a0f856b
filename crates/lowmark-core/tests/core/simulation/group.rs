//! The model coordinator: it moves partitions between nodes, and fences their commits.

use lowmark_core::{CommitError, Event, StoredCommit};

use super::driver::{Node, name};
use super::world::{Step, World, ms};

impl World {
    pub(super) fn start_node(&mut self) {
        let number = self.nodes.len();
        self.nodes.push(Some(Node::new(number, self)));
        self.after(ms(0), Step::Survey(number));
        self.reassign();
    }

    /// A crash, or the end of a shutdown. The last node is replaced.
    pub(super) fn remove_node(&mut self, node: usize) {
        if self.nodes.get_mut(node).and_then(Option::take).is_some() {
            self.node_left();
        }
    }

    pub(super) fn node_left(&mut self) {
        if self.living().is_empty() {
            let wait = self.delay();
            self.after(wait, Step::Start);
        }
        self.reassign();
    }

    /// The node's session ends. It runs on until it finds out.
    pub(super) fn evict(&mut self, node: usize) {
        if let Some(Some(node)) = self.nodes.get_mut(node) {
            node.evicted = true;
            node.generation += 1;
            self.reassign();
        }
    }

    pub(super) fn reassign(&mut self) {
        let living = self.living();
        self.targets.fill_with(|| self.random.choice(&living).copied());
        self.plan_coordination();
    }

    pub(super) fn plan_coordination(&mut self) {
        let wait = self.delay();
        self.after(wait, Step::Coordinate);
    }

    pub(super) fn coordinate(&mut self) {
        for number in self.living() {
            let members = self.nodes.iter().flatten().filter(|node| !node.evicted);
            let taken: Vec<_> = members.flat_map(|node| node.holds.clone()).collect();
            let is_its = |partition: &usize| self.targets[*partition] == Some(number);
            let free = (0..self.logs.len()).filter(|p| is_its(p) && !taken.contains(p));
            let free: Vec<_> = free.collect();
            let node = self.nodes[number].as_mut().expect("it is living");
            let surplus: Vec<_> = node.holds.iter().copied().filter(|p| !is_its(p)).collect();
            let names = |partitions: &[usize]| partitions.iter().copied().map(name).collect();
            let starts_over =
                self.eager && !node.holds.is_empty() && free.len() + surplus.len() > 0;
            let event = if node.asked.is_some() {
                continue;
            } else if node.evicted || starts_over {
                Event::Revoked { partitions: names(&node.holds), lost: node.evicted }
            } else if !surplus.is_empty() {
                Event::Revoked { partitions: names(&surplus), lost: false }
            } else if !free.is_empty() {
                node.holds.extend(&free);
                Event::Assigned(names(&free))
            } else {
                continue;
            };
            self.visit(number, |world, node| world.tell(node, event));
        }
    }

    /// A commit reaches the coordinator, perhaps long after its sender has given up on it.
    pub(super) fn store(
        &mut self,
        node: usize,
        generation: u32,
        commits: Vec<(usize, StoredCommit)>,
        answers: bool,
    ) {
        let longest = commits.iter().map(|(_, commit)| commit.metadata.len()).max().unwrap_or(0);
        let result = match &self.nodes[node] {
            None => return,
            Some(node) if node.evicted => Err(CommitError::Evicted("unknown member".into())),
            Some(node) if node.generation != generation => Err(CommitError::Other("stale".into())),
            _ if longest > self.metadata_limit => Err(CommitError::TooLarge(longest)),
            _ => Ok(()),
        };
        for (partition, commit) in commits.into_iter().filter(|_| result.is_ok()) {
            self.oracle.check_commit(&self.logs[partition], &commit);
            self.logs[partition].commit = Some(commit);
        }
        if answers {
            let wait = self.delay();
            self.after(wait, Step::Tell(node, Event::Committed(result)));
        }
    }
}
