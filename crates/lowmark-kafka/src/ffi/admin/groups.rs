//! ListConsumerGroups and DescribeConsumerGroups.

use lowmark_core::{Cause, ClientError as Error};
use rdkafka::bindings::{
    self as sys, rd_kafka_admin_op_t as Operation, rd_kafka_consumer_group_state_t as RawState,
    rd_kafka_consumer_group_type_t as RawType,
};

use super::request::{AdminClient, Replies, results};
use crate::ffi::error::check_borrowed;
use crate::ffi::list::{Element, elements};
use crate::ffi::raw::{c_strings, text, text_or_empty};
use crate::group_description::{Coordinator, Group, GroupMember, GroupState, Listing, Protocol};

/// The groups, and the errors of the brokers that did not list theirs.
type Listings = (Vec<Listing>, Vec<Error>);
type Descriptions = Vec<(String, Result<Group, Error>)>;

impl AdminClient {
    pub(crate) fn list_groups(&self) -> Result<Listings, Error> {
        // SAFETY: the reader and the request are this operation's, and the instance is live.
        unsafe {
            let mut replies =
                self.replies(Operation::RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPS, read_listings);
            replies.send(None, |options, queue| {
                sys::rd_kafka_ListConsumerGroups(self.ptr(), options, queue)
            })?;
            replies.receive()
        }
    }

    /// Asks each broker about the groups that are given with it.
    pub(crate) fn describe_groups(
        &self,
        requests: &[(i32, Vec<&str>)],
    ) -> Result<Replies<Descriptions>, Error> {
        let operation = Operation::RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS;
        // SAFETY: the reader and the requests are this operation's, and the call copies the names.
        unsafe {
            let mut replies = self.replies(operation, read_descriptions);
            for (broker, names) in requests {
                let names = c_strings(names, "a group's name")?;
                let mut pointers = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
                let (first, count) = (pointers.as_mut_ptr(), pointers.len());
                replies.send(Some(*broker), |options, queue| {
                    sys::rd_kafka_DescribeConsumerGroups(self.ptr(), first, count, options, queue);
                })?;
            }
            Ok(replies)
        }
    }
}

/// # Safety
///
/// `event` is a live result of ListConsumerGroups.
unsafe fn read_listings(event: *mut sys::rd_kafka_event_t) -> Result<Listings, Error> {
    // SAFETY: the caller's promise; the event owns the listings and the errors. librdkafka makes
    // each state and type from its own table of names.
    unsafe {
        let result = sys::rd_kafka_event_ListConsumerGroups_result(event);
        let valid = results(|count| sys::rd_kafka_ListConsumerGroups_result_valid(result, count));
        let errors = results(|count| sys::rd_kafka_ListConsumerGroups_result_errors(result, count));
        let groups = valid.iter().map(|&listing| {
            let name = text(sys::rd_kafka_ConsumerGroupListing_group_id(listing));
            let kind = sys::rd_kafka_ConsumerGroupListing_type(listing);
            let (state, protocol) =
                translate(sys::rd_kafka_ConsumerGroupListing_state(listing), kind);
            let is_standalone =
                sys::rd_kafka_ConsumerGroupListing_is_simple_consumer_group(listing) != 0;
            Listing { name, state, protocol, is_standalone }
        });
        Ok((groups.collect(), errors.iter().filter_map(|&e| check_borrowed(e).err()).collect()))
    }
}

/// # Safety
///
/// `event` is a live result of DescribeConsumerGroups.
unsafe fn read_descriptions(event: *mut sys::rd_kafka_event_t) -> Result<Descriptions, Error> {
    // SAFETY: the caller's promise; the event owns the descriptions.
    unsafe {
        let result = sys::rd_kafka_event_DescribeConsumerGroups_result(event);
        let groups =
            results(|count| sys::rd_kafka_DescribeConsumerGroups_result_groups(result, count));
        let name = |group| text(sys::rd_kafka_ConsumerGroupDescription_group_id(group));
        Ok(groups.iter().map(|&group| (name(group), read_group(group))).collect())
    }
}

/// # Safety
///
/// `group` is a live description.
unsafe fn read_group(
    group: *const sys::rd_kafka_ConsumerGroupDescription_t,
) -> Result<Group, Error> {
    // SAFETY: the description owns all that is read here. librdkafka makes each state and type from
    // its own table of names.
    unsafe {
        check_borrowed(sys::rd_kafka_ConsumerGroupDescription_error(group))?;
        let kind = sys::rd_kafka_ConsumerGroupDescription_type(group);
        let (state, protocol) =
            translate(sys::rd_kafka_ConsumerGroupDescription_state(group), kind);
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

/// librdkafka reports KIP-848's states `Assigning` and `Reconciling` as unknown, because
/// `rd_kafka_consumer_group_state_code` in rdkafka.c knows only the classic names.
fn translate(state: RawState, kind: RawType) -> (GroupState, Protocol) {
    let is_consumer = kind == RawType::RD_KAFKA_CONSUMER_GROUP_TYPE_CONSUMER;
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
        _ if is_consumer => GroupState::Reconciling,
        _ => GroupState::Unknown,
    };
    (state, if is_consumer { Protocol::Consumer } else { Protocol::Classic })
}
