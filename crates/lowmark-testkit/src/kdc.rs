//! MIT Kerberos' key distribution center, on loopback, in a temporary folder.

use std::fs;
use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::daemon::{Daemon, Launch, free_port, run};

/// The KDC of the realm `LOWMARK.TEST`. Dropping it stops it.
pub struct Kdc {
    server: Option<Daemon>,
    folder: TempDir,
}

impl Kdc {
    /// Starts it, and waits until it serves.
    pub fn start() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("lowmark-kdc-").tempdir()?;
        let (home, address) = (folder.path().display(), format!("127.0.0.1:{}", free_port()?));
        let config = format!(
            "[libdefaults]\ndefault_realm = LOWMARK.TEST\ndns_lookup_kdc = false\n\
             dns_lookup_realm = false\ndns_canonicalize_hostname = false\nrdns = false\n\
             udp_preference_limit = 1\n\
             [realms]\nLOWMARK.TEST = {{\nkdc = {address}\nkdc_listen = {address}\n\
             kdc_tcp_listen = {address}\ndatabase_name = {home}/principals\n\
             key_stash_file = {home}/stash\n}}\n[logging]\nkdc = STDERR\n"
        );
        let mut kdc = Self { server: None, folder };
        fs::write(kdc.config(), config)?;
        run(kdc.command("kdb5_util").args(["create", "-s", "-P", "made-up"]))?;
        let mut command = kdc.command("krb5kdc");
        command.arg("-n");
        let (name, ready, folder) = ("the KDC", "commencing operation", kdc.folder.path());
        let launch = Launch { name, command, folder, ready, signal: Signal::KILL, user: None };
        kdc.server = Some(Daemon::start(launch)?);
        Ok(kdc)
    }

    /// The file for `KRB5_CONFIG`.
    pub fn config(&self) -> String {
        format!("{}/krb5.conf", self.folder.path().display())
    }

    /// Adds a principal whose tickets last for so many seconds, and returns the path of its keytab.
    pub fn add(&self, principal: &str, ticket_seconds: u32) -> Result<String> {
        let keytab = format!("{}/{}.keytab", self.folder.path().display(), hex::encode(principal));
        let life = format!("{ticket_seconds}s");
        run(self
            .command("kadmin.local")
            .args(["addprinc", "-randkey", "-maxlife", &life, principal]))?;
        run(self.command("kadmin.local").args(["ktadd", "-k", &keytab, principal]))?;
        Ok(keytab)
    }

    /// How many ticket-granting tickets it has given to a principal.
    pub fn logins(&self, principal: &str) -> Result<usize> {
        let log = fs::read_to_string(self.folder.path().join("server.log"))?;
        let issued = format!(" {principal}@LOWMARK.TEST for krbtgt/");
        Ok(log.lines().filter(|line| line.contains("ISSUE") && line.contains(&issued)).count())
    }

    /// A [`Daemon`] takes only a command's arguments, so `env` sets the variables.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("env");
        command
            .args(["KRB5_CONFIG", "KRB5_KDC_PROFILE"].map(|it| format!("{it}={}", self.config())));
        command.arg(format!("/usr/sbin/{program}"));
        command
    }
}
