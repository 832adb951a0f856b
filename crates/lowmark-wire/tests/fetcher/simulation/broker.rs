//! How a model broker answers: its sessions, byte limits, epochs, followers and quotas.

use kafka_protocol::ResponseError::{self, *};
use lowmark_core::NO_EPOCH;
use lowmark_wire::plan::{
    EpochEnds, FetchReply, FetchRequest, Leader, Metadata, PartitionReply, PartitionRequest,
    TopicMetadata,
};

use super::world::{BROKERS, World, address, ms, number};

/// A session's epoch, and each partition with the end that was last reported for it.
pub(super) struct Session {
    epoch: i32,
    partitions: Vec<(PartitionRequest, i64)>,
}

impl World {
    /// Each partition is a topic of its own, so that it can be recreated alone.
    pub(super) fn metadata(&mut self, broker: i32, topics: &[String]) -> Metadata {
        let is_stale = self.happens(4);
        let mut describe = |name: &String| {
            let index: usize = name.parse().unwrap();
            let log = &self.logs[index];
            if !is_stale {
                let epoch = if self.setup.has_stale_epochs { 0 } else { log.epoch };
                self.known_leaders[index] = Some((log.id(), Leader { broker: log.leader, epoch }));
            }
            // A broker that lags may have an old leader, or not know a new topic.
            let isolated = self.isolated.as_ref().filter(|(isolated, _)| *isolated == broker);
            let known = isolated.map_or(&self.known_leaders, |(_, known)| known);
            let known = known[index].filter(|(id, _)| *id == log.id());
            TopicMetadata {
                partition_count: 1,
                name: name.clone(),
                id: known.map(|(id, _)| id),
                error: known.is_none().then_some(UnknownTopicOrPartition),
                leaders: known.map(|(_, leader)| (0, leader)).into_iter().collect(),
            }
        };
        let topics = topics.iter().map(&mut describe).collect();
        Metadata {
            cluster_id: String::new(),
            error: None,
            brokers: (0..BROKERS).map(|id| (id, address(id))).collect(),
            topics,
        }
    }

    /// Applies a request to its session, and returns the session's id.
    pub(super) fn open_session(&mut self, request: &FetchRequest) -> Result<i32, ResponseError> {
        let mut id = request.session_id;
        if request.session_epoch <= 0 {
            self.sessions.remove(&id);
            id = self.next_serial() as i32;
            self.sessions
                .insert(id, Session { epoch: request.session_epoch, partitions: Vec::new() });
        }
        let session = self.sessions.get_mut(&id).ok_or(FetchSessionIdNotFound)?;
        assert_eq!(session.epoch, request.session_epoch, "a session's epoch is wrong");
        session.epoch += 1;
        let same = |a: &PartitionRequest, b: &PartitionRequest| {
            (&a.partition, a.topic_id) == (&b.partition, b.topic_id)
        };
        for asked in &request.partitions {
            match session.partitions.iter_mut().find(|(known, _)| same(known, asked)) {
                Some((known, _)) => *known = asked.clone(),
                None => session.partitions.push((asked.clone(), -1)),
            }
        }
        session.partitions.retain(|(known, _)| !request.forgotten.iter().any(|it| same(known, it)));
        Ok(id)
    }

    /// The reply, unless the broker waits for more records.
    pub(super) fn fetch(
        &mut self,
        broker: i32,
        id: i32,
        request: &FetchRequest,
        may_wait: bool,
    ) -> Option<FetchReply> {
        let Some(mut session) = self.sessions.remove(&id) else {
            return Some(FetchReply {
                error: Some(FetchSessionIdNotFound),
                ..FetchReply::default()
            });
        };
        let (mut left, mut parts) = (request.max_bytes, Vec::new());
        for (asked, _) in &session.partitions {
            let is_first = left == request.max_bytes;
            // Tiered storage serves one partition in a request.
            let limit =
                if self.setup.is_tiered && !is_first { 0 } else { asked.max_bytes.min(left) };
            let part = self.read(broker, asked, request.gives_rack, limit, is_first);
            left = left.saturating_sub(part.records.len());
            parts.push(part);
        }
        let is_news = |part: &PartitionReply| {
            part.error.is_some()
                || part.diverges_at.is_some()
                || part.preferred_replica.is_some()
                || !part.records.is_empty()
        };
        if may_wait && !parts.iter().any(is_news) {
            self.sessions.insert(id, session);
            return None;
        }
        let mut reply = FetchReply { is_old: self.setup.is_old, ..FetchReply::default() };
        if self.happens(30) {
            reply.throttle = ms(self.random.u64(1..400));
        } else {
            for (part, (_, reported)) in parts.into_iter().zip(&mut session.partitions) {
                if std::mem::replace(reported, part.end) != part.end || is_news(&part) {
                    reply.partitions.push(part);
                }
            }
        }
        // A broker whose cache is full makes no new session, and neither does one that throttles.
        let is_refused =
            request.session_epoch == 0 && (self.happens(5) || !reply.throttle.is_zero());
        if request.session_epoch >= 0 && !is_refused {
            reply.session_id = id;
            self.sessions.insert(id, session);
        }
        if self.setup.is_old {
            self.epoch_ends(broker, request).apply(request, &mut reply);
        }
        Some(reply)
    }

