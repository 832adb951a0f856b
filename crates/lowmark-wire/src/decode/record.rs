//! Reads one record of an opened batch.

use lowmark_core::{RawHeaders, varint};

pub(super) struct Record<'a> {
    pub(super) timestamp_delta: i64,
    pub(super) offset_delta: i64,
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    pub(super) headers: RawHeaders<'a>,
}

impl<'a> Record<'a> {
    /// Takes a record off the front of `bytes`. Returns `None` if it is malformed.
    #[inline(always)]
    pub(super) fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        // The first byte holds attributes, of which none is defined.
        let (_, mut body) = varint::take_field(bytes)??.split_first()?;
        let timestamp_delta = varint::take(&mut body)?;
        let offset_delta = varint::take(&mut body)?;
        let key = varint::take_field(&mut body)?;
        let value = varint::take_field(&mut body)?;
        let header_count = u64::try_from(varint::take(&mut body)?).ok()?;
        let headers = RawHeaders(body);
        let mut unchecked = headers;
        for _ in 0..header_count {
            unchecked.next()?;
        }
        unchecked.0.is_empty().then_some(Self {
            timestamp_delta,
            offset_delta,
            key,
            value,
            headers,
        })
    }
}
