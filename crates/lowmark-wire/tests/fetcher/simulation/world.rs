//! Virtual time, the network and the faults.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_core::{TopicId, TopicPartition};
use lowmark_wire::decode::ReadJob;
use lowmark_wire::plan::{
    Channel, Command, FetchReply, FetchRequest, Leader, Planner, Report, Request,
};
use lowmark_wire::{Address, FetchConfig};

use super::broker::Session;
use super::consumer::Consumer;
use super::log::Log;

pub(super) const BROKERS: i32 = 3;
const MEMORY_LIMIT: usize = 8 << 20;
const FAULT_PHASE: Duration = Duration::from_secs(4);
/// It is shorter than the interval of the metadata's refresh and than a hung request, so the
/// planner must notice faults by itself.
const RECOVERY: Duration = Duration::from_secs(25);
const HANG: Duration = Duration::from_secs(60);

pub(super) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Setup {
    pub(super) partitions: usize,
    /// So many partitions, from the first on, are never read.
    pub(super) stuck: usize,
    /// The appends to each partition before the start.
    pub(super) backlog: usize,
    pub(super) value_bytes: usize,
    pub(super) has_faults: bool,
    pub(super) has_racks: bool,
    pub(super) is_tiered: bool,
    /// Whether the brokers stop at Fetch version 11, which has no topic ids and checks no epochs.
    pub(super) is_old: bool,
    /// Whether the metadata's leader epochs never rise (KAFKA-9212).
    pub(super) has_stale_epochs: bool,
    pub(super) min_bytes: &'static str,
    pub(super) prints: bool,
}

impl Setup {
    pub(super) const QUIET: Self = Self {
        partitions: 1,
        stuck: 0,
        backlog: 0,
        value_bytes: 10,
        has_faults: false,
        has_racks: false,
        is_tiered: false,
        is_old: false,
        has_stale_epochs: false,
        min_bytes: "1",
        prints: false,
    };

    pub(super) fn random(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let is_large = random.u8(..20) == 0;
        let is_old = random.u8(..3) == 0;
        let partitions = if is_large { 10 } else { random.usize(1..6) };
        Self {
            partitions,
            stuck: if is_large || random.u8(..4) == 0 { random.usize(..partitions) } else { 0 },
            backlog: random.usize(..4),
            value_bytes: if is_large { 500_000 } else { [10, 10, 10, 20_000][random.usize(..4)] },
            has_faults: true,
            has_racks: random.u8(..3) == 0,
            is_tiered: random.u8(..5) == 0,
            is_old,
            has_stale_epochs: is_old && random.u8(..3) == 0,
            min_bytes: if random.u8(..5) == 0 { "100" } else { "1" },
            prints: false,
        }
    }
}

pub(super) enum Step {
    Fault,
    Wake,
    Read(usize),
    /// A job comes back, for the partition's fetch with this number.
    Decoded(usize, u64, Box<ReadJob>),
    /// The broker looks at a request, which it may hold until the given time.
    Serve {
        channel: Channel,
        serial: u64,
        session: i32,
        request: FetchRequest,
        until: Instant,
    },
    Report(Channel, u64, Report),
}

pub(super) type KnownLeaders = Vec<Option<(TopicId, Leader)>>;

pub(super) struct World {
    pub(super) setup: Setup,
    pub(super) random: Rng,
    pub(super) planner: Planner,
    pub(super) logs: Vec<Log>,
    pub(super) consumers: Vec<Consumer>,
    pub(super) sessions: BTreeMap<i32, Session>,
    pub(super) known_leaders: KnownLeaders,
    now: Instant,
    began: Instant,
    serial: u64,
    planned: BTreeMap<(Instant, u64), Step>,
    wake_at: Option<Instant>,
    /// The serial of each connection's request, and its reply while that is only announced.
    in_flight: BTreeMap<Channel, (u64, Option<FetchReply>)>,
    throttled_until: BTreeMap<i32, Instant>,
    /// A broker that has stopped answering, for good. It leads nothing.
    hung: Option<i32>,
    /// A broker that is cut off from the controller, for good, and the leaders that it last knew.
    pub(super) isolated: Option<(i32, KnownLeaders)>,
    pub(super) steps: u64,
    pub(super) requests: usize,
    pub(super) partitions_named: usize,
    pub(super) received: usize,
}

