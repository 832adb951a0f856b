//! The SQL store. A scenario runs on SQLite with the embedded broker, and on PostgreSQL, MySQL and
//! MariaDB with Apache Kafka. Its checker is the audit of the accounts.

/// Makes tests of scenarios, for the databases in the brackets.
macro_rules! on {
    (every_database: $($name:ident),* $(,)?) => { on!([sqlite postgres mysql mariadb]: $($name),*); };
    (servers: $($name:ident),* $(,)?) => { on!([postgres mysql mariadb]: $($name),*); };
    ($databases:tt: $($name:ident),* $(,)?) => { $(mod $name { on!(@each $name $databases); })* };
    (@each $name:ident [$($database:ident)*]) => { $(on!(@$database $name);)* };
    (@sqlite $name:ident) => {
        #[test]
        fn sqlite() {
            use lowmark_testkit::{AccountsDb, Broker, Scenario};
            Scenario::run(Broker::embedded(), |s| super::$name(s, &AccountsDb::in_file().with_tables()));
        }
    };
    (@sqlite_on_kafka $name:ident) => { on!(@real sqlite, $name, AccountsDb::in_file()); };
    (@postgres $name:ident) => {
        on!(@real postgres, $name, AccountsDb::<sqlx::Postgres>::on(&Engine::Postgres.shared_url()));
    };
    (@mysql $name:ident) => {
        on!(@real mysql, $name, AccountsDb::<sqlx::MySql>::on(&Engine::MySql.shared_url()));
    };
    (@mariadb $name:ident) => {
        on!(@real mariadb, $name, AccountsDb::<sqlx::MySql>::on(&Engine::MariaDb.shared_url()));
    };
    (@real $test:ident, $name:ident, $db:expr) => {
        #[test]
        #[ignore = "needs Apache Kafka and the database: run `just test-real`"]
        fn $test() {
            use lowmark_testkit::*;
            Scenario::run(Broker::shared_kafka(), |s| super::$name(s, &$db.with_tables()));
        }
    };
}

mod broken_connections;
mod failures;
mod fencing;
mod helpers;
mod lane_rules;
mod markers;
mod mirrors;
mod operating;
mod outages;
mod parking;
mod positions;
mod rewinds;
mod schema;
mod servers;
mod sessions;
mod skips;
