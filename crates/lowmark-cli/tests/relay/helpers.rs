//! The relay's process, and a service for it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};
use lowmark_testkit::{Input, Scenario, free_port, until};
use rdkafka::Message;
use rustix::process::{Pid, Signal, kill_process};
use tokio::runtime::{self, Runtime};

/// A process that is killed on drop.
pub(crate) struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub(crate) fn start(s: &Scenario, command: &mut Command) -> Self {
        Self::start_as(s, command, s.next_member())
    }

    pub(crate) fn start_as(s: &Scenario, command: &mut Command, member: u32) -> Self {
        let log = s.ledger.path().with_file_name(format!("member-{member}.log"));
        Self { child: command.stderr(File::create(&log).unwrap()).spawn().unwrap(), log }
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for its end, checks its exit code, and returns its log.
    #[track_caller]
    pub(crate) fn ends_with(mut self, code: i32) -> String {
        until(|| !self.is_running());
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{}", self.log());
        self.log()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A relay for the scenario's topic. The words of `flags` are more arguments.
pub(crate) fn relay(s: &Scenario, url: &str, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowmark"));
    command.args([
        "relay",
        "--bootstrap-server",
        &s.brokers,
        "--group",
        &s.group,
        "--topic",
        &s.topic,
    ]);
    command.args(["--url", url]).args(flags.split_whitespace());
    command.env(
        "LOWMARK_PROPERTY",
        "session.timeout.ms=6000\r\n\nheartbeat.interval.ms=200\nfetch.wait.max.ms=20",
    );
    command
}

/// Runs a relay to the end of the topic, and returns its log.
#[track_caller]
pub(crate) fn relay_all(s: &Scenario, url: &str, flags: &str) -> String {
    Process::start(s, relay(s, url, flags).env("LOWMARK_UNTIL", "at-start")).ends_with(0)
}

/// Creates the topic with one partition, and topics for outputs and dead letters.
pub(crate) fn write(s: &Scenario, inputs: impl IntoIterator<Item = Input>) {
    s.create(1);
    ["out", "dead"].iter().for_each(|end| s.create_topic(&format!("{}.{end}", s.topic), 1, &[]));
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
}

/// The values in the topic `out` or `dead`, sorted.
pub(crate) fn values(s: &Scenario, end: &str) -> Vec<String> {
    let records = s.admin.read(&format!("{}.{end}", s.topic), 0).unwrap();
    let mut values = Vec::from_iter(
        records.iter().map(|it| String::from_utf8_lossy(it.payload().unwrap()).into()),
    );
    values.sort();
    values
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) uri: Uri,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Request {
    pub(crate) fn number(&self, header: &str) -> i64 {
        self.headers[header].to_str().unwrap().parse().unwrap()
    }

    pub(crate) fn offset(&self) -> i64 {
        self.number("kafka-offset")
    }
}

/// An HTTP server on a runtime of its own, so that a kill ends every connection at once.
pub(crate) struct Service {
    pub(crate) url: String,
    port: u16,
    router: axum::Router,
    runtime: Option<Runtime>,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Service {
    pub(crate) fn start<F: Future<Output: IntoResponse> + Send + 'static>(
        answer: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> Self {
        let (requests, answer) = (Arc::<Mutex<Vec<Request>>>::default(), Arc::new(answer));
        let noted = requests.clone();
        let router = axum::Router::new().fallback(async move |uri, headers, body| -> Response {
            let request = Request { uri, headers, body };
            noted.lock().unwrap().push(request.clone());
            answer(request).await.into_response()
        });
        let port = free_port().unwrap();
        let mut service =
            Self { url: format!("http://127.0.0.1:{port}"), port, router, runtime: None, requests };
        service.restart();
        service
    }

    pub(crate) fn kill(&mut self) {
        self.runtime = None;
    }

    pub(crate) fn restart(&mut self) {
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        // Until its exec, another test's child can hold a copy of an earlier listener on this port.
        let mut listener = None;
        until(|| {
            listener =
                runtime.block_on(tokio::net::TcpListener::bind(("127.0.0.1", self.port))).ok();
            listener.is_some()
        });
        runtime.spawn(axum::serve(listener.unwrap(), self.router.clone()).into_future());
        self.runtime = Some(runtime);
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}
