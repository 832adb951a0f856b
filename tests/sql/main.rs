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
            use lowmark_testkit::{Books, Broker, Scenario};
            Scenario::play(Broker::embedded(), |s| super::$name(s, &Books::in_file().open()));
        }
    };
    (@sqlite_on_kafka $name:ident) => { on!(@real sqlite, $name, Books::in_file()); };
    (@postgres $name:ident) => {
        on!(@real postgres, $name, Books::<sqlx::Postgres>::on(&Engine::Postgres.shared_url()));
    };
    (@mysql $name:ident) => {
        on!(@real mysql, $name, Books::<sqlx::MySql>::on(&Engine::MySql.shared_url()));
    };
    (@mariadb $name:ident) => {
        on!(@real mariadb, $name, Books::<sqlx::MySql>::on(&Engine::MariaDb.shared_url()));
    };
    (@real $test:ident, $name:ident, $books:expr) => {
        #[test]
        #[ignore = "needs Apache Kafka and the database: run `just test-real`"]
        fn $test() {
            use lowmark_testkit::*;
            Scenario::play(Broker::shared_kafka(), |s| super::$name(s, &$books.open()));
        }
    };
}

mod failures;
mod fencing;
mod helpers;
mod markers;
mod outages;
mod positions;
mod rewinds;
mod schema;
mod sessions;
