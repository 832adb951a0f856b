//! What happens to the logs and the nodes in the storm, and how it ends.

use lowmark_core::{Event, TopicId};

use super::driver::{Node, name};
use super::world::{Step, World, ms};

impl World {
    pub(super) fn fault(&mut self) {
        if self.now >= self.calm_at {
            return;
        }
        let wait = ms(self.random.u64(..60));
        self.after(wait, Step::Fault);
        let partition = self.random.usize(..self.logs.len());
        let living = self.living();
        let node = self.random.choice(&living).copied().unwrap_or(0);
        // A commit without a checkpoint does not say which topic it is for.
        let commits_have_ids = self.settings.checkpoint_limit.min(self.metadata_limit) == 4096;
        let log = &mut self.logs[partition];
        let somewhere = self.random.i64(log.bounds.start..=log.bounds.end);
        let fault = self.random.u8(..100);
        match fault {
            0..50 => {
                for _ in 0..self.random.u8(1..8) {
                    let key = self.random.u8(..6).checked_sub(1);
                    log.append(self.oracle.write(), key);
                }
            }
            // A transaction's marker, or aborted records.
            50..58 => log.bounds.end += self.random.i64(1..4),
            58..62 => log.elect(),
            62..64 => log.cut(somewhere),
            64 => log.expire(somewhere),
            65 if commits_have_ids => log.recreate(TopicId(u128::from(self.serial) + 2)),
            // Compaction.
            66..68 => log.records.retain(|record| record.offset != somewhere),
            68..74 if living.len() < 3 => self.start_node(),
            74..78 => self.remove_node(node),
            78..81 => self.visit(node, |world, node| world.tell(node, Event::Shutdown)),
            81 => self.visit(node, |world, node| world.tell(node, Event::Abandon)),
            82..85 => self.evict(node),
            85..90 => self.reassign(),
            90..95 => self.visit(node, Self::request_commit),
            95..98 => self.visit(node, |world, node| {
                node.member.pipeline.set_paused(vec![name(partition)], world.random.bool());
            }),
            98.. => self.visit(node, |world, node| {
                node.member.pipeline.set_concurrency(world.random.usize(1..10));
            }),
            _ => {}
        }
        let log = self.logs[partition].survey();
        self.narrate(format_args!("fault {fault}: node {node}, or partition {partition} {log:?}"));
        for node in self.living() {
            self.visit(node, Self::plan_fetch);
        }
    }

    /// The storm is over: pauses end, and under manual commits the user asks for them.
    pub(super) fn calm(&mut self) {
        self.after(ms(250), Step::Check);
        for node in self.living() {
            self.visit(node, |world, node| {
                node.member.pipeline.set_all_paused(false);
                if world.settings.commit_interval.is_none() {
                    world.request_commit(node);
                }
            });
        }
    }

    fn request_commit(&mut self, node: &mut Node) {
        self.serial += 1;
        node.requests.push(self.serial);
        self.tell(node, Event::CommitRequested(self.serial));
    }
}
