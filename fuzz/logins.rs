//! A JKS file and the lists in a login's properties may be damaged in any way.

#![no_main]

use lowmark_login::stores::jks::{Jks, MAGIC};
use lowmark_login::{TokenHandle, join_extensions};

/// A key's entry is 72 bytes from at least 68, and a certificate 16 from 4, in vectors that may have
/// just doubled.
const BYTES_PER_INPUT_BYTE: u64 = 16;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = [&MAGIC, bytes].concat();
    let used = allocation_counter::measure(|| {
        if let Some(store) = Jks::parse(&file) {
            assert_eq!(store.content.len() + store.digest.len(), file.len());
            assert!(store.keys.iter().all(|key| key.salt.len() == 20 && key.digest.len() == 20));
        }
    });
    assert!(used.bytes_max <= BYTES_PER_INPUT_BYTE * file.len() as u64);

    let text = String::from_utf8_lossy(bytes);
    let is_accepted = |name, value| {
        let login = [
            ("security.protocol", "sasl_ssl"),
            ("sasl.mechanism", "OAUTHBEARER"),
            ("enable.sasl.oauthbearer.unsecure.jwt", "true"),
            ("sasl.oauthbearer.config", "principal=ann"),
            (name, value),
        ];
        TokenHandle::for_properties(login).is_ok()
    };
    is_accepted("sasl.oauthbearer.config", &text);
    is_accepted("sasl.oauthbearer.extensions", &text);
    // Without `tls`, unsigned tokens are refused before their lists are read.
    let joined = join_extensions([("a", &*text), ("b", "c")]);
    assert_eq!(is_accepted("sasl.oauthbearer.extensions", &joined), cfg!(feature = "tls"));
});
