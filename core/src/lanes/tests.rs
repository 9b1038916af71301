//! A sender and a receiver joined by modelled lanes, on virtual time.

use std::collections::VecDeque;
use std::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::link::{Geometry, LinkError, Outgoing, Route};
use crate::memory::View;
use crate::timing::Nanos;
use crate::wire::Header;

const SEGMENT: u64 = 128 << 10;
const MILLISECOND: Nanos = 1_000_000;

fn geometry(slice_segments: u32) -> Geometry {
    Geometry::new(SEGMENT as u32, slice_segments).unwrap()
}

fn assign(sender: &mut Sender, message: u64, continues: bool, now: Nanos) -> Option<Assignment> {
    let payload = View::private(core::ptr::dangling(), message.min(SEGMENT) as usize);
    let header = &Header::default();
    let frame = Outgoing { header, payload, route: Route::Slot, message_bytes: message, continues };
    sender.assign(&frame, now)
}

fn deliver(receiver: &mut Receiver<u64>, number: u64) {
    receiver.claim(number).unwrap();
    receiver.arrive(number, number);
}

#[test]
fn small_messages_take_turns_whole_and_large_ones_are_spread() {
    let mut sender = Sender::new(geometry(16), 3, SEGMENT);
    let mut lanes_of = |message: u64| -> Vec<usize> {
        let frames = 0..message.div_ceil(SEGMENT);
        frames.map(|frame| assign(&mut sender, message, frame > 0, 0).unwrap().lane).collect()
    };
    assert_eq!(lanes_of(3 * SEGMENT), [0, 1, 2]);
    assert_eq!(lanes_of(3 * SEGMENT - 1), [0, 0, 0]);
    assert_eq!([8, 0, 2 * SEGMENT].map(&mut lanes_of).concat(), [1, 2, 2]);
}

#[test]
fn frames_without_credit_and_repeats_are_refused() {
    let mut receiver = Receiver::new(geometry(2));
    deliver(&mut receiver, 0);
    receiver.release();
    receiver.claim(4).unwrap();
    for number in [0, 4, 5, 129, u64::MAX] {
        assert!(matches!(receiver.claim(number), Err(LinkError::Protocol(_))), "{number}");
    }
    assert_eq!([0, 1, 3, u32::MAX].map(|bits| receiver.widen(bits)), [4, 1, 3, 3]);
}

#[test]
fn an_ack_for_an_unsent_frame_is_refused() {
    for (released, arrived) in [(2, 0), (u64::MAX, 0), (0, 0b10), (1, 1), (0, 1u128 << 127)] {
        let mut sender = Sender::new(geometry(64), 2, 0);
        assign(&mut sender, SEGMENT, false, 0);
        let ack = Ack { released: Le64::new(released), arrived: arrived.to_le_bytes() };
        assert!(sender.acknowledge(&ack, 0).is_err(), "{released} {arrived}");
    }
}

#[test]
fn frames_wait_while_no_lane_is_open_and_go_by_the_first_that_returns() {
    let mut sender = Sender::new(geometry(4), 2, 0);
    let lanes = [(); 4].map(|()| assign(&mut sender, SEGMENT, false, 0).unwrap().lane);
    assert_eq!(lanes, [0, 1, 0, 1]);
    sender.mark_arrived(1, 0);
    for lane in 0..2 {
        sender.striper.close(lane);
        sender.mark_lost(lane);
    }
    assert_eq!((sender.reassign(0), assign(&mut sender, SEGMENT, false, 0)), (None, None));
    sender.striper.open(1, 0);
    let moved = [(); 4].map(|()| sender.reassign(0).map(|moved| (moved.number, moved.lane)));
    assert_eq!(moved, [Some((0, 1)), Some((2, 1)), Some((3, 1)), None]);
}

#[test]
fn an_exchange_of_single_frames_needs_no_message_for_credits() {
    let mut receiver = Receiver::new(geometry(1));
    for number in (0..40).step_by(2) {
        for number in [number, number + 1] {
            deliver(&mut receiver, number);
            receiver.release();
            assert!(!receiver.owes_credit());
        }
        receiver.ack();
    }
}

