//! Runs the command with one properties file.

use std::fs;
use std::process::{Command, Output};

use lowmark_testkit::Input;
use tempfile::TempDir;

use crate::cluster::CLUSTER;
use crate::http::serve;

/// Every secret in these tests has it.
const SECRET_WORD: &str = "horse";

/// A user with a file, a home folder, and a topic of one record.
pub(crate) struct Client {
    /// The name of its topic and of its group.
    pub(crate) name: String,
    pub(crate) home: TempDir,
    variables: Vec<(String, String)>,
}

impl Client {
    pub(crate) fn new(port: u16, properties: &str) -> Self {
        let (name, home) = (format!("t{}", fastrand::u64(..)), tempfile::tempdir().unwrap());
        let client = Self { name, home, variables: Vec::new() };
        client
            .file("client.properties", format!("bootstrap.servers=127.0.0.1:{port}\n{properties}"));
        CLUSTER.admin.create_topic(&client.name, 1, &[]).unwrap();
        client.write();
        client
    }

    pub(crate) fn with(mut self, variable: &str, value: impl ToString) -> Self {
        self.variables.push((variable.to_owned(), value.to_string()));
        self
    }

    /// Writes a file in its home folder, and returns the path.
    pub(crate) fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::write(&path, content))
            .unwrap();
        path.display().to_string()
    }

    pub(crate) fn write(&self) {
        CLUSTER.admin.write(&self.name, [Input::to(0)], &[], None).unwrap();
    }

    pub(crate) fn committed(&self) -> Option<i64> {
        CLUSTER.admin.committed(&self.name, &self.name, 1).ok()?[0]
    }

    /// A program that sees none of this machine's credentials, and asks no metadata service.
    pub(crate) fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.home.path());
        command.env("AWS_EC2_METADATA_DISABLED", "true").env("KRB5_CONFIG", CLUSTER.kdc.config());
        command.env("KRB5CCNAME", self.home.path().join("tickets")).current_dir(&self.home);
        command.envs(self.variables.clone());
        command
    }

    /// The words of `line` are its arguments.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_lowmark"));
        command.args(line.split(' ')).args(["--command-config", "client.properties"]);
        command
    }

    #[track_caller]
    pub(crate) fn expect(&self, line: &str, code: i32, text: &str) {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        let printed = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert!(
            status.code() == Some(code) && printed.contains(text),
            "{line}: {status}: {printed}"
        );
        assert!(!printed.contains(SECRET_WORD), "{printed}");
    }

    /// A relay whose service answers with this status.
    pub(crate) fn relay(&self, status: u16) -> String {
        let (name, url) = (&self.name, serve(None, move |_| (status, String::new())));
        format!("relay --group {name} --topic {name} --url {url}")
    }

    /// Logs in with librdkafka's client and with lowmark's own.
    #[track_caller]
    pub(crate) fn reads(&self) {
        self.expect(&format!("show --topic {} --partition 0 --offset 0", self.name), 0, &self.name);
    }

    /// Logs in as a group's member, a reader, a producer and an admin client.
    #[track_caller]
    pub(crate) fn uses_every_client(&self) {
        let (name, letters) = (&self.name, format!("{}.dead", self.name));
        CLUSTER.admin.create_topic(&letters, 1, &[]).unwrap();
        self.expect(
            &format!("{} --until at-start --dead-letter {letters}", self.relay(422)),
            0,
            "",
        );
        assert_eq!(self.committed(), Some(1));
        let replay = format!("dead-letters replay --topic {letters} --execute");
        self.expect(&replay, 0, "Replayed 1 letters");
        self.expect(&format!("lag --group {name}"), 0, name);
    }

    /// Both an admin client and a consumer fail with this text, without waiting for a timeout.
    #[track_caller]
    pub(crate) fn is_refused(&self, text: &str) {
        self.expect("groups --list --timeout 3600000", 1, text);
        self.expect(&self.relay(200), 1, text);
    }
}
