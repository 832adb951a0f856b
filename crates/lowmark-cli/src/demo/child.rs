//! The child process. It reads its configuration from standard input, runs one strategy, and
//! reports each finished order on standard output.

use std::io;

use anyhow::{Context, Result};

use super::messages::ChildConfig;
use super::{consumers, handler};

pub(crate) async fn run_child() -> Result<()> {
    let config = io::stdin().lines().next().context("only `lowmark demo` runs this command")??;
    let config: ChildConfig = serde_json::from_str(&config)?;
    handler::set_failing(config.fails);
    let folder = config.folder.clone();
    std::thread::spawn(|| {
        // Standard input closes when the parent ends, however it ends, so no child is left behind.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = folder.map(std::fs::remove_dir_all);
        std::process::exit(1);
    });
    consumers::run(&config).await
}
