//! Outputs that say which record they are of, and a checker that reads them back from Kafka.

use std::collections::{BTreeMap, HashMap};

use lowmark::{Message, Order, Outbox, Record};
use rdkafka::Message as _;
use rdkafka::message::{Headers, OwnedMessage};

use crate::Scenario;
use crate::ledger::lane;

/// The partitions of a scenario's output topic.
pub const OUTPUT_PARTITIONS: i32 = 3;

/// A record's partition and offset.
type Origin = (i32, i64);

/// A record has none, one or two outputs.
fn output_count(offset: i64) -> i64 {
    offset % 3
}

/// Sends a record's outputs to the output topic of its own topic. Each goes to another partition, and a
/// lane's outputs always go to the same ones.
pub fn send_outputs(record: &Record, out: &mut Outbox) {
    let (partition, offset) = (record.partition(), record.offset());
    for number in 0..output_count(offset) {
        let message = Message::to(output_topic(record.topic()))
            .partition((partition + number as i32) % OUTPUT_PARTITIONS)
            .payload(format!("{partition} {offset} {number}"));
        out.send(message);
    }
}

/// The name of a topic's output topic.
pub fn output_topic(topic: &str) -> String {
    format!("{topic}.out")
}

/// The name of a topic's dead-letter topic.
pub fn letter_topic(topic: &str) -> String {
    format!("{topic}.dead")
}

/// What a `read_committed` reader finds wrong with the outputs and the dead letters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OutputFaults {
    /// The records with an output or a letter twice, or with both.
    pub duplicates: Vec<Origin>,
    /// The records that have no letter, and lack an output.
    pub gaps: Vec<Origin>,
    /// The records with an output that first appears after one of a later record of their lane.
    pub disorders: Vec<Origin>,
    /// The outputs of records that a reader does not get, as those of an aborted transaction.
    pub strays: Vec<Origin>,
}

/// The result of [`Scenario::audit_outputs`].
#[derive(Debug)]
pub struct OutputAudit {
    /// The number of input records.
    pub records: usize,
    /// The number of outputs.
    pub outputs: usize,
    /// The error in each dead letter.
    pub letters: BTreeMap<Origin, String>,
    /// What is wrong.
    pub faults: OutputFaults,
}

impl OutputAudit {
    /// Checks that there is no duplicate, gap or disorder.
    #[track_caller]
    pub fn assert_exactly_once(&self) {
        assert_eq!(self.faults, OutputFaults::default());
    }

    /// The same, but duplicates are allowed.
    #[track_caller]
    pub fn assert_at_least_once(&self) {
        let faults = OutputFaults { duplicates: Vec::new(), ..self.faults.clone() };
        assert_eq!(faults, OutputFaults::default());
    }
}

impl Scenario {
    /// Creates the topic's output topic with these settings, and its dead-letter topic.
    pub fn create_outputs(&self, settings: &[(&str, &str)]) {
        self.create_topic(&output_topic(&self.topic), OUTPUT_PARTITIONS, settings);
        self.create_topic(&letter_topic(&self.topic), 1, &[]);
    }

    /// The outputs of [`send_outputs`] that a reader gets now: each one's record and number.
    pub fn outputs(&self) -> Vec<(Origin, i64)> {
        let read = |partition| self.admin.read(&output_topic(&self.topic), partition).unwrap();
        let parse = |output: OwnedMessage| {
            let text = str::from_utf8(output.payload().unwrap()).unwrap();
            let fields = Vec::from_iter(text.split(' ').map(|field| field.parse::<i64>().unwrap()));
            ((fields[0] as i32, fields[1]), fields[2])
        };
        (0..OUTPUT_PARTITIONS).flat_map(read).map(parse).collect()
    }

