//! Decides what each reply, and each failure, leads to.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use kafka_protocol::ResponseError;
use lowmark_core::fetch::Next;

use super::cursor::follows_election;
use super::{Channel, FetchReply, Lag, Metadata, PartitionReply, Planner, Report, describe};
use crate::decode::{Defect, Segment};

/// The time between the polls of a partition that waits to join a long poll.
const REPOLL: Duration = Duration::from_millis(10);

impl Planner {
    /// Takes in what happened on a connection.
    pub fn handle(&mut self, channel: Channel, report: Report, now: Instant) {
        self.has_changed = true;
        match report {
            Report::Unsupported(why) => self.unsupported = Some(why),
            Report::Metadata(metadata) => self.take_metadata(metadata, now),
            Report::Failed(why) if channel == Channel::Metadata => {
                tracing::debug!(target: "lowmark", "a request for metadata failed: {why}");
                self.cluster.failed(&why, false, &self.config, now);
            }
            Report::Failed(why) => self.connection_failed(channel, &why, now),
            Report::Fetched(reply) => self.take_reply(channel, reply, now),
            Report::Announced(size) => {
                if let Some(connection) = self.connections.get_mut(&channel) {
                    (connection.announced, connection.reserved) = (Some(size), 0);
                }
            }
        }
    }

    fn take_metadata(&mut self, Metadata { error, brokers, topics }: Metadata, now: Instant) {
        if error.is_some() || brokers.is_empty() {
            let why = error.map_or_else(|| "it names no broker".to_owned(), describe);
            let must_rebootstrap = error == Some(ResponseError::RebootstrapRequired);
            return self.cluster.failed(&why, must_rebootstrap, &self.config, now);
        }
        self.cluster.answered(brokers, &self.config, now);
        let topics = HashMap::from_iter(topics.iter().map(|topic| {
            (&*topic.name, (topic, HashMap::from_iter(topic.leaders.iter().copied())))
        }));
        for (partition, cursor) in self.cursors.iter_mut().filter(|(_, it)| it.ending.is_none()) {
            let Some((topic, leaders)) = topics.get(partition.topic()) else { continue };
            if cursor.topic_id.zip(topic.id).is_some_and(|(known, found)| known != found) {
                (cursor.ending, cursor.in_flight) = (Some(Next::OutOfRange), None);
                self.readable.insert(cursor.owner);
                continue;
            }
            cursor.topic_id = cursor.topic_id.or(topic.id);
            match leaders.get(&partition.partition()) {
                Some(&leader) => cursor.set_leader(leader),
                // This broker may be the one that is out of date, so a known leader is tried.
                None if cursor.leader.is_some() => {}
                None => cursor.fail(topic.error.unwrap_or(ResponseError::LeaderNotAvailable)),
            }
        }
    }

    fn connection_failed(&mut self, channel: Channel, why: &str, now: Instant) {
        let Some(connection) = self.connections.get_mut(&channel) else { return };
        tracing::debug!(target: "lowmark", ?channel, "a fetch failed: {why}");
        connection.end_request();
        connection.session.reset();
        connection.failures = connection.failures.saturating_add(1);
        let wait = self.config.reconnect_backoff.delay(connection.failures, self.random.f64());
        connection.retry_at = connection.throttled_until.max(Some(now + wait));
        // The first failure may be only that of a connection which the broker has closed as idle.
        if connection.failures > 1 {
            connection.problem = Some(format!("cannot fetch from {}: {why}", connection.address));
        }
        for cursor in self.in_flight_on(channel) {
            // The backlog's connection finds out where the partition stands.
            (cursor.in_flight, cursor.lag) = (None, Lag::Unknown);
            cursor.failures = cursor.failures.saturating_add(1);
            cursor.leave_replica(now);
        }
        self.cluster.mark_stale();
    }

    fn take_reply(&mut self, channel: Channel, reply: FetchReply, now: Instant) {
        use ResponseError::*;
        let Some(broker) = channel.broker() else { return };
        for sibling in [Channel::LongPoll(broker), Channel::Backlog(broker)] {
            let Some(connection) = self.connections.get_mut(&sibling) else { return };
            // The broker is reachable, whichever of its connections last failed.
            connection.problem = None;
            if !reply.throttle.is_zero() {
                connection.throttled_until = Some(now + reply.throttle);
                connection.retry_at = connection.retry_at.max(connection.throttled_until);
            }
        }
        let connection = self.connections.get_mut(&channel).expect("it was found above");
        let first = connection.end_request();
        connection.failures = 0;
        match reply.error {
            None => connection.session.answered(reply.session_id),
            Some(_) => connection.session.reset(),
        }
        match reply.error {
            None => {
                for part in reply.partitions {
                    let is_first = first.as_ref() == Some(&part.partition);
                    self.take_partition(channel, part, is_first, now);
                }
            }
            Some(FetchSessionIdNotFound | InvalidFetchSessionEpoch | FetchSessionTopicIdError) => {
                let wait = self.config.retry_backoff.first;
                connection.retry_at = connection.retry_at.max(Some(now + wait));
            }
            Some(error) => {
                let asked = self.in_flight_on(channel).map(|cursor| cursor.partition().clone());
                for partition in Vec::from_iter(asked) {
                    let part = PartitionReply::failed(partition, error);
                    self.take_partition(channel, part, false, now);
                }
            }
        }
        for cursor in self.in_flight_on(channel) {
            (cursor.in_flight, cursor.repoll_at) = (None, Some(now + REPOLL));
        }
    }

