//! A server's process, which cannot outlive the process that started it.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

const START_TIMEOUT: Duration = Duration::from_secs(120);

/// This script starts a watchdog that reads standard input, and then executes the server. A line
/// of input ends the watchdog. End of input means that the test process has died, so the watchdog
/// kills the server and removes its folder.
const LAUNCHER: &str = r#"
folder=$1; signal=$2; shift 2; exec 3<&0
(trap '' INT TERM HUP; read -r _ <&3 || { kill -$signal $$; sleep 1; rm -rf "$folder"; }) &
exec "$@" </dev/null 3<&-
"#;

/// How to start a server.
pub(crate) struct Launch<'a> {
    pub(crate) name: &'a str,
    pub(crate) command: Command,
    /// Where its files are, and its log goes.
    pub(crate) folder: &'a Path,
    /// What its log says once it serves.
    pub(crate) ready: &'a str,
    /// What makes it crash.
    pub(crate) signal: Signal,
    pub(crate) user: Option<u32>,
}

/// A running server. Dropping it makes it crash.
pub(crate) struct Daemon(Child, Signal);

impl Daemon {
    /// Starts it, and waits until it serves.
    pub(crate) fn start(launch: Launch<'_>) -> Result<Self> {
        let Launch { name, command, folder, ready, signal, user } = launch;
        let log = folder.join("server.log");
        let output = fs::File::create(&log)?;
        let mut shell = Command::new("sh");
        shell.args(["-c", LAUNCHER, "sh"]).arg(folder).arg(signal.as_raw().to_string());
        shell.arg(command.get_program()).args(command.get_args()).current_dir(folder);
        shell.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output);
        if let Some(user) = user {
            shell.uid(user).gid(user);
        }
        let mut daemon = Self(shell.spawn()?, signal);
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
            if text.contains(ready) {
                return Ok(daemon);
            }
            if daemon.0.try_wait()?.is_some() || deadline < Instant::now() {
                let lines: Vec<_> = text.lines().filter(|line| !line.contains(" INFO ")).collect();
                let last = lines[lines.len().saturating_sub(40)..].join("\n");
                bail!("{name} did not start:\n{last}");
            }
            thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Each step fails only if the process is gone already.
        let _ = self.0.stdin.take().map(|mut watchdog| watchdog.write_all(b"\n"));
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), self.1);
            let _ = self.0.wait();
        }
    }
}

/// A loopback port that nothing listens on, and that this process has not given out before. It is
/// below the ports that systems pick for connections, so that none takes it while a broker is down.
pub fn free_port() -> Result<u16> {
    static GIVEN: Mutex<Vec<u16>> = Mutex::new(Vec::new());
    let mut given = GIVEN.lock();
    let is_free = |port: &u16| {
        !given.contains(port) && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()
    };
    let port = (0..1000).map(|_| fastrand::u16(12_000..32_000)).find(is_free);
    given.extend(port);
    port.context("no loopback port is free")
}

/// Runs a program to its end, and returns what it printed.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run `{program}`"))?;
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program}` failed:\n{printed}{stderr}");
    Ok(printed)
}
