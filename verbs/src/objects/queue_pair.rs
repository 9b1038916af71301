use std::net::Ipv6Addr;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, mem};

use bytemuck::{Pod, Zeroable};
use outrigger_core::wire::Le32;
use serde::{Deserialize, Serialize};

use super::sys::{ibv_access_flags, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use super::{
    CompletionQueue, Device, PortState, ProtectionDomain, ReceiveQueue, Remote, SharedReceiveQueue,
    WorkRequest, created, succeeded, sys,
};
use crate::inventory::{self, Protocol};
use crate::limits::Limits;
use crate::rail::Rail;
use crate::{Result, flow};

/// No device says how much it can send inline, so these are tried in turn. The first holds an
/// envelope and the largest payload that a link must copy.
const INLINE_BYTES: [u32; 5] = [320, 192, 96, 64, 0];
/// A peer that does not poll runs out of receives, so a send waits for one for ever.
const RNR_RETRY: u8 = 7;
/// The code for trying again every 0.64 ms. Each try puts data on the wire that is then dropped.
const RNR_TIMER: u8 = 12;

/// What an operator sets for every QP.
#[derive(Clone, Copy, Debug)]
pub struct QpSettings {
    pub traffic_class: u8,
    pub service_level: u8,
    /// A packet is sent again after 4.096 µs times two to this power.
    pub timeout: u8,
    /// How often, before the QP fails.
    pub retry_count: u8,
}

#[derive(Clone, Debug)]
pub struct QpConfig {
    pub rail: Rail,
    pub source_port: Option<u16>,
    /// The flow label, or 0 for the driver's choice.
    flow_label: u32,
    limits: Limits,
    settings: QpSettings,
}

impl QpConfig {
    /// Fails if the rail has source ports, and this is not one of them.
    pub fn new(
        rail: &Rail,
        source_port: Option<u16>,
        limits: Limits,
        settings: QpSettings,
    ) -> Result<Self> {
        let pinned = source_port.filter(|_| rail.local.protocol == Protocol::RoceV2);
        let flow_label = pinned.map_or(Ok(0), flow::label_for)?;
        Ok(Self { rail: rail.clone(), source_port, flow_label, limits, settings })
    }

    /// Takes over what has changed about the local port.
    pub fn update(&mut self, port: PortState) {
        (self.limits.mtu_bytes, self.rail.local.lid) = (port.mtu_bytes, port.lid);
        if port.is_up {
            self.rail.choose_late_gid(inventory::ports);
        }
    }

    /// An address that was removed and added again may have moved in the port's table.
    pub fn find_gid_again(&mut self) {
        let (local, ports) = (&mut self.rail.local, inventory::ports());
        let port = ports.iter().filter(|it| it.device == local.device && it.number == local.port);
        let same = port
            .flat_map(|port| &port.gids)
            .filter(|it| (it.value, it.protocol) == (local.gid, local.protocol));
        let indices = Vec::from_iter(same.map(|gid| gid.index));
        if !indices.contains(&local.gid_index) {
            local.gid_index = indices.first().copied().unwrap_or(local.gid_index);
        }
    }

    /// The largest payload of a packet that both ends allow.
    pub fn mtu_bytes(&self, peer: &QpAddress) -> u32 {
        self.limits.mtu_bytes.min(peer.mtu_bytes)
    }
}

/// What the peer needs to connect to one QP.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct QpAddress {
    /// 0, which no such QP has, if its port is down or has no address.
    pub qp: u32,
    lid: u16,
    gid: [u8; 16],
    /// Memory that only NICs touch, for writes whose bytes do not matter.
    pub sink: Remote,
    mtu_bytes: u32,
    reads: u8,
    needs_grh: bool,
    /// The length of its own receive queue, or 0 if it shares one.
    pub receives: u8,
}

/// The parts of a [`QpAddress`] that may change when its QP is replaced.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct NewQp {
    qp: Le32,
    lid: Le32,
    gid: [u8; 16],
    mtu_bytes: Le32,
}

impl QpAddress {
    pub fn changes(&self) -> NewQp {
        let [qp, lid, mtu_bytes] = [self.qp, self.lid.into(), self.mtu_bytes].map(Le32::new);
        NewQp { qp, lid, gid: self.gid, mtu_bytes }
    }

    pub fn gid(&self) -> Ipv6Addr {
        self.gid.into()
    }

    pub fn update(&mut self, NewQp { qp, lid, gid, mtu_bytes }: NewQp) {
        self.gid = gid;
        (self.qp, self.lid, self.mtu_bytes) = (qp.get(), lid.get() as u16, mtu_bytes.get());
    }
}

