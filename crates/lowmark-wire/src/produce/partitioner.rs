//! Gives a key its partition.

/// The values of librdkafka's property `partitioner`. `murmur2_random` is the Java client's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Partitioner {
    Random,
    Consistent,
    ConsistentRandom,
    Murmur2,
    Murmur2Random,
    Fnv1a,
    Fnv1aRandom,
}

impl Partitioner {
    pub(crate) const NAMES: [(&str, Self); 7] = [
        ("murmur2_random", Self::Murmur2Random),
        ("murmur2", Self::Murmur2),
        ("consistent_random", Self::ConsistentRandom),
        ("consistent", Self::Consistent),
        ("fnv1a_random", Self::Fnv1aRandom),
        ("fnv1a", Self::Fnv1a),
        ("random", Self::Random),
    ];

    /// One of `count` partitions, or `None` if any will do.
    #[inline]
    pub(super) fn choose(self, key: Option<&[u8]>, count: u32) -> Option<u32> {
        let hash = match (self, key) {
            (Self::Random, _)
            | (Self::Murmur2Random | Self::Fnv1aRandom, None)
            | (Self::ConsistentRandom, None | Some([])) => return None,
            (Self::Murmur2 | Self::Murmur2Random, _) => {
                murmur2::murmur2(key.unwrap_or_default(), murmur2::KAFKA_SEED) & 0x7fff_ffff
            }
            (Self::Consistent | Self::ConsistentRandom, _) => {
                crc_fast::crc32_iso_hdlc(key.unwrap_or_default())
            }
            (Self::Fnv1a | Self::Fnv1aRandom, _) => fnv1a(key.unwrap_or_default()),
        };
        Some(hash % count)
    }
}

/// The 32-bit hash without its sign, as Sarama has it. The `fnv` crate has only 64 bits.
fn fnv1a(key: &[u8]) -> u32 {
    let step = |hash: u32, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    key.iter().fold(0x811c_9dc5, step).cast_signed().unsigned_abs()
}
