//! The decisions that the simulator does not reach, since it always leaves a link one two-way lane.

use std::vec::Vec;

use super::*;
use crate::link::Geometry;

const FAILED: Cause = Cause::Failed("timed out");

struct End {
    failover: Failover,
    sender: Sender,
}

impl End {
    fn new(roles: &[Role], decides_stalls: bool) -> Self {
        let lanes = roles.iter().filter(|role| role.sends).count();
        let sender = Sender::new(Geometry::new(4096, 4).unwrap(), lanes, 0);
        Self { failover: Failover::new(roles, decides_stalls), sender }
    }

    fn qps(lanes: usize, decides_stalls: bool) -> Self {
        Self::new(
            &Vec::from_iter((0..lanes).map(|it| Role::two_way(it, Reopen::Ping))),
            decides_stalls,
        )
    }

    /// The even connections send, and the odd ones receive.
    fn pinned(lanes: usize) -> Self {
        let role = |index: usize| match index % 2 {
            0 => Role { receives: false, ..Role::two_way(index / 2, Reopen::Connect) },
            _ => Role { sends: false, ..Role::two_way(index / 2, Reopen::Listen) },
        };
        Self::new(&Vec::from_iter((0..2 * lanes).map(role)), true)
    }

    fn poll(&mut self, now: Nanos) -> Vec<Action> {
        let mut actions = Vec::new();
        while !matches!(actions.last(), Some(Action::Fail { .. }))
            && let Some(action) = self.failover.poll(&mut self.sender, now)
        {
            actions.push(action);
        }
        actions
    }

    fn fault(&mut self, connection: usize, cause: Cause, now: Nanos) -> Vec<Action> {
        self.failover.on_fault(connection, cause);
        self.poll(now)
    }

    fn peer_closes(&mut self, connection: u8, generation: u64, now: Nanos) -> Vec<Action> {
        self.failover.on_status(Status { connection, generation, ..Status::default() }).unwrap();
        self.poll(now)
    }

    /// Checks with the `silent` connections silent, and the others last heard from at `answered_at`.
    fn check(&mut self, silent: &[usize], answered_at: Nanos, now: Nanos) -> Vec<Action> {
        self.failover.check(now, |connection| match silent.contains(&connection) {
            true => Sample { is_silent: true, ..Sample::default() },
            false => Sample { answered_at: Some(answered_at), ..Sample::default() },
        });
        self.poll(now)
    }
}

fn close(connection: usize, cause: Cause) -> Action {
    Action::Close { connection, cause }
}

#[test]
fn a_stall_needs_silence_and_a_later_answer_on_another_lane() {
    let (mut end, probe, late) =
        (End::qps(2, true), Action::Probe { connection: 1 }, 9 * STALL_TIMEOUT);
    assert_eq!(end.check(&[0], 0, 0), [probe]);
    assert_eq!(end.check(&[0, 1], late, late), [], "an outage is no stall");
    assert_eq!(end.check(&[0], STALL_TIMEOUT - 1, late), [probe]);
    assert_eq!(end.check(&[0], STALL_TIMEOUT, late), [close(0, Cause::Stalled), probe]);
}

#[test]
fn a_reported_stall_is_acted_on_unless_the_lane_is_the_last() {
    let (mut leader, mut follower) = (End::qps(2, true), End::qps(2, false));
    follower.check(&[0], 0, 0);
    assert_eq!(
        follower.check(&[0], STALL_TIMEOUT, STALL_TIMEOUT),
        [Action::Probe { connection: 1 }]
    );
    let report = follower.failover.take_statuses(1).next().unwrap();
    for status in [report, Status { connection: 1, ..report }] {
        leader.failover.on_status(status).unwrap();
    }
    assert_eq!(leader.poll(0), [close(0, Cause::Stalled)]);
}

