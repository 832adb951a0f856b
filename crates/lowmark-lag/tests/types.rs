//! What the public types promise to the compiler.

use lowmark_lag::{Cluster, Error, ErrorKind, Monitor, Report};

fn shared<T: Send + Sync + 'static>(value: T) -> T {
    value
}

#[tokio::test]
async fn a_poll_can_run_on_any_thread() {
    let builder = Cluster::builder("127.0.0.1:1").timeout(std::time::Duration::from_millis(1));
    let cluster = shared(builder.build().unwrap());
    let monitor = shared(Monitor::builder(cluster.clone()).build());
    let polls = async move { cluster.group("g").await.and(monitor.poll().await) };
    let result: Result<Report, Error> = shared(tokio::spawn(polls).await.unwrap());
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Unreachable);
}
