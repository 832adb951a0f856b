//! DescribeConfigs.

use std::collections::BTreeMap;
use std::ffi::CString;

use lowmark_core::ClientError as Error;
use rdkafka::bindings::{
    self as sys, rd_kafka_ResourceType_t as Resource, rd_kafka_admin_op_t as Operation,
};

use super::request::{AdminClient, results};
use crate::ffi::codes;
use crate::ffi::error::check;
use crate::ffi::raw::{c_strings, text, text_or_empty};

/// Each topic's settings, by their names.
type Configs = BTreeMap<String, BTreeMap<String, String>>;

impl AdminClient {
    /// The settings of those of the topics that the broker describes.
    pub(crate) fn describe_topic_configs(
        &self,
        broker: i32,
        topics: &[&str],
    ) -> Result<Configs, Error> {
        let names = c_strings(topics, "a topic's name")?;
        // SAFETY: the reader and the request are this operation's. Each resource copies its name,
        // and is null only if that is empty. The call copies the resources, which are then ours to
        // destroy.
        unsafe {
            let mut replies = self.replies(Operation::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, read);
            replies.send(Some(broker), |options, queue| {
                let new = |name: &CString| {
                    sys::rd_kafka_ConfigResource_new(
                        Resource::RD_KAFKA_RESOURCE_TOPIC,
                        name.as_ptr(),
                    )
                };
                let mut all = Vec::from_iter(names.iter().map(new).filter(|new| !new.is_null()));
                sys::rd_kafka_DescribeConfigs(
                    self.ptr(),
                    all.as_mut_ptr(),
                    all.len(),
                    options,
                    queue,
                );
                sys::rd_kafka_ConfigResource_destroy_array(all.as_mut_ptr(), all.len());
            })?;
            replies.receive()
        }
    }
}

/// # Safety
///
/// `event` is a live result of DescribeConfigs.
unsafe fn read(event: *mut sys::rd_kafka_event_t) -> Result<Configs, Error> {
    // SAFETY: the caller's promise. The event owns the resources, and each owns its name and
    // entries.
    unsafe {
        let result = sys::rd_kafka_event_DescribeConfigs_result(event);
        let resources =
            results(|count| sys::rd_kafka_DescribeConfigs_result_resources(result, count));
        let topics = resources.iter().filter_map(|&resource| {
            check(codes::rd_kafka_ConfigResource_error(resource).known()).ok()?;
            let entries = results(|count| sys::rd_kafka_ConfigResource_configs(resource, count));
            let entries = entries.iter().map(|&entry| {
                let name = text(sys::rd_kafka_ConfigEntry_name(entry));
                (name, text_or_empty(sys::rd_kafka_ConfigEntry_value(entry)))
            });
            Some((text(sys::rd_kafka_ConfigResource_name(resource)), entries.collect()))
        });
        Ok(topics.collect())
    }
}
