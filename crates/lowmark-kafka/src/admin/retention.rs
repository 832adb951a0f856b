//! How long topics keep their records.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::bindings::{self as sys, rd_kafka_ResourceType_t as Resource};

use super::{Admin, Operation, results};
use crate::Error;
use crate::ffi::error::check;
use crate::ffi::{Queue, c_string, codes, text, text_or_empty};

/// What a topic deletes.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// The age at which it deletes a record, if it does.
    pub age: Option<Duration>,
    /// Whether it deletes a record for a newer one with its key.
    pub compacts: bool,
}

impl Admin {
    /// The retention of those of the topics whose settings the user may read.
    pub fn retention(&self, topics: &[&str]) -> Result<BTreeMap<String, Retention>, Error> {
        let names: Vec<_> =
            topics.iter().map(|name| c_string(name, "a topic's name")).collect::<Result<_, _>>()?;
        let (broker, queue) =
            (self.metadata(false, self.timeout)?.broker, Queue::new(&self.client));
        let operation = Operation::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS;
        let event = self.request(operation, Some(broker), &queue, |options| {
            // SAFETY: each resource copies its name, and is null only if that is empty. The call
            // copies the resources, which are then ours to destroy.
            unsafe {
                let new = |name: &std::ffi::CString| {
                    sys::rd_kafka_ConfigResource_new(
                        Resource::RD_KAFKA_RESOURCE_TOPIC,
                        name.as_ptr(),
                    )
                };
                let mut all = Vec::from_iter(names.iter().map(new).filter(|new| !new.is_null()));
                sys::rd_kafka_DescribeConfigs(
                    self.client.ptr(),
                    all.as_mut_ptr(),
                    all.len(),
                    options,
                    queue.ptr(),
                );
                sys::rd_kafka_ConfigResource_destroy_array(all.as_mut_ptr(), all.len());
            }
        })?;
        // SAFETY: the event is this request's result, and owns the resources.
        unsafe {
            let result = sys::rd_kafka_event_DescribeConfigs_result(event.ptr());
            let all =
                results(|count| sys::rd_kafka_DescribeConfigs_result_resources(result, count));
            Ok(all.iter().filter_map(|&resource| read(resource)).collect())
        }
    }
}

/// # Safety
///
/// `resource` is a live result.
unsafe fn read(resource: *const sys::rd_kafka_ConfigResource_t) -> Option<(String, Retention)> {
    // SAFETY: the resource owns its name and entries.
    unsafe {
        check(codes::rd_kafka_ConfigResource_error(resource).known()).ok()?;
        let entries = results(|count| sys::rd_kafka_ConfigResource_configs(resource, count));
        let value = |name: &str| {
            let entry =
                entries.iter().find(|&&entry| text(sys::rd_kafka_ConfigEntry_name(entry)) == name);
            entry.map(|&entry| text_or_empty(sys::rd_kafka_ConfigEntry_value(entry)))
        };
        let (policy, age) = (value("cleanup.policy")?, value("retention.ms")?);
        // An age of -1 stands for none.
        let age = age.parse().ok().map(Duration::from_millis).filter(|_| policy.contains("delete"));
        let retention = Retention { age, compacts: policy.contains("compact") };
        Some((text(sys::rd_kafka_ConfigResource_name(resource)), retention))
    }
}
