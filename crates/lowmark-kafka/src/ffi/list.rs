//! Lists of partitions with offsets.

use std::ffi::CString;

use lowmark_core::{Position, StoredCommit, TopicPartition};
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use super::codes::RawCode;
use super::raw::{array, text};

pub(crate) struct List(*mut sys::rd_kafka_topic_partition_list_t);

// SAFETY: the list is owned, and nothing in it belongs to a thread.
unsafe impl Send for List {}

impl List {
    pub(crate) fn new() -> Self {
        // SAFETY: it takes only a size hint, and never returns null.
        Self(unsafe { sys::rd_kafka_topic_partition_list_new(0) })
    }

    pub(crate) fn of<'a>(items: impl IntoIterator<Item = (&'a TopicPartition, Position)>) -> Self {
        let mut list = Self::new();
        for (partition, position) in items {
            list.add(partition, position, &[]);
        }
        list
    }

    pub(crate) fn without_offsets<'a>(
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Self {
        let invalid = Position::at(sys::RD_KAFKA_OFFSET_INVALID.into());
        Self::of(partitions.into_iter().map(|partition| (partition, invalid)))
    }

    /// Each partition at the end of its log.
    pub(crate) fn at_end<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Self {
        let end = Position::at(sys::RD_KAFKA_OFFSET_END.into());
        Self::of(partitions.into_iter().map(|partition| (partition, end)))
    }

    pub(crate) fn add(&mut self, partition: &TopicPartition, position: Position, metadata: &[u8]) {
        let topic = topic_name(partition);
        // SAFETY: the list is live and copies the name. The element is valid until the next
        // addition. The list frees metadata with librdkafka's allocator, so it comes from there.
        unsafe {
            let element = sys::rd_kafka_topic_partition_list_add(
                self.0,
                topic.as_ptr(),
                partition.partition(),
            );
            (*element).offset = position.offset;
            sys::rd_kafka_topic_partition_set_leader_epoch(element, position.epoch);
            if !metadata.is_empty() {
                let copy = sys::rd_kafka_mem_malloc(std::ptr::null_mut(), metadata.len());
                copy.copy_from_nonoverlapping(metadata.as_ptr().cast(), metadata.len());
                ((*element).metadata, (*element).metadata_size) = (copy, metadata.len());
            }
        }
    }

    pub(super) fn ptr(&self) -> *mut sys::rd_kafka_topic_partition_list_t {
        self.0
    }

    pub(crate) fn elements(&self) -> &[Element] {
        // SAFETY: the list is live for as long as it is borrowed.
        unsafe { elements(self.0) }
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list is ours.
        unsafe { sys::rd_kafka_topic_partition_list_destroy(self.0) }
    }
}

pub(super) fn topic_name(partition: &TopicPartition) -> CString {
    CString::new(partition.topic()).expect("topic names are checked")
}

/// # Safety
///
/// `list` is null, or a list that stays unchanged for `'a`.
pub(super) unsafe fn elements<'a>(
    list: *const sys::rd_kafka_topic_partition_list_t,
) -> &'a [Element] {
    // SAFETY: the caller's promise; `Element` is transparent.
    unsafe { list.as_ref().and_then(|list| array(list.elems.cast(), list.cnt as usize)) }
        .unwrap_or_default()
}

/// An element that librdkafka made. It exists only behind a reference.
#[repr(transparent)]
pub(crate) struct Element(sys::rd_kafka_topic_partition_t);

impl Element {
    pub(crate) fn partition(&self) -> TopicPartition {
        // SAFETY: an element owns its topic's name.
        TopicPartition::new(unsafe { text(self.0.topic) }, self.0.partition)
    }

    pub(super) fn position(&self) -> Position {
        // SAFETY: the element is live.
        let epoch = unsafe { sys::rd_kafka_topic_partition_get_leader_epoch(&self.0) };
        Position { offset: self.0.offset, epoch }
    }

    /// The position and metadata as a commit, unless the offset says that there is none.
    pub(crate) fn commit(&self) -> Option<StoredCommit> {
        let position = self.position();
        (position.offset >= 0)
            .then(|| StoredCommit { position, metadata: self.metadata().to_vec() })
    }

    fn metadata(&self) -> &[u8] {
        // SAFETY: an element owns its metadata.
        unsafe { array(self.0.metadata.cast(), self.0.metadata_size) }.unwrap_or_default()
    }

    pub(crate) fn code(&self) -> Code {
        // SAFETY: the element is live.
        unsafe { RawCode::of(&raw const self.0.err) }.known()
    }
}
