//! Outages of the service, the shutdown, and the relay's own routes.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use axum::http::StatusCode;
use lowmark_testkit::{Gate, Input, Scenario, free_port, http_get, on_embedded, until, until_eq};
use rustix::process::Signal;

use crate::helpers::*;

on_embedded!(
    a_service_that_is_down_is_not_flooded_and_loses_nothing,
    sigterm_drains,
    it_serves_metrics_probes_and_the_admin_routes,
    wrong_arguments_are_explained,
);

fn a_service_that_is_down_is_not_flooded_and_loses_nothing(s: &Scenario) {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    write(s, (0..5000).map(|n| Input::to(0).key(n)));
    let mut service = Service::start(async |_| match IS_UP.load(Ordering::Relaxed) {
        true => StatusCode::OK,
        false => StatusCode::BAD_GATEWAY,
    });
    service.kill();
    let (began, listen) = (Instant::now(), format!("127.0.0.1:{}", free_port().unwrap()));
    let relay = Process::start(
        s,
        &mut relay(
            s,
            &service.url,
            &format!("--concurrency 20 --max-attempts 1 --listen {listen}"),
        ),
    );
    until(|| relay.log().contains("seems to be down"));
    assert!(relay.log().contains("Connection refused"), "{}", relay.log());

    let mut ctl = Command::new(env!("CARGO_BIN_EXE_lowmark"));
    let status = ctl
        .args(["ctl", "status"])
        .env("LOWMARK_ADMIN_URL", format!("http://{listen}"))
        .output()
        .unwrap();
    let status = String::from_utf8(status.stdout).unwrap();
    assert!(
        status.contains("throttled for an outage: only probes\nproblem: the downstream"),
        "{status}"
    );

    service.restart();
    until(|| service.requests().len() >= 15);
    // The probes are spaced, so no load on this machine can break the bound.
    let (count, seconds) = (service.requests().len(), began.elapsed().as_secs_f64());
    assert!(count as f64 <= 8.0 * seconds, "{count} requests in {seconds} s");

    IS_UP.store(true, Ordering::Relaxed);
    s.until_commit(0, 5000);
    assert!(http_get(&listen, "/status").unwrap().1.contains(r#""concurrency":20"#));
    until(|| relay.log().contains("the outage has ended"));
}

fn sigterm_drains(s: &Scenario) {
    write(s, vec![Input::to(0).key("a"); 3]);
    let gate = Gate::default();
    let inner = gate.clone();
    let service = Service::start(move |_| {
        let gate = inner.clone();
        async move { gate.pass().await }
    });
    let listen = format!("127.0.0.1:{}", free_port().unwrap());
    let relay = Process::start(
        s,
        &mut relay(s, &service.url, &format!("--drain-timeout 1m --listen {listen}")),
    );
    until_eq(|| service.requests().len(), 1);
    relay.signal(Signal::TERM);
    until(|| {
        http_get(&listen, "/ready")
            .is_ok_and(|(code, body)| code == 503 && body.contains("stopping"))
    });
    gate.open();
    relay.ends_with(0);
    assert_eq!((s.committed(0), service.requests().len()), (Some(1), 1));
}

fn it_serves_metrics_probes_and_the_admin_routes(s: &Scenario) {
    write(s, [Input::to(0)]);
    let service = Service::start(async |_| StatusCode::INTERNAL_SERVER_ERROR);
    let (listen, token) =
        (format!("127.0.0.1:{}", free_port().unwrap()), s.ledger.path().with_file_name("token"));
    std::fs::write(&token, "\u{feff}s3cret\r\n").unwrap();
    let _relay = Process::start(
        s,
        relay(s, &service.url, "")
            .env("LOWMARK_LISTEN", &listen)
            .env("LOWMARK_ADMIN_TOKEN_FILE", &token),
    );
    until(|| !service.requests().is_empty());
    assert_eq!(
        ["/live", "/ready", "/stuck"].map(|path| http_get(&listen, path).unwrap().0),
        [200, 200, 401]
    );

    let mut ctl = std::process::Command::new(env!("CARGO_BIN_EXE_lowmark"));
    ctl.args(["ctl", "--url", &format!("http://{listen}"), "skip", "--topic", &s.topic]);
    ctl.args("--partition 0 --offset 0 --execute".split(' ')).env("LOWMARK_ADMIN_TOKEN", "s3cret");
    assert!(ctl.output().unwrap().status.success());
    s.until_commit(0, 1);
    until(|| http_get(&listen, "/metrics").unwrap().1.contains(r#"outcome="skipped"} 1"#));
}

/// No request is made, because each is refused before the relay starts.
fn wrong_arguments_are_explained(s: &Scenario) {
    let url = format!("http://ann:hunter2@127.0.0.1:{}", free_port().unwrap());
    for (url, flags, code, cause) in [
        (&*url.replace("http", "ftp"), "", 1, "must start with http"),
        (&url, "--exactly-once", 1, "needs --output-topic"),
        (&url, &format!("--output-topic {}", s.topic), 1, "would read its own outputs"),
        (&url, "--topic-pattern a.* --output-topic a.out", 1, "would read its own outputs"),
        (&url, "--concurrency 0", 1, "concurrency"),
        (&url, "--priority urgent", 1, "TOPIC:WEIGHT"),
        (&url, "--priority other:2", 1, "is not among the topics"),
        (&url, "--order random", 2, "expected key"),
        (&url, "--order unordered --lane-rate-limit 1", 1, "need lanes"),
        (&url, "--header Content-Length:1", 1, "sets content-length itself"),
        (&url, "--header-file /nowhere", 1, "/nowhere"),
        (&url, "-X sasl.pasword=hunter2", 1, "sasl.pasword"),
    ] {
        let log = Process::start(s, &mut relay(s, url, flags)).ends_with(code);
        assert!(log.contains(cause) && !log.contains("hunter2"), "{log}");
    }
}
