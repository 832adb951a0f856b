//! Which topic gets the next slot, if some have a priority.
//!
//! Each such topic is a *class*, and all others together are one more. While several classes have records ready, each gets
//! starts in proportion to its weight. One that holds more than that part of the slots lets the others go first, so a
//! topic with slow records cannot gather them all.

use std::collections::BTreeMap;

/// The class of the topics without a priority.
const OTHERS: usize = 0;

#[derive(Clone, Copy, Default)]
struct Class {
    /// That of the others is the number of their topics that are ready.
    weight: u32,
    /// The slots that it has, or with batches its running records.
    load: usize,
    /// Its starts divided by its weight. The lowest goes first.
    pass: f64,
}

/// A topic's number here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Topic {
    index: usize,
    pub(super) class: usize,
}

pub(super) struct Priorities {
    classes: Vec<Class>,
    topics: BTreeMap<Box<str>, Topic>,
    /// For each topic, the partitions that have records ready.
    ready: Vec<usize>,
    /// The lowest pass of the classes that were last ready. One that has been idle begins there, so it saves nothing up.
    pass: f64,
}

impl Priorities {
    pub(super) fn new(weights: &BTreeMap<String, u32>) -> Self {
        let named = weights.values().map(|&weight| Class { weight, ..Class::default() });
        let topics = (0..)
            .zip(weights.keys())
            .map(|(index, name)| (name.as_str().into(), Topic { index, class: index + 1 }));
        Self {
            classes: [Class::default()].into_iter().chain(named).collect(),
            topics: topics.collect(),
            ready: vec![0; weights.len()],
            pass: 0.0,
        }
    }

    pub(super) fn classes(&self) -> usize {
        self.classes.len()
    }

    pub(super) fn topic(&mut self, name: &str) -> Topic {
        // Without priorities it need not know the topics, of which patterns can bring ever more.
        let name = if self.classes() == 1 { "" } else { name };
        let topic = *self
            .topics
            .entry(name.into())
            .or_insert(Topic { index: self.ready.len(), class: OTHERS });
        self.ready.resize(self.topics.len(), 0);
        topic
    }

    /// A partition's load has changed, or whether it has records ready. Each is given as it was and as it is.
    pub(super) fn change(&mut self, topic: Topic, load: [usize; 2], is_ready: [bool; 2]) {
        let (class, ready) = (&mut self.classes[topic.class], &mut self.ready[topic.index]);
        class.load = class.load - load[0] + load[1];
        let was_ready = *ready > 0;
        *ready = *ready - usize::from(is_ready[0]) + usize::from(is_ready[1]);
        if topic.class == OTHERS {
            class.weight = class.weight - u32::from(was_ready) + u32::from(*ready > 0);
        }
    }

    /// The class whose turn it is, of those that are ready.
    pub(super) fn choose(&self, is_ready: impl Fn(usize) -> bool) -> Option<usize> {
        let ready = || self.classes.iter().enumerate().filter(|&(index, _)| is_ready(index));
        let weights: f64 = ready().map(|(_, class)| f64::from(class.weight)).sum();
        let loads: usize = ready().map(|(_, class)| class.load).sum();
        let rank = |class: &Class| {
            let has_its_slots =
                class.load as f64 >= (loads + 1) as f64 * f64::from(class.weight) / weights;
            (has_its_slots, class.pass.max(self.pass))
        };
        let first =
            ready().min_by(|(_, a), (_, b)| rank(a).partial_cmp(&rank(b)).expect("no pass is NaN"));
        first.map(|(index, _)| index)
    }

    /// So many records of a class have started while it was ready with these.
    pub(super) fn count_starts(
        &mut self,
        class: usize,
        records: usize,
        is_ready: impl Fn(usize) -> bool,
    ) {
        let Class { weight, pass, .. } = &mut self.classes[class];
        *pass = pass.max(self.pass) + records as f64 / f64::from((*weight).max(1));
        let competes = |&(index, _): &(usize, &Class)| index == class || is_ready(index);
        let passes = self.classes.iter().enumerate().filter(competes).map(|(_, it)| it.pass);
        self.pass = passes.fold(f64::INFINITY, f64::min).max(self.pass);
    }
}
