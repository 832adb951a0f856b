//! Any bytes as a reply that the fetcher or the producer reads, in each version: no panic, and bounded memory.

#![no_main]

use libfuzzer_sys::fuzz_target;
use lowmark_wire::{
    PRODUCER_REQUESTS, decode_epoch_reply, decode_fetch_reply, decode_metadata_reply,
    decode_producer_reply,
};

const MOST_MEMORY: u64 = 8 << 20;

fuzz_target!(|input: &[u8]| {
    let [api, version, reply @ ..] = input else { return };
    let (version, names) = (i16::from(*version), [(0, "t".to_owned())].into_iter().collect());
    let used = allocation_counter::measure(|| match api % 11 {
        0 => drop(decode_fetch_reply(reply, 4 + version % 10, &names, true)),
        1 => drop(decode_metadata_reply(reply, 4 + version % 10)),
        2 => drop(decode_epoch_reply(reply, 2 + version % 2)),
        number => {
            let (api, first, last) = PRODUCER_REQUESTS[usize::from(number) - 3];
            drop(decode_producer_reply(reply, api, first + version % (last - first + 1)));
        }
    });
    assert!(used.bytes_max < MOST_MEMORY, "{used:?}");
});