    fn take_partition(
        &mut self,
        channel: Channel,
        part: PartitionReply,
        is_first: bool,
        now: Instant,
    ) {
        let cursor = self.cursors.get_mut(&part.partition);
        let Some(cursor) = cursor.filter(|cursor| cursor.in_flight == Some(channel)) else {
            return;
        };
        cursor.in_flight = None;
        let leads = |broker| cursor.leader.is_some_and(|leader| leader.broker == broker);
        let replica = part.preferred_replica.filter(|&broker| !leads(broker));
        match (part.error, part.diverges_at, replica) {
            // Only the leader's word on a position counts.
            (Some(_), ..) | (_, Some(_), _) | (.., Some(_)) if cursor.is_on_replica() => {
                cursor.leave_replica(now);
                self.cluster.mark_stale();
            }
            (Some(ResponseError::OffsetOutOfRange), ..) if cursor.log_may_lack_epochs() => {
                cursor.omits_epoch = true;
            }
            (Some(ResponseError::OffsetOutOfRange), ..) => cursor.ending = Some(Next::OutOfRange),
            (Some(error), ..) => {
                let partition = &part.partition;
                tracing::debug!(target: "lowmark", %partition, ?error, "a fetch was refused");
                cursor.fail(error);
                let wait = match follows_election(error) {
                    true => self.config.retry_backoff.delay(cursor.failures, self.random.f64()),
                    false => self.config.error_backoff,
                };
                cursor.retry_at = Some(now + wait);
                self.cluster.mark_stale();
            }
            (None, Some(end), _) if end.offset < cursor.position.offset => {
                (cursor.ending, cursor.truncated_at) = (Some(Next::OutOfRange), Some(end.offset));
            }
            // The log reaches the position, and lacks its epoch. A replica never learns of an epoch
            // without records, so this is taken to be one, as in the Java client and librdkafka.
            (None, Some(end), _) if end.epoch < cursor.position.epoch => {
                (cursor.position.epoch, cursor.lag) = (end.epoch, Lag::Unknown);
            }
            (None, Some(_), _) => cursor.ending = Some(Next::OutOfRange),
            (None, None, Some(replica)) => cursor.redirect(replica, now),
            (None, None, None) if cursor.omits_epoch => {
                let partition = &part.partition;
                self.unsupported =
                    Some(format!("{partition} is in a message format without leader epochs"));
            }
            (None, None, None) => return self.take_records(channel, part, is_first, now),
        }
        self.readable.extend(cursor.ending.is_some().then_some(cursor.owner));
    }

    fn take_records(
        &mut self,
        channel: Channel,
        part: PartitionReply,
        is_first: bool,
        now: Instant,
    ) {
        let cursor = self.cursors.get_mut(&part.partition).expect("it was in flight");
        let was_checked = std::mem::replace(&mut cursor.is_checked, true);
        (cursor.failures, cursor.problem) = (0, None);
        let scan = Segment::scan(part.records, part.aborted, cursor.position.offset);
        let has_records = scan.batches.is_some();
        if let Some((segment, end)) = scan.batches {
            self.serial += 1;
            (cursor.position, cursor.served) = (end, self.serial);
            (cursor.next_batch, cursor.usual_batch) = (scan.cut_off, scan.largest);
            self.buffers.push(cursor.owner, segment, now);
            match self.typical_batches.get_mut(part.partition.topic()) {
                Some(typical) => *typical = scan.largest,
                None => {
                    _ = self.typical_batches.insert(part.partition.topic().into(), scan.largest)
                }
            }
        }
        let is_behind = cursor.position.offset < part.end;
        cursor.lag = if is_behind { Lag::Behind } else { Lag::CaughtUp };
        cursor.repoll_at = (!has_records).then_some(now + REPOLL);
        if is_behind && !has_records {
            // A broker sends nothing of a first batch that is over the partition's limit, so its
            // size is unknown. The partition goes first in a later request, where it has no limit.
            let guess = cursor.next_batch.unwrap_or(cursor.usual_batch).saturating_mul(2);
            cursor.next_batch = scan.cut_off.or(Some(guess).filter(|&guess| guess > 0));
            if is_first && matches!(channel, Channel::Backlog(_)) {
                // It was first already, so it must not keep the others from that place.
                self.serial += 1;
                (cursor.served, cursor.retry_at) = (self.serial, Some(now + REPOLL));
            }
        }
        match scan.defect {
            None => {}
            Some(Defect::OldFormat(magic)) => {
                let partition = &part.partition;
                self.unsupported =
                    Some(format!("{partition} has records in message format {magic}"));
            }
            Some(Defect::Damaged(why)) => {
                let why = format!("the batch at offset {}: {why}", cursor.position.offset);
                cursor.ending = Some(Next::Unreadable(why));
            }
        }
        if has_records || !was_checked || cursor.ending.is_some() {
            self.readable.insert(cursor.owner);
        }
    }
}
