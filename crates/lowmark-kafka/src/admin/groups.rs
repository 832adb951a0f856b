//! Which groups there are, and their members.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use lowmark_core::TopicPartition;
use rdkafka::bindings::{
    self as sys, rd_kafka_consumer_group_state_t as RawState,
    rd_kafka_consumer_group_type_t as RawType,
};

use super::coordinators::may_pass;
use super::{Admin, Operation, results, unanswered};
use crate::ffi::error::check_borrowed;
use crate::ffi::{Element, Queue, c_string, elements, text, text_or_empty};
use crate::{Cause, Error};

/// What a group is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GroupState {
    /// Its coordinator did not say.
    #[default]
    Unknown,
    /// A classic group waits for its members to join.
    PreparingRebalance,
    /// A classic group waits for its leader's assignment.
    CompletingRebalance,
    /// A `group.protocol=consumer` group moves partitions. It stands for Kafka's `Assigning` too.
    Reconciling,
    /// Its members have their partitions.
    Stable,
    /// It has no members.
    Empty,
    /// It is being deleted.
    Dead,
}

/// Kafka's name for it.
impl fmt::Display for GroupState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A group's `group.protocol`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// The members agree on an assignment.
    Classic,
    /// The broker assigns.
    Consumer,
    /// The group could not be looked up.
    #[default]
    Unknown,
}

/// A group, as a list has it.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Listing {
    pub name: String,
    pub state: GroupState,
    pub protocol: Protocol,
    pub is_standalone: bool,
}

/// The broker that keeps a group.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Coordinator {
    pub id: i32,
    pub host: String,
    pub port: u16,
}

/// A group, as its coordinator describes it.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Group {
    pub state: GroupState,
    pub protocol: Protocol,
    /// Whether it has only ever had commits, from consumers that assign their own partitions.
    pub is_standalone: bool,
    pub assignor: String,
    pub coordinator: Option<Coordinator>,
    pub members: Vec<GroupMember>,
}

/// A member of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupMember {
    /// The id that the broker gave it.
    pub consumer_id: String,
    /// Its `group.instance.id`, if it is static.
    pub instance_id: Option<String>,
    /// Its `client.id`.
    pub client_id: String,
    /// Its address, as the broker shows it.
    pub host: String,
    /// What it is assigned.
    pub partitions: Vec<TopicPartition>,
}

/// A coordinator that is new, loading or has just moved is asked again this often, until the timeout.
const RETRY_AFTER: Duration = Duration::from_millis(250);

type Described = BTreeMap<String, Result<Group, Error>>;

impl Admin {
    /// The consumer groups by name, and the errors of the brokers that did not list theirs.
    pub fn list_groups(&self) -> Result<(Vec<Listing>, Vec<Error>), Error> {
        let queue = Queue::new(&self.client);
        let event = self.request(
            Operation::RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPS,
            None,
            &queue,
            |options| {
                // SAFETY: all three are live.
                unsafe { sys::rd_kafka_ListConsumerGroups(self.client.ptr(), options, queue.ptr()) }
            },
        )?;
        // SAFETY: the event is this request's result, and owns the listings and the errors. The
        // client makes each state and type from its own table of names.
        unsafe {
            let result = sys::rd_kafka_event_ListConsumerGroups_result(event.ptr());
            let valid =
                results(|count| sys::rd_kafka_ListConsumerGroups_result_valid(result, count));
            let errors =
                results(|count| sys::rd_kafka_ListConsumerGroups_result_errors(result, count));
            let mut groups = Vec::from_iter(valid.iter().map(|&listing| {
                let kind = sys::rd_kafka_ConsumerGroupListing_type(listing);
                let (state, protocol) =
                    name(sys::rd_kafka_ConsumerGroupListing_state(listing), kind);
                Listing {
                    name: text(sys::rd_kafka_ConsumerGroupListing_group_id(listing)),
                    state,
                    protocol,
                    is_standalone: sys::rd_kafka_ConsumerGroupListing_is_simple_consumer_group(
                        listing,
                    ) != 0,
                }
            }));
            groups.sort_by(|a, b| a.name.cmp(&b.name));
            groups.dedup_by(|a, b| a.name == b.name);
            Ok((groups, errors.iter().filter_map(|&error| check_borrowed(error).err()).collect()))
        }
    }

