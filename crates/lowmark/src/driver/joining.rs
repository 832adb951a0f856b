//! Joining the group: the first time, and again with a new client.
//!
//! librdkafka takes four passing states of a static member for fatal. After an outage it can
//! repeat a request under its old member id, and so fence itself. A coordinator that dies during
//! the first join has not stored the new member id, and its successor fences that for the old one.
//! The last join of a killed process can arrive after that of the process which replaces it.
//! And under `group.protocol=consumer` the broker refuses an instance until the session of the
//! process before it has ended.

use std::time::{Duration, Instant};

use lowmark_core::{CommitError, Event, LONGEST_WAIT, State};
use lowmark_kafka::{Cause, Error as ClientError};

use super::{Driver, connect};
use crate::problems::Source;
use crate::settings::Settings;
use crate::{Error, ErrorKind};

/// For this long after the end of a session, a member that is fenced is taken to have fenced itself.
const AFTERMATH: Duration = Duration::from_secs(60);
/// For this long after its first join, it is taken to be fenced by a process that is dead. If that
/// one lives and is as young, each joins again once, and the newer still has the last word.
const YOUTH: Duration = Duration::from_secs(10);
const REPLACEMENT_DELAY: Duration = Duration::from_secs(1);

/// Notices the end of a session, which the client does not report during a rebalance.
#[derive(Default)]
pub(super) struct Session {
    member_id: Option<String>,
    ended: Option<Instant>,
    /// Whether this client has completed a join.
    has_joined: bool,
    /// When the first client did, while that session lasts.
    first_joined: Option<Instant>,
    is_replacement: bool,
}

impl Session {
    pub(super) fn observe(&mut self, member_id: Option<String>) {
        // A long outage counts from its end.
        let is_over = member_id.is_none() && self.ended.is_some();
        if is_over || self.member_id.is_some() && self.member_id != member_id {
            (self.ended, self.first_joined) = (Some(Instant::now()), None);
        }
        self.member_id = member_id;
    }

    pub(super) fn joined(&mut self) {
        if !std::mem::replace(&mut self.has_joined, true) && !self.is_replacement {
            self.first_joined = Some(Instant::now());
        }
    }

    /// A replacement that has joined has no excuse, so two processes do not take turns.
    fn excuses_being_fenced(&self) -> bool {
        let within = |since: Option<Instant>, span| since.is_some_and(|at| at.elapsed() < span);
        !self.has_joined || within(self.ended, AFTERMATH) || within(self.first_joined, YOUTH)
    }
}

impl Driver<'_> {
    /// Joins the group once the cluster has answered, or gives up at the start-up deadline.
    pub(super) fn start(&mut self) {
        let Some(start_by) = self.start_by else { return };
        let Settings { sources, brokers, startup_timeout, .. } = &self.plan.settings;
        match self.lookups.readiness() {
            Ok(()) if sources.fixed.is_empty() => {
                if let Err(error) = self.consumer.subscribe(&sources.subscription()) {
                    let message =
                        format!("cannot subscribe to {:?}: {error}", sources.subscription());
                    self.shared.fail(Error::new(ErrorKind::Config, message));
                }
            }
            Ok(()) => self.events.push(Event::Assigned(sources.fixed.clone())),
            Err(Some(error)) if self.is_refusal_at_start(&error) => {
                return self.shared.fail(Error::client(error));
            }
            Err(_) if Instant::now() < start_by => return,
            Err(Some(error)) if error.cause == Cause::Missing => {
                return self.shared.fail(Error::client(error));
            }
            Err(_) => {
                let mut message = format!(
                    "no answer from {brokers:?} within {startup_timeout:?} \
                     (are the address and security.protocol right?)"
                );
                if let Some(problem) = self.shared.problems.list().first() {
                    message = format!("{message}: {problem}");
                }
                return self.shared.fail(Error::new(ErrorKind::Unreachable, message));
            }
        }
        self.start_by = None;
    }

    /// Under `group.protocol=consumer` the client reports no first assignment that is empty.
    pub(super) fn notice_silent_join(&mut self) {
        if self.is_starting() && self.consumer.has_member_epoch() {
            self.shared.problems.clear(Source::Group);
            self.session.joined();
            self.events.push(Event::Joined);
        }
    }

    pub(super) fn trouble(&mut self, error: ClientError) {
        let problems = &self.shared.problems;
        let rejoins = match error.cause {
            _ if self.replace_at.is_some() => return,
            Cause::InstanceTaken => true,
            Cause::Fenced => {
                self.session.observe(self.consumer.member_id());
                self.session.excuses_being_fenced()
            }
            _ => false,
        };
        if rejoins {
            problems.set(Source::Group, format!("joining again with a new client: {error}"));
            self.replace_at = Some(Instant::now() + REPLACEMENT_DELAY);
        } else if matches!(error.cause, Cause::Fatal | Cause::Fenced)
            || self.is_refusal_at_start(&error)
        {
            self.shared.fail(Error::client(error));
        } else {
            problems.set(Source::Client, error.message);
        }
    }

    /// Gives up all that the dead client had, and then makes a new one.
    pub(super) fn replace_client(&mut self) -> Result<(), Error> {
        let Some(replace_at) = self.replace_at else { return Ok(()) };
        let (is_settled, partitions) =
            self.shared.with(|core| (core.member.is_settled(), core.member.assignment()));
        if !is_settled || !self.events.is_empty() {
            return Ok(());
        }
        if !partitions.is_empty() {
            self.events.push(Event::Revoked { partitions, lost: true });
        } else if replace_at <= Instant::now() {
            if self.commit_sent.take().is_some() {
                let error = CommitError::Other("the client was replaced".to_owned());
                self.events.push(Event::Committed(Err(error)));
            }
            (self.consumer, self.lookups) = connect(self.shared, self.plan, Vec::new())?;
            self.session = Session { is_replacement: true, ..Session::default() };
            (self.replace_at, self.start_by) = (None, Some(Instant::now() + LONGEST_WAIT));
        }
        Ok(())
    }

    /// A consumer that has joined its group waits out a refusal, which a new token or a rotation of
    /// credentials or permissions can cause. One that has not reports it.
    fn is_refusal_at_start(&self, error: &ClientError) -> bool {
        matches!(error.cause, Cause::Refused | Cause::Config)
            && !self.session.has_joined
            && self.is_starting()
    }

    fn is_starting(&self) -> bool {
        self.shared.core.lock().member.state() == State::Starting
    }
}
