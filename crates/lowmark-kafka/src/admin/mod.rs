//! Blocking admin requests, from any thread.

mod client;
mod commits;
mod coordinators;
mod groups;
mod logs;
mod retention;
mod topics;

pub use self::client::{Admin, Answers};
pub use self::logs::{Found, Point};
pub use self::retention::Retention;
pub use self::topics::Topics;
pub use crate::group_description::{
    Coordinator, Group, GroupMember, GroupState, Listing, Protocol,
};