#[test]
fn every_lane_may_stall_if_a_connection_of_the_other_direction_answers() {
    let mut end = End::pinned(2);
    assert_eq!(end.check(&[0, 2], 0, 0), [1, 3].map(|connection| Action::Probe { connection }));
    let actions = end.check(&[0, 2], STALL_TIMEOUT, STALL_TIMEOUT);
    assert_eq!(actions[..2], [0, 2].map(|connection| close(connection, Cause::Stalled)));
    assert_eq!(end.poll(100 * CUT_OFF_GRACE), []);
}

#[test]
fn a_direction_that_is_hung_up_fails_the_link_unless_the_peer_explains_in_time() {
    for explains in [false, true] {
        let mut end = End::pinned(2);
        for connection in [0, 2] {
            assert_eq!(end.fault(connection, Cause::Reset, 0), [close(connection, Cause::Reset)]);
        }
        end.failover.on_frame(5);
        assert_eq!(end.poll(CUT_OFF_GRACE + 4), []);
        if explains {
            end.peer_closes(2, 1, CUT_OFF_GRACE + 4);
        }
        let failure = (!explains).then_some(Action::Fail { connection: 2, cause: Cause::Reset });
        assert_eq!(end.poll(CUT_OFF_GRACE + 5), failure.as_slice());
    }
}

#[test]
fn a_resting_qp_takes_over_from_the_last_lane_unless_it_is_unconnected() {
    for is_unconnected in [false, true] {
        let mut end = End::qps(2, true);
        end.peer_closes(0, 1, 0);
        if is_unconnected {
            end.failover.postpone(0, 0);
        }
        let failure = is_unconnected.then_some(Action::Fail { connection: 1, cause: FAILED });
        assert_eq!(end.fault(1, FAILED, 1)[1..], *failure.as_slice());
        let carried = Vec::from_iter(end.failover.take_statuses(0).map(|it| it.connection));
        assert_eq!(carried, if is_unconnected { &[][..] } else { &[0, 1] });
    }
}

#[test]
fn a_qp_that_cannot_connect_is_tried_again() {
    let mut end = End::qps(2, true);
    end.peer_closes(0, 1, 0);
    end.failover.postpone(0, 0);
    assert_eq!((end.poll(PING_DELAY - 1), end.failover.deadline()), (Vec::new(), Some(PING_DELAY)));
    assert_eq!(end.poll(PING_DELAY), [close(0, Cause::Stalled)]);
    let down = Action::Down { connection: 0, generation: 2, cause: None };
    assert_eq!(end.peer_closes(0, 2, PING_DELAY), [down]);
}

#[test]
fn attempts_to_reopen_time_out_and_back_off() {
    let (mut end, mut now, mut pauses) = (End::pinned(2), 1, Vec::new());
    for generation in 1..=10 {
        let (since, reopen) = (now, Action::Reopen { connection: 1, generation, port: 0 });
        if !end.peer_closes(1, generation, now).contains(&reopen) {
            while !end.poll(now).contains(&reopen) {
                now = end.failover.deadline().unwrap();
            }
        }
        pauses.push((now - since) / STALL_CHECK_PERIOD);
        now += REOPEN_TIMEOUT;
        assert!(end.check(&[], now, now).contains(&close(1, Cause::Stalled)));
    }
    assert_eq!(pauses, [0, 1, 2, 4, 8, 16, 32, 64, 80, 80]);
}

#[test]
fn a_peer_has_left_if_it_does_not_answer_the_end_of_a_connection() {
    for (cause, answers, has_left) in
        [(Cause::Ended, false, true), (Cause::Ended, true, false), (Cause::Reset, false, false)]
    {
        let mut end = End::pinned(2);
        end.fault(1, cause, 7);
        if answers {
            end.peer_closes(1, 1, 8);
        }
        assert!(!end.failover.has_peer_left(6 + CUT_OFF_GRACE));
        assert_eq!(end.failover.has_peer_left(7 + CUT_OFF_GRACE), has_left, "{cause:?}");
    }
}