    /// Reads the topic's first partitions, the outputs and the dead letters, and compares them. It first waits for
    /// open transactions, because they hide the committed outputs behind them.
    pub fn audit_outputs(&self, partitions: i32, order: Order) -> OutputAudit {
        let outputs = (0..OUTPUT_PARTITIONS).map(|it| (output_topic(&self.topic), it));
        for (topic, partition) in outputs.chain([(letter_topic(&self.topic), 0)]) {
            crate::until(|| self.admin.has_open_transaction(&topic, partition).is_ok_and(|it| !it));
        }
        let inputs = (0..partitions).flat_map(|it| self.admin.read(&self.topic, it).unwrap());
        let inputs =
            inputs.map(|it| ((it.partition(), it.offset()), lane(order, it.key()))).collect();
        let header = |letter: &OwnedMessage, name: &str| {
            let header =
                letter.headers().unwrap().iter().find(|it| it.key == format!("lowmark.{name}"));
            String::from_utf8(header.unwrap().value.unwrap().into()).unwrap()
        };
        let letters = self.admin.read(&letter_topic(&self.topic), 0).unwrap();
        let letters = Vec::from_iter(letters.iter().map(|it| {
            let (partition, offset) = (header(it, "origin.partition"), header(it, "origin.offset"));
            ((partition.parse().unwrap(), offset.parse().unwrap()), header(it, "error"))
        }));
        let outputs = self.outputs();
        let faults = find_faults(&inputs, &outputs, letters.iter().map(|it| it.0));
        let letters = letters.into_iter().collect();
        OutputAudit { records: inputs.len(), outputs: outputs.len(), letters, faults }
    }
}

/// `inputs` has each record's lane. A record's outputs with one number are all in one partition, and
/// `outputs` has each partition's in order.
fn find_faults(
    inputs: &BTreeMap<Origin, Option<u64>>,
    outputs: &[(Origin, i64)],
    letters: impl Iterator<Item = Origin>,
) -> OutputFaults {
    const LETTER: i64 = -1;
    let mut faults = OutputFaults::default();
    let (mut seen, mut last_offsets) = (HashMap::<_, usize>::new(), HashMap::new());
    for (origin, number) in outputs.iter().copied().chain(letters.map(|it| (it, LETTER))) {
        let times = seen.entry((origin, number)).or_default();
        *times += 1;
        match inputs.get(&origin) {
            None => faults.strays.push(origin),
            Some(Some(lane)) if *times == 1 && number != LETTER => {
                let last = last_offsets.entry((origin.0, lane, number)).or_insert(-1);
                faults.disorders.extend((origin.1 < *last).then_some(origin));
                *last = origin.1.max(*last);
            }
            Some(_) => {}
        }
    }
    for &origin in inputs.keys() {
        let times = |number| seen.get(&(origin, number)).copied().unwrap_or(0);
        let own = || (0..output_count(origin.1)).map(times);
        if times(LETTER) + own().max().unwrap_or(0) > 1 {
            faults.duplicates.push(origin);
        }
        if times(LETTER) == 0 && own().any(|times| times == 0) {
            faults.gaps.push(origin);
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_fault_is_found() {
        let inputs = (0..5).map(|offset| ((0, offset), Some(7))).collect();
        let find = |outputs: &[(i64, i64)], letters: &[i64]| {
            let outputs =
                Vec::from_iter(outputs.iter().map(|&(offset, number)| ((0, offset), number)));
            let found = find_faults(&inputs, &outputs, letters.iter().map(|&offset| (0, offset)));
            [found.duplicates, found.gaps, found.disorders, found.strays]
                .map(|origins| Vec::from_iter(origins.iter().map(|it| it.1)))
        };
        let none = Vec::new;
        assert_eq!(find(&[(1, 0), (2, 0), (4, 0), (2, 1)], &[]), [none(), none(), none(), none()]);
        assert_eq!(find(&[(1, 0), (4, 0)], &[2]), [none(), none(), none(), none()]);
        assert_eq!(find(&[(1, 0), (4, 0), (1, 0)], &[2, 4]), [vec![1, 4], none(), none(), none()]);
        assert_eq!(find(&[(2, 0), (4, 0)], &[]), [none(), vec![1, 2], none(), none()]);
        assert_eq!(find(&[(4, 0), (1, 0), (7, 0)], &[2]), [none(), none(), vec![1], vec![7]]);
    }
}
