//! Running the command, and making groups.

use std::process::{Child, Command, Output};

use lowmark::{Failure, Record};
use lowmark_testkit::{Running, Scenario, free_port, http_get, until};

/// A command's exit code, standard output and standard error.
#[derive(Debug)]
pub(crate) struct CommandOutput {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl From<Output> for CommandOutput {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: status.code().unwrap(), out, err }
    }
}

impl CommandOutput {
    #[track_caller]
    pub(crate) fn expect(self, code: i32, error_text: &str) -> Self {
        assert!(self.code == code && self.err.contains(error_text), "{self:#?}");
        self
    }
}

/// The words of `line` are its arguments.
pub(crate) fn command(brokers: &str, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowmark"));
    command.args(line.split(' ')).args(["--bootstrap-server", brokers]);
    command
}

pub(crate) fn lowmark(brokers: &str, line: &str) -> CommandOutput {
    command(brokers, line).output().unwrap().into()
}

pub(crate) async fn succeed(_: Record) -> Result<(), Failure> {
    Ok(())
}

/// The scenario's group, with a member that is stuck at offset 3 of 20 and has finished the rest.
pub(crate) fn stuck_member(s: &Scenario) -> Running {
    s.create(1);
    s.fill(0, 20);
    let member = s.member().run(async |record: Record| match record.offset() {
        3 => Err(Failure::retry_after("stuck", std::time::Duration::from_secs(3600))),
        _ => Ok(()),
    });
    s.until_checkpoint(0, 3, 4..20);
    member
}

/// A running `lowmark exporter`, and its address.
pub(crate) struct Exporter(Child, pub(crate) String);

impl Exporter {
    pub(crate) fn start(brokers: &str, flags: &str) -> Self {
        let address = format!("127.0.0.1:{}", free_port().unwrap());
        let line = format!("exporter --listen {address} --interval 100ms {flags}");
        let exporter = Self(command(brokers, &line).spawn().unwrap(), address);
        until(|| http_get(&exporter.1, "/health").is_ok());
        exporter
    }

    pub(crate) fn get(&self, path: &str) -> (u16, String) {
        http_get(&self.1, path).unwrap()
    }

    pub(crate) fn has(&self, text: &str) -> bool {
        self.get("/metrics").1.contains(text)
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
