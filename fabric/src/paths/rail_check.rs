//! Tries each rail that a link would have, on a link of its own so that no other can stand in for it.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::transfer::Transfer;
use crate::link::{DrivenLink, LaneStats, LinkSpec, LinkStats, Transport};
use crate::timeouts::CHECK_VERDICT;
use crate::{ControlConnection, Error, ErrorKind, Result};

/// What became of checked data on one rail. Each pair has this end's value first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RailCheck {
    /// `None` if the two ends did not get as far as choosing one.
    pub transport: Option<Transport>,
    /// Its devices and addresses, for a person to read.
    pub rail: String,
    /// Of each lane. It is empty where that is not known.
    pub source_ports: [Vec<Option<u16>>; 2],
    /// The bits a second that each end sent.
    pub rates: Result<[f64; 2]>,
}

impl RailCheck {
    pub fn failed(transport: Option<Transport>, error: Error) -> Self {
        Self { transport, rail: String::new(), source_ports: Default::default(), rates: Err(error) }
    }

    /// Moves data over `link` until `deadline` at the latest, and compares notes with the peer.
    pub(super) fn of_link(
        control: &mut ControlConnection,
        mut link: Box<dyn DrivenLink>,
        leads: bool,
        deadline: Instant,
    ) -> Result<Self> {
        let mut transfer = Transfer { link: link.as_mut(), deadline };
        let rate = transfer.both_ways(leads);
        let stats = transfer.link.stats();
        let rate = rate.and_then(|rate| lanes_at_fault(&stats).map_or(Ok(rate), Err));
        let ports = Vec::from_iter(stats.lanes.iter().map(|lane| lane.source_port));
        control.deadline = deadline.max(Instant::now()) + CHECK_VERDICT;
        control.send(&(&ports, &rate))?;
        // The peer may still need this end's last frames.
        transfer.deadline = control.deadline;
        let (their_ports, theirs): (_, Result<f64>) = transfer.until(|_| control.try_receive())?;
        Ok(Self {
            transport: Some(link.transport()),
            rail: link.rails().concat(),
            source_ports: [ports, their_ports],
            rates: theirs
                .map_err(|it| it.during("at the second rank"))
                .and_then(|it| Ok([rate?, it])),
        })
    }
}

/// Names the lanes that failed while others carried the data, if any did.
pub fn lanes_at_fault(LinkStats { lanes, failovers, .. }: &LinkStats) -> Option<Error> {
    let name = |(index, lane): (usize, &LaneStats)| match lane.source_port {
        Some(port) => format!("lane {index} (source port {port}) is down"),
        None => format!("lane {index} is down"),
    };
    let down = Vec::from_iter(lanes.iter().enumerate().filter(|(_, it)| it.is_down).map(name));
    let fault = match (&down[..], failovers) {
        ([], 0) => return None,
        ([], _) => "a lane failed, and came back".to_owned(),
        _ => down.join(", "),
    };
    Some(Error::new(ErrorKind::Connect, fault))
}

/// Checks each rail with the other end of `control`, which does the same. It blocks the thread, for
/// little longer than the deadline of `control`.
pub(crate) async fn check_rails(
    control: &mut ControlConnection,
    spec: &LinkSpec,
    transport: Transport,
) -> Vec<RailCheck> {
    let (deadline, mut checks) = (control.deadline, Vec::new());
    let checked = match transport {
        #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
        Transport::Verbs => super::verbs::check_rails(control, spec, &mut checks).await,
        _ => (super::establish(control, spec, transport).await)
            .and_then(|link| RailCheck::of_link(control, link, spec.leads, deadline))
            .map(|check| checks.push(check)),
    };
    if let Err(error) = checked {
        control.refuse(&error);
        checks.push(RailCheck::failed(Some(transport), error));
    }
    checks
}