/// A shaped path in one direction, which lets a burst through at once after a rest.
#[derive(Default)]
struct Path {
    /// Each record has an acknowledgement, and perhaps a frame behind it.
    queue: VecDeque<(Option<Ack>, Option<u64>)>,
    tokens: u64,
}

/// One end of a link that streams both ways, so that acknowledgements queue behind frames.
struct Streamer {
    sender: Sender,
    receiver: Receiver<u64>,
    paths: [Path; 4],
}

impl Streamer {
    /// Sends what it can, and moves its paths on by `bytes` each. Returns the frames taken.
    fn tick(&mut self, peer: &mut Self, bytes: [u64; 4], now: Nanos) -> u64 {
        while let Some(frame) = assign(&mut self.sender, u64::MAX, true, now) {
            let record = (Some(self.receiver.ack()), Some(frame.number));
            self.paths[frame.lane].queue.push_back(record);
        }
        let (mut arrived, mut taken) = (false, 0);
        for (path, bytes) in self.paths.iter_mut().zip(bytes) {
            path.tokens = (path.tokens + bytes).min(2 * SEGMENT);
            while let Some((ack, frame)) = path.queue.front_mut() {
                if let Some(ack) = ack.take() {
                    peer.sender.acknowledge(&ack, now).unwrap();
                }
                if let Some(number) = *frame {
                    let Some(left) = path.tokens.checked_sub(SEGMENT) else { break };
                    (path.tokens, arrived) = (left, true);
                    deliver(&mut peer.receiver, number);
                }
                path.queue.pop_front();
            }
        }
        while peer.receiver.release().is_some() {
            taken += 1;
        }
        if arrived {
            let lane = peer.sender.quickest_lane().unwrap();
            peer.paths[lane].queue.push_back((Some(peer.receiver.ack()), None));
        }
        taken
    }
}

#[test]
fn lanes_are_used_in_proportion_to_their_speed_as_it_changes() {
    const TICKS: u64 = 40_000;
    let [mut a, mut b] = [(); 2].map(|()| Streamer {
        sender: Sender::new(geometry(8), 4, 0),
        receiver: Receiver::new(geometry(8)),
        paths: Default::default(),
    });
    // Bytes in a tick of a fifth of a millisecond: 250 Mbit/s, and fractions of it.
    let (fast, half, slow, crawling) = (6250, 3125, 1250, 125);
    let phases = [
        ([fast; 4], 0.98),
        ([slow, fast, fast, fast], 0.98),
        ([fast, half, half, fast], 0.98),
        // Each new try of a lane this slow holds the others up.
        ([fast, fast, fast, crawling], 0.8),
        // Without that lane, 0.75 would be the most.
        ([fast; 4], 0.85),
    ];
    for (phase, (speeds, least)) in (0..).zip(phases) {
        let mut taken = 0;
        for tick in 0..TICKS {
            let now = (phase * TICKS + tick) * MILLISECOND / 5;
            let frames = a.tick(&mut b, speeds, now) + b.tick(&mut a, speeds, now);
            // The first half of a phase is for settling.
            taken += if tick < TICKS / 2 { 0 } else { frames };
        }
        let used = (taken * SEGMENT) as f64 / (TICKS * speeds.iter().sum::<u64>()) as f64;
        assert!(used > least, "{speeds:?}: {used}");
    }
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Send {
        large: bool,
    },
    /// Half of a frame comes through a lane.
    Move(usize),
    Release,
    /// Some acknowledgement that was ever made arrives, or arrives again.
    Ack(usize),
    /// A lane dies with all that it holds, and fails over.
    Kill(usize),
    Revive(usize),
}

const LANES: usize = 3;

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        6 => any::<bool>().prop_map(|large| Event::Send { large }),
        12 => (0..LANES).prop_map(Event::Move),
        5 => Just(Event::Release),
        3 => (0..4usize).prop_map(Event::Ack),
        1 => (0..LANES).prop_map(Event::Kill),
        1 => (0..LANES).prop_map(Event::Revive),
    ];
    prop::collection::vec(event, 0..600)
}

