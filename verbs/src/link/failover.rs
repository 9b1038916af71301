//! Carries out on QPs what [failover](outrigger_core::lanes::failover) decides.
//!
//! Intel's driver never lets a stopped QP connect again, so a lane that closes gets a new one. The
//! status that tells the peer of the closing names that QP, and once both ends have a status they
//! connect. A lane that cannot be connected is closed again later, which is the next attempt.
//!
//! ```text
//! stops and drains the QP, makes a new one
//!   ├── status: generation, new QP ─────▶│  on another lane. The peer does the same
//!   │◀───── status: generation, new QP ──┤  both move the lane's frames, and connect
//!   ├── write of nothing ───────────────▶│  on the new QP, which is used once that completes
//! ```

use std::time::{Duration, Instant};
use std::{io, thread};

use outrigger_core::lanes::failover::{Action, Cause};
use outrigger_core::lanes::members;
use outrigger_core::link::LinkError;
use outrigger_core::timing::{Nanos, QP_DRAIN_TIMEOUT, QP_POLL_PERIOD};

use super::format::Control;
use super::lane::Work;
use super::{VerbsLink, system};
use crate::objects::Fault;

impl VerbsLink {
    pub(super) fn run_failover(&mut self, now: Nanos) {
        while self.failure.is_none()
            && let Some(action) = self.failover.poll(&mut self.sender, now)
        {
            match action {
                Action::Close { connection, .. } => {
                    if let Err(error) = self.close(connection) {
                        self.fail(system("cannot stop a QP", &error));
                    }
                }
                Action::Down { connection, generation, cause } => {
                    self.move_traffic(connection, cause);
                    if !self.reconnect(connection, generation) {
                        self.failover.postpone(connection, now);
                    }
                }
                Action::Resend(assignment) => self.dispatch(assignment),
                Action::Reopen { connection, .. } => {
                    self.lanes[connection].ping();
                    self.pinged |= 1 << connection;
                }
                Action::Check { previous } => self.check_lanes(previous, now),
                Action::Probe { connection } if self.lanes[connection].load() > 0 => {}
                Action::Probe { connection } => self.lanes[connection].probe(self.receiver.ack()),
                Action::Fail { connection, cause } => {
                    _ = self.fail(self.loss(connection, cause.as_str()))
                }
            }
        }
        for index in 0..self.lanes.len() {
            for status in self.failover.take_statuses(index) {
                let qp = self.lanes[usize::from(status.connection)].new_qp();
                let message = Work::control(Control::Status(status, qp), self.receiver.ack());
                self.lanes[index].push(message);
            }
        }
        // A worker may go to sleep after a poll that brought nothing, with no flush in between.
        self.flush();
    }

    /// Leaves the lanes whose device has failed, and those whose port is down if another's is up. A
    /// QP outlasts a short outage, so the last ones are kept.
    #[cold]
    pub(super) fn take_device_fault(&mut self) -> Result<(), LinkError> {
        let mut down = 0;
        for index in 0..self.lanes.len() {
            if self.lanes[index].qp.device().has_failed() {
                self.take_fault(index, Fault::DEVICE)?;
            } else if self.failover.is_up(index) && !self.lanes[index].is_port_up() {
                down |= 1 << index;
            }
        }
        if self.failover.working() & !down != 0 {
            members(down).for_each(|index| self.failover.on_stall(index));
        }
        Ok(())
    }

    fn close(&mut self, index: usize) -> io::Result<()> {
        self.pinged &= !(1 << index);
        if !self.lanes[index].qp.is_new() {
            self.member.feed(index, None);
            self.drain(index)?;
            self.member.replace_qp(index, &mut self.lanes[index].qp)?;
            self.reap();
        }
        self.lanes[index].clear();
        self.lanes[index].look_at_port();
        Ok(())
    }

    /// Stops a QP, and takes in its last completions. They may come after it has stopped, and be for
    /// frames that the NIC has acknowledged, and destroying the QP would discard them.
    fn drain(&mut self, index: usize) -> io::Result<()> {
        let deadline = Instant::now() + Duration::from_nanos(QP_DRAIN_TIMEOUT);
        let stopped = self.lanes[index].qp.stop();
        loop {
            let qp = &self.lanes[index].qp;
            let is_drained = qp.device().turns_out_failed()
                || qp.has_reached_last_receive()
                || self.member.posted_receives(index) == Some(0);
            self.reap();
            if is_drained || Instant::now() >= deadline {
                return if is_drained { Ok(()) } else { stopped };
            }
            thread::sleep(Duration::from_nanos(QP_POLL_PERIOD));
        }
    }

    /// Both ends have closed the lane. There is a `cause` if it had been in use.
    fn move_traffic(&mut self, index: usize, cause: Option<Cause>) {
        let lane = &self.lanes[index];
        if self.sender.has_vouched_wrongly(index, &lane.closed_by_peer.ack) {
            self.fail(lane.error("the peer's NIC lost data that it had acknowledged"));
        } else if let Some(cause) = cause.map(Cause::as_str) {
            tracing::warn!("{lane} is out of use, and the others carry its data: {cause}");
        }
        self.transfers.repeat(index, &mut self.lanes, &self.failover);
    }

    /// Returns whether the lane's new QP is connected to the peer's.
    fn reconnect(&mut self, index: usize, generation: u64) -> bool {
        let (lane, began) = (&mut self.lanes[index], Instant::now());
        lane.follow_peer();
        if lane.obstacle().is_some() || !self.member.may_connect(index, began) {
            return false;
        }
        let connected = lane.connect(generation);
        match &connected {
            Ok(()) => self.member.feed(index, lane.qp.receive_queue.clone()),
            Err(error) => {
                tracing::info!("{lane} cannot connect yet: {error}");
                self.member.note_failed_connect(index, began);
            }
        }
        connected.is_ok()
    }

    fn check_lanes(&mut self, previous: Nanos, now: Nanos) {
        self.pinged &= !self.failover.working();
        for index in members(self.pinged).filter(|&index| self.lanes[index].load() == 0) {
            tracing::info!("{} works again", self.lanes[index]);
            self.failover.on_open(index, &mut self.sender, now);
        }
        self.failover.check(now, |index| self.lanes[index].sample(previous));
    }
}
