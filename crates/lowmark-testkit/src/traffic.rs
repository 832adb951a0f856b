//! Counts the requests and replies that pass through a [`Link`](crate::Link), for each `client.id`.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::hold::PlannedHold;
use crate::{Gate, Hold, Request, Step};

const FETCH: i16 = 1;
const SASL_HANDSHAKE: i16 = 17;
const CONSUMER_GROUP_HEARTBEAT: i16 = 68;
/// The first byte of a TLS connection. No request is so large that its length starts with it.
const TLS_HANDSHAKE: u8 = 0x16;
/// Enough of a frame for its length, its header, and the first fields of a Fetch request.
const HEAD_BYTES: usize = 256;

/// A Fetch request, and its reply.
#[derive(Clone, Debug)]
pub struct Fetch {
    /// The port of the proxy that it came to.
    pub port: u16,
    /// A number that only its connection has.
    pub connection: usize,
    /// How often the client had logged in with SASL on that connection.
    pub logins: usize,
    /// When it passed.
    pub sent: Instant,
    /// How long it lets the broker wait for records.
    pub max_wait: Duration,
    /// The id and the epoch of its fetch session, from version 7 on.
    pub session: Option<(i32, i32)>,
    /// Its size.
    pub request_bytes: usize,
    /// The size of its reply, once all of that has passed.
    pub reply_bytes: Option<usize>,
}

/// What the clients with one `client.id` have sent and received without TLS. Its clones share
/// the counts.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    fetches: Arc<Mutex<Vec<Fetch>>>,
    hold: Arc<Mutex<Option<(Step, PlannedHold)>>>,
    assignment_hold: Arc<Mutex<Option<PlannedHold>>>,
}

impl Traffic {
    /// The Fetch requests so far, in order.
    pub fn fetches(&self) -> Vec<Fetch> {
        self.fetches.lock().clone()
    }

    /// Holds the next connection that comes to this step.
    pub fn hold(&self, step: Step) -> Hold {
        let planned = PlannedHold::default();
        *self.hold.lock() = Some((step, planned.clone()));
        Hold(planned)
    }

    /// Holds the next such request, and closes its client's connection, as a load balancer may. The client
    /// goes on without it, and the broker gets it when the hold ends.
    pub fn hold_late(&self, request: Request) -> Hold {
        let planned = PlannedHold { delivered: Some(Gate::default()), ..PlannedHold::default() };
        *self.hold.lock() = Some((Step::Before(request), planned.clone()));
        Hold(planned)
    }

    /// Under `group.protocol=consumer`, holds the next answer to a heartbeat that has an assignment.
    pub fn hold_assignment(&self) -> Hold {
        Hold(self.assignment_hold.lock().insert(PlannedHold::default()).clone())
    }

    /// The bytes of all replies to them.
    pub fn fetched_bytes(&self) -> usize {
        self.fetches.lock().iter().filter_map(|fetch| fetch.reply_bytes).sum()
    }
}

/// The traffic of each `client.id` that a test has asked for.
pub(crate) type Watched = Arc<Mutex<HashMap<String, Traffic>>>;

/// Follows the frames of one connection.
pub(crate) struct ConnectionCounter {
    watched: Watched,
    port: u16,
    connection: usize,
    logins: usize,
    is_encrypted: Option<bool>,
    /// The hold that the last request has come to.
    pub(crate) request_hold: Option<PlannedHold>,
    /// The hold for the next bytes from the broker.
    pub(crate) answer_hold: Option<PlannedHold>,
    /// The correlation id of the last heartbeat under `group.protocol=consumer`.
    heartbeat: Option<([u8; 4], Traffic)>,
    requests: Frames,
    replies: Frames,
    /// Where each Fetch request without a reply is recorded, by its correlation id.
    unanswered: HashMap<[u8; 4], (Traffic, usize)>,
}

impl ConnectionCounter {
    pub(crate) fn new(watched: Watched, port: u16) -> Self {
        static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
        let connection = CONNECTIONS.fetch_add(1, Ordering::Relaxed);
        let (logins, is_encrypted, requests, replies, unanswered) = Default::default();
        Self {
            watched,
            port,
            connection,
            logins,
            is_encrypted,
            request_hold: None,
            answer_hold: None,
            heartbeat: None,
            requests,
            replies,
            unanswered,
        }
    }

    pub(crate) fn client_sent(&mut self, mut bytes: &[u8]) {
        if !*self.is_encrypted.get_or_insert(bytes[0] == TLS_HANDSHAKE) {
            while let Some((head, size)) = self.requests.next(&mut bytes) {
                self.count_request(&head, size);
            }
        }
    }

    pub(crate) fn broker_sent(&mut self, mut bytes: &[u8]) {
        if self.is_encrypted == Some(false) {
            while let Some((head, size)) = self.replies.next(&mut bytes) {
                let request = field(&head, 4).and_then(|id| self.unanswered.remove(&id));
                if let Some((traffic, index)) = request {
                    traffic.fetches.lock()[index].reply_bytes = Some(size);
                }
                let heartbeat = self.heartbeat.take_if(|(id, _)| Some(*id) == field(&head, 4));
                if let Some((_, traffic)) = heartbeat.filter(|_| has_assignment(&head)) {
                    self.answer_hold = traffic.assignment_hold.lock().take();
                }
            }
        }
    }

