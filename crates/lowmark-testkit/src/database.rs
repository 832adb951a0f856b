//! PostgreSQL, MySQL and MariaDB on loopback, in a temporary folder.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use crate::daemon::{Daemon, Launch, free_port, run};

/// The user `nobody`. PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// A kind of database server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "they are the products' names")]
pub enum Engine {
    Postgres,
    MySql,
    MariaDb,
}

impl Engine {
    /// The URL of the server that a process's tests share: `LOWMARK_TEST_POSTGRES`,
    /// `LOWMARK_TEST_MYSQL` or `LOWMARK_TEST_MARIADB`, whose user must be allowed to create
    /// databases, or else that of one which is started on first use and ends with the process.
    pub fn shared_url(self) -> String {
        static SERVERS: [OnceLock<Result<DatabaseServer>>; 3] = [const { OnceLock::new() }; 3];
        env::var(format!("LOWMARK_TEST_{self:?}").to_uppercase()).unwrap_or_else(|_| match SERVERS
            [self as usize]
            .get_or_init(|| DatabaseServer::start(self))
        {
            Ok(server) => server.url(),
            Err(error) => panic!("{error:#}"),
        })
    }

    /// One of its programs: from where Debian or `.ci/run` puts it, or else from the `PATH`.
    fn program(self, name: &str) -> Command {
        let folders = match self {
            Self::Postgres => {
                let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
                versions.map(|version| version.path().join("bin")).collect()
            }
            Self::MySql => vec![installed("mysql")],
            Self::MariaDb => vec![PathBuf::from("/usr/sbin")],
        };
        let found = folders.iter().map(|folder| folder.join(name)).filter(|p| p.exists()).max();
        Command::new(found.unwrap_or_else(|| name.into()))
    }
}

/// The programs of a package that `.ci/run` has installed from conda-forge.
fn installed(package: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target").join(package).join("bin")
}

/// A running server, with its default durability. Dropping it stops it and removes its files, and
/// so does this process's death.
pub struct DatabaseServer {
    engine: Engine,
    port: u16,
    /// Where its programs are, unless it is the engine's usual release.
    programs: Option<PathBuf>,
    pgbouncer: Option<Daemon>,
    daemon: Option<Daemon>,
    folder: TempDir,
}

impl DatabaseServer {
    /// Starts one, and waits until it serves.
    pub fn start(engine: Engine) -> Result<Self> {
        Self::start_from(engine, None)
    }

    /// Starts MySQL 5.7, which the store refuses.
    pub fn start_old_mysql() -> Result<Self> {
        Self::start_from(Engine::MySql, Some(installed("mysql-5.7")))
    }

    fn start_from(engine: Engine, programs: Option<PathBuf>) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("lowmark-database-").tempdir()?;
        let mut server =
            Self { engine, port: free_port()?, programs, pgbouncer: None, daemon: None, folder };
        let mut create = match engine {
            Engine::Postgres => {
                let mut initdb = engine.program("initdb");
                initdb.args([
                    "-U",
                    "postgres",
                    "-A",
                    "trust",
                    "-E",
                    "UTF8",
                    "--no-locale",
                    "-N",
                    "data",
                ]);
                initdb
            }
            Engine::MySql => server.mysql("mysqld", &["--initialize-insecure"]),
            Engine::MariaDb => server.mysql(
                "mariadb-install-db",
                &["--auth-root-authentication-method=normal", "--skip-test-db"],
            ),
        };
        if let Some(user) = server.user() {
            std::os::unix::fs::chown(server.folder.path(), Some(user), Some(user))?;
            create.uid(user).gid(user);
        }
        run(create.current_dir(server.folder.path())).with_context(|| {
            format!("cannot set up {engine:?}; `.ci/run` shows how to install it")
        })?;
        server.restart()?;
        Ok(server)
    }

    /// Which kind of server it is.
    pub fn engine(&self) -> Engine {
        self.engine
    }

    /// The URL of its administrator.
    pub fn url(&self) -> String {
        match self.engine {
            Engine::Postgres => {
                format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", self.port)
            }
            _ => format!("mysql://root@127.0.0.1:{}/mysql?sslmode=disabled", self.port),
        }
    }

    /// Puts PgBouncer in front of PostgreSQL, and returns the administrator's URL through that. Its
    /// clients take turns on `connections` server connections, one transaction at a time.
    pub fn start_pgbouncer(&mut self, connections: u32) -> Result<String> {
        let (folder, port) = (&self.folder.path().join("pgbouncer"), free_port()?);
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\ndefault_pool_size = {connections}\n\
             ignore_startup_parameters = extra_float_digits\n",
            self.port
        );
        fs::create_dir(folder)?;
        fs::write(folder.join("pgbouncer.ini"), settings)?;
        let mut command = Command::new("/usr/sbin/pgbouncer");
        command.arg("pgbouncer.ini");
        let (name, ready, signal, user) = ("PgBouncer", "process up", Signal::KILL, self.user());
        self.pgbouncer =
            Some(Daemon::start(Launch { name, command, folder, ready, signal, user })?);
        Ok(format!("postgres://postgres@127.0.0.1:{port}/postgres?sslmode=disable"))
    }

    /// Makes it crash, and keeps its files.
    pub fn kill(&mut self) {
        self.daemon = None;
    }

    /// Starts it again on the same files and port, and waits until it serves.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let (folder, port) = (self.folder.path(), format!("--port={}", self.port));
        let socket = format!("--socket={}", folder.join("socket").display());
        let usual = [&*port, &*socket, "--bind-address=127.0.0.1", "--max-connections=400"];
        let (command, ready, signal) = match self.engine {
            Engine::Postgres => {
                let mut postgres = self.engine.program("postgres");
                postgres.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-N", "400", &port]);
                // SIGKILL would leave its other processes running.
                (postgres, "ready to accept connections", Signal::QUIT)
            }
            Engine::MySql => {
                let arguments = [&usual[..], &["--loose-mysqlx=OFF", "--skip-log-bin"]].concat();
                (self.mysql("mysqld", &arguments), "ready for connections", Signal::KILL)
            }
            Engine::MariaDb => {
                (self.mysql("mariadbd", &usual), "ready for connections", Signal::KILL)
            }
        };
        let (name, user) = (&format!("{:?}", self.engine), self.user());
        self.daemon = Some(Daemon::start(Launch { name, command, folder, ready, signal, user })?);
        Ok(())
    }

    fn mysql(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = match &self.programs {
            Some(programs) => Command::new(programs.join(program)),
            None => self.engine.program(program),
        };
        let folder = self.folder.path().display();
        command.arg("--no-defaults").arg(format!("--datadir={folder}/data"));
        command
            .arg(format!("--tmpdir={folder}"))
            .args(geteuid().is_root().then_some("--user=root"));
        if let Some(programs) = &self.programs {
            // conda-forge's build of MySQL 5.7 looks for its messages in the wrong folder.
            command.arg(format!("--lc-messages-dir={}/../share/mysql", programs.display()));
        }
        command.args(arguments);
        command
    }

    fn user(&self) -> Option<u32> {
        (self.engine == Engine::Postgres && geteuid().is_root()).then_some(NOBODY)
    }
}
