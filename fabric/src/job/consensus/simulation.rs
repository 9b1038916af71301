//! Runs [`Consensus`] on a simulated network. For each seed, a fault strikes before each action of
//! the undisturbed run in turn, and another fault soon after it.

use fastrand::Rng;

use super::*;

/// In the simulation's own unit of time, as are the other times here.
const TICK: u64 = 100;
const POLL: u64 = 50;
const LONGEST_DELAY: u64 = 15;
const TIMEOUT_TICKS: u64 = 20 * SILENCE;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Stop(u64),
    /// The network parts until the next cut, into the ranks in this mask and the others.
    Cut(u32),
}

/// Before the action with this number, to this rank or else to the one that is acting.
type Plan = (usize, Option<Rank>, Fault);

#[derive(Debug)]
enum Event {
    Start,
    /// It goes on with the action at which it was stopped.
    Resume,
    Clock,
    /// A neighbour announces a ballot, or with none its connection ends.
    Notification {
        from: Rank,
        ballot: Option<Ballot>,
    },
    Question {
        from: Rank,
        number: u64,
    },
    Answer {
        from: Rank,
        number: u64,
        answer: Answer,
    },
    Connected {
        from: Rank,
        connection: u64,
    },
    Message {
        from: Rank,
        connection: u64,
        message: Message,
    },
    Closed {
        from: Rank,
        connection: u64,
    },
}

#[derive(Default)]
struct Process {
    machine: u32,
    consensus: Option<Consensus>,
    outcome: Option<Outcome>,
    is_dead: bool,
    was_left_alone: bool,
    stopped_until: u64,
    /// What has come while it was stopped.
    backlog: VecDeque<Event>,
    polls: u64,
    connections: BTreeMap<Rank, u64>,
    questions: BTreeSet<u64>,
    announced: BTreeMap<Rank, Vec<Ballot>>,
    /// The neighbours whose connections have ended.
    gone: Vec<Rank>,
}

#[derive(Default)]
struct World {
    rng: Rng,
    now: u64,
    processes: Vec<Process>,
    /// By time, and then in the order of sending.
    events: BTreeMap<(u64, u64), (Rank, Event)>,
    numbers: u64,
    /// When the last event from one rank to another arrives, so that the next does not overtake it.
    arrivals: BTreeMap<(Rank, Rank), u64>,
    tables: BTreeMap<TableId, Vec<Rank>>,
    cut: u32,
    actions: usize,
    plans: Vec<Plan>,
}

impl World {
    /// Rank `n` is on `machines[n]`.
    fn new(seed: u64, machines: &[u32], plans: &[Plan]) -> Self {
        let process = |&machine| Process { machine, was_left_alone: true, ..Process::default() };
        let processes = machines.iter().map(process).collect();
        let mut world =
            Self { rng: Rng::with_seed(seed), processes, plans: plans.into(), ..Self::default() };
        for rank in 0..machines.len() as Rank {
            let delay = world.rng.u64(..2 * TICK);
            world.schedule(delay, rank, Event::Start);
        }
        world
    }

    fn run(mut self) -> Self {
        while let Some(((time, _), (rank, event))) = self.events.pop_first() {
            assert!(time < 10 * TIMEOUT_TICKS * TICK, "it never ends");
            self.now = time;
            self.processes[rank as usize].backlog.push_back(event);
            loop {
                let process = &mut self.processes[rank as usize];
                let is_dead = process.is_dead;
                if time < process.stopped_until && !is_dead {
                    break;
                }
                let Some(event) = process.backlog.pop_front() else { break };
                if is_dead {
                    self.refuse(rank, &event);
                } else {
                    self.handle(rank, event);
                    self.act(rank);
                }
            }
        }
        self
    }

    fn number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    fn schedule(&mut self, delay: u64, rank: Rank, event: Event) {
        let number = self.number();
        self.events.insert((self.now + delay, number), (rank, event));
    }

    fn send(&mut self, from: Rank, to: Rank, event: Event) {
        if (self.cut >> from ^ self.cut >> to) & 1 == 0 {
            let arrival = self.arrivals.entry((from, to)).or_default();
            *arrival = (self.now + self.rng.u64(1..=LONGEST_DELAY)).max(*arrival);
            let delay = *arrival - self.now;
            self.schedule(delay, to, event);
        }
    }

