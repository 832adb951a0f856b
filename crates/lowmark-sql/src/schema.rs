//! Creates the tables, and upgrades old ones. The store's statements need the newest version.

use crate::dialect::Dialect;
use crate::pool::StorePool;
use crate::{Error, statements};

impl<DB: Dialect> StorePool<DB> {
    /// Returns the schema's version, which is 0 without tables. A version that is newer than this
    /// release knows is an error.
    pub(crate) async fn version(&self) -> Result<usize, Error> {
        let version = match self.read(statements::VERSION.to_owned()).await {
            Err(Error::NotMigrated) => None,
            rows => rows?.first().map(|row| DB::integer(row, 0)).transpose()?.flatten(),
        };
        let version = version.unwrap_or(0);
        let known = usize::try_from(version).ok().filter(|&known| known <= DB::MIGRATIONS.len());
        known.ok_or(Error::NewerSchema(version))
    }

    /// Upgrades old tables. Missing ones are an error, because the pool may be for the wrong database.
    pub(crate) async fn open_tables(&self) -> Result<(), Error> {
        match self.version().await? {
            0 => Err(Error::NotMigrated),
            version => self.migrate_from(version).await,
        }
    }

    /// Runs the scripts that follow a version.
    pub(crate) async fn migrate_from(&self, version: usize) -> Result<(), Error> {
        for from in version..DB::MIGRATIONS.len() {
            let Err(error) = self.run_script(from).await else {
                if from > 0 {
                    tracing::info!(target: "lowmark", "upgraded lowmark's tables from version {from}");
                }
                continue;
            };
            // SQLite cannot add a column only if it is missing, so a script fails if another process
            // has just run it.
            if self.version().await.is_ok_and(|version| version > from) {
                continue;
            }
            return Err(match error {
                Error::Database(sqlx::Error::Database(it)) if from > 0 && DB::is_denied(&*it) => {
                    Error::OldSchema(from)
                }
                other => other,
            });
        }
        Ok(())
    }

    /// Runs a script, and again after a deadlock. It locks both tables, and a running member may lock
    /// them in the opposite order.
    async fn run_script(&self, from: usize) -> Result<(), Error> {
        loop {
            match self.write(DB::migration(from)).await {
                Err(Error::Database(sqlx::Error::Database(it))) if DB::is_deadlock(&*it) => {}
                result => return result,
            }
        }
    }
}
