//! How far any group is behind, and what that means. `docs/lag.md` defines each figure.

mod history;
mod offsets;
mod timeline;
mod verdict;

pub use self::history::{LagHistory, LagObservation, MemberPresence, Trend};
pub use self::offsets::{CheckpointedLag, Offsets, first_unread};
pub use self::timeline::{OffsetAndTimestamp, Timeline};
pub use self::verdict::{Thresholds, Verdict};