impl World {
    pub(super) fn new(seed: u64, setup: Setup) -> Self {
        let (mut random, now) = (Rng::with_seed(seed + 1), Instant::now());
        let properties = [
            ("client.rack", "near"),
            ("reconnect.backoff.max.ms", "1000"),
            ("fetch.min.bytes", setup.min_bytes),
        ];
        let config = FetchConfig::new("seed:3,seed:1,seed:2", properties, MEMORY_LIMIT).unwrap();
        let mut log = |index: usize| {
            let mut log = Log::default();
            (log.topic_id, log.leader) = (index as u128 + 1, index as i32 % BROKERS);
            (0..setup.backlog)
                .for_each(|_| log.append(&mut random, setup.value_bytes, setup.has_faults));
            log
        };
        let logs = (0..setup.partitions).map(&mut log).collect();
        let (sessions, planned, in_flight, throttled_until) = Default::default();
        Self {
            planner: Planner::new(Arc::new(config), seed),
            consumers: (0..setup.partitions).map(|_| Consumer::new()).collect(),
            known_leaders: vec![None; setup.partitions],
            began: now,
            serial: 1000,
            wake_at: None,
            hung: None,
            isolated: None,
            steps: 0,
            requests: 0,
            partitions_named: 0,
            received: 0,
            setup,
            random,
            logs,
            sessions,
            now,
            planned,
            in_flight,
            throttled_until,
        }
    }

    pub(super) fn run(mut self) -> Self {
        self.print(format_args!("{:?}", self.setup));
        (0..self.logs.len()).for_each(|index| self.restart(index));
        self.after(ms(0), Step::Fault);
        self.pass(FAULT_PHASE);
        self.logs.iter_mut().for_each(|log| log.stable = log.end);
        while !self.has_read_all() {
            assert!(self.now < self.began + FAULT_PHASE + RECOVERY, "it does not finish");
            self.pass(ms(100));
        }
        self
    }

