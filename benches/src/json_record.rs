//! Records that look like a service's events: ids that do not compress, among text that does.

use std::io::Write;

use fastrand::Rng;

const STATUSES: [&str; 4] = ["created", "paid", "shipped", "delivered"];
const CITIES: [&str; 6] = ["Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Winnipeg"];
const WORDS: [&str; 12] = [
    "please",
    "leave",
    "the",
    "parcel",
    "with",
    "a",
    "neighbour",
    "before",
    "noon",
    "fragile",
    "gift",
    "call",
];

/// Returns an order as a JSON object. Its last field is filled up so that it has `bytes` bytes,
/// which must be at least 400.
pub(crate) fn value(random: &mut Rng, bytes: usize) -> Vec<u8> {
    let mut json = Vec::with_capacity(bytes + 16);
    write!(
        json,
        concat!(
            r#"{{"event_id":"{:032x}","type":"order.updated","occurred_at":{},"customer_id":{},"#,
            r#""status":"{}","currency":"EUR","items":[{{"sku":"SKU-{:06}","quantity":{},"#,
            r#""cents":{}}},{{"sku":"SKU-{:06}","quantity":{},"cents":{}}}],"#,
            r#""address":{{"city":"{}","postal_code":"{:05}"}},"note":""#,
        ),
        random.u128(..),
        1_700_000_000_000 + random.u64(..86_400_000),
        random.u32(..1_000_000),
        STATUSES[random.usize(..STATUSES.len())],
        random.u32(..1_000_000),
        random.u8(1..10),
        random.u16(..),
        random.u32(..1_000_000),
        random.u8(1..10),
        random.u16(..),
        CITIES[random.usize(..CITIES.len())],
        random.u32(..100_000),
    )
    .expect("a vector takes every write");
    while json.len() < bytes {
        json.extend(WORDS[random.usize(..WORDS.len())].bytes().chain(*b" "));
    }
    json.truncate(bytes - 2);
    json.extend(br#""}"#);
    json
}

/// Returns a content type and a W3C trace context.
pub(crate) fn headers(random: &mut Rng) -> Vec<(String, Option<Vec<u8>>)> {
    let trace = format!("00-{:032x}-{:016x}-01", random.u128(..), random.u64(..));
    vec![
        ("content-type".to_owned(), Some(b"application/json".into())),
        ("traceparent".to_owned(), Some(trace.into())),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_json_of_the_exact_size() {
        let mut random = Rng::with_seed(1);
        for bytes in 400..600 {
            let value = value(&mut random, bytes);
            assert_eq!(value.len(), bytes);
            assert!(serde_json::from_slice::<serde_json::Value>(&value).unwrap().is_object());
        }
    }
}