    /// Describes each group. One that does not exist is [`Cause::Missing`]. The client sends a
    /// request for each, all at once.
    pub fn groups(&self, names: &BTreeSet<String>) -> Result<Described, Error> {
        let give_up_at = Instant::now() + self.timeout;
        let mut all = self.describe(self.by_coordinator(names))?;
        let failed = |all: &Described, cause| {
            let has_failed = |(_, group): &(&String, &Result<Group, Error>)| {
                group.as_ref().is_err_and(|error| error.cause == cause)
            };
            Vec::from_iter(all.iter().filter(has_failed).map(|(name, _)| name.clone()))
        };
        let again = |names: Vec<String>| {
            self.describe([(None, names.iter().map(String::as_str).collect())])
        };
        while let waiting = failed(&all, Cause::Transient)
            && !waiting.is_empty()
            && Instant::now() < give_up_at
        {
            std::thread::sleep(RETRY_AFTER);
            all.extend(again(waiting)?);
        }
        // The client asks for one protocol and then the other, and a group can change in between.
        all.extend(again(failed(&all, Cause::Missing))?);
        Ok(all)
    }

    /// Describes a group, without a second try.
    pub(crate) fn group(&self, name: &str) -> Result<Group, Error> {
        self.describe([(None, vec![name])])?.remove(name).ok_or_else(unanswered)?
    }

    /// Describes the listed groups that have no members, without a request for each. Their assignor
    /// is left out, and their coordinator is only the likely one's id.
    pub fn empty_groups(&self, listed: &[Listing]) -> Described {
        let empty = listed.iter().filter(|group| group.state == GroupState::Empty);
        let empty = BTreeMap::from_iter(empty.map(|group| (group.name.as_str(), group)));
        let names = empty.keys().map(|&name| name.to_owned()).collect();
        let mut all = Described::new();
        for (id, names) in self.by_coordinator(&names) {
            all.extend(names.into_iter().map(|name| {
                let &Listing { state, protocol, is_standalone, .. } = empty[name];
                let coordinator = id.map(|id| Coordinator { id, ..Coordinator::default() });
                let (assignor, members) = Default::default();
                (
                    name.to_owned(),
                    Ok(Group { state, protocol, is_standalone, assignor, coordinator, members }),
                )
            }));
        }
        all
    }

    /// Asks each broker about its groups, and all brokers about those without one.
    fn describe<'a>(
        &self,
        shares: impl IntoIterator<Item = (Option<i32>, Vec<&'a str>)>,
    ) -> Result<Described, Error> {
        let (queue, mut requests, mut open) = (Queue::new(&self.client), 0, BTreeSet::new());
        for (broker, names) in shares.into_iter().filter(|(_, names)| !names.is_empty()) {
            open.extend(names.iter().copied());
            let names = names.iter().map(|name| c_string(name, "a group's name"));
            let names: Vec<_> = names.collect::<Result<_, _>>()?;
            let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
            let (client, first, count) = (self.client.ptr(), pointers.as_mut_ptr(), pointers.len());
            let brokers = broker.map_or_else(|| self.brokers(), |id| Ok(vec![id]))?;
            let operation = Operation::RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS;
            // SAFETY: all are live, and the call copies the names.
            self.send_to_each(operation, &brokers, |options| unsafe {
                sys::rd_kafka_DescribeConsumerGroups(client, first, count, options, queue.ptr())
            });
            requests += brokers.len();
        }
        let mut described = Described::new();
        while requests > 0 && !open.is_empty() {
            requests -= 1;
            let event = self.receive(&queue)?;
            // SAFETY: the event is such a request's result, and owns the descriptions.
            let answers = unsafe {
                let result = sys::rd_kafka_event_DescribeConsumerGroups_result(event.ptr());
                let all = results(|count| {
                    sys::rd_kafka_DescribeConsumerGroups_result_groups(result, count)
                });
                Vec::from_iter(all.iter().map(|&group| {
                    (text(sys::rd_kafka_ConsumerGroupDescription_group_id(group)), read(group))
                }))
            };
            for (name, answer) in answers {
                let is_news =
                    if may_pass(&answer) { open.contains(&*name) } else { open.remove(&*name) };
                if is_news {
                    described.insert(name, answer);
                }
            }
        }
        Ok(described)
    }
}