/// Where a QP takes its receives from: a queue that it shares, or one of its own of this length.
#[derive(Clone, Debug)]
pub enum Receives {
    Shared(Arc<SharedReceiveQueue>),
    Own(usize),
}

/// A reliable connected QP.
#[derive(derive_more::Debug)]
#[debug("QP {number} on {}", domain.device.name)]
pub struct QueuePair {
    /// `None` once it is destroyed.
    handle: Option<NonNull<sys::ibv_qp>>,
    pub number: u32,
    inline_bytes: u32,
    depth: usize,
    is_new: bool,
    /// Set by the event that says so. The QP's context points to it.
    has_reached_last_receive: Arc<AtomicBool>,
    sends: Vec<sys::ibv_send_wr>,
    domain: Arc<ProtectionDomain>,
    completions: Arc<CompletionQueue>,
    receives: Receives,
    /// Its own, unless it shares one.
    pub receive_queue: Option<ReceiveQueue>,
}

// SAFETY: a QP may be used from any thread, and the chain points to nothing between posts.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A QP that is not yet connected, with a send queue of `depth`. Its other queues must be on
    /// the device of `domain`.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        receives: Receives,
        depth: usize,
    ) -> io::Result<Self> {
        let (shared, own) = match &receives {
            Receives::Shared(queue) => (queue.handle.as_ptr(), 0),
            Receives::Own(depth) => (ptr::null_mut(), *depth as u32),
        };
        let has_reached_last_receive = Arc::new(AtomicBool::new(false));
        let create = |inline_bytes| {
            // SAFETY: the struct is plain data.
            let mut init: sys::ibv_qp_init_attr = unsafe { mem::zeroed() };
            init.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            init.qp_context = has_reached_last_receive.as_ptr().cast();
            init.send_cq = completions.handle.as_ptr();
            init.recv_cq = init.send_cq;
            init.srq = shared;
            init.cap = sys::ibv_qp_cap {
                max_send_wr: depth as u32,
                max_recv_wr: own,
                max_send_sge: 2,
                max_recv_sge: own.min(1),
                max_inline_data: inline_bytes,
            };
            // SAFETY: the domain and the queues are live, and the result holds them.
            created(unsafe { sys::ibv_create_qp(domain.handle.as_ptr(), &mut init) })
                .map(|handle| (handle, inline_bytes))
        };
        let [most, smaller @ ..] = INLINE_BYTES;
        let (handle, inline_bytes) = smaller
            .into_iter()
            .fold(create(most), |made, bytes| made.or_else(|_| create(bytes)))?;
        // SAFETY: the handle is live.
        let number = unsafe { handle.as_ref().qp_num };
        Ok(Self {
            handle: Some(handle),
            number,
            inline_bytes,
            depth,
            is_new: true,
            has_reached_last_receive,
            sends: Vec::with_capacity(depth),
            domain: domain.clone(),
            completions: completions.clone(),
            receives,
            receive_queue: shared.is_null().then(|| ReceiveQueue::new(handle, number)),
        })
    }

    /// A new QP on the same queues.
    pub fn successor(&self) -> io::Result<Self> {
        Self::new(&self.domain, &self.completions, self.receives.clone(), self.depth)
    }

    pub fn device(&self) -> &Device {
        &self.domain.device
    }

    /// Whether it is as it was made.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// Whether it has stopped, and every receive that it took from a shared queue has completed.
    pub fn has_reached_last_receive(&self) -> bool {
        self.handle.is_none() || self.has_reached_last_receive.load(Ordering::Acquire)
    }

    pub fn address(&self, config: &QpConfig, sink: Remote) -> QpAddress {
        let Limits { mtu_bytes, reads, needs_grh, .. } = config.limits;
        let receives = if let Receives::Own(depth) = self.receives { depth as u8 } else { 0 };
        let (lid, gid) = (config.rail.local.lid, config.rail.local.gid.octets());
        QpAddress { qp: self.number, lid, gid, sink, mtu_bytes, reads, needs_grh, receives }
    }

    /// Makes it ready to send. Packets are numbered from `first_packet` both ways. If the peer's
    /// address could not be resolved, this may be tried again.
    pub fn connect(
        &mut self,
        config: &QpConfig,
        peer: &QpAddress,
        first_packet: u32,
    ) -> io::Result<()> {
        let reads = config.limits.reads.min(peer.reads).max(1);
        let access =
            ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.enter(State::IBV_QPS_INIT, mask, |qp| {
            qp.port_num = config.rail.local.port;
            qp.pkey_index = config.rail.local.pkey.index;
            qp.qp_access_flags = access.0;
        })?;
        let mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(State::IBV_QPS_RTR, mask, |qp| {
            fill_address_vector(&mut qp.ah_attr, config, peer);
            qp.path_mtu = config.mtu_bytes(peer).clamp(256, 4096).ilog2() - 7;
            qp.dest_qp_num = peer.qp;
            qp.rq_psn = first_packet & 0xff_ffff;
            qp.max_dest_rd_atomic = reads;
            qp.min_rnr_timer = RNR_TIMER;
        })?;
        let mask = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(State::IBV_QPS_RTS, mask, |qp| {
            qp.timeout = config.settings.timeout;
            qp.retry_cnt = config.settings.retry_count;
            qp.rnr_retry = RNR_RETRY;
            qp.sq_psn = first_packet & 0xff_ffff;
            qp.max_rd_atomic = reads;
        })
    }

    /// Makes it send and accept nothing more. Completions that it has caused stay.
    pub fn stop(&mut self) -> io::Result<()> {
        self.enter(State::IBV_QPS_ERR, Mask(0), |_| {})
    }

    /// Destroys it. Returns true once it can touch no memory.
    pub fn destroy(&mut self) -> bool {
        let inherited = self.domain.device.is_inherited();
        // In a forked child the lock may be held for ever.
        self.receive_queue.iter().filter(|_| !inherited).for_each(ReceiveQueue::end);
        // SAFETY: the handle is live, and is forgotten if it is destroyed.
        let destroy = |qp: &NonNull<_>| unsafe { sys::ibv_destroy_qp(qp.as_ptr()) };
        self.handle.take_if(|qp| inherited || self.domain.device.has_destroyed(destroy(qp)));
        self.is_new = false;
        self.handle.is_none()
    }

    /// Posts `requests` as one chain, with one doorbell.
    ///
    /// # Safety
    ///
    /// Their pieces must be valid, and left to the NIC, until they complete or the QP stops.
    pub unsafe fn post(&mut self, requests: &[WorkRequest]) -> io::Result<()> {
        let qp = self.live()?;
        self.sends.clear();
        self.sends.extend(requests.iter().map(|request| request.raw(self.inline_bytes)));
        let Some(first) = chain(&mut self.sends) else { return Ok(()) };
        // SAFETY: the chain and its lists outlive the call, and the caller answers for the memory.
        succeeded(unsafe { sys::ibv_post_send(qp, first, &mut ptr::null_mut()) })
    }

    fn enter(
        &mut self,
        state: State::Type,
        mask: Mask,
        fill: impl FnOnce(&mut sys::ibv_qp_attr),
    ) -> io::Result<()> {
        let (qp, mask) = (self.live()?, (mask | Mask::IBV_QP_STATE).0 as i32);
        // SAFETY: the struct is plain data.
        let mut attributes: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = state;
        fill(&mut attributes);
        // SAFETY: the QP is live.
        succeeded(unsafe { sys::ibv_modify_qp(qp, &mut attributes, mask) })?;
        self.is_new = false;
        Ok(())
    }

    fn live(&self) -> io::Result<*mut sys::ibv_qp> {
        self.handle.map(NonNull::as_ptr).ok_or_else(|| io::Error::from_raw_os_error(libc::EBADF))
    }
}

