//! A link to one peer over a set of reliable connected QPs.
//!
//! A frame is one send into one of the peer's receive buffers, with its number as the immediate
//! value. A payload that belongs in an exposed window is written there first, on the same QP. Credits
//! ride on frames, and otherwise travel in control messages, which have no immediate value.
//!
//! ```text
//! sender                                            receiver
//!   ├── send with immediate: envelope, payload ──────▶│  a frame
//!   ├── RDMA write: payload ─────────────────────────▶│  a put, which the next line announces
//!   ├── send with immediate: envelope ───────────────▶│
//!   │◀────── send: credit, lane status or goodbye ────┤  a control message
//! ```
//!
//! The peer learns of everything from completions, so memory can use relaxed ordering, and one-sided
//! transfers, which cause none, do not wake it. What links share is in their [`Context`].

mod completions;
mod context;
mod domain;
mod failover;
mod format;
mod frames;
mod goodbye;
mod lane;
mod opening;
mod outbox;
mod probe_qps;
mod regions;
mod setup;
mod transfers;
mod windows;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use outrigger_core::lanes::failover::Failover;
use outrigger_core::lanes::{Receiver, Sender, members};
use outrigger_core::link::{Geometry, LinkError};
use outrigger_core::timing::Nanos;

pub use self::context::Context;
use self::context::{ContextShare, Event, Payload};
pub use self::domain::revoke;
use self::format::{Control, Envelope};
use self::lane::{Lane, Work};
use self::outbox::Outbox;
pub use self::probe_qps::ProbeQps;
pub use self::regions::Memory;
use self::regions::Regions;
pub use self::setup::{LinkAddress, LinkPlan, RailPlan};
use self::transfers::Transfers;
use self::windows::Windows;
use crate::Protection;
use crate::limits::most_backlog;
use crate::objects::Fault;
pub use crate::objects::{Device, Pinned, QpSettings};