/// # Safety
///
/// `group` is a live description.
unsafe fn read(group: *const sys::rd_kafka_ConsumerGroupDescription_t) -> Result<Group, Error> {
    // SAFETY: the description owns all that is read here. The client makes each state and type from
    // its own table of names.
    unsafe {
        check_borrowed(sys::rd_kafka_ConsumerGroupDescription_error(group))?;
        let kind = sys::rd_kafka_ConsumerGroupDescription_type(group);
        let (state, protocol) = name(sys::rd_kafka_ConsumerGroupDescription_state(group), kind);
        if state == GroupState::Dead {
            return Err(Error::new(Cause::Missing, "the group does not exist"));
        }
        let node = sys::rd_kafka_ConsumerGroupDescription_coordinator(group);
        let members = 0..sys::rd_kafka_ConsumerGroupDescription_member_count(group);
        let members =
            members.map(|at| read_member(sys::rd_kafka_ConsumerGroupDescription_member(group, at)));
        Ok(Group {
            state,
            protocol,
            is_standalone: sys::rd_kafka_ConsumerGroupDescription_is_simple_consumer_group(group)
                != 0,
            assignor: text_or_empty(sys::rd_kafka_ConsumerGroupDescription_partition_assignor(
                group,
            )),
            coordinator: (!node.is_null()).then(|| Coordinator {
                id: sys::rd_kafka_Node_id(node),
                host: text_or_empty(sys::rd_kafka_Node_host(node)),
                port: sys::rd_kafka_Node_port(node),
            }),
            members: members.collect(),
        })
    }
}

/// # Safety
///
/// `member` is a live description.
unsafe fn read_member(member: *const sys::rd_kafka_MemberDescription_t) -> GroupMember {
    // SAFETY: the description owns its texts and its assignment, which is part of it.
    unsafe {
        let assigned = sys::rd_kafka_MemberAssignment_partitions(
            sys::rd_kafka_MemberDescription_assignment(member),
        );
        let mut partitions = Vec::from_iter(elements(assigned).iter().map(Element::partition));
        partitions.sort();
        let instance_id = text_or_empty(sys::rd_kafka_MemberDescription_group_instance_id(member));
        GroupMember {
            consumer_id: text_or_empty(sys::rd_kafka_MemberDescription_consumer_id(member)),
            instance_id: Some(instance_id).filter(|id| !id.is_empty()),
            client_id: text_or_empty(sys::rd_kafka_MemberDescription_client_id(member)),
            host: text_or_empty(sys::rd_kafka_MemberDescription_host(member)),
            partitions,
        }
    }
}

/// The client has no names for the states that only the consumer protocol has.
fn name(state: RawState, kind: RawType) -> (GroupState, Protocol) {
    let is_new = kind == RawType::RD_KAFKA_CONSUMER_GROUP_TYPE_CONSUMER;
    let state = match state {
        RawState::RD_KAFKA_CONSUMER_GROUP_STATE_PREPARING_REBALANCE => {
            GroupState::PreparingRebalance
        }
        RawState::RD_KAFKA_CONSUMER_GROUP_STATE_COMPLETING_REBALANCE => {
            GroupState::CompletingRebalance
        }
        RawState::RD_KAFKA_CONSUMER_GROUP_STATE_STABLE => GroupState::Stable,
        RawState::RD_KAFKA_CONSUMER_GROUP_STATE_EMPTY => GroupState::Empty,
        RawState::RD_KAFKA_CONSUMER_GROUP_STATE_DEAD => GroupState::Dead,
        _ if is_new => GroupState::Reconciling,
        _ => GroupState::Unknown,
    };
    (state, if is_new { Protocol::Consumer } else { Protocol::Classic })
}
