//! The `lowmark` command line.

#![warn(clippy::print_stdout, clippy::print_stderr)]

/// Writes a line to standard error. `eprintln!` would panic if its reader has gone, as `head` does,
/// and leave the command's work half done.
macro_rules! tell {
    ($($arguments:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($arguments)*);
    }};
}

mod ctl;
mod dead_letters;
mod demo;
mod exporter;
mod groups;
mod lag;
mod options;
mod records;
mod relay;
mod show;
mod skip;
mod store;
mod text;
mod top;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

/// A Kafka consumer that runs thousands of records at once, and the tools that show any group's lag.
#[derive(Parser)]
#[command(name = "lowmark", version, after_help = "`lowmark help COMMAND` has examples.")]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    Groups(Box<groups::GroupsArgs>),
    Lag(lag::LagArgs),
    Top(top::TopArgs),
    Exporter(exporter::ExporterArgs),
    Show(show::ShowArgs),
    Skip(skip::SkipArgs),
    DeadLetters(dead_letters::DeadLettersArgs),
    Ctl(ctl::CtlArgs),
    Store(store::StoreArgs),
    Relay(Box<relay::RelayArgs>),
    Demo(demo::DemoArgs),
    /// Print a shell's completions.
    #[command(after_help = "\
Examples:
  source <(lowmark completions bash)
  lowmark completions fish > ~/.config/fish/completions/lowmark.fish")]
    Completions {
        /// The shell.
        shell: Shell,
    },
    /// One strategy of the demo, in a process that the demo kills.
    #[command(hide = true)]
    DemoChild,
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(run(command));
        // A request that a broker leaves unanswered must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(code) => code,
        // The reader of the output, such as `head`, has closed the pipe.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|e: &io::Error| e.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::from(141)
        }
        Err(error) => {
            tell!("Error: {}", text::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

async fn run(command: CliCommand) -> anyhow::Result<ExitCode> {
    match command {
        CliCommand::Groups(options) => return groups::run(*options).await,
        CliCommand::Lag(options) => return lag::run(options).await,
        CliCommand::Demo(options) => return demo::run(options).await,
        CliCommand::Top(options) => top::run(options).await?,
        CliCommand::Exporter(options) => exporter::run(options).await?,
        CliCommand::Store(options) => store::run(options).await?,
        CliCommand::Show(options) => show::run(options).await?,
        CliCommand::Skip(options) => skip::run(options).await?,
        CliCommand::DeadLetters(options) => dead_letters::run(options).await?,
        CliCommand::Ctl(options) => ctl::run(options).await?,
        CliCommand::Relay(options) => relay::run(*options).await?,
        CliCommand::DemoChild => demo::run_child().await?,
        CliCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "lowmark", &mut script);
            io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