    fn notify_neighbours(&mut self, from: Rank, ballot: Option<Ballot>) {
        let size = self.processes.len() as Rank;
        let is_step = |from, to| Rank::is_power_of_two((to + size - from) % size);
        for to in (0..size).filter(|&to| is_step(from, to) || is_step(to, from)) {
            self.send(from, to, Event::Notification { from, ballot });
        }
    }

    fn is_local(&self, one: Rank, other: Rank) -> bool {
        self.processes[one as usize].machine == self.processes[other as usize].machine
    }

    /// What a dead rank's kernel does.
    fn refuse(&mut self, dead: Rank, event: &Event) {
        match *event {
            Event::Question { from, number } => {
                let answer = if self.is_local(from, dead) { Answer::Gone } else { Answer::Refused };
                self.send(dead, from, Event::Answer { from: dead, number, answer });
            }
            Event::Connected { from, connection } => {
                self.send(dead, from, Event::Closed { from: dead, connection })
            }
            _ => {}
        }
    }

    fn handle(&mut self, rank: Rank, event: Event) {
        let ranks = 0..self.processes.len() as Rank;
        if let Event::Start = event {
            let peers = ranks.map(|other| Peer::new(self.is_local(rank, other), false)).collect();
            let consensus = Consensus::new(rank, peers, AcceptorState::default(), TIMEOUT_TICKS);
            self.processes[rank as usize].consensus = Some(consensus);
            return self.schedule(POLL, rank, Event::Clock);
        }
        let Process { consensus, outcome, connections, questions, polls, announced, gone, .. } =
            &mut self.processes[rank as usize];
        if let Some(consensus) = consensus {
            for &rank in &*gone {
                consensus.witness(rank, Some(announced.entry(rank).or_default()));
            }
        }
        match (event, consensus) {
            (Event::Notification { from, ballot: Some(ballot) }, _) => {
                announced.entry(from).or_default().push(ballot)
            }
            (Event::Notification { from, ballot: None }, _) => gone.push(from),
            (Event::Question { from, number }, consensus) => {
                let answer = match (outcome, consensus) {
                    (Some(Outcome::Decided { table, .. }), _) => Answer::Decided(*table),
                    (_, Some(_)) => Answer::Regrouping,
                    (_, None) => Answer::Busy,
                };
                self.send(rank, from, Event::Answer { from: rank, number, answer });
            }
            (Event::Connected { from, connection }, None) => {
                self.send(rank, from, Event::Closed { from: rank, connection })
            }
            (Event::Connected { from, connection }, Some(consensus)) => {
                consensus.closed(from);
                connections.insert(from, connection);
            }
            (Event::Clock, Some(consensus)) => {
                *polls += 1;
                if *polls % (TICK / POLL) == 0 {
                    consensus.tick()
                } else {
                    consensus.poll()
                }
                self.schedule(POLL, rank, Event::Clock);
            }
            (Event::Answer { from, number, answer }, Some(consensus)) => {
                questions.take(&number).into_iter().for_each(|_| consensus.answered(from, answer))
            }
            (Event::Message { from, connection, message }, Some(consensus))
                if connections.get(&from) == Some(&connection) =>
            {
                consensus.receive(from, message)
            }
            (Event::Closed { from, connection }, Some(consensus))
                if connections.get(&from) == Some(&connection) =>
            {
                connections.remove(&from);
                consensus.closed(from);
            }
            _ => {}
        }
    }

