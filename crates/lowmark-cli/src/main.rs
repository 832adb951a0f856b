//! The `lowmark` command line.

mod demo;
mod store;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A Kafka consumer that runs thousands of records at once, and never commits past unfinished work.
#[derive(Parser)]
#[command(name = "lowmark", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Options),
    Store(store::Options),
    /// One strategy of the demo, in a process that the demo kills.
    #[command(hide = true)]
    DemoChild,
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Demo(options) => demo::run(options).await,
        Command::Store(options) => store::run(options).await.map(|()| ExitCode::SUCCESS),
        Command::DemoChild => demo::run_child().await.map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
