//! What the user's hooks are told, and what they promise of the records that start.

use std::collections::BTreeMap;

use lowmark_core::Hook;

/// The partitions that `on_assign` has been told of, and `on_revoke` has not since. Each has the ownership
/// whose records have started since then.
#[derive(Default)]
pub(super) struct Hooks(BTreeMap<usize, Option<usize>>);

impl Hooks {
    pub(super) fn run(&mut self, hook: Hook, partition: usize) {
        if hook == Hook::Assign {
            assert!(self.0.insert(partition, None).is_none(), "on_assign runs twice");
        } else {
            assert!(self.0.remove(&partition).is_some(), "on_revoke runs without on_assign");
        }
    }

    pub(super) fn check_start(&mut self, partition: usize, ownership: usize) {
        let first = self.0.get_mut(&partition).expect("a record starts without on_assign");
        assert_eq!(
            *first.get_or_insert(ownership),
            ownership,
            "a partition goes back without its hooks"
        );
    }
}
