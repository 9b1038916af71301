//! Opens a link: each end makes a [`Pending`], swaps [`Card`]s, connects, and tries its lanes.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::lanes::{Receiver, Sender};
use outrigger_core::link::Geometry;
use rustix::event::epoll;
use serde::{Deserialize, Serialize};

use super::domain::Domain;
use super::format::{MOST_RAILS, Place};
use super::frames::Parcel;
use super::lane::{Lane, Parts, Work};
use super::regions::{Memory, Regions};
use super::slots::Slots;
use super::transfers::Transfers;
use super::{Counters, VerbsLink};
use crate::inventory::Protocol;
use crate::limits::Depths;
use crate::objects::{Action, CompletionChannel, CompletionQueue, Path, QpSettings, QueuePair};
use crate::rail::Rail;
use crate::{Error, Protection, Result, flow};

/// The most lanes of a link, over all its rails.
const MOST_LANES: usize = 32;

/// One rail, and this end's source port for each of the lanes on it.
#[derive(Clone, Debug)]
pub struct LanePlan {
    /// The rail.
    pub rail: Rail,
    /// One entry a lane. Both ends have the same number.
    pub source_ports: Vec<Option<u16>>,
}

/// What a link is to be.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The same at both ends.
    pub geometry: Geometry,
    /// True at exactly one end.
    pub leads: bool,
    /// The lanes, by rail.
    pub lanes: Vec<LanePlan>,
    /// A message is shared among the lanes if it has this many bytes for each.
    pub split_threshold_bytes: u64,
    /// How QPs are set up.
    pub settings: QpSettings,
    /// Whose protection domain the link is in.
    pub protection: Protection,
    /// Where it gets its memory.
    pub memory: &'static dyn Memory,
}

/// What the peer needs to connect to a [`Pending`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    inbox: Place,
    first_packet: u32,
    lanes: Vec<LaneCard>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct LaneCard {
    qp: u32,
    mtu_bytes: u32,
    reads: u8,
}

/// One end of a link, with everything allocated and nothing connected.
#[derive(Debug)]
pub struct Pending {
    plan: Plan,
    card: Card,
    lanes: Vec<Parts>,
    queues: Vec<Arc<CompletionQueue>>,
    slots: Slots,
    regions: Regions,
}

impl Pending {
    /// Opens the devices and makes the QPs and slots.
    pub fn new(plan: Plan) -> Result<Self> {
        plan.check()?;
        let (mut domains, mut queues) = (Vec::new(), Vec::new());
        let (mut lanes, mut cards, mut buffers) = (Vec::new(), Vec::new(), 0);
        for (rail, LanePlan { rail: Rail { local, .. }, source_ports }) in
            plan.lanes.iter().enumerate()
        {
            let name = &local.device;
            let domain = Domain::of(plan.protection, name).map_err(Error::doing("open", name))?;
            let device = domain.handle.device();
            let limits = device.limits(local.port).map_err(Error::doing("query", name))?;
            let depths = limits.fit(name, plan.geometry, source_ports.len())?;
            let queue = CompletionChannel::new(device)
                .and_then(|channel| {
                    CompletionQueue::new(channel, source_ports.len() * depths.completions())
                })
                .map_err(Error::doing("create a completion queue on", name))?;
            for &source_port in source_ports {
                let qp = QueuePair::new(&domain.handle, &queue, depths)
                    .map_err(Error::doing("create a QP on", name))?;
                cards.push(LaneCard {
                    qp: qp.number(),
                    mtu_bytes: limits.mtu_bytes,
                    reads: limits.reads,
                });
                lanes.push(Parts { qp, rail, source_port, depths, first_buffer: buffers });
                buffers += depths.completions();
            }
            domains.push(domain);
            queues.push(queue);
        }
        let regions = Regions::new(plan.memory, domains, plan.protection);
        let slots = Slots::new(&regions, plan.geometry, buffers)?;
        let first_packet = RandomState::new().hash_one(()) as u32;
        let card = Card { inbox: slots.inbox(), first_packet, lanes: cards };
        Ok(Self { plan, card, lanes, queues, slots, regions })
    }

