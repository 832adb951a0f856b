//! Starts each contender in a process of its own, and waits for it.

use std::process::{Child, Command, Output};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use crate::case::Setup;
use crate::child::ChildSpec;
use crate::contender::Contender;
use crate::meter::RunConfig;
use crate::peers;
use crate::sql::Database;

/// The longest that one run may take. A contender that cannot read its topic never ends.
pub(crate) const RUN_LIMIT: Duration = Duration::from_secs(600);

/// Returns the command for one run. Its process prints a `Sample` as JSON.
pub(crate) fn command(contender: Contender, setup: &Setup, config: &RunConfig) -> Result<Command> {
    if contender.is_on_jvm() {
        return peers::jvm(contender, config);
    }
    if matches!(contender, Contender::Ruststream | Contender::Krafka) {
        return peers::rust(contender, config);
    }
    if contender == Contender::FranzGo {
        return peers::franz_go(config);
    }
    let server = setup.database.and_then(Database::server_url);
    let spec = ChildSpec { contender, config: config.clone(), setup: setup.clone(), server };
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--child", &serde_json::to_string(&spec)?]);
    Ok(command)
}

/// Waits for the process to end. After `limit`, kills it and returns an error.
pub(crate) fn wait_within(child: Child, limit: Duration) -> Result<Output> {
    let pid = Pid::from_child(&child);
    let (sender, ended) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait_with_output()));
    if let Ok(output) = ended.recv_timeout(limit) {
        return Ok(output?);
    }
    kill_process(pid, Signal::KILL)?;
    ended.recv()??;
    bail!("it did not finish in {limit:?}, and was killed")
}

#[cfg(test)]
mod tests {
    use std::process::Stdio;

    use super::*;

    #[test]
    fn a_run_that_never_ends_is_killed_at_the_limit() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let _open_input = child.stdin.take();
        let error = wait_within(child, Duration::from_millis(10)).unwrap_err();
        assert_eq!(error.to_string(), "it did not finish in 10ms, and was killed");
    }
}
