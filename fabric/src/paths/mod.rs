//! Probes the paths between two processes, to choose a link's lanes or to report them.
//!
//! [`outrigger_core::paths`] decides what to send and what it means. This module makes the flows out
//! of TCP connections or QPs, and has the two ends take turns over their control connection:
//!
//! ```text
//! the end that leads                              the other
//!   ├◀──────────── how many flows each has ────────────▶┤
//!   ├── opens its flows, and probes them ──────────────▶│
//!   ├── what it found ─────────────────────────────────▶│
//!   │◀────────────── opens its flows, and probes them ──┤
//!   │◀───────────────────────────────── what it found ──┤
//! ```

mod auto;
mod finding;
mod rail_check;
mod tcp;
mod transfer;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod verbs;

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use outrigger_core::paths::{Budget, Flows};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::finding::{Conclusion, Finding, Path, ProbeOptions};
pub(crate) use self::rail_check::check_rails;
pub use self::rail_check::{RailCheck, lanes_at_fault};
use crate::link::{self, DrivenLink, LinkSpec, Transport};
use crate::{ControlConnection, Error, ErrorKind, Result};

const MOST_FLOWS: usize = ProbeOptions::MOST_PORTS + finding::REPEATED_PORTS;

/// Sets up a link with the other end of `control`, which does the same. Where the settings leave the
/// lanes to `OUTRIGGER_LANES=auto`, a probe chooses them.
pub async fn establish(
    control: &mut ControlConnection,
    spec: &LinkSpec,
    transport: Transport,
) -> Result<Box<dyn DrivenLink>> {
    let opened = match transport {
        Transport::Shm => return link::shm::establish(control, spec).await,
        Transport::Tcp => tcp::establish(control, spec).await,
        Transport::Verbs => try_verbs(control, spec).await,
    };
    control.finish_setup(opened).await
}

/// Sets up a verbs link. The other end is not yet told of a failure.
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) use verbs::establish as try_verbs;

#[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
pub(crate) async fn try_verbs(
    _: &mut ControlConnection,
    _: &LinkSpec,
) -> Result<Box<dyn DrivenLink>> {
    Err(link::verbs::setup::not_built())
}

/// Probes the paths of each rail with the other end of `control`, which does the same. Returns what
/// holds from this end to that one. Ends that would share memory are probed over TCP.
pub(crate) async fn examine(
    control: &mut ControlConnection,
    spec: &LinkSpec,
    transport: Transport,
    options: &ProbeOptions,
) -> Result<Vec<Finding>> {
    match transport {
        #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
        Transport::Verbs => verbs::examine(control, spec, options).await,
        _ => {
            let ends = (control.local.ip(), control.peer.ip(), Transport::Tcp);
            let factory =
                tcp::Connections { settings: &spec.settings, repeated: finding::REPEATED_PORTS };
            Ok(vec![finding::examine(control, spec.leads, &factory, ends, options).await?])
        }
    }
}

/// A way to make flows to the other end of a control connection.
trait FlowFactory {
    type Sender: Flows;
    type Receiver;

    /// Starts a flow from each of `ports`, while the peer is in [`FlowFactory::receive`].
    async fn open(&self, control: &mut ControlConnection, ports: &[u16]) -> Result<Self::Sender>;

    /// Takes in that many flows until the peer sends a message.
    async fn receive(
        &self,
        control: &mut ControlConnection,
        flows: usize,
    ) -> Result<Self::Receiver>;
}

/// What each end made of its flows, and the flows.
struct BothWays<F: FlowFactory, T> {
    ours: T,
    theirs: T,
    sender: F::Sender,
    receiver: F::Receiver,
}

/// Has each end `work` on flows from its `ports`. They go one after the other, so that answers come
/// back by idle paths.
async fn both_ways<F: FlowFactory, T: Serialize + DeserializeOwned>(
    control: &mut ControlConnection,
    leads: bool,
    factory: &F,
    ports: &[u16],
    work: impl AsyncFnOnce(&mut F::Sender) -> T,
) -> Result<BothWays<F, T>> {
    let flows = control.exchange(&ports.len()).await?;
    if flows > MOST_FLOWS {
        let message = format!("{} wants to probe with {flows} flows", control.peer);
        return Err(Error::new(ErrorKind::Protocol, message));
    }
    let receive = async |control: &mut ControlConnection| -> Result<_> {
        Ok((factory.receive(control, flows).await?, control.receive().await?))
    };
    let early = if leads { None } else { Some(receive(control).await?) };
    let mut sender = factory.open(control, ports).await?;
    let ours = work(&mut sender).await;
    control.send(&ours)?;
    let (receiver, theirs) = match early {
        Some(early) => early,
        None => receive(control).await?,
    };
    Ok(BothWays { ours, theirs, sender, receiver })
}

/// A budget of `time` that ends by `deadline`.
fn budget(time: Duration, deadline: Instant, bytes: u64) -> Budget {
    let time = time.min(deadline.saturating_duration_since(Instant::now()));
    Budget { time: time.as_nanos() as u64, bytes }
}

/// A number that differs from call to call and from process to process. It is no secret.
fn random() -> u64 {
    RandomState::new().hash_one(())
}
