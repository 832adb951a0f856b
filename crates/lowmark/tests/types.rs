//! What the public types promise to the compiler, and how failures convert.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Context;
use lowmark::{Builder, Consumer, Control, Error, Failure, Handler, PendingCommit, Record, Status};

const _: () = {
    const fn shared<T: Clone + Send + Sync + 'static>() {}
    const fn sent<T: Send + 'static>() {}
    shared::<(Record, Control, Status, Error, Failure)>();
    sent::<(Builder, Consumer, PendingCommit)>();
};

fn refused() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionRefused, "refused")
}

#[tokio::test]
async fn functions_closures_and_shared_handlers_are_handlers() {
    async fn function(_: Record) -> Result<(), Failure> {
        Err(refused())?
    }
    let record = || Record::builder().payload("12").build();
    let sum = Arc::new(AtomicUsize::new(0));
    let closure = {
        let sum = sum.clone();
        async move |record: Record| {
            sum.fetch_add(str::from_utf8(record.payload().unwrap())?.parse()?, Ordering::Relaxed);
            Ok(())
        }
    };
    async fn call(handler: impl Handler, record: Record) -> Result<(), Failure> {
        tokio::spawn(async move { handler.handle(record).await }).await.unwrap()
    }
    call(closure.clone(), record()).await.unwrap();
    call(Arc::new(closure), record()).await.unwrap();
    assert_eq!(sum.load(Ordering::Relaxed), 24);
    assert_eq!(call(function, record()).await.unwrap_err().to_string(), "refused");
}

#[test]
fn any_error_means_retry_and_keeps_its_type() {
    let boxed: Box<dyn StdError + Send + Sync> = refused().into();
    let explained = Err::<(), _>(refused()).context("charging").unwrap_err();
    let failures: [Failure; 4] =
        [refused().into(), boxed.into(), anyhow::Error::new(refused()).into(), explained.into()];
    for failure in &failures {
        assert!(!failure.is_permanent() && !failure.is_fatal() && !failure.is_panic());
        let kind = failure.downcast_ref::<io::Error>().map(io::Error::kind);
        assert_eq!(kind, Some(io::ErrorKind::ConnectionRefused), "{failure:?}");
    }
    assert_eq!(failures[3].to_string(), "charging: refused");
}

#[test]
fn a_class_survives_a_trip_through_anyhow_or_a_box() {
    let trips: [fn(Failure) -> Failure; 4] = [
        |failure| failure.into_error().into(),
        |failure| anyhow::Error::new(failure.into_error()).into(),
        |failure| anyhow::Error::new(failure.into_error()).context("in a layer").into(),
        |failure| Box::<dyn StdError + Send + Sync>::from(failure.into_error()).into(),
    ];
    for trip in trips {
        let permanent = trip(trip(Failure::permanent(refused())));
        assert!(permanent.is_permanent() && trip(Failure::fatal(refused())).is_fatal());
        assert!(permanent.downcast_ref::<io::Error>().is_some());
        assert_eq!(permanent.to_string().matches("refused").count(), 1, "{permanent}");
    }
}

#[test]
fn a_copy_keeps_null_apart_from_empty() {
    for bytes in [None, Some(&b""[..]), Some(b"a")] {
        let message = lowmark::Message::to("copy").key("earlier").key(bytes);
        let mut out = lowmark::Outbox::new();
        out.send(message.payload(bytes.map(Vec::from)).header("name", bytes));
        let copy = out.sent().remove(0);
        assert_eq!([copy.key(), copy.payload(), copy.headers().next().unwrap().value], [bytes; 3]);
    }
}