    pub(super) fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some(next) = self.planned.first_entry().filter(|next| next.key().0 <= until) {
            let ((at, _), step) = next.remove_entry();
            (self.now, self.steps) = (at, self.steps + 1);
            assert!(self.steps < 500_000, "it spins");
            self.take(step);
        }
        self.now = until;
    }

    pub(super) fn after(&mut self, wait: Duration, step: Step) {
        let serial = self.next_serial();
        self.planned.insert((self.now + wait, serial), step);
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn happens(&mut self, one_in: u32) -> bool {
        self.setup.has_faults
            && self.now < self.began + FAULT_PHASE
            && self.random.u32(..one_in) == 0
    }

    fn print(&self, what: std::fmt::Arguments<'_>) {
        if self.setup.prints {
            println!("{:?}: {:.900}", self.now - self.began, what.to_string());
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Fault => self.fault(),
            Step::Wake => {}
            Step::Read(index) => self.read_partition(index),
            Step::Decoded(index, fetch, job) => self.finish_job(index, fetch, *job),
            Step::Serve { channel, serial, session, request, until } => {
                // The planner is not woken by what happens within a broker.
                return self.serve(channel, serial, session, request, until);
            }
            Step::Report(channel, serial, report) => {
                if self.in_flight.get(&channel).is_some_and(|(current, _)| *current == serial) {
                    self.report(channel, report);
                }
            }
        }
        self.drive();
    }

    fn report(&mut self, channel: Channel, report: Report) {
        self.print(format_args!("{channel:?} reports {report:?}"));
        if let Report::Fetched(reply) = &report {
            self.received += size(reply);
            let until = self.throttled_until.entry(broker(channel)).or_insert(self.now);
            *until = (*until).max(self.now + reply.throttle);
        }
        if !matches!(report, Report::Announced(_)) {
            self.in_flight.remove(&channel);
        }
        self.planner.handle(channel, report, self.now);
    }

    /// Does what the driver does before it parks.
    fn drive(&mut self) {
        loop {
            self.planner.plan(self.now);
            while let Some((channel, command)) = self.planner.poll() {
                self.print(format_args!("{channel:?} gets {command:?}"));
                self.carry_out(channel, command);
            }
            let Some(owner) = self.planner.blocker(self.now) else { break };
            self.planner.discard(owner);
        }
        for owner in self.planner.take_readable() {
            let index = self.consumers.iter().position(|consumer| consumer.owner == owner);
            self.plan_read(index.expect("a stopped ownership is not readable"));
        }
        self.planner.verify();
        // Beyond the limit: a long poll, one reply and one opened batch.
        let largest = 4 * self.setup.value_bytes + 1000;
        assert!(
            self.planner.memory(|_| true) <= MEMORY_LIMIT + (1 << 20) + 2 * largest,
            "too much is held"
        );
        let timeout = self.planner.timeout();
        if let Some(at) = timeout.filter(|_| timeout != self.wake_at) {
            assert!(at > self.now, "the driver would spin");
            self.after(at - self.now, Step::Wake);
        }
        self.wake_at = timeout;
    }

    fn carry_out(&mut self, channel: Channel, command: Command) {
        let longest = if self.happens(15) { 600 } else { 4 };
        let delay = ms(self.random.u64(1..longest));
        let (to, request) = match command {
            Command::Send(to, request) => (to, request),
            Command::Close => {
                self.throttled_until.remove(&broker(channel));
                return drop(self.in_flight.remove(&channel));
            }
            Command::EndSession(_, id) => {
                assert!(!self.in_flight.contains_key(&channel), "its connection is busy");
                self.throttled_until.remove(&broker(channel));
                return drop(self.sessions.remove(&id));
            }
            Command::Proceed => {
                let (serial, reply) = self.in_flight.get_mut(&channel).expect("it is in flight");
                let step = Step::Report(channel, *serial, Report::Fetched(reply.take().unwrap()));
                return self.after(delay, step);
            }
        };
        let serial = self.next_serial();
        assert!(self.in_flight.insert(channel, (serial, None)).is_none(), "two requests in flight");
        let failed = Step::Report(channel, serial, Report::Failed("a fault".into()));
        match request {
            _ if i32::from(to.port) == BROKERS || self.happens(25) => self.after(delay, failed),
            Request::Metadata(_) if self.hung == Some(to.port.into()) => {
                self.after(ms(5000), failed)
            }
            Request::Metadata(topics) => {
                let report = Report::Metadata(self.metadata(to.port.into(), &topics));
                self.after(delay, Step::Report(channel, serial, report));
            }
            Request::Fetch(request) => {
                assert_eq!(to, address(broker(channel)));
                let throttled_until = self.throttled_until.get(&broker(channel));
                assert!(throttled_until.is_none_or(|&at| at <= self.now), "a throttle is ignored");
                self.requests += 1;
                self.partitions_named += request.partitions.len() + request.forgotten.len();
                let until = self.now + request.max_wait;
                let step = match self.open_session(&request) {
                    // The broker has taken the request, and its reply is lost.
                    _ if self.happens(25) => failed,
                    Ok(session) => Step::Serve { channel, serial, session, request, until },
                    Err(error) => {
                        let reply = FetchReply { error: Some(error), ..FetchReply::default() };
                        Step::Report(channel, serial, Report::Fetched(reply))
                    }
                };
                self.after(delay, step);
            }
        }
    }

    fn serve(
        &mut self,
        channel: Channel,
        serial: u64,
        session: i32,
        request: FetchRequest,
        until: Instant,
    ) {
        if self.in_flight.get(&channel).is_none_or(|(current, _)| *current != serial) {
            return;
        }
        if self.hung == Some(broker(channel)) {
            return self
                .after(HANG, Step::Report(channel, serial, Report::Failed("a timeout".into())));
        }
        let Some(reply) = self.fetch(broker(channel), session, &request, self.now < until) else {
            let wait = (until - self.now).min(ms(100));
            return self.after(wait, Step::Serve { channel, serial, session, request, until });
        };
        let report = match size(&reply) {
            size if size <= request.reserved => Report::Fetched(reply),
            size => {
                self.in_flight.insert(channel, (serial, Some(reply)));
                Report::Announced(size)
            }
        };
        let wait = ms(self.random.u64(..3));
        self.after(wait, Step::Report(channel, serial, report));
    }

    fn fault(&mut self) {
        if !self.happens(1) {
            return;
        }
        let wait = ms(self.random.u64(..if self.setup.value_bytes > 100_000 { 400 } else { 80 }));
        self.after(wait, Step::Fault);
        let (index, fault) = (self.random.usize(..self.logs.len()), self.random.u8(..63));
        let alive = Vec::from_iter((0..BROKERS).filter(|&broker| self.hung != Some(broker)));
        let (leader, serial) = (alive[self.random.usize(..alive.len())], self.next_serial());
        self.print(format_args!("fault {fault}: partition {index}, or broker {leader}"));
        let log = &mut self.logs[index];
        match fault {
            0..44 => log.append(&mut self.random, self.setup.value_bytes, true),
            44..49 => log.elect(leader),
            49..52 => log.cut(&mut self.random, leader),
            52 => {
                (log.start, log.resets) = (self.random.i64(log.start..=log.stable), log.resets + 1)
            }
            // A fetch by name cannot tell a recreated topic from the old one.
            53 if self.setup.is_old => {}
            53 => log.recreate(serial.into()),
            54 if self.isolated.is_none() && self.hung.is_none() => {
                self.isolated = Some((leader, self.known_leaders.clone()));
            }
            54..56 => self.sessions.clear(),
            56..59 => self.restart(index),
            59..62 => self.discard(index),
            _ if self.hung.is_none() && self.isolated.is_none() => {
                self.hung = Some(leader);
                let led = self.logs.iter_mut().filter(|log| log.leader == leader);
                led.for_each(|log| log.elect((leader + 1) % BROKERS));
            }
            _ => {}
        }
    }
}

pub(super) fn address(broker: i32) -> Address {
    Address::new("broker", broker as u16)
}

pub(super) fn number(partition: &TopicPartition) -> usize {
    partition.topic().parse().unwrap()
}

fn broker(channel: Channel) -> i32 {
    channel.broker().expect("it fetches")
}

fn size(reply: &FetchReply) -> usize {
    reply.partitions.iter().map(|part| part.records.len()).sum()
}
