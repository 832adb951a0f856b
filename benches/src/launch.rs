//! The command that starts each contender in a process of its own.

use std::process::Command;

use anyhow::Result;
use lowmark_testkit::Engine;

use crate::child::ChildSpec;
use crate::contender::Contender;
use crate::meter::RunConfig;
use crate::peers;
use crate::workload::Workload;

/// Returns the command for one run. Its process prints a `Sample` as JSON.
pub(crate) fn command(
    contender: Contender,
    workload: Workload,
    config: &RunConfig,
) -> Result<Command> {
    if contender.is_on_jvm() {
        return peers::jvm(contender, config);
    }
    if contender == Contender::Ruststream {
        return peers::ruststream(config);
    }
    if contender == Contender::FranzGo {
        return peers::franz_go(config);
    }
    let server = workload.engine().map(Engine::shared_url);
    let spec = ChildSpec { contender, workload, config: config.clone(), server };
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--child", &serde_json::to_string(&spec)?]);
    Ok(command)
}
