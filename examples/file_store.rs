//! Prints where each record of the topic `events` is, and keeps its offsets in `offsets.txt`. Each
//! line there is a topic, a partition, an offset and metadata. To rewind, stop it and edit an offset.
//!
//! `BROKERS=localhost:9092 cargo run --bin file-store`

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use lowmark::{Consumer, Failure, OffsetStore, Record, StoredOffset, TopicPartition};
use tokio::task::spawn_blocking;

/// The offsets of one group with one member. A save that has timed out may still be writing, so the
/// lock makes the next save wait for it.
struct FileStore(Arc<Mutex<PathBuf>>);

impl OffsetStore for FileStore {
    async fn load(&self, _: &str, wanted: &[TopicPartition]) -> Result<Vec<StoredOffset>, Failure> {
        let path = self.0.clone();
        let mut all = spawn_blocking(move || read(&path.lock().unwrap())).await??;
        Ok(wanted.iter().filter_map(|partition| all.remove(partition)).collect())
    }

    async fn save(&self, _: &str, offsets: &[StoredOffset]) -> Result<(), Failure> {
        let (path, offsets) = (self.0.clone(), offsets.to_vec());
        spawn_blocking(move || update(&path.lock().unwrap(), offsets)).await?
    }
}

fn read(path: &Path) -> Result<BTreeMap<TopicPartition, StoredOffset>, Failure> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        text => text?,
    };
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    let entry = |(number, line): (usize, &str)| {
        let stored = parse(line).ok_or_else(|| {
            let path = path.display();
            Failure::fatal(format!("{path}, line {number}: expected a topic, partition and offset"))
        })?;
        Ok((stored.partition.clone(), stored))
    };
    lines.filter(|(_, line)| !line.trim().is_empty()).map(entry).collect()
}

fn parse(line: &str) -> Option<StoredOffset> {
    let mut words = line.split_whitespace();
    let partition = TopicPartition::new(words.next()?, words.next()?.parse().ok()?);
    Some(StoredOffset::new(
        partition,
        words.next()?.parse().ok()?,
        words.next().unwrap_or_default(),
    ))
}

/// Writes a new file and renames it, so that a crash leaves either the old file or the new one.
fn update(path: &Path, offsets: Vec<StoredOffset>) -> Result<(), Failure> {
    let mut all = read(path)?;
    all.extend(offsets.into_iter().map(|stored| (stored.partition.clone(), stored)));
    let next = path.with_extension("next");
    let mut file = File::create(&next)?;
    for StoredOffset { partition, offset, metadata, .. } in all.values() {
        writeln!(file, "{} {} {offset} {metadata}", partition.topic(), partition.partition())?;
    }
    file.sync_all()?;
    Ok(fs::rename(next, path)?)
}

#[tokio::main]
async fn main() -> Result<(), lowmark::Error> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let brokers = std::env::var("BROKERS").unwrap_or("localhost:9092".into());
    let consumer = Consumer::builder(brokers, "file-store")
        .topic("events")
        .offset_store(FileStore(Arc::new(Mutex::new("offsets.txt".into()))))
        .shutdown_on(tokio::signal::ctrl_c())
        .build()?;

    consumer
        .run(async |record: Record| {
            println!("partition {} offset {}", record.partition(), record.offset());
            Ok(())
        })
        .await
}
