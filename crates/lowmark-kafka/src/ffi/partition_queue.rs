//! One partition's queue, read in batches.

use std::ffi::CStr;
use std::ptr::{NonNull, null, null_mut};

use lowmark_core::{RawHeaders, RawRecord, encode_header};
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use super::codes::RawCode;
use super::queue::Queue;
use super::raw::{array, text_or_empty};

/// A partition's own queue, and the messages that were taken from it and not yet freed.
///
/// librdkafka cannot destroy an instance while one of its messages lives, and a batch read is not
/// thread-safe ("Note on Batch consume APIs" in its INTRODUCTION.md). So the messages are only lent
/// out, the queue keeps the instance alive, and neither can leave its thread.
pub(crate) struct PartitionQueue {
    /// This comes first, so that it is dropped before the queue and the instance.
    taken: Vec<Message>,
    queue: Queue,
}

impl PartitionQueue {
    /// Stops forwarding `queue` to the consumer's queue.
    ///
    /// # Safety
    ///
    /// `queue` is a partition's queue, and no other thread ever reads it.
    pub(super) unsafe fn split(queue: Queue) -> Self {
        // SAFETY: the queue is live, and null means no destination.
        unsafe { sys::rd_kafka_queue_forward(queue.ptr(), null_mut()) };
        Self { taken: Vec::new(), queue }
    }

    /// See [`Queue::on_readable`].
    pub(crate) fn on_readable(&mut self, callback: impl Fn() + Send + Sync + 'static) {
        self.queue.on_readable(callback);
    }

    /// Whether there is anything to [`take`](Self::take).
    pub(crate) fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Adds up to `most` messages to the taken ones, without waiting, and returns whether the queue
    /// ran empty.
    pub(crate) fn take(&mut self, most: usize) -> bool {
        self.taken.reserve(most);
        // SAFETY: the queue is a split one, and only this thread reads it. There is room for `most`
        // pointers, which is what a `Message` is, and the call writes as many as it returns.
        unsafe {
            let spare = self.taken.spare_capacity_mut().as_mut_ptr().cast();
            let count =
                sys::rd_kafka_consume_batch_queue(self.queue.ptr(), 0, spare, most).max(0) as usize;
            self.taken.set_len(self.taken.len() + count);
            count < most
        }
    }

    /// The taken messages, oldest first.
    #[inline]
    pub(crate) fn taken(&self) -> &[Message] {
        &self.taken
    }

    /// Shows each of the first `count` taken messages to `visit`, and frees it.
    #[inline]
    pub(crate) fn consume(&mut self, count: usize, mut visit: impl FnMut(&Message)) {
        for message in self.taken.drain(..count) {
            visit(&message);
        }
    }

    pub(crate) fn free_taken(&mut self) {
        self.taken.clear();
    }
}

/// A record, or an error in its place. It keeps its whole Fetch response alive. Only a
/// [`PartitionQueue`] owns one, and the pointer keeps both from being `Send` or `Sync`.
#[repr(transparent)]
pub(crate) struct Message(NonNull<sys::rd_kafka_message_t>);

impl Message {
    #[inline]
    fn raw(&self) -> &sys::rd_kafka_message_t {
        // SAFETY: the message is ours until it is dropped.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(crate) fn code(&self) -> Code {
        // SAFETY: the message is live.
        unsafe { RawCode::of(&raw const self.raw().err) }.known()
    }

    #[inline]
    pub(crate) fn offset(&self) -> i64 {
        self.raw().offset
    }

    /// The text of an entry that is an error.
    pub(crate) fn error_text(&self) -> String {
        // SAFETY: the message is live, and the text is null or belongs to it.
        unsafe { text_or_empty(sys::rd_kafka_message_errstr(self.0.as_ptr())) }
    }

    #[inline]
    pub(crate) fn epoch(&self) -> i32 {
        // SAFETY: the message is live.
        unsafe { sys::rd_kafka_message_leader_epoch(self.0.as_ptr()) }
    }

    /// The bytes of a record's key and payload.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.raw().key_len + self.raw().len
    }

    /// The record, with headers from [`copy_headers`](Self::copy_headers).
    #[inline]
    pub(crate) fn record<'a>(&'a self, headers: &'a [u8]) -> RawRecord<'a> {
        let raw = self.raw();
        let unknown = sys::rd_kafka_timestamp_type_t::RD_KAFKA_TIMESTAMP_NOT_AVAILABLE;
        let mut kind = unknown;
        // SAFETY: the message is live, and keeps its key and payload alive.
        unsafe {
            let timestamp = sys::rd_kafka_message_timestamp(self.0.as_ptr(), &mut kind);
            RawRecord {
                offset: raw.offset,
                // Message format 0 has no timestamp, for which librdkafka gives 0.
                timestamp: if kind == unknown { -1 } else { timestamp },
                key: array(raw.key.cast(), raw.key_len),
                payload: array(raw.payload.cast(), raw.len),
                headers: RawHeaders(headers),
            }
        }
    }

    /// Appends a record's headers. Fails if they are malformed.
    #[inline]
    pub(crate) fn copy_headers(&self, out: &mut Vec<u8>) -> Result<(), Code> {
        let mut headers = null_mut();
        // SAFETY: the message is live. The call parses into it without a lock, which is sound
        // because a `Message` never leaves its thread.
        match unsafe { sys::rd_kafka_message_headers(self.0.as_ptr(), &mut headers) } {
            Code::RD_KAFKA_RESP_ERR_NO_ERROR => {}
            Code::RD_KAFKA_RESP_ERR__NOENT => return Ok(()),
            code => return Err(code),
        }
        for index in 0.. {
            let (mut name, mut value, mut size) = (null(), null(), 0);
            // SAFETY: the headers belong to the message, and so do the name and value, which are
            // set when the call succeeds.
            unsafe {
                let code =
                    sys::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut size);
                if code != Code::RD_KAFKA_RESP_ERR_NO_ERROR {
                    break;
                }
                encode_header(out, CStr::from_ptr(name).to_bytes(), array(value.cast(), size));
            }
        }
        Ok(())
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the message is ours.
        unsafe { sys::rd_kafka_message_destroy(self.0.as_ptr()) }
    }
}
