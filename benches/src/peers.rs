//! Builds the adapters in `peers/` on first use, and gives their commands.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

use crate::contender::Contender;
use crate::meter::RunConfig;

/// `peers/NAME`, and the folder for what is built from it.
fn folders(name: &str) -> (PathBuf, PathBuf) {
    let home = Path::new(env!("CARGO_MANIFEST_DIR"));
    (home.join("peers").join(name), home.join("../target/peers").join(name))
}

/// Runs the command that builds a peer, unless this process has done so.
fn build(name: &str, command: &mut Command) -> Result<()> {
    static BUILT: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().expect("no build panics");
    if built.iter().all(|peer| peer != name) {
        eprintln!("building a peer: {command:?}");
        let status = command.stdout(io::stderr()).status().context("its tool did not start")?;
        ensure!(status.success(), "the peer did not build ({status})");
        built.push(name.to_owned());
    }
    Ok(())
}

/// A peer whose crate is named after its contender.
pub(crate) fn rust(contender: Contender, config: &RunConfig) -> Result<Command> {
    let name = contender.to_string();
    let (source, target) = folders(&name);
    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--release", "--locked", "--target-dir"]).arg(&target).current_dir(source);
    build(&name, &mut cargo)?;
    let mut peer = Command::new(target.join(format!("release/{name}-peer")));
    peer.arg(serde_json::to_string(config)?);
    Ok(peer)
}

pub(crate) fn franz_go(config: &RunConfig) -> Result<Command> {
    let (source, target) = folders("franz-go");
    let (mut go, program) = (Command::new("go"), target.join("franz-go-peer"));
    go.args(["build", "-o"]).arg(&program).current_dir(source);
    build("franz-go", &mut go).context("the franz-go peer needs Go 1.26 or later")?;
    let mut peer = Command::new(program);
    peer.arg(serde_json::to_string(config)?);
    Ok(peer)
}

pub(crate) fn jvm(contender: Contender, config: &RunConfig) -> Result<Command> {
    let (source, target) = folders("jvm");
    let mut maven = Command::new("mvn");
    maven.args(["-B", "-q", "compile"]).current_dir(source);
    build("jvm", &mut maven)
        .context("the JVM peers need Maven, and Java 21 or later in JAVA_HOME")?;

    let jars = fs::read_to_string(target.join("classpath"))?;
    let java =
        env::var_os("JAVA_HOME").map_or("java".into(), |home| Path::new(&home).join("bin/java"));
    let mut peer = Command::new(java);
    // 100,000 waiting handlers fill a heap of 1 GB, and the run would then measure the collector.
    peer.arg(if config.slots >= Some(100_000) { "-Xmx6g" } else { "-Xmx1g" });
    // The lz4 and zstd codecs are native libraries.
    peer.arg("--enable-native-access=ALL-UNNAMED");
    peer.args(["-XX:+UseParallelGC", "-XX:-UsePerfData", "-cp"]);
    peer.arg(format!("{}:{jars}", target.join("classes").display()));
    peer.args(["peers.Main", &contender.to_string(), &serde_json::to_string(config)?]);
    Ok(peer)
}