fn fill_address_vector(vector: &mut sys::ibv_ah_attr, config: &QpConfig, peer: &QpAddress) {
    let Rail { local, remote } = &config.rail;
    vector.port_num = local.port;
    vector.sl = config.settings.service_level;
    vector.dlid = peer.lid;
    // Within an InfiniBand subnet the LID is usually enough.
    let same_subnet = local.gid.segments()[..4] == remote.gid.segments()[..4];
    let needs_grh = config.limits.needs_grh || peer.needs_grh;
    if local.protocol != Protocol::InfiniBand || !same_subnet || needs_grh {
        vector.is_global = 1;
        vector.grh = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: remote.gid.octets() },
            flow_label: config.flow_label,
            sgid_index: local.gid_index,
            hop_limit: u8::MAX,
            traffic_class: config.settings.traffic_class,
        };
    }
}

/// Points each request at the next, and returns the first.
fn chain(requests: &mut [sys::ibv_send_wr]) -> Option<*mut sys::ibv_send_wr> {
    requests.iter_mut().rev().fold(None, |next, request| {
        request.next = next.unwrap_or(ptr::null_mut());
        Some(ptr::from_mut(request))
    })
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // The events of a device that has failed may still name the QP.
        if !self.destroy() || self.device().has_failed() {
            mem::forget(Arc::clone(&self.has_reached_last_receive));
        }
    }
}
