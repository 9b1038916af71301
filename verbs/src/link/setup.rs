//! What a link is to be, and the QPs that are made for it.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::lanes::failover::{Failover, Reopen, Role};
use outrigger_core::lanes::{Receiver, Sender};
use outrigger_core::link::{Geometry, LinkError};
use serde::{Deserialize, Serialize};

use super::context::{Context, ContextShare, Event};
use super::domain::Domain;
use super::format::MOST_RAILS;
use super::lane::Lane;
use super::outbox::Outbox;
use super::regions::Regions;
use super::{Counters, Transfers, VerbsLink, Windows};
use crate::objects::{QpAddress, QpConfig, QpSettings};
use crate::rail::Rail;
use crate::{Error, Protection, Result, flow};

/// The most lanes of a link, over all its rails.
const MOST_LANES: usize = 32;

/// One rail, and this end's source port for each of the lanes on it.
#[derive(Clone, Debug)]
pub struct RailPlan {
    pub rail: Rail,
    /// One entry a lane. Both ends have the same number.
    pub source_ports: Vec<Option<u16>>,
}

#[derive(Clone, Debug)]
pub struct LinkPlan {
    /// The same at both ends.
    pub geometry: Geometry,
    /// True at exactly one end.
    pub leads: bool,
    pub rails: Vec<RailPlan>,
    /// A message is shared among the lanes if it has this many bytes for each.
    pub split_threshold_bytes: u64,
    pub settings: QpSettings,
    pub context: Arc<Context>,
    pub protection: Protection,
}

/// What the peer needs to connect to a set of QPs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkAddress {
    /// A random number. Packets are numbered from the exclusive or of both ends'.
    pub(super) first_packet: u32,
    pub(super) qps: Vec<QpAddress>,
}

impl LinkAddress {
    pub(super) fn new(qps: impl Iterator<Item = QpAddress>) -> Self {
        Self { first_packet: RandomState::new().hash_one(()) as u32, qps: qps.collect() }
    }
}

impl VerbsLink {
    /// One end of a link, with everything allocated and nothing connected, and what to send the peer.
    pub fn new(plan: &LinkPlan) -> Result<(Self, LinkAddress)> {
        let LinkPlan { ref context, ref rails, geometry, protection, .. } = *plan;
        let count = rails.iter().map(|rail| rail.source_ports.len()).sum();
        plan.check(count)?;
        let open = |it: &RailPlan| Domain::of(context, protection, &it.rail.local.device);
        let domains = rails.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut member = ContextShare::new(context, geometry, domains.clone())?;
        let (mut lanes, mut buffers) = (Vec::new(), 0..0);
        for (index, RailPlan { rail, source_ports }) in rails.iter().enumerate() {
            let limits = domains[index].limits(rail.local.port)?;
            let depths = limits.fit(&rail.local.device, geometry, protection)?;
            for (nth, &source_port) in source_ports.iter().enumerate() {
                let config = QpConfig::new(rail, source_port, limits, plan.settings)?;
                let qp = member.create_qp(index, (limits, depths), count, nth == 0)?;
                buffers = buffers.end..buffers.end + depths.send;
                lanes.push(Lane::new(lanes.len(), qp, config, index, buffers.clone()));
            }
        }
        member.provide_staging()?;
        let outbox = Outbox::new(&domains, geometry, buffers.end)?;
        let address = LinkAddress::new(lanes.iter().map(Lane::address));
        let roles = Vec::from_iter((0..count).map(|lane| Role::two_way(lane, Reopen::Ping)));
        let link = Self {
            events: Event::buffer(geometry.window()),
            regions: Regions::new(domains),
            sender: Sender::new(geometry, count, plan.split_threshold_bytes),
            receiver: Receiver::new(geometry),
            transfers: Transfers::new(),
            failover: Failover::new(&roles, plan.leads),
            windows: Windows::default(),
            pinged: 0,
            goodbyes: 0,
            opened: Instant::now(),
            sweep_is_due: false,
            counters: Counters::default(),
            // It counts as closed until it is connected, so that dropping it posts nothing.
            failure: Some(LinkError::Closed),
            lanes,
            member,
            outbox,
            geometry,
        };
        Ok((link, address))
    }
}

impl LinkPlan {
    fn check(&self, lanes: usize) -> Result<()> {
        let rails = self.rails.len();
        if !(1..=MOST_RAILS).contains(&rails) || !(rails..=MOST_LANES).contains(&lanes) {
            return Err(Error::Config(format!(
                "the settings ask for {lanes} QPs on {rails} devices to one peer, \
                 and the limit is {MOST_LANES} on {MOST_RAILS}"
            )));
        }
        for RailPlan { rail, source_ports } in &self.rails {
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
