//! What happens to the logs and the nodes during the faults, and how those end.

use lowmark_core::{Checkpoint, Event, TopicId};

use super::driver::{Node, name};
use super::world::{Step, World, ms};

impl World {
    pub(super) fn fault(&mut self) {
        if self.now >= self.faults_end_at {
            return;
        }
        let wait = ms(self.random.u64(..50));
        self.after(wait, Step::Fault);
        if self.is_outage() {
            self.running_nodes().into_iter().for_each(|node| self.evict(node));
        }
        if self.is_lull() {
            return;
        }
        let partition = self.random.usize(..self.logs.len());
        let running_nodes = self.running_nodes();
        let node = self.random.choice(&running_nodes).copied().unwrap_or(0);
        let written = self.elapsed().as_millis() as u64;
        let log = &mut self.logs[partition];
        let somewhere = self.random.i64(log.bounds.start..=log.bounds.end);
        // Only a key's last tombstone is missed, so its loss must often be among the last faults.
        let is_late = self.now + ms(20) > self.faults_end_at && self.random.bool();
        let (fault, rewrites) =
            (if is_late { 140 } else { self.random.u8(..142) }, log.rewrites.len());
        match fault {
            // In the last of these, an unclean election brings a leader whose log is as long.
            0..50 | 141 => {
                let end = log.bounds.end;
                if fault == 141 {
                    log.cut(self.random.i64(somewhere..=end));
                }
                while log.bounds.end < end {
                    log.append(self.oracle.write(), self.keys.choose(&mut self.random), written);
                }
                for _ in 0..self.random.u8(1..if self.keys.has_stuck() { 16 } else { 8 }) {
                    let key = self.keys.choose(&mut self.random);
                    log.append(self.oracle.write(), key, written);
                }
            }
            // A transaction's marker, or aborted records.
            50..58 => log.bounds.end += self.random.i64(1..4),
            58..62 => log.elect(),
            62..64 => log.cut(somewhere),
            64 => log.expire(somewhere),
            65 => log.recreate(TopicId(u128::from(self.serial) + 2)),
            66 if log.may_compact => log.compact(somewhere),
            // A stuck key is deleted: its last records go, and none replaces them.
            67 | 140 if log.may_compact => {
                let deleted = log.from(somewhere).iter().filter(|record| record.key == Some(0));
                Vec::from_iter(deleted.map(|record| record.offset))
                    .into_iter()
                    .for_each(|it| log.compact(it));
            }
            68..74 if running_nodes.len() < 3 => self.start_node(),
            74..78 => self.remove_node(node),
            78..81 => self.visit(node, |world, node| world.tell(node, Event::Shutdown)),
            81 => self.visit(node, |world, node| world.tell(node, Event::Abandon)),
            82..85 => self.evict(node),
            85..90 => self.reassign(),
            90..95 => self.visit(node, Self::request_commit),
            95..98 => self.visit(node, |world, node| {
                let paused = world.random.bool();
                node.paused.retain(|&other| other != partition);
                node.paused.extend(paused.then_some(partition));
                node.member.pipeline().set_paused(vec![name(partition)], paused);
            }),
            100..108 => self.visit(node, Self::move_on_without),
            108..112 if self.static_members => self.visit(node, Self::fence),
            112..114 => self.end_lease(partition),
            116..140 => self.visit(node, |world, node| world.ask(node, partition)),
            114..116 => self.visit(node, Self::refuse),
            98..100 => self.visit(node, |world, node| {
                node.member.pipeline().set_concurrency(world.random.usize(1..10));
            }),
            _ => {}
        }
        if let Some(offsets) = self.logs[partition].rewrites.get(rewrites) {
            for reader in self.nodes.iter().flatten().filter_map(|it| it.readers.get(&partition)) {
                self.oracle.note_rewrite(reader.ownership, offsets, reader.position.offset);
            }
        }
        let log = self.logs[partition].state();
        self.print(format_args!("fault {fault}: node {node}, or partition {partition} {log:?}"));
        for node in self.running_nodes() {
            self.visit(node, Self::plan_fetch);
        }
    }

    /// Ends the pauses. Under manual commits, the user now asks for commits.
    pub(super) fn end_faults(&mut self) {
        // A new `lane_by` adds its name to a transaction's checkpoint, which can then be too long for the
        // broker. An operator raises the limit, as the manual says.
        if self.changes_order
            && self.is_exactly_once()
            && self.now > self.faults_end_at + ms(30_000)
        {
            self.metadata_limit = 4096;
        }
        self.after(ms(250), Step::Check);
        for node in self.running_nodes() {
            self.visit(node, |world, node| {
                node.paused.clear();
                node.member.pipeline().set_all_paused(false);
                if world.settings.commit_interval.is_none() {
                    world.request_commit(node);
                }
            });
        }
    }

    /// A member has stopped at a checkpoint of another order or other lanes. The operator accepts the
    /// repeat, as its error says.
    pub(super) fn reset_to_watermark(&mut self, partition: usize) {
        let log = &mut self.logs[partition];
        self.oracle.allow_repeats(log);
        match (&mut self.store, &mut log.commit) {
            (Some(store), _) => store.rewind_to_watermark(partition),
            (None, Some(commit)) => {
                let checkpoint =
                    Checkpoint::decode(&commit.metadata).expect("it has stopped a member");
                commit.metadata = checkpoint.below(checkpoint.offset).encode(4096).text.into();
            }
            (None, None) => unreachable!("only a commit can stop a member"),
        }
    }

    fn request_commit(&mut self, node: &mut Node) {
        self.serial += 1;
        node.requests.push(self.serial);
        let event =
            if self.random.bool() { Event::CommitRequested } else { Event::HookRequestedCommit };
        self.tell(node, event(self.serial));
    }
}