    fn act(&mut self, rank: Rank) {
        let index = rank as usize;
        while let Some(consensus) = &mut self.processes[index].consensus
            && let Some(action) = consensus.next_action()
        {
            let actions = self.actions;
            if let Some(plan) = self.plans.iter().position(|plan| plan.0 <= actions) {
                consensus.actions.push_front(action);
                let (_, victim, fault) = self.plans.remove(plan);
                self.strike(victim.unwrap_or(rank), fault);
                if self.processes[index].stopped_until > self.now {
                    return;
                }
                continue;
            }
            self.actions += 1;
            let number = self.number();
            let process = &mut self.processes[index];
            match action {
                Action::Ask(to) => {
                    process.questions.insert(number);
                    self.send(rank, to, Event::Question { from: rank, number });
                    let silence = Event::Answer { from: to, number, answer: Answer::Silent };
                    self.schedule(SILENCE * TICK, rank, silence);
                }
                Action::CancelQuestions => process.questions.clear(),
                Action::Connect(to) => {
                    process.connections.insert(to, number);
                    self.send(rank, to, Event::Connected { from: rank, connection: number });
                }
                Action::Send(to, message) => {
                    if let Some(&connection) = process.connections.get(&to) {
                        self.send(rank, to, Event::Message { from: rank, connection, message });
                    }
                }
                Action::Close(to) => self.close(rank, to),
                Action::Announce(ballot) => self.notify_neighbours(rank, Some(ballot)),
                Action::Compile(table, ranks) => {
                    assert!(self.tables.insert(table, ranks).is_none())
                }
                Action::Finish(outcome) => {
                    process.outcome = Some(outcome);
                    self.end(rank);
                }
            }
        }
    }

    fn close(&mut self, from: Rank, to: Rank) {
        if let Some(connection) = self.processes[from as usize].connections.remove(&to) {
            self.send(from, to, Event::Closed { from, connection });
        }
    }

    fn end(&mut self, rank: Rank) {
        self.processes[rank as usize].consensus = None;
        (0..self.processes.len() as Rank).for_each(|to| self.close(rank, to));
    }

    fn strike(&mut self, rank: Rank, fault: Fault) {
        let process = &mut self.processes[rank as usize];
        match fault {
            Fault::Kill => {
                (process.is_dead, process.was_left_alone) = (true, false);
                self.end(rank);
                self.notify_neighbours(rank, None);
                self.schedule(0, rank, Event::Resume);
            }
            Fault::Stop(time) => {
                process.was_left_alone &= time < SILENCE * TICK / 3;
                process.stopped_until = process.stopped_until.max(self.now + time);
                let delay = process.stopped_until - self.now;
                process.backlog.push_front(Event::Resume);
                self.schedule(delay, rank, Event::Resume);
            }
            Fault::Cut(mask) => self.cut = mask,
        }
    }

    /// The one table on which live ranks have decided, which must hold all of `expected`.
    #[track_caller]
    fn check(&self, expected: impl Fn(Rank, &Process) -> bool, what: &str) -> Option<&[Rank]> {
        let live = || (0..).zip(&self.processes).filter(|(_, it)| !it.is_dead);
        let outcomes = Vec::from_iter(live().map(|(rank, it)| (rank, &it.outcome)));
        let table = |process: &Process| match process.outcome {
            Some(Outcome::Decided { table, .. }) => Some(table),
            _ => None,
        };
        let tables = BTreeSet::from_iter(live().filter_map(|(_, it)| table(it)));
        assert!(tables.len() <= 1, "a split, with {what}: {outcomes:?}");
        for (rank, process) in live() {
            let is_member = table(process).is_some_and(|it| self.tables[&it].contains(&rank));
            assert!(
                process.outcome.is_some() && (is_member || !expected(rank, process)),
                "rank {rank} is stranded, with {what}: {outcomes:?}"
            );
        }
        tables.first().map(|table| &self.tables[table][..])
    }
}

/// Runs a job of one machine with the faults that `choose` gives, starting at every point.
fn at_every_point(
    seeds: std::ops::Range<u64>,
    sizes: std::ops::Range<usize>,
    choose: impl Fn(&mut Rng, usize) -> Vec<Fault>,
    expected: impl Fn(&World, Rank, &Process) -> bool,
) {
    for seed in seeds {
        let mut rng = Rng::with_seed(seed);
        let machines = vec![0; rng.usize(sizes.clone())];
        for first in 0..World::new(seed, &machines, &[]).run().actions {
            let (mut plans, mut point) = (Vec::new(), first);
            for fault in choose(&mut rng, machines.len()) {
                let is_other = !plans.is_empty() && rng.bool();
                plans.push((point, is_other.then(|| rng.u32(..machines.len() as Rank)), fault));
                point += rng.usize(..10 * machines.len());
            }
            let world = World::new(seed, &machines, &plans).run();
            let what = format!("seed {seed} and {plans:?}");
            world.check(|rank, process| expected(&world, rank, process), &what);
        }
    }
}

