//! `OUTRIGGER_LANES=auto`: a short probe as a link opens, and a lane for each path that it finds.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use outrigger_core::paths::{Prober, Verdict};
use outrigger_core::timing::{
    AUTO_PROBE_TIME, PROBE_PERMIT_LIFETIME, PROBE_PERMIT_RETRY, PROBE_PERMIT_TIMEOUT,
};
use serde::{Deserialize, Serialize};

use super::{BothWays, FlowFactory, both_ways, budget, random};
use crate::task::pause;
use crate::timeouts::probe_step;
use crate::{ControlConnection, Result, lock};

/// So many source ports miss one of four paths once in 250,000 times, and one of eight once in 76.
const CANDIDATES: u16 = 48;
/// Candidates start here or later: above Linux's ephemeral ports, and within RoCEv2's.
const LOWEST_PORT: u16 = 63_000;
/// The most that is sent in one direction.
const BYTES: u64 = 256 << 20;
/// The most probes of a process at once. Each holds up to 100 descriptors, and blurs the others.
const MOST_AT_ONCE: usize = 4;

/// When each [`Permit`] was taken.
static PERMITS: Mutex<Vec<Instant>> = Mutex::new(Vec::new());

/// A flow that is to be a lane.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Candidate {
    pub index: usize,
    pub port: u16,
}

/// The lanes that a probe has chosen. Both ends come to the same choice.
pub(super) enum Choice<F: FlowFactory> {
    /// This many lanes, on any ports.
    Unpinned(usize),
    /// A flow of this end's and one of the peer's for each lane.
    Pinned { flows: Vec<(Candidate, Candidate)>, sender: F::Sender, receiver: F::Receiver },
}

/// What one end learnt of its direction.
#[derive(Serialize, Deserialize)]
struct Preference {
    lanes: usize,
    /// Flows that work, the most useful first.
    flows: Vec<Candidate>,
    all_work: bool,
}

/// Chooses at most `most` lanes with the other end of `control`, which does the same.
pub(super) async fn choose<F: FlowFactory>(
    control: &mut ControlConnection,
    leads: bool,
    factory: &F,
    most: usize,
) -> Result<Choice<F>> {
    let (seed, peer) = (random(), control.peer.ip());
    let Some(_permit) = await_permit(control).await? else {
        tracing::info!("{most} unpinned lanes to {peer}: too many other links are being probed");
        return Ok(Choice::Unpinned(most));
    };
    let first = LOWEST_PORT + seed as u16 % (u16::MAX - LOWEST_PORT - CANDIDATES);
    let ports: Vec<_> = (first..first + CANDIDATES).collect();
    let (time, deadline) = (
        Duration::from_nanos(AUTO_PROBE_TIME).min(probe_step(control.time_left())),
        control.deadline,
    );
    let BothWays { ours, theirs, sender, receiver } =
        both_ways(control, leads, factory, &ports, async |flows| {
            let (start, mut prober) =
                (Instant::now(), Prober::new(flows, budget(time, deadline, BYTES)));
            let survey = prober.survey(seed).await;
            let (lanes, found) = match survey.verdict {
                Verdict::Paths => (survey.groups.len(), format!("{} paths", survey.groups.len())),
                Verdict::OneBottleneck => (1, "one bottleneck".into()),
                Verdict::NoQueue => (1, "no path that is slower than the hosts".into()),
                _ => (most, "no clear answer".into()),
            };
            let (took, mib) = (start.elapsed().as_secs_f64(), prober.sent_bytes() >> 20);
            tracing::info!("probed the way to {peer} in {took:.2} s and {mib} MiB: {found}");
            let flows =
                survey.spread().take(most).map(|index| Candidate { index, port: ports[index] });
            let all_work = survey.spread().count() == ports.len();
            Preference { lanes, flows: flows.collect(), all_work }
        })
        .await?;

    let lanes = ours.lanes.max(theirs.lanes).clamp(1, most);
    let pinned = lanes.min(ours.flows.len()).min(theirs.flows.len());
    // One ordinary lane is cheaper than a pinned one, and as good unless some path is dead.
    if pinned == 0 || (lanes == 1 && ours.all_work && theirs.all_work) {
        return Ok(Choice::Unpinned(lanes));
    }
    let flows = ours.flows.into_iter().zip(theirs.flows).take(pinned).collect();
    Ok(Choice::Pinned { flows, sender, receiver })
}

/// One of the [`MOST_AT_ONCE`] probes that the process may run.
struct Permit(Instant);

impl Permit {
    fn take(now: Instant) -> Option<Self> {
        let mut permits = lock(&PERMITS);
        let lifetime = Duration::from_nanos(PROBE_PERMIT_LIFETIME);
        let fresh = permits.iter().filter(|&&since| now < since + lifetime).count();
        (fresh < MOST_AT_ONCE).then(|| {
            permits.push(now);
            Self(now)
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut permits = lock(&PERMITS);
        if let Some(index) = permits.iter().position(|&since| since == self.0) {
            permits.swap_remove(index);
        }
    }
}

/// Neither end keeps its permit while it waits for the other's, so a ring of links cannot deadlock.
async fn await_permit(control: &mut ControlConnection) -> Result<Option<Permit>> {
    let until = Instant::now()
        + Duration::from_nanos(PROBE_PERMIT_TIMEOUT).min(probe_step(control.time_left()));
    loop {
        let (permit, is_late) = (Permit::take(Instant::now()), Instant::now() >= until);
        let (peer_has_permit, peer_is_late) =
            control.exchange(&(permit.is_some(), is_late)).await?;
        let permit = permit.filter(|_| peer_has_permit);
        if permit.is_some() || is_late || peer_is_late {
            return Ok(permit);
        }
        pause(Duration::from_nanos(PROBE_PERMIT_RETRY + random() % (3 * PROBE_PERMIT_RETRY))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permits_are_limited_and_end_with_their_probe_or_with_age() {
        let now = Instant::now();
        let mut permits = Vec::from_iter((0..10).map_while(|_| Permit::take(now)));
        assert_eq!(permits.len(), MOST_AT_ONCE);
        assert!(Permit::take(now + Duration::from_nanos(PROBE_PERMIT_LIFETIME)).is_some());
        permits.pop();
        assert!(Permit::take(now).is_some());
    }
}