    fn count_request(&mut self, head: &[u8], request_bytes: usize) -> Option<()> {
        let short = |at| field(head, at).map(i16::from_be_bytes);
        let (api_key, version, correlation_id) = (short(4)?, short(6)?, field(head, 8)?);
        self.logins += usize::from(api_key == SASL_HANDSHAKE);
        let client_id = head.get(14..14 + usize::try_from(short(12)?).ok()?)?;
        let traffic = self.watched.lock().get(str::from_utf8(client_id).ok()?)?.clone();
        match traffic.hold.lock().take_if(|(step, _)| step.api_key() == api_key) {
            Some((Step::Before(_), hold)) => self.request_hold = Some(hold),
            Some((Step::After(_), hold)) => self.answer_hold = Some(hold),
            None => {}
        }
        if api_key == CONSUMER_GROUP_HEARTBEAT {
            self.heartbeat = Some((correlation_id, traffic.clone()));
        }
        if api_key != FETCH {
            return None;
        }
        // From version 12 the header ends with tagged fields, of which clients send none. Up to
        // version 14 the body starts with a replica id.
        let wait_at = 14 + client_id.len() + usize::from(version >= 12);
        let wait_at = wait_at + if version <= 14 { 4 } else { 0 };
        let max_wait = Duration::from_millis(u32::from_be_bytes(field(head, wait_at)?).into());
        let number = |at| field(head, wait_at + at).map(i32::from_be_bytes);
        let session = number(13).zip(number(17)).filter(|_| version >= 7);
        let Self { port, connection, logins, .. } = *self;
        let (sent, reply_bytes) = (Instant::now(), None);
        let mut fetches = traffic.fetches.lock();
        self.unanswered.insert(correlation_id, (traffic.clone(), fetches.len()));
        fetches.push(Fetch {
            port,
            connection,
            logins,
            sent,
            max_wait,
            session,
            request_bytes,
            reply_bytes,
        });
        Some(())
    }
}

/// Whether the answer to a ConsumerGroupHeartbeat has an assignment. Before that come the header,
/// the throttle time, the error and its text, the member id, the epoch and the interval.
fn has_assignment(head: &[u8]) -> bool {
    let after_text = |at: usize| Some(at + usize::from(*head.get(at)?).max(1));
    after_text(15).and_then(after_text).and_then(|at| head.get(at + 8)) == Some(&1)
}

fn field<const N: usize>(head: &[u8], at: usize) -> Option<[u8; N]> {
    head.get(at..)?.first_chunk().copied()
}

/// Splits a stream into frames, each of which starts with the length of its rest.
#[derive(Default)]
struct Frames {
    head: Vec<u8>,
    passed: usize,
}

impl Frames {
    /// Takes bytes up to the end of the next frame, and returns that frame's start and size.
    fn next(&mut self, bytes: &mut &[u8]) -> Option<(Vec<u8>, usize)> {
        loop {
            let size = field(&self.head, 0).map(|length| 4 + u32::from_be_bytes(length) as usize);
            if size == Some(self.passed) {
                let Self { head, passed } = std::mem::take(self);
                return Some((head, passed));
            }
            if bytes.is_empty() {
                return None;
            }
            let (part, rest) = bytes.split_at(bytes.len().min(size.unwrap_or(4) - self.passed));
            self.head.extend(part.iter().take(HEAD_BYTES - self.head.len()));
            self.passed += part.len();
            *bytes = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(parts: &[&[u8]]) -> Vec<u8> {
        let rest = parts.concat();
        [&(rest.len() as u32).to_be_bytes()[..], &rest].concat()
    }

    #[test]
    fn fetches_are_counted_however_the_stream_is_split() {
        let wait = &500_u32.to_be_bytes();
        let requests = [
            frame(&[&[0, 17, 0, 1, 0, 0, 0, 1, 0, 2], b"me"]),
            frame(&[&[0, 1, 0, 12, 0, 0, 0, 2, 0, 2], b"me", &[0], &[0xff; 4], wait]),
            frame(&[&[0, 1, 0, 16, 0, 0, 0, 3, 0, 2], b"me", &[0], wait, &[0; 1000]]),
            frame(&[&[0, 1, 0, 16, 0, 0, 0, 4, 0, 3], b"you", &[0], wait]),
        ];
        let replies = [1, 2, 4].map(|id| frame(&[&[0, 0, 0, id], &[0; 992]]));
        for piece in [1, 7, 5000] {
            let (watched, traffic) = (Watched::default(), Traffic::default());
            watched.lock().insert("me".into(), traffic.clone());
            let mut counter = ConnectionCounter::new(watched, 0);
            requests.concat().chunks(piece).for_each(|bytes| counter.client_sent(bytes));
            replies.concat().chunks(piece).for_each(|bytes| counter.broker_sent(bytes));
            let figures =
                |f: Fetch| (f.logins, f.max_wait.as_millis(), f.request_bytes, f.reply_bytes);
            let counted = Vec::from_iter(traffic.fetches().into_iter().map(figures));
            assert_eq!(counted, [(1, 500, 25, Some(1000)), (1, 500, 1021, None)]);
        }
    }
}
