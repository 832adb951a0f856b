//! Runs `lowmark store`.

use std::process::Command;

use lowmark_testkit::{AccountsDb, Engine, Sql, free_port};

/// Returns standard output, or standard error if the command failed.
fn store(url: &str, arguments: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowmark"));
    command.arg("store").args(arguments.split(' ')).env("DATABASE_URL", url);
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn migrate_and_rewind<DB: Sql>(db: &AccountsDb<DB>) {
    let store = |arguments| store(&db.url, arguments);
    assert!(store("offsets --group g").unwrap_err().contains("tables are missing"));
    assert_eq!(store("migrate").unwrap(), "");
    assert!(store("offsets --group g").unwrap_err().contains("nothing for the group \"g\""));
    db.query(
        "INSERT INTO lowmark_offsets (id, group_name, topic, partition_id, topic_id, generation, \
         next_offset, leader_epoch) VALUES (1, 'g', 't', 0, NULL, 1, 40, 0), \
         (2, 'g', 't', 1, NULL, 2, 50, 0); INSERT INTO lowmark_done \
         (id, first_offset, last_offset, leader_epoch) VALUES (2, 50, 59, 0)",
    );
    assert_eq!(store("offsets --group g").unwrap(), "t\t0\t40\nt\t1\t60\n");
    let rewound = store("rewind --group g --topic t --partition 1 --to 7");
    assert_eq!(rewound.unwrap(), "t\t0\t40\nt\t1\t7\n");

    let mut forward = Command::new(env!("CARGO_BIN_EXE_lowmark"));
    forward.args("store rewind --group g --topic t --partition 1 --to 90".split(' '));
    let warning = String::from_utf8(forward.env("DATABASE_URL", &db.url).output().unwrap().stderr);
    assert!(warning.unwrap().contains("nothing was skipped, and t[1] stays at offset 7"));
}

#[test]
fn migrates_and_rewinds_a_file() {
    migrate_and_rewind(&AccountsDb::in_file());
}

#[test]
#[ignore = "needs the databases: run `just test-real`"]
fn migrates_and_rewinds_on_servers() {
    migrate_and_rewind(&AccountsDb::<sqlx::Postgres>::on(&Engine::Postgres.shared_url()));
    migrate_and_rewind(&AccountsDb::<sqlx::MySql>::on(&Engine::MariaDb.shared_url()));
}

#[test]
fn a_wrong_url_is_explained_without_its_password() {
    let closed = format!("postgres://app:hunter2@127.0.0.1:{}/bank", free_port().unwrap());
    for (url, cause) in [
        (&*closed, "Connection refused"),
        ("oracle://app:hunter2@127.0.0.1/bank", "must start with postgres://"),
        ("mysql://app:hunter2@127.0.0.1:port/bank", "invalid port"),
    ] {
        let error_text = store(url, "migrate").unwrap_err();
        assert!(error_text.contains(cause) && !error_text.contains("hunter2"), "{error_text}");
    }
}
