//! Sends the outputs of one write, and tells the refused ones from those that may yet be written.

use std::collections::HashSet;
use std::ffi::CString;
use std::time::Duration;

use lowmark_core::{ClientError as Error, Delivery, OutputRecord, Outputs};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::ffi::error::CodedError;
use crate::ffi::{Producer, ProducerEvent};

/// How often a write that waits for its acknowledgements says so.
const PROGRESS_PERIOD: Duration = Duration::from_millis(250);
const METADATA_TIMEOUT: Duration = Duration::from_secs(1);
/// About what a record adds to a batch besides its own bytes.
const RECORD_OVERHEAD: usize = 12;
/// A batch with an invalid record is split into so many parts.
const PARTS: usize = 8;
/// More than so many can only be left from ownerships that have ended.
const MOST_BATCH_ENDS: usize = 4096;

/// What became of a write's outputs.
pub(super) struct Sent {
    pub(super) deliveries: Vec<Delivery>,
    /// The first error that is not a refusal, or else one that only follows from another.
    pub(super) failure: Option<CodedError>,
    /// The bytes of the smallest batch of several records that was too large for its topic.
    pub(super) oversize_batch: Option<usize>,
    /// Whether a batch has an invalid record that is not known yet.
    has_split: bool,
}

impl Sent {
    pub(super) fn new(records: usize) -> Self {
        let deliveries = vec![Delivery::Acknowledged; records];
        Self { deliveries, failure: None, oversize_batch: None, has_split: false }
    }

    pub(super) fn has_refusals(&self) -> bool {
        self.has_split || self.deliveries.iter().any(|it| matches!(it, Delivery::Refused(_)))
    }

    /// Notes the outputs of one batch that have failed.
    fn note_batch(
        &mut self,
        failed: &[((usize, &OutputRecord), Code)],
        batch_ends: &mut BatchEnds,
    ) {
        let is_shared =
            |kind: fn(Code) -> bool| failed.len() > 1 && failed.iter().all(|it| kind(it.1));
        let outputs = || failed.iter().map(|((_, output), _)| *output);
        if is_shared(is_too_large) {
            let bytes = outputs().map(|it| it.size() + RECORD_OVERHEAD).sum();
            self.oversize_batch = self.oversize_batch.into_iter().chain([bytes]).min();
            failed.iter().for_each(|&((index, _), code)| self.note_failure(index, code));
        } else if is_shared(is_invalid) {
            batch_ends.split(&Vec::from_iter(outputs()));
            self.has_split = true;
            let code = Code::RD_KAFKA_RESP_ERR__INVALID_DIFFERENT_RECORD;
            failed.iter().for_each(|&((index, _), _)| self.note_failure(index, code));
        } else {
            failed.iter().for_each(|&((index, output), code)| self.note(index, output, code));
        }
    }

    /// Notes the result for an output of record `index`.
    pub(super) fn note(&mut self, index: usize, output: &OutputRecord, code: Code) {
        match (refusal(code, output), &mut self.deliveries[index]) {
            (_, Delivery::Refused(_)) => {}
            (Some(why), delivery) => *delivery = Delivery::Refused(why.into()),
            (None, _) => self.note_failure(index, code),
        }
    }

    fn note_failure(&mut self, index: usize, code: Code) {
        if self.deliveries[index] == Delivery::Acknowledged {
            self.deliveries[index] = Delivery::Failed;
        }
        if self.failure.as_ref().is_none_or(|it| is_consequence(it.code) && !is_consequence(code)) {
            self.failure = Some(code.into());
        }
    }
}

/// The outputs after which a batch must end, by their addresses.
///
/// One invalid record fails its whole batch, and the reports do not always say which it was. Such a
/// batch is therefore sent again in parts, until the record is alone. An address that is used again only
/// ends a batch early.
#[derive(Default)]
pub(super) struct BatchEnds(HashSet<usize>);

impl BatchEnds {
    fn split(&mut self, batch: &[&OutputRecord]) {
        if self.0.len() > MOST_BATCH_ENDS {
            self.0.clear();
        }
        let parts = batch.chunks(batch.len().div_ceil(PARTS));
        self.0.extend(parts.map(|part| address(part[part.len() - 1])));
    }

    /// Forgets the outputs of a write that has succeeded.
    pub(super) fn forget(&mut self, outputs: &[Outputs]) {
        if !self.0.is_empty() {
            outputs
                .iter()
                .flat_map(Outputs::records)
                .for_each(|it| _ = self.0.remove(&address(it)));
        }
    }
}

fn address(output: &OutputRecord) -> usize {
    std::ptr::from_ref(output).addr()
}

