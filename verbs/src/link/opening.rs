//! Connects a new link's lanes, and tests them.
//!
//! A link opens if some rail has all its lanes. The lanes that fail begin out of use, and
//! [failover](super::failover) takes them up when they work.

use std::io;

use outrigger_core::lanes::failover::Cause;
use outrigger_core::lanes::members;

use super::{Counters, LinkAddress, VerbsLink};
use crate::{Error, Result};

/// On RoCE the kernel finds the next hop's MAC address as a QP connects. It gives up after a second,
/// which a switch that a whole job asks at once may need.
const CONNECT_ATTEMPTS: usize = 3;

impl VerbsLink {
    /// Returns the lanes that are connected, as a bit for each.
    pub fn connect(&mut self, ours: &LinkAddress, peer: &LinkAddress) -> Result<u64> {
        if peer.qps.len() != self.lanes.len() {
            let (ours, theirs) = (self.lanes.len(), peer.qps.len());
            return Err(Error::Path(format!("the peer made {theirs} QPs, and this end {ours}")));
        }
        for (lane, &theirs) in self.lanes.iter_mut().zip(&peer.qps) {
            lane.meet(theirs, ours.first_packet ^ peer.first_packet);
        }
        for index in 0..self.lanes.len() {
            if let Some(cause) = self.lanes[index].obstacle() {
                self.do_without_rail(index, cause, cause)?;
            } else if self.failover.working() & 1 << index != 0
                && let Err(error) = self.connect_patiently(index)
            {
                self.do_without_rail(index, "its QP could not connect", error)?;
            }
        }
        self.failure = None;
        Ok(self.failover.working())
    }

    /// Sends a full-sized packet on each lane that the peer has `connected` too. The peer must not be
    /// sent a frame until [`VerbsLink::has_passed_test`].
    pub fn send_test_packets(&mut self, connected: u64) -> Result<()> {
        for index in members(self.failover.working() & !connected) {
            let cause = "the peer's QP could not connect";
            self.do_without_rail(index, cause, cause)?;
        }
        members(self.failover.working()).for_each(|index| self.lanes[index].send_test_packet());
        self.post();
        Ok(())
    }

    /// Whether every lane has answered, or has been given up because it `is_late`. The caller has to
    /// pause between calls, since only the driver may sleep on the descriptor.
    pub fn has_passed_test(&mut self, is_late: bool) -> Result<bool> {
        self.reap();
        let working = members(self.failover.working());
        let silent = Vec::from_iter(working.filter(|&index| self.lanes[index].load() > 0));
        for &index in silent.iter().filter(|_| is_late) {
            self.failover.on_fault(index, Cause::Failed("its test packet was not answered"));
        }
        if self.failure.is_some() || !self.has_whole_rail() {
            let lane = self.lanes.iter().find(|lane| lane.load() > 0).unwrap_or(&self.lanes[0]);
            return Err(Error::Path(format!(
                "no answer to a test packet on {lane}; check the route, the MTU and firewalls"
            )));
        }
        let has_passed = is_late || silent.is_empty();
        if has_passed {
            self.counters = Counters::default();
            if self.failover.deadline() == Some(0) {
                self.run_failover(self.now());
            }
        }
        Ok(has_passed)
    }

    fn connect_patiently(&mut self, index: usize) -> io::Result<()> {
        let lane = &mut self.lanes[index];
        (1..CONNECT_ATTEMPTS).fold(lane.connect(0), |outcome, _| match outcome {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => lane.connect(0),
            outcome => outcome,
        })?;
        self.member.feed(index, lane.qp.receive_queue.clone());
        Ok(())
    }

    /// Gives up the rail of a lane. If that leaves none, the error has the `detail`.
    fn do_without_rail(
        &mut self,
        index: usize,
        cause: &'static str,
        detail: impl std::fmt::Display,
    ) -> Result<()> {
        let lane = &self.lanes[index];
        for (other, _) in self.lanes.iter().enumerate().filter(|(_, it)| it.rail == lane.rail) {
            self.failover.on_fault(other, Cause::Failed(cause));
        }
        let message = format!("cannot connect {lane}: {detail}");
        tracing::info!("{message}");
        if self.has_whole_rail() { Ok(()) } else { Err(Error::Path(message)) }
    }

    fn has_whole_rail(&self) -> bool {
        let faulty = members(!self.failover.working()).map_while(|index| self.lanes.get(index));
        let broken = faulty.fold(0u32, |rails, lane| rails | 1 << lane.rail);
        (broken.count_ones() as usize) < self.regions.domains.len()
    }
}
