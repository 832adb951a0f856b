//! An entry of a partition's queue: a record, or an error in its place.

use std::ffi::CStr;
use std::ptr::{NonNull, null, null_mut};

use lowmark_core::{RawHeaders, RawRecord, encode_header};
use rdkafka::bindings as sys;
use rdkafka::types::RDKafkaRespErr as Code;

use super::codes::RawCode;
use super::{Queue, array, text};

/// It pins its whole fetch response, and the client cannot be destroyed while it lives.
#[repr(transparent)]
pub(crate) struct Message(NonNull<sys::rd_kafka_message_t>);

impl Message {
    /// Appends up to `most` entries, without waiting, and returns whether the queue ran empty.
    ///
    /// The queue must be a split one, read by one thread, and outlive the messages.
    pub(crate) fn take(queue: &Queue, into: &mut Vec<Self>, most: usize) -> bool {
        into.reserve(most);
        // SAFETY: there is room for `most` pointers, which is what a `Message` is, and the call
        // writes as many as it returns.
        unsafe {
            let spare = into.spare_capacity_mut().as_mut_ptr().cast();
            let taken =
                sys::rd_kafka_consume_batch_queue(queue.ptr(), 0, spare, most).max(0) as usize;
            into.set_len(into.len() + taken);
            taken < most
        }
    }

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
        unsafe { sys::rd_kafka_message_errstr(self.raw()).as_ref().map(|first| text(first)) }
            .unwrap_or_default()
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
        // SAFETY: the message is live, and keeps its key and payload alive.
        unsafe {
            RawRecord {
                offset: raw.offset,
                timestamp: sys::rd_kafka_message_timestamp(self.0.as_ptr(), null_mut()),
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
