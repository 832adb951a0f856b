//! A producer's transactional calls. Each one blocks until it has its answer.

use std::ffi::{CStr, CString};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use super::error::{CodedError, check_coded};
use super::list::List;
use super::producer::Producer;
use super::raw::{millis, text};

/// Whose offsets a transaction commits.
#[derive(Clone)]
pub(crate) struct GroupMember {
    pub(crate) group: CString,
    pub(crate) generation: i32,
    pub(crate) member_id: CString,
    pub(crate) instance_id: Option<CString>,
}

impl Producer {
    /// The cluster's id, unless no broker has answered in time.
    pub(crate) fn cluster_id(&self, timeout: Duration) -> Option<String> {
        // SAFETY: the instance is live. The id is null or ours, and is freed after it is copied.
        unsafe {
            let id = sys::rd_kafka_clusterid(self.client().ptr(), millis(timeout));
            (!id.is_null()).then(|| {
                let copy = text(id);
                sys::rd_kafka_mem_free(self.client().ptr(), id.cast());
                copy
            })
        }
    }

    /// Fences every earlier producer with this transactional id, and ends its open transaction.
    pub(crate) fn init_transactions(&self, timeout: Duration) -> Result<(), CodedError> {
        // SAFETY: the instance is live, and the error is ours.
        unsafe {
            check_coded(sys::rd_kafka_init_transactions(self.client().ptr(), millis(timeout)))
        }
    }

    pub(crate) fn begin_transaction(&self) -> Result<(), CodedError> {
        // SAFETY: the instance is live, and the error is ours.
        unsafe { check_coded(sys::rd_kafka_begin_transaction(self.client().ptr())) }
    }

    /// After a timeout the call may still be running, and the producer must not be used again.
    ///
    /// librdkafka ignores the timeout while it waits for the group's coordinator (nothing reads
    /// `creq_ts_timeout` in rdkafka_coord.c). After an outage it can wait for a broker that it has
    /// dropped, until any of its connections changes. So the call has a thread of its own.
    pub(crate) fn send_offsets(
        self: &Arc<Self>,
        offsets: List,
        member: GroupMember,
        timeout: Duration,
    ) -> Result<(), CodedError> {
        let (producer, (result, answer)) = (self.clone(), mpsc::channel());
        let call = move || _ = result.send(producer.send_offsets_here(&offsets, &member, timeout));
        thread::Builder::new()
            .name("lowmark-offsets".to_owned())
            .spawn(call)
            .map_err(|_| Code::RD_KAFKA_RESP_ERR__CRIT_SYS_RESOURCE)?;
        answer.recv_timeout(timeout).map_err(|_| Code::RD_KAFKA_RESP_ERR__TIMED_OUT)?
    }

    fn send_offsets_here(
        &self,
        offsets: &List,
        member: &GroupMember,
        timeout: Duration,
    ) -> Result<(), CodedError> {
        // SAFETY: the instance, the list and the strings are live. The metadata copies the strings and
        // is ours, and the call copies it and the list. The error is ours.
        unsafe {
            let metadata = sys::rd_kafka_consumer_group_metadata_new_with_genid(
                member.group.as_ptr(),
                member.generation,
                member.member_id.as_ptr(),
                member.instance_id.as_deref().map_or(std::ptr::null(), CStr::as_ptr),
            );
            let (client, timeout) = (self.client().ptr(), millis(timeout));
            let error =
                sys::rd_kafka_send_offsets_to_transaction(client, offsets.ptr(), metadata, timeout);
            sys::rd_kafka_consumer_group_metadata_destroy(metadata);
            check_coded(error)
        }
    }

    /// Every delivery report must have been polled, or this waits for the timeout.
    pub(crate) fn commit_transaction(&self, timeout: Duration) -> Result<(), CodedError> {
        // SAFETY: the instance is live, and the error is ours.
        unsafe {
            check_coded(sys::rd_kafka_commit_transaction(self.client().ptr(), millis(timeout)))
        }
    }

    /// Every delivery report must have been polled, or this waits for the timeout.
    pub(crate) fn abort_transaction(&self, timeout: Duration) -> Result<(), CodedError> {
        // SAFETY: the instance is live, and the error is ours.
        unsafe {
            check_coded(sys::rd_kafka_abort_transaction(self.client().ptr(), millis(timeout)))
        }
    }
}
