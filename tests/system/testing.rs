//! What a service's own code and tests use: `lowmark::testing`, `Router`, JSON and `origin`.

use std::collections::HashMap;

use lowmark::testing::Broker;
use lowmark::{ErrorKind, Failure, Message, Record, Router};
use serde::Deserialize;

use crate::helpers::*;

fn broker(topics: &[&str]) -> Broker {
    let broker = Broker::start().unwrap();
    topics.iter().for_each(|topic| broker.create_topic(topic, 1).unwrap());
    broker
}

#[tokio::test]
async fn a_router_chooses_by_topic_and_stops_without_a_route() {
    let broker = broker(&["a", "b", "c"]);
    broker.produce([Message::to("a"), Message::to("b")]).unwrap();
    let (seen, inner) = SharedList::new();
    let note = |name: &'static str| {
        let seen = inner.clone();
        async move |record: Record| {
            seen.push(format!("{name} {}", record.topic()));
            Ok(())
        }
    };
    let consumer = broker.builder("g").topic("a").topic("b").topic("c").build().unwrap();
    let control = consumer.control();
    let running =
        tokio::spawn(consumer.run(Router::new().route("a", note("A")).route("b", note("B"))));
    control.caught_up().await.unwrap();
    let mut seen = seen.all();
    seen.sort();
    assert_eq!(seen, ["A a", "B b"]);

    broker.produce([Message::to("c")]).unwrap();
    let error = running.await.unwrap().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Handler && error.to_string().contains("no route for \"c\""),
        "{error}"
    );
    assert_eq!(broker.committed("g", "a", 0).unwrap(), Some(1));
    assert!(broker.committed("g", "c", 0).unwrap() <= Some(0));
}

#[tokio::test]
async fn a_dead_letter_knows_its_first_origin() {
    let broker = broker(&["orders", "retry", "dead"]);
    broker.produce([Message::to("orders"), Message::to("orders").key("bad")]).unwrap();
    for (from, to) in [("orders", "retry"), ("retry", "dead")] {
        let builder = broker.builder(from).topic(from).dead_letter(to).until(lowmark::End::AtStart);
        let refuse =
            async |record: Record| record.key().map_or(Ok(()), |_| Err(Failure::permanent("bad")));
        builder.build().unwrap().run(refuse).await.unwrap();
    }
    let (orders, letters) = (broker.read("orders").unwrap(), broker.read("dead").unwrap());
    let origin = letters[0].origin().unwrap();
    assert_eq!((origin.topic, origin.partition, origin.offset), ("orders", 0, 1));
    assert_eq!((origin.timestamp, orders[1].origin()), (orders[1].timestamp(), None));
}

#[test]
fn the_broker_names_a_topic_that_is_missing() {
    let broker = broker(&[]);
    for error in
        [broker.produce([Message::to("nowhere")]).unwrap_err(), broker.read("nowhere").unwrap_err()]
    {
        assert!(error.to_string().contains("nowhere"), "{error}");
    }
}

#[test]
fn a_json_error_names_the_field_and_quotes_no_payload() {
    #[derive(Debug, Deserialize, PartialEq)]
    enum Kind {
        Sale,
    }
    #[derive(Debug, Default, Deserialize, PartialEq)]
    #[serde(default, deny_unknown_fields)]
    struct Order {
        lines: Vec<HashMap<String, u8>>,
        kind: Option<Kind>,
        from: Option<std::net::IpAddr>,
    }
    let decode = |text: &str| Record::builder().payload(text).build().json::<Order>();
    assert_eq!(decode(r#"{"kind": "Sale"}"#).unwrap().kind, Some(Kind::Sale));
    for (text, expected) in [
        (r#"{"lines": [{}, {"cents": "secret"}]}"#, "`lines[1].cents`"),
        (r#"{"lines": [{"secret@example.com": 4242}]}"#, "expected u8"),
        (r#"{"kind": "secret"}"#, "expected `Sale`"),
        (r#"{"kind": "x, expected secret"}"#, "`kind`"),
        (r#"{"from": "secret"}"#, "`from`"),
        (r#""secret""#, "expected struct Order"),
        ("secret", "column 1"),
    ] {
        let failure = decode(text).unwrap_err();
        let message = format!("{failure} {failure:?}");
        assert!(failure.is_permanent() && message.contains(expected), "{message}");
        assert!(!message.contains("secret") && !message.contains("4242"), "{message}");
    }
    let tombstone = Record::builder().build();
    assert_eq!(tombstone.json::<Option<Order>>().unwrap(), None);
    assert!(tombstone.json::<Order>().unwrap_err().to_string().contains("tombstone"));
}
