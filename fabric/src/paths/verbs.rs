//! Flows for a probe that are QPs on one rail.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use outrigger_core::paths::Flows;
use outrigger_core::timing::{Nanos, VERBS_JITTER, VERBS_PROBE_SPIN};
use outrigger_verbs::link::{Device, ProbeQps, RailPlan};
use outrigger_verbs::rail::Rail;

use super::auto::{self, Choice};
use super::{Finding, FlowFactory, ProbeOptions, RailCheck, finding};
use crate::link::verbs::setup::{self, qp_settings};
use crate::link::{DrivenLink, LinkSpec, Transport};
use crate::task::readable;
use crate::timeouts::CHECK_VERDICT;
use crate::{ControlConnection, Error, ErrorKind, Result};

struct QueuePairs<'a> {
    spec: &'a LinkSpec,
    rail: &'a Rail,
}

struct Sender {
    qps: ProbeQps,
    /// It is silent until the probe is over, unless the peer gives up.
    control: ControlConnection,
}

impl QueuePairs<'_> {
    async fn connect(
        &self,
        control: &mut ControlConnection,
        ports: &[Option<u16>],
    ) -> Result<ProbeQps> {
        let LinkSpec { context, settings, .. } = self.spec;
        let (mut qps, ours) = ProbeQps::new(
            self.rail,
            ports,
            qp_settings(&settings.rdma),
            &context.verbs,
            context.verbs.protection,
        )?;
        qps.connect(&ours, &control.exchange(&ours).await?);
        control.exchange(&()).await?;
        Ok(qps)
    }
}

impl FlowFactory for QueuePairs<'_> {
    type Sender = Sender;
    type Receiver = ProbeQps;

    async fn open(&self, control: &mut ControlConnection, ports: &[u16]) -> Result<Sender> {
        let ports = Vec::from_iter(ports.iter().copied().map(Some));
        Ok(Sender { qps: self.connect(control, &ports).await?, control: control.duplicate()? })
    }

    /// The NIC answers by itself, so there is nothing to do once the QPs are connected.
    async fn receive(&self, control: &mut ControlConnection, flows: usize) -> Result<ProbeQps> {
        self.connect(control, &vec![None; flows]).await
    }
}

impl Flows for Sender {
    const JITTER: Nanos = VERBS_JITTER;

    fn count(&self) -> usize {
        self.qps.flows.len()
    }

    fn now(&self) -> Nanos {
        self.qps.now()
    }

    fn send(&mut self, flow: usize, bytes: u64) {
        self.qps.send(flow, bytes);
    }

    fn owed_bytes(&self, flow: usize) -> u64 {
        self.qps.flows[flow].owed_bytes
    }

    fn arrived_at(&self, flow: usize) -> Nanos {
        self.qps.flows[flow].answered_at
    }

    async fn wait(&mut self, until: Nanos) -> bool {
        let start = Instant::now();
        while start.elapsed() < Duration::from_nanos(VERBS_PROBE_SPIN) {
            if self.qps.poll() {
                return true;
            }
        }
        let is_armed = self.qps.arm().is_ok();
        if self.qps.poll() || !is_armed {
            return is_armed;
        }
        let until = Instant::now() + Duration::from_nanos(until.saturating_sub(self.now()));
        let watched = [self.control.stream().as_fd(), self.qps.descriptor()];
        let is_there = readable(&watched, Some(until)).await != Some(0);
        self.qps.poll();
        is_there
    }
}

pub(super) async fn examine(
    control: &mut ControlConnection,
    spec: &LinkSpec,
    options: &ProbeOptions,
) -> Result<Vec<Finding>> {
    outrigger_verbs::flow::label_for(*options.ports.start())?;
    let rails = setup::agree_on_rails(control, spec).await?;
    let (time, bytes) = (options.time / rails.len() as u32, options.bytes / rails.len() as u64);
    let options = ProbeOptions { time, bytes, ..options.clone() };
    let mut findings = Vec::new();
    for rail in &rails {
        let Some((source, destination)) = rail.pinnable_addresses() else {
            let message = format!("{} has no source ports to choose among", rail.local);
            return Err(Error::new(ErrorKind::Config, message));
        };
        let (ends, factory) = ((source, destination, Transport::Verbs), QueuePairs { spec, rail });
        findings.push(finding::examine(control, spec.leads, &factory, ends, &options).await?);
    }
    Ok(findings)
}

pub(crate) async fn establish(
    control: &mut ControlConnection,
    spec: &LinkSpec,
) -> Result<Box<dyn DrivenLink>> {
    let rails = plan(control, spec).await?;
    setup::open(control, spec, rails).await
}

/// Adds to `checks` until the control connection is of no more use. The rails share its time.
pub(super) async fn check_rails(
    control: &mut ControlConnection,
    spec: &LinkSpec,
    checks: &mut Vec<RailCheck>,
) -> Result<()> {
    let (end, plans) = (control.deadline, plan(control, spec).await?);
    for (left, plan) in (1..=plans.len() as u32).rev().zip(plans) {
        let deadline = Instant::now() + end.saturating_duration_since(Instant::now()) / left;
        control.deadline = deadline + CHECK_VERDICT;
        let (device, port) = plan.rail.local.device_and_port();
        let limits = Device::open(device).and_then(|device| device.limits(port));
        let ours = (limits.map_or(0, |it| it.mtu_bytes), plan.source_ports.clone());
        let theirs = control.exchange(&ours).await?;
        let (rail, source_ports) = (plan.rail.describe(ours.0.min(theirs.0)), [ours.1, theirs.1]);
        let (check, outcome) = match setup::open(control, spec, vec![plan]).await {
            Ok(link) => match RailCheck::of_link(control, link, spec.leads, deadline) {
                Ok(check) => (check, Ok(())),
                Err(error) => {
                    (RailCheck::failed(Some(Transport::Verbs), error.clone()), Err(error))
                }
            },
            Err(error) => {
                let check = RailCheck::failed(Some(Transport::Verbs), error.clone());
                (check, control.restart_setup(error).await.map(drop))
            }
        };
        checks.push(RailCheck { rail, source_ports, ..check });
        match outcome {
            Err(error) if left > 1 => return Err(error.during("the other rails were not tried")),
            _ => {}
        }
    }
    Ok(())
}

async fn plan(control: &mut ControlConnection, spec: &LinkSpec) -> Result<Vec<RailPlan>> {
    let mut rails = Vec::new();
    for (RailPlan { rail, source_ports }, is_auto) in setup::agree_on_lanes(control, spec).await? {
        let (most, factory) = (source_ports.len(), QueuePairs { spec, rail: &rail });
        let source_ports = if !is_auto {
            source_ports
        } else if most == 1 || rail.pinnable_addresses().is_none() {
            vec![None]
        } else {
            match auto::choose(control, spec.leads, &factory, most).await? {
                Choice::Unpinned(count) => vec![None; count],
                Choice::Pinned { flows, .. } => {
                    flows.iter().map(|(ours, _)| Some(ours.port)).collect()
                }
            }
        };
        rails.push(RailPlan { rail, source_ports });
    }
    Ok(rails)
}