/// As in `outrigger-fabric`'s `LinkStats`. A doorbell is one chain of requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub copied_bytes: u64,
    pub work_requests: u64,
    pub doorbells: u64,
    pub completions: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LaneCounters {
    pub source_port: Option<u16>,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

/// Once it is connected, `outrigger-fabric` runs it as a `DrivenLink`, whose methods these mirror.
#[derive(Debug)]
pub struct VerbsLink {
    // Before all memory, so that the QPs are destroyed first.
    lanes: Vec<Lane>,
    member: ContextShare,
    events: Vec<Event>,
    outbox: Outbox,
    regions: Regions,
    windows: Windows,
    sweep_is_due: bool,

    geometry: Geometry,
    sender: Sender,
    receiver: Receiver<(Envelope, Payload)>,
    transfers: Transfers,

    failover: Failover,
    /// The lanes that are out of use and have been pinged, as a bit for each.
    pinged: u64,
    /// The lanes on which the peer has said goodbye.
    goodbyes: u32,
    opened: Instant,
    pub counters: Counters,
    pub failure: Option<LinkError>,
}

impl VerbsLink {
    /// Has it register each window by itself, ordinary memory too, up to `bytes` at a time.
    pub fn register_windows(&mut self, bytes: usize) {
        self.windows.room =
            (!matches!(self.regions.protection(), Protection::Session(_))).then_some(bytes);
    }

    pub fn set_id(&mut self, id: u32) {
        self.member.set_id(id);
    }

    pub fn poll(&mut self) -> bool {
        let completions = self.counters.completions;
        let was_ready = self.reap();
        if let Some(deadline) = self.failover.deadline()
            && self.has_spare_lanes()
            && let now = self.now()
            && now >= deadline
        {
            self.run_failover(now);
        }
        if self.sweep_is_due {
            self.sweep();
        }
        // Closing a lane reaps too.
        was_ready || self.counters.completions != completions
    }

    /// Posts what is queued, with one doorbell a lane.
    pub fn flush(&mut self) {
        if self.failure.is_some() {
            return;
        }
        if self.receiver.owes_credit() {
            let most_backlog = most_backlog(self.geometry, self.lanes.len());
            let lane = self.sender.quickest_lane().map(|lane| &mut self.lanes[lane]);
            // A full queue will cause a completion, and so another flush.
            if let Some(lane) = lane.filter(|lane| lane.backlog() < most_backlog / 2) {
                lane.push(Work::control(Control::Ack, self.receiver.ack()));
            }
        }
        self.post();
    }

    pub fn arm(&mut self) {
        self.member.context.arm();
    }

    /// What to sleep on. It is the context's, and so the same for all its links.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.member.descriptor()
    }

    pub fn wake_at(&self) -> Option<Instant> {
        // Only lanes in use are worth waking for, so an idle link spends nothing on a dead path.
        let is_waiting = || members(self.failover.working()).any(|it| self.lanes[it].is_waiting());
        let deadline = self.failover.deadline().filter(|_| self.failure.is_none() && is_waiting());
        let check = deadline.map(|at| self.opened + Duration::from_nanos(at));
        check.into_iter().chain(self.member.retry_at).min()
    }

    /// Whether the peer's NIC has acknowledged every frame, or never will.
    pub fn is_drained(&mut self) -> bool {
        self.poll();
        if self.failure.is_some() || (self.sender.all_arrived() && self.transfers.is_empty()) {
            return true;
        }
        self.post();
        self.lanes.iter_mut().filter(|lane| lane.ends_unsignaled()).for_each(Lane::ping);
        self.post();
        false
    }

    /// Destroys the QPs. Returns true once neither the NIC nor the peer can reach any memory by them.
    pub fn quiesce(&mut self) -> bool {
        if self.failure != Some(LinkError::Closed) && !self.member.is_inherited() {
            self.say_goodbye();
        }
        self.fail(LinkError::Closed);
        let destroyed = self.member.destroy(self.lanes.iter_mut().map(|lane| &mut lane.qp));
        self.lanes.iter_mut().for_each(Lane::clear);
        self.windows.close_all();
        if !destroyed {
            self.regions.revoke();
        }
        destroyed
    }

    pub fn sweep(&mut self) {
        // A frame is known to have arrived a moment before the NIC knows, and may be read again.
        self.sweep_is_due = self.lanes.iter().any(Lane::has_awaited_work);
        if !self.sweep_is_due {
            self.regions.sweep();
        }
    }

    /// What each lane has carried, and whether it is in use.
    pub fn lane_counters(&self) -> impl Iterator<Item = (LaneCounters, bool)> {
        let lanes = self.lanes.iter().enumerate();
        lanes.map(|(index, lane)| (lane.counters, self.failover.is_up(index)))
    }

    pub fn rails(&self) -> Vec<String> {
        self.lanes.chunk_by(|a, b| a.rail == b.rail).map(|lanes| lanes[0].describe_rail()).collect()
    }

    /// How often a lane has failed, and its traffic has moved to the others.
    pub fn failovers(&self) -> u64 {
        self.failover.failovers()
    }

    fn post(&mut self) {
        let (watched, doorbells) = (self.has_spare_lanes(), self.counters.doorbells);
        let most_backlog = most_backlog(self.geometry, self.lanes.len());
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            if lane.backlog() == 0 || self.failover.is_closing(index) {
                continue;
            }
            if let Err(error) = lane.post(Some(&mut self.outbox), watched, &mut self.counters) {
                self.take_refusal(index, &error);
            } else if lane.backlog() > most_backlog {
                self.fail(LinkError::Protocol("it answers what it was never sent"));
            }
        }
        if watched && self.counters.doorbells != doorbells {
            self.failover.on_send(self.now());
        }
    }

    #[cold]
    fn take_refusal(&mut self, lane: usize, error: &io::Error) {
        let outcome = match self.lanes[lane].qp.device().turns_out_failed() {
            true => self.take_fault(lane, Fault::DEVICE),
            false => Err(system("cannot post RDMA work", error)),
        };
        self.failure = self.failure.or(outcome.err());
    }

    #[inline]
    fn has_spare_lanes(&self) -> bool {
        self.lanes.len() > 1
    }

    /// A link of one lane has no use for the time, and does not read the clock.
    #[inline]
    fn now(&self) -> Nanos {
        if self.has_spare_lanes() { self.opened.elapsed().as_nanos() as Nanos } else { 0 }
    }

    #[inline]
    fn check(&self) -> Result<(), LinkError> {
        self.failure.map_or(Ok(()), Err)
    }

    /// Keeps the first failure, and returns it.
    #[cold]
    fn fail(&mut self, error: LinkError) -> LinkError {
        *self.failure.get_or_insert(error)
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        self.quiesce();
        if !self.member.is_inherited() {
            self.receiver.drain().for_each(|(_, payload)| self.member.release(payload));
        }
    }
}

fn system(action: &'static str, error: &io::Error) -> LinkError {
    LinkError::System { action, errno: error.raw_os_error().unwrap_or(libc::EIO) }
}
