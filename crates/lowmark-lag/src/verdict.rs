//! What a group's lag means.

use std::fmt;
use std::time::Duration;

/// A partition's health, from best to worst. A group has that of its worst partition. A new verdict
/// may take any place in that order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It has nothing to read, or it is reading.
    Ok,
    /// It has no commit, could not be looked up, or has not been watched for long enough.
    #[default]
    Unknown,
    /// Its lag has grown throughout the window.
    FallingBehind,
    /// It is a lowmark group whose commit stands still at stuck records, while it finishes the others.
    Held,
    /// It has members and something to read, and its commit stands still.
    Stalled,
    /// The same, without members.
    Stopped,
    /// Its commit fell within the window.
    Rewound,
    /// Retention is about to reach its commit, or that lies beyond the log's end.
    AboutToLoseData,
    /// Retention has passed its commit, now or within the window.
    LostData,
}

impl Verdict {
    /// Its name in JSON and in metrics, such as `falling_behind`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Unknown => "unknown",
            Self::FallingBehind => "falling_behind",
            Self::Held => "held",
            Self::Stalled => "stalled",
            Self::Stopped => "stopped",
            Self::Rewound => "rewound",
            Self::AboutToLoseData => "about_to_lose_data",
            Self::LostData => "lost_data",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name().replace('_', " "))
    }
}

/// Where verdicts change. Start from the default, and set its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Thresholds {
    /// How long a commit may stand still with something to read. The default is a minute.
    pub stall_after: Duration,
    /// What rates and trends are taken over, and how long a rewind or a loss is remembered. The
    /// default is five minutes.
    pub window: Duration,
    /// How soon retention must be due for a warning. The default is an hour.
    pub retention_warning: Duration,
    /// A lag or a loss up to this counts as none. The default is 0. Take 1 for clients that do not commit
    /// past a transaction's marker.
    pub tolerated_lag: u64,
}

impl Default for Thresholds {
    fn default() -> Self {
        let [stall_after, window, retention_warning] = [1, 5, 60].map(Duration::from_mins);
        Self { stall_after, window, retention_warning, tolerated_lag: 0 }
    }
}