    /// The reply to OffsetForLeaderEpoch.
    fn epoch_ends(&mut self, broker: i32, request: &FetchRequest) -> EpochEnds {
        let mut ends = EpochEnds::default();
        for asked in request.partitions.iter().filter(|asked| asked.needs_check) {
            assert_eq!(request.session_epoch, -1, "a session may leave the partition out");
            let (fails, log) = (self.happens(20), &self.logs[number(&asked.partition)]);
            let end = match asked.leader_epoch {
                _ if fails => Err(OffsetNotAvailable),
                epoch if epoch != NO_EPOCH && epoch != log.epoch => Err(FencedLeaderEpoch),
                _ if broker != log.leader => Err(NotLeaderOrFollower),
                _ => Ok(log.end_of_epoch(asked.position.epoch)),
            };
            ends.0.insert(asked.partition.clone(), end);
        }
        ends
    }

    fn read(
        &mut self,
        broker: i32,
        asked: &PartitionRequest,
        has_rack: bool,
        limit: usize,
        is_first: bool,
    ) -> PartitionReply {
        let failed = |error| PartitionReply::failed(asked.partition.clone(), error);
        if self.happens(40) {
            return failed([TopicAuthorizationFailed, UnknownLeaderEpoch][self.random.usize(..2)]);
        }
        let (log, offset) = (&self.logs[number(&asked.partition)], asked.position.offset);
        let mut reply =
            PartitionReply { error: None, end: log.stable, ..failed(UnknownServerError) };
        if asked.topic_id != Some(log.id()) {
            return failed(UnknownTopicId);
        } else if asked.leader_epoch != log.epoch && asked.leader_epoch != NO_EPOCH {
            return failed(FencedLeaderEpoch);
        } else if broker != log.leader && (asked.leader_epoch == NO_EPOCH || broker != 0) {
            return failed(NotLeaderOrFollower);
        } else if broker == log.leader && has_rack && self.setup.has_racks && broker != 0 {
            return PartitionReply { preferred_replica: Some(0), ..reply };
        }
        assert!(broker == log.leader || has_rack, "a follower is not told the rack");
        if asked.position.epoch != NO_EPOCH && !self.setup.is_old {
            assert_eq!(broker, log.leader, "a follower is asked to check an epoch");
            let end = log.end_of_epoch(asked.position.epoch).filter(|_| offset >= log.start);
            let Some(end) = end else { return failed(OffsetOutOfRange) };
            if end.epoch < asked.position.epoch || end.offset < offset {
                return PartitionReply { diverges_at: Some(end), ..reply };
            }
        }
        if !(log.start..=log.end).contains(&offset) {
            return failed(OffsetOutOfRange);
        }
        let mut bytes = Vec::new();
        for batch in log.batches.iter().filter(|batch| (offset..log.stable).contains(&batch.last)) {
            let room = limit.saturating_sub(bytes.len());
            match batch.bytes.len() {
                size if size <= room || bytes.is_empty() && is_first => {
                    bytes.extend_from_slice(&batch.bytes)
                }
                _ if bytes.is_empty() => break,
                _ => {
                    bytes.extend_from_slice(&batch.bytes[..room]);
                    break;
                }
            }
        }
        bytes.shrink_to_fit();
        (reply.aborted, reply.records) = (log.aborted_from(offset), bytes);
        reply
    }
}