struct World {
    sender: Sender,
    receiver: Receiver<u64>,
    /// The frames on each open lane, and whether the first has begun to arrive.
    lanes: [Option<(VecDeque<u64>, bool)>; LANES],
    acks: Vec<Ack>,
    arrivals: Vec<u32>,
    taken: u64,
}

impl World {
    fn launch(&mut self, frame: Assignment) {
        self.lanes[frame.lane].as_mut().expect("the lane is open").0.push_back(frame.number);
    }

    fn play(&mut self, event: Event, now: Nanos) {
        match event {
            Event::Send { large } => {
                let message = if large { u64::MAX } else { 8 };
                if let Some(frame) = assign(&mut self.sender, message, false, now) {
                    self.launch(frame);
                    self.arrivals.push(0);
                }
            }
            Event::Move(lane) => match &mut self.lanes[lane] {
                Some((queue, begun)) if !queue.is_empty() => {
                    if std::mem::replace(begun, !*begun) {
                        let number = queue.pop_front().unwrap();
                        self.receiver.arrive(number, number);
                        self.arrivals[number as usize] += 1;
                    } else {
                        self.receiver.claim(queue[0]).unwrap();
                    }
                }
                _ => {}
            },
            Event::Release => {
                if let Some(number) = self.receiver.release() {
                    assert_eq!(number, self.taken);
                    self.taken += 1;
                }
            }
            Event::Ack(age) => {
                if let Some(ack) = self.acks.iter().rev().nth(age) {
                    self.sender.acknowledge(ack, now).unwrap();
                }
            }
            Event::Kill(lane) if self.lanes.iter().flatten().count() > 1 => self.kill(lane, now),
            Event::Revive(lane) if self.lanes[lane].is_none() => {
                self.lanes[lane] = Some(Default::default());
                self.sender.striper.open(lane, now);
            }
            Event::Kill(_) | Event::Revive(_) => {}
        }
        if self.receiver.owes_credit() {
            self.acks.push(self.receiver.ack());
        }
    }

    fn kill(&mut self, lane: usize, now: Nanos) {
        let Some((queue, begun)) = self.lanes[lane].take() else { return };
        self.sender.striper.close(lane);
        if begun {
            self.receiver.abandon(queue[0]);
        }
        self.sender.acknowledge(&self.receiver.ack(), now).unwrap();
        self.sender.mark_lost(lane);
        while let Some(frame) = self.sender.reassign(now) {
            self.launch(frame);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_frame_arrives_once_and_no_credit_is_lost(
        slice_segments in prop::sample::select(&[1, 4, 64][..]),
        events in events(),
    ) {
        let geometry = geometry(slice_segments);
        let mut world = World {
            sender: Sender::new(geometry, LANES, SEGMENT),
            receiver: Receiver::new(geometry),
            lanes: core::array::from_fn(|_| Some(Default::default())),
            acks: Vec::new(),
            arrivals: Vec::new(),
            taken: 0,
        };
        for (tick, event) in (0..).zip(events) {
            world.play(event, tick * MILLISECOND);
            for (number, &arrivals) in (0..).zip(&world.arrivals).skip(world.taken as usize) {
                prop_assert!(arrivals == 1 || !world.sender.has_arrived(number));
            }
        }

        // A receiver that only polls from now on must still be sent a frame for each credit.
        for tick in 0..4 * geometry.window() as u64 {
            let moves = (0..LANES).map(Event::Move);
            for event in moves.chain([Event::Ack(0), Event::Send { large: true }]) {
                world.play(event, (1000 + tick) * MILLISECOND);
            }
        }
        prop_assert_eq!(world.arrivals.len() as u64, world.taken + geometry.window() as u64);
        prop_assert!(world.arrivals.iter().all(|&arrivals| arrivals == 1));
    }
}
