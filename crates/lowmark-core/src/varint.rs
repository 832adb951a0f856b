//! The integers and fields within a record, as Kafka encodes them (KIP-98).

/// Takes a zigzag-encoded integer of up to 64 bits.
#[inline]
pub fn take(bytes: &mut &[u8]) -> Option<i64> {
    take_zigzag(bytes).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline(always)]
fn take_zigzag(bytes: &mut &[u8]) -> Option<u64> {
    let (&low, rest) = bytes.split_first()?;
    let (zigzag, rest) = match rest {
        _ if low < 0x80 => (u64::from(low), rest),
        [high @ ..0x80, rest @ ..] => (u64::from(low & 0x7f) | u64::from(*high) << 7, rest),
        _ => take_long(bytes)?,
    };
    *bytes = rest;
    Some(zigzag)
}

fn take_long(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let mut value = 0;
    for (index, byte) in bytes.iter().enumerate().take(10) {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if *byte < 0x80 {
            return Some((value, &bytes[index + 1..]));
        }
    }
    None
}

/// Takes a length and that many bytes. The length -1 stands for null.
#[inline]
pub fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let zigzag = take_zigzag(bytes)?;
    if zigzag & 1 == 1 {
        return (zigzag == 1).then_some(None);
    }
    bytes.split_off(..usize::try_from(zigzag >> 1).ok()?).map(Some)
}

#[inline]
fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

/// Appends what [`take`] takes.
#[inline]
pub fn put(out: &mut Vec<u8>, number: i64) {
    let mut left = zigzag(number);
    while left >= 0x80 {
        out.push(left as u8 | 0x80);
        left >>= 7;
    }
    out.push(left as u8);
}

/// How many bytes [`put`] appends.
#[inline]
pub fn size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

/// Appends what [`take_field`] takes.
#[inline]
pub(crate) fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}

/// How many bytes [`put_field`] appends.
#[inline]
pub(crate) fn field_size(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| size(bytes.len() as i64) + bytes.len())
}