    /// What to send the peer.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Connects every QP to its counterpart on the peer's card.
    pub fn connect(self, peer: &Card) -> Result<VerbsLink> {
        let Self { plan, card, lanes: parts, queues, slots, regions } = self;
        if peer.lanes.len() != parts.len() {
            let (ours, theirs) = (parts.len(), peer.lanes.len());
            return Err(Error::Path(format!("the peer made {theirs} QPs, and this end {ours}")));
        }
        let (geometry, first_packet) = (plan.geometry, card.first_packet ^ peer.first_packet);
        let most_backlog = 2 * Depths::ideal(geometry).send + parts.len().pow(2);
        let mut lanes = Vec::new();
        for (parts, (ours, theirs)) in parts.into_iter().zip(card.lanes.iter().zip(&peer.lanes)) {
            let rail = plan.lanes[parts.rail].rail.clone();
            let path = Path {
                flow_label: flow_label(&rail, parts.source_port)?,
                rail,
                remote_number: theirs.qp,
                mtu_bytes: ours.mtu_bytes.min(theirs.mtu_bytes),
                reads: ours.reads.min(theirs.reads).max(1),
                settings: plan.settings,
            };
            let mut lane = Lane::new(lanes.len(), parts, path, most_backlog);
            let connected = lane.connect(first_packet, &slots);
            connected.map_err(|cause| Error::Path(format!("cannot connect {lane}: {cause}")))?;
            tracing::debug!(mtu = lane.path.mtu_bytes, "connected {lane}");
            lanes.push(lane);
        }
        Ok(VerbsLink {
            channels: watch_together(&queues).map_err(Error::doing("watch", "the RDMA devices"))?,
            reaped: Vec::with_capacity(lanes.len() * Depths::ideal(geometry).completions()),
            sender: Sender::new(geometry, lanes.len(), plan.split_threshold_bytes),
            parcels: vec![Parcel::default(); geometry.window()].into(),
            receiver: Receiver::new(geometry),
            transfers: Transfers::new(),
            peer_inbox: peer.inbox,
            leads: plan.leads,
            opened: Instant::now(),
            checked_at: 0,
            sweep_is_due: false,
            counters: Counters::default(),
            failure: None,
            lanes,
            queues,
            slots,
            regions,
            geometry,
            most_backlog,
            first_packet,
        })
    }
}

impl Plan {
    fn check(&self) -> Result<()> {
        let rails = self.lanes.len();
        let lanes: usize = self.lanes.iter().map(|rail| rail.source_ports.len()).sum();
        if !(1..=MOST_RAILS).contains(&rails) || !(rails..=MOST_LANES).contains(&lanes) {
            return Err(Error::Config(format!(
                "the settings ask for {lanes} QPs on {rails} devices to one peer, \
                 and the limit is {MOST_LANES} on {MOST_RAILS}"
            )));
        }
        for LanePlan { rail, source_ports } in &self.lanes {
            source_ports.iter().try_for_each(|&port| flow_label(rail, port).map(drop))?;
            let doubt = flow::doubt(rail.local.protocol, rail.local.driver.as_deref());
            if let Some(doubt) = doubt.filter(|_| source_ports.iter().any(Option::is_some)) {
                static SAID: std::sync::Once = std::sync::Once::new();
                SAID.call_once(|| {
                    tracing::warn!("source ports may have no effect on {}: {doubt}", rail.local)
                });
            }
        }
        Ok(())
    }
}

fn flow_label(rail: &Rail, source_port: Option<u16>) -> Result<u32> {
    source_port.filter(|_| rail.local.protocol == Protocol::RoceV2).map_or(Ok(0), flow::label_for)
}

/// One descriptor for the channels of several queues. A single channel is its own.
fn watch_together(queues: &[Arc<CompletionQueue>]) -> io::Result<Option<OwnedFd>> {
    if queues.len() == 1 {
        return Ok(None);
    }
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for queue in queues {
        epoll::add(&set, queue.channel(), epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    }
    Ok(Some(set))
}

impl VerbsLink {
    /// Sends a full-sized packet on each lane. It overwrites the peer's slots, so the peer must be
    /// connected, and must not be sent a frame until [`VerbsLink::has_passed_trial`].
    pub fn start_trial(&mut self) {
        for lane in &mut self.lanes {
            let len = (lane.path.mtu_bytes as usize)
                .min(self.slots.offset(self.geometry.window()) as usize);
            let write = Action::Write(self.peer_inbox.remote(lane.rail));
            lane.push(Work {
                awaited: true,
                ..Work::new(write, self.slots.outgoing(0).piece(lane.rail, len))
            });
        }
        self.post();
    }

    /// Whether every lane has answered. If not, the descriptor tells when to ask again, unless it
    /// `is_late`.
    pub fn has_passed_trial(&mut self, is_late: bool) -> Result<bool> {
        self.arm();
        self.reap();
        let faulty = self.lanes.iter().find(|lane| lane.health.fault.is_some());
        let Some(silent) = faulty.or(self.lanes.iter().find(|lane| lane.load() > 0)) else {
            self.counters = Counters::default();
            return Ok(true);
        };
        if is_late || faulty.is_some() || self.failure.is_some() {
            return Err(Error::Path(format!(
                "no answer to a test packet on {silent}; check the route, the MTU and firewalls"
            )));
        }
        Ok(false)
    }
}
