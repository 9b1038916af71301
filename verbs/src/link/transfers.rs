//! One-sided reads and writes of the peer's memory.
//!
//! A write's completion says that the peer's NIC has the bytes, not that its memory has. The peer
//! learns of them from a later frame. On the same QP that is enough, since a receive's completion
//! makes all earlier transfers visible, with relaxed ordering too (`ibv_reg_mr(3)`). Nothing orders
//! two QPs, even on one NIC. So on a link with several, a write is followed on its QP by a read of
//! one byte, and is over when that is. A NIC executes a QP's read after its earlier writes, and on
//! PCI Express a read never passes a posted write, relaxed or not.
//!
//! A put needs none of this: its write and the frame that announces it always share a QP.

use std::collections::VecDeque;

use outrigger_core::lanes::failover::Failover;
use outrigger_core::link::Access;

use super::format::Location;
use super::lane::{Lane, Purpose, Work};
use crate::limits::MOST_TRANSFERS;
use crate::objects::Opcode;

#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub(super) access: Access,
    pub(super) local: Location,
    pub(super) remote: Location,
    pub(super) len: usize,
}

/// The transfers from the oldest that is unfinished to the latest. They are numbered from 0.
#[derive(Debug)]
pub(super) struct Transfers {
    /// Each that is unfinished, with its lane.
    open: VecDeque<Option<(Transfer, usize)>>,
    first: u64,
}

impl Transfers {
    pub(super) fn new() -> Self {
        Self { open: VecDeque::with_capacity(MOST_TRANSFERS), first: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn is_over(&self, number: u64) -> bool {
        number < self.first || matches!(self.open.get((number - self.first) as usize), Some(None))
    }

    pub(super) fn finish(&mut self, number: u64) {
        if let Some(transfer) = self.open.get_mut(number.wrapping_sub(self.first) as usize) {
            *transfer = None;
        }
        while self.open.pop_front_if(|transfer| transfer.is_none()).is_some() {
            self.first += 1;
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.open.len() == MOST_TRANSFERS
    }

    /// Starts a transfer, and returns its number.
    pub(super) fn start(
        &mut self,
        transfer: Transfer,
        lanes: &mut [Lane],
        failover: &Failover,
    ) -> u64 {
        let index = self.open.len();
        self.open.push_back(Some((transfer, 0)));
        self.dispatch(index, lanes, failover);
        self.first + index as u64
    }

    /// Starts again the transfers that were on a lane that both ends have `closed`.
    pub(super) fn repeat(&mut self, closed: usize, lanes: &mut [Lane], failover: &Failover) {
        for index in 0..self.open.len() {
            if self.open[index].is_some_and(|(_, lane)| lane == closed) {
                self.dispatch(index, lanes, failover);
            }
        }
    }

    /// Queues a transfer on the lane in use with the least to do. Equals take turns.
    fn dispatch(&mut self, index: usize, lanes: &mut [Lane], failover: &Failover) {
        let (number, count) = (self.first + index as u64, lanes.len());
        let in_turn = (0..count).map(|step| (number as usize).wrapping_add(step) % count);
        let in_use = in_turn.filter(|&lane| failover.is_up(lane));
        let Some(chosen) = in_use.min_by_key(|&lane| lanes[lane].load()) else { return };
        let Some((transfer, on_lane)) = &mut self.open[index] else { return };
        *on_lane = chosen;

        let lane = &mut lanes[chosen];
        let (local, remote) =
            (transfer.local.piece(lane.rail, transfer.len), transfer.remote.remote(lane.rail));
        let mut last = Work::new(Opcode::Read(remote), local);
        if transfer.access == Access::Read {
            lane.counters.received_bytes += transfer.len as u64;
        } else {
            lane.counters.sent_bytes += transfer.len as u64;
            last.opcode = Opcode::Write(remote);
            if count > 1 && transfer.len > 0 {
                lane.push(last);
                last = Work::new(Opcode::Read(remote), lane.sink(1));
            }
        }
        lane.push(Work { purpose: Purpose::Transfer(number), awaited: true, ..last });
    }
}