/// Sends each record's outputs, and waits for their results. While it waits it calls `goes_on` with
/// the client's last error, and gives up if that returns `false`.
pub(super) fn send(
    producer: &Producer,
    outputs: &[Outputs],
    batch_ends: &mut BatchEnds,
    goes_on: &mut dyn FnMut(Option<&Error>) -> bool,
) -> Sent {
    let mut sent = Sent::new(outputs.len());
    let (mut queued, mut topic) = (Vec::with_capacity(outputs.len()), CString::default());
    let (mut is_stopped, mut refreshed) = (false, None);
    for (index, outputs) in outputs.iter().enumerate() {
        for output in outputs.records() {
            if is_stopped {
                sent.note_failure(index, Code::RD_KAFKA_RESP_ERR__STATE);
                continue;
            }
            if topic.as_bytes() != output.topic.as_bytes() {
                // librdkafka refuses the empty name that stands in for one with a NUL.
                topic = CString::new(&*output.topic).unwrap_or_default();
            }
            let produce = || producer.produce(&topic, output, queued.len()).map_err(|it| it.code);
            let result = match produce() {
                // librdkafka answers from its last metadata, which lacks what was created since.
                Err(
                    Code::RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION
                    | Code::RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC,
                ) => {
                    let refresh = || producer.refresh_metadata(METADATA_TIMEOUT);
                    refreshed.get_or_insert_with(refresh).and_then(|()| produce())
                }
                result => result,
            };
            match result {
                Ok(()) => queued.push((index, output)),
                Err(code) => sent.note(index, output, code),
            }
            if !batch_ends.0.is_empty() && batch_ends.0.contains(&address(output)) {
                wait(producer, &std::mem::take(&mut queued), &mut sent, batch_ends, goes_on);
                // The later outputs must not pass those that are to be sent again.
                is_stopped = sent.failure.is_some();
            }
        }
    }
    wait(producer, &queued, &mut sent, batch_ends, goes_on);
    sent
}

/// Waits for the reports of the queued outputs, which are given with their records' indexes.
fn wait(
    producer: &Producer,
    queued: &[(usize, &OutputRecord)],
    sent: &mut Sent,
    batch_ends: &mut BatchEnds,
    goes_on: &mut dyn FnMut(Option<&Error>) -> bool,
) {
    let (mut unanswered, mut last_error) = (queued.len(), None);
    while unanswered > 0 {
        match producer.poll(PROGRESS_PERIOD) {
            Some(ProducerEvent::Reports(reports)) => {
                unanswered -= reports.len();
                let failed =
                    reports.into_iter().filter(|it| it.1 != Code::RD_KAFKA_RESP_ERR_NO_ERROR);
                let failed = Vec::from_iter(failed.map(|(number, code)| (queued[number], code)));
                sent.note_batch(&failed, batch_ends);
                continue;
            }
            Some(ProducerEvent::Other(error)) => last_error = error.or(last_error),
            None => {}
        }
        if !goes_on(last_error.as_ref()) {
            producer.purge();
        }
    }
    // The report of a message that timed out does not say why.
    if let Some((failure, why)) = sent.failure.as_mut().zip(last_error) {
        failure.error = why.context(&failure.error);
    }
}

/// Whether an error only says that another output has failed.
pub(super) fn is_consequence(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        RD_KAFKA_RESP_ERR__INVALID_DIFFERENT_RECORD
            | RD_KAFKA_RESP_ERR__PURGE_QUEUE
            | RD_KAFKA_RESP_ERR__PURGE_INFLIGHT
            | RD_KAFKA_RESP_ERR__STATE
            | RD_KAFKA_RESP_ERR__FATAL
            | RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER
    )
}

fn is_too_large(code: Code) -> bool {
    use Code::*;
    matches!(code, RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE | RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE)
}

fn is_invalid(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        RD_KAFKA_RESP_ERR_INVALID_RECORD
            | RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP
            | RD_KAFKA_RESP_ERR_POLICY_VIOLATION
    )
}

/// The reason, if no repeat of the write can pass this error.
fn refusal(code: Code, output: &OutputRecord) -> Option<String> {
    use Code::*;
    let why = match code {
        _ if is_too_large(code) => {
            format!("its {} bytes are too many; see the topic's max.message.bytes", output.size())
        }
        RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART | RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC => {
            "the topic does not exist".to_owned()
        }
        RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION => match output.partition {
            Some(number) => format!("the topic has no partition {number}"),
            None => "the topic does not exist".to_owned(),
        },
        RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED => "the user may not write to it".to_owned(),
        RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION | RD_KAFKA_RESP_ERR__INVALID_ARG => {
            "that is not the name of a topic that takes records".to_owned()
        }
        RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP => {
            "its timestamp is outside the topic's limits".to_owned()
        }
        RD_KAFKA_RESP_ERR_INVALID_RECORD => {
            "the broker finds it invalid: a compacted topic needs a \
             key, and a topic can limit timestamps"
                .to_owned()
        }
        RD_KAFKA_RESP_ERR_POLICY_VIOLATION => "it breaks a policy of the broker's".to_owned(),
        _ => return None,
    };
    let topic = &output.topic[..output.topic.floor_char_boundary(300)];
    Some(format!("an output for the topic {topic:?} is refused: {why}"))
}
