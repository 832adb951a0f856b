//! Reads one record of an opened batch.

use lowmark_core::encode_header;

/// A record whose headers are still in Kafka's encoding.
pub(super) struct Record<'a> {
    pub(super) timestamp_delta: i64,
    pub(super) offset_delta: i64,
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    header_count: u64,
    headers: &'a [u8],
}

impl<'a> Record<'a> {
    /// Takes a record off the front of `bytes`. Returns `None` if it is malformed.
    #[inline]
    pub(super) fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        // The first byte holds attributes, of which none is defined.
        let (_, mut body) = nullable_bytes(bytes)??.split_first()?;
        Some(Self {
            timestamp_delta: varint(&mut body)?,
            offset_delta: varint(&mut body)?,
            key: nullable_bytes(&mut body)?,
            value: nullable_bytes(&mut body)?,
            header_count: varint(&mut body)?.try_into().ok()?,
            headers: body,
        })
    }

    /// Replaces `out` with the headers as a slab stores them. Returns `None` if they are
    /// malformed, or take more than `limit` bytes.
    #[inline]
    pub(super) fn copy_headers(&self, out: &mut Vec<u8>, limit: usize) -> Option<()> {
        out.clear();
        let mut rest = self.headers;
        for _ in 0..self.header_count {
            encode_header(out, nullable_bytes(&mut rest)??, nullable_bytes(&mut rest)?);
            if out.len() > limit {
                return None;
            }
        }
        rest.is_empty().then_some(())
    }
}

#[inline]
fn nullable_bytes<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint(bytes)? {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

/// Takes a zigzag-encoded integer of up to 64 bits.
#[inline]
fn varint(bytes: &mut &[u8]) -> Option<i64> {
    let (zigzag, rest) = match *bytes {
        [low @ ..0x80, rest @ ..] => (u64::from(*low), rest),
        [low, high @ ..0x80, rest @ ..] => (u64::from(low & 0x7f) | u64::from(*high) << 7, rest),
        long => long_varint(long)?,
    };
    *bytes = rest;
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

fn long_varint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let mut value = 0;
    for (index, byte) in bytes.iter().enumerate().take(10) {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if *byte < 0x80 {
            return Some((value, &bytes[index + 1..]));
        }
    }
    None
}
