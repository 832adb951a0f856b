//! Prometheus on loopback, in a temporary folder.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::daemon::{Daemon, Launch, free_port};

/// A running Prometheus. Dropping it stops it and removes its files.
pub struct Prometheus {
    address: String,
    _daemon: Daemon,
    _folder: TempDir,
}

impl Prometheus {
    /// Starts one that scrapes `target` and evaluates `rules` several times a second.
    pub fn start(target: &str, rules: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("lowmark-prometheus-").tempdir()?;
        let settings = json!({
            "global": { "scrape_interval": "500ms", "evaluation_interval": "500ms" },
            "rule_files": [rules],
            "scrape_configs": [{ "job_name": "lowmark", "static_configs": [{ "targets": [target] }] }],
        });
        fs::write(folder.path().join("prometheus.yml"), settings.to_string())?;
        let (mut command, address) =
            (Command::new("prometheus"), format!("127.0.0.1:{}", free_port()?));
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={address}"));
        let (name, ready, signal) = ("Prometheus", "Server is ready", Signal::KILL);
        let launch = Launch { name, command, folder: folder.path(), ready, signal, user: None };
        Ok(Self { address, _daemon: Daemon::start(launch)?, _folder: folder })
    }

    /// The series of an instant query, each with its labels and its value.
    pub fn query(&self, query: &str) -> Result<Vec<(Value, f64)>> {
        let query = String::from_iter(url::form_urlencoded::byte_serialize(query.as_bytes()));
        let (status, body) = http_get(&self.address, &format!("/api/v1/query?query={query}"))?;
        ensure!(status == 200, "{body}");
        let answer: Value = serde_json::from_str(&body)?;
        let series =
            |one: &Value| Some((one["metric"].clone(), one["value"][1].as_str()?.parse().ok()?));
        let all =
            answer["data"]["result"].as_array().and_then(|all| all.iter().map(series).collect());
        all.context(body)
    }
}

/// The status and the body of a plain request.
pub fn http_get(address: &str, path: &str) -> Result<(u16, String)> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    let (head, body) = answer.split_once("\r\n\r\n").context("the answer has no body")?;
    Ok((head.split(' ').nth(1).context("the answer has no status")?.parse()?, body.to_owned()))
}