fn stop(rng: &mut Rng) -> Fault {
    let silence = SILENCE * TICK;
    Fault::Stop(
        rng.choice([silence / 8, silence, 2 * silence, 8 * silence]).unwrap() + rng.u64(..TICK),
    )
}

#[test]
fn the_survivors_of_any_deaths_get_one_table() {
    let kills = |rng: &mut Rng, size| vec![Fault::Kill; rng.usize(1..size)];
    at_every_point(0..40, 2..8, kills, |_, _, _| true);
}

#[test]
fn the_ranks_that_keep_running_get_one_table_whoever_stops_or_dies() {
    let faults = |rng: &mut Rng, _| {
        Vec::from_iter((0..2).map(|_| if rng.u8(..3) == 0 { Fault::Kill } else { stop(rng) }))
    };
    at_every_point(100..125, 5..8, faults, |_, _, process| process.was_left_alone);
}

#[test]
fn the_majority_side_of_a_partition_decides_and_no_side_decides_otherwise() {
    let cut = |rng: &mut Rng, size: usize| vec![Fault::Cut(rng.u32(1..(1 << size) - 1))];
    at_every_point(200..215, 3..7, cut, |world, rank, _| {
        let ranks = 0..world.processes.len() as Rank;
        let (here, there): (Vec<_>, Vec<_>) =
            ranks.partition(|other| (world.cut >> rank ^ world.cut >> other) & 1 == 0);
        here.len() > there.len() || (here.len() == there.len() && here.contains(&0))
    });
}

/// Rank 0 goes on with the help of ranks that then die, and is stopped when the others wake.
#[test]
fn ranks_that_were_left_out_do_not_count_the_deaths_of_those_that_voted() {
    let silence = SILENCE * TICK;
    for size in [3, 5, 7, 12] {
        let (machines, majority) = (vec![0; size as usize], size / 2 + 1);
        let left_out = (majority..size).map(|rank| (0, Some(rank), Fault::Stop(4 * silence)));
        let first = Vec::from_iter(left_out);
        for point in 0..World::new(size.into(), &machines, &first).run().actions {
            let kills = (1..majority).map(|rank| (point, Some(rank), Fault::Kill));
            let stop = (point, Some(0), Fault::Stop(10 * silence));
            let plans = Vec::from_iter(first.iter().copied().chain(kills).chain([stop]));
            let world = World::new(size.into(), &machines, &plans).run();
            world.check(|_, _| false, &format!("{plans:?}"));
        }
    }
}

#[test]
fn no_mix_of_deaths_stops_and_cuts_splits_the_job() {
    let faults = |rng: &mut Rng, size: usize| {
        let fault = |_| match rng.u8(..5) {
            0 => Fault::Cut(rng.u32(..1 << size)),
            1 | 2 => Fault::Kill,
            _ => stop(rng),
        };
        Vec::from_iter((0..size).map(fault))
    };
    at_every_point(300..312, 3..8, faults, |_, _, _| false);
}

#[test]
fn deaths_do_not_count_against_a_majority_that_goes_on_without_a_stopped_rank() {
    let stop = (0, Some(4), Fault::Stop(8 * SILENCE * TICK));
    for point in 0..World::new(0, &[0; 5], &[stop]).run().actions {
        let plans = [stop, (point, Some(0), Fault::Kill), (point, Some(1), Fault::Kill)];
        let world = World::new(0, &[0; 5], &plans).run();
        world.check(|rank, _| rank != 4, &format!("{plans:?}"));
    }
}

#[test]
fn a_survivor_on_a_dead_ranks_machine_is_its_witness() {
    // Ranks 6 and 11 are neighbours of neither survivor.
    let plans = Vec::from_iter((2..16).map(|rank| (0, Some(rank), Fault::Kill)));
    let machines = |first| Vec::from_iter((0..16).map(|rank| u32::from(rank >= first)));
    for seed in 0..20 {
        let world = World::new(seed, &machines(1), &plans).run();
        assert_eq!(world.check(|_, _| true, "a witness"), Some(&[0, 1][..]));
        let world = World::new(seed, &machines(2), &plans).run();
        assert_eq!(world.check(|_, _| false, "no witness"), None);
    }
}
