//! Agrees on the lanes over the control connection, and opens their connections.
//!
//! Each end sends every message below, and waits for the other's before it goes on. Steps 2 and 3 are
//! repeated for the connections that step 3 names. If either end has a port range, they also tell
//! each other before step 2 whether they must wait for a free port.
//!
//! ```text
//! 1. ◀── the lanes that it wants, and its token ───────▶  each opens its listeners
//! 2. ◀── the port of each listener ────────────────────▶  each starts to connect
//! 3. ◀── the connections whose two ports were in use ──▶
//! 4. ◀── "all my connections are open" ────────────────▶  frames may follow
//! ```
//!
//! Both ends open connections for a pinned lane. If the end that accepted the control connection
//! cannot reach the other, it says so in step 4. The other end then opens those connections too, from
//! step 2 on.
//!
//! Within one machine, the control connection itself becomes a link's only lane after step 4, and
//! steps 2 and 3 are left out. With a thousand ranks, finding a port to listen at takes milliseconds.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use outrigger_core::timing::LANE_OPEN_TIMEOUT;
use rustix::event::PollFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::link::TcpLink;
use super::listener::Listeners;
use super::opening::{Opening, Token, any_connects};
use super::plan::ConnectionPlan;
use crate::link::{DrivenLink, LinkSpec, secure_random};
use crate::settings::LaneChoice;
use crate::task::{pause, ready};
use crate::timeouts::{RESOURCE_RETRY, SLOW_CONNECT, port_wait};
use crate::{Context, ControlConnection, Error, ErrorKind, Result};

/// How many destination ports a connection tries.
const MOST_PORTS: usize = 16;
/// The same for each port of a range. They are drawn at random, and other links may have all but one.
const TRIES_PER_PORT: usize = 8;

#[derive(Serialize, Deserialize)]
struct Proposal {
    lanes: LaneChoice,
    token: Token,
    /// See [`ControlConnection::was_accepted`].
    #[serde(default)]
    was_accepted: bool,
    /// How many ports its range has, if it has one.
    #[serde(default)]
    range_ports: u16,
}

/// Step 4.
#[derive(PartialEq, Serialize, Deserialize)]
enum Report {
    AllOpen,
    CannotReach,
}

/// The lanes that two ends have agreed on. Both may change them alike before they are opened.
pub(crate) struct Lanes {
    /// Whether a probe of the paths should choose among at most this many.
    pub is_auto: bool,
    /// Each lane's source port at this end and at the peer's.
    pub ports: Vec<(Option<u16>, Option<u16>)>,
    /// Each lane's outgoing and incoming connection, if they are open already.
    pub sockets: Vec<[Option<Socket>; 2]>,
    tokens: [Token; 2],
    /// Whether this end opens the lanes that are not pinned.
    connects: bool,
    /// How many ports the wider of the two ranges has.
    range_ports: usize,
}

impl Lanes {
    pub async fn agree(control: &mut ControlConnection, spec: &LinkSpec) -> Result<Self> {
        let lanes = spec.settings.lanes.resolve(control.local.ip(), control.peer.ip());
        let (was_accepted, range_ports) =
            (control.was_accepted, spec.settings.port_range.count() as u16);
        let ours = Proposal { lanes, token: secure_random()?, was_accepted, range_ports };
        let theirs = control.exchange(&ours).await?;
        let ports =
            ours.lanes.agree(&theirs.lanes).into_iter().zip(theirs.lanes.agree(&ours.lanes));
        Ok(Self {
            is_auto: ours.lanes.is_auto_with(&theirs.lanes),
            ports: ports.collect(),
            sockets: Vec::new(),
            tokens: [ours.token, theirs.token],
            // A firewall or a NAT may let connections pass only the way that the first one went.
            connects: if was_accepted == theirs.was_accepted { spec.leads } else { !was_accepted },
            range_ports: range_ports.max(theirs.range_ports).into(),
        })
    }

    pub async fn open(
        mut self,
        control: &mut ControlConnection,
        spec: &LinkSpec,
    ) -> Result<Box<dyn DrivenLink>> {
        let addresses = [control.local, control.peer];
        let takes_control =
            control.may_become_lane && self.ports == [(None, None)] && self.range_ports == 0;
        let ports = self.ports.into_iter();
        let plan = ConnectionPlan::new(addresses, self.tokens, ports, self.connects, spec);
        let openings = plan.roles.iter().map(|role| {
            let sockets = self.sockets.get_mut(role.lane);
            let socket = sockets.and_then(|sockets| sockets[usize::from(role.receives)].take());
            socket.map_or(Opening::Closed, Opening::Open)
        });
        let openings = openings.collect();
        let mut setup =
            Setup { control, openings, listeners: Listeners::default(), plan, peer_port: 0 };
        let port_wait = port_wait(spec.settings.connect_timeout);
        if takes_control {
            let lane = setup.control.stream().try_clone();
            let lane = lane.and_then(|lane| lane.set_nonblocking(true).map(|()| lane.into()));
            setup.openings[0] =
                Opening::Open(lane.context(ErrorKind::System, setup.cannot_open(0))?);
        } else {
            setup.start_all(self.range_ports, port_wait).await?;
        }
        let cannot_reach = !self.connects && setup.cannot_reach().await;
        if cannot_reach {
            setup.stop_connecting();
        }
        let mut report = setup.wait_for_all().await?;
        if cannot_reach || report == Some(Report::CannotReach) {
            if cannot_reach {
                setup.control.send(&Report::CannotReach)?;
            }
            setup.listeners = Listeners::default();
            setup.plan.open_from_one_end(self.connects);
            setup.start_all(self.range_ports, port_wait).await?;
            report = setup.wait_for_all().await?;
        }
        let Setup { plan, mut openings, .. } = setup;
        let link = TcpLink::new(spec, plan, openings.iter_mut().filter_map(Opening::take))?;
        control.send(&Report::AllOpen)?;
        let report = match report {
            Some(report) => report,
            None => control.receive().await?,
        };
        if report != Report::AllOpen {
            let message = format!("{} gave up TCP lanes that it had to open", control.peer);
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        Ok(Box::new(link))
    }
}

struct Setup<'a> {
    control: &'a mut ControlConnection,
    plan: ConnectionPlan,
    /// By connection.
    openings: Vec<Opening>,
    listeners: Listeners,
    /// Where the latest connection was started to.
    peer_port: u16,
}

impl Setup<'_> {
    /// Steps 2 and 3.
    async fn start_all(&mut self, range_ports: usize, port_wait: Duration) -> Result<()> {
        let (mut unlucky, all) = (0, 0..self.openings.len());
        let tries = MOST_PORTS.max(TRIES_PER_PORT * range_ports);
        for _ in 0..tries {
            let ports = self.listen((range_ports > 0).then_some(port_wait)).await?;
            let ports = self.exchange(ports).await?;
            let taken = all.clone().map(|it| self.connect(it, ports[it])).collect::<Result<_>>()?;
            let taken = self.exchange(taken).await?;
            self.listeners.cancel(|index| taken[index]);
            match self.unstarted().next() {
                Some(index) => unlucky = index,
                None => return Ok(()),
            }
        }
        Err(match range_ports {
            0 => self.error(unlucky, format_args!("each of {tries} destination ports was taken")),
            _ => self.error(
                unlucky,
                "other links from that source port have every free port of the range; widen it",
            ),
        })
    }

    fn first_expected(&self) -> Option<usize> {
        self.listeners.expected().next().map(|(index, _)| index)
    }

    fn unstarted(&self) -> impl Iterator<Item = usize> {
        let is_closed = |&index: &usize| matches!(self.openings[index], Opening::Closed);
        let closed = (0..self.openings.len()).filter(is_closed);
        closed.filter(|&index| self.listeners.expected().all(|(expected, _)| expected != index))
    }

    /// Exchanges a value for each connection.
    async fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: Vec<T>) -> Result<Vec<T>> {
        let theirs = self.control.exchange(&ours).await?;
        if theirs.len() != ours.len() {
            let message = format!("{} counts other TCP lanes than were agreed", self.control.peer);
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        Ok(theirs)
    }

    /// Listens for the connections that need it. Returns each connection's new port, or 0.
    ///
    /// With a `port_wait`, both ends wait until both have a port. Neither keeps its own meanwhile, so
    /// links that are opening at once cannot deadlock.
    async fn listen(&mut self, port_wait: Option<Duration>) -> Result<Vec<u16>> {
        let wanted = Vec::from_iter(self.unstarted().filter(|&index| !self.plan.connects(index)));
        let until = self.control.deadline_for_lane(port_wait.unwrap_or_default());
        loop {
            let listeners = match self.plan.listen(&wanted, 0) {
                Err(it) if it.kind() == io::ErrorKind::AddrInUse && Instant::now() < until => None,
                opened => {
                    let opened = opened.context(ErrorKind::Connect, "cannot listen");
                    Some(opened.map_err(|error| error.during(self.cannot_open(wanted[0])))?)
                }
            };
            let peer_waits =
                port_wait.is_some() && self.control.exchange(&listeners.is_none()).await?;
            if let Some(listeners) = listeners.filter(|_| !peer_waits) {
                let ports = listeners.ports(self.openings.len());
                self.listeners.append(listeners);
                return Ok(ports);
            }
            // A random pause keeps two links from taking each other's port time after time.
            pause(RESOURCE_RETRY.mul_f32(1.0 + f32::from(secure_random::<u8>()?) / 64.0)).await;
        }
    }

    /// Starts to connect if that is this end's part. Returns whether it needs another `port`.
    fn connect(&mut self, index: usize, port: u16) -> Result<bool> {
        if !self.plan.connects(index) || !matches!(self.openings[index], Opening::Closed) {
            return Ok(false);
        }
        let socket =
            self.plan.bind(index).context(ErrorKind::Connect, "cannot bind the source port");
        let socket = socket.map_err(|error| error.during(self.cannot_open(index)))?;
        self.openings[index] = match self.plan.connect(socket, index, 0, port) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => return Ok(true),
            opening => opening.context(ErrorKind::Connect, self.cannot_open(index))?,
        };
        self.peer_port = port;
        Ok(false)
    }

    /// Whether no connection gets through to the peer, not even one from a port that is not pinned.
    /// If any does, the others have a dead path, which is an error.
    async fn cannot_reach(&self) -> bool {
        let deadline = self.control.deadline_for_lane(Duration::from_nanos(LANE_OPEN_TIMEOUT));
        let mut sockets = Vec::from_iter(self.openings.iter().filter_map(Opening::connecting));
        let soon = deadline.min(Instant::now() + SLOW_CONNECT);
        if sockets.is_empty() || any_connects(sockets.clone(), soon).await {
            return false;
        }
        let Ok(unpinned) = self.plan.connect_unpinned(self.peer_port) else { return false };
        sockets.push(&unpinned);
        !any_connects(sockets, deadline).await
    }

    fn stop_connecting(&mut self) {
        for opening in self.openings.iter_mut().filter(|it| it.connecting().is_some()) {
            *opening = Opening::Closed;
        }
    }

    /// Returns the peer's report, if that has come meanwhile.
    async fn wait_for_all(&mut self) -> Result<Option<Report>> {
        let timeout = Duration::from_nanos(LANE_OPEN_TIMEOUT);
        let connect_deadline = self.control.deadline_for_lane(timeout);
        // A hello that is late is no fault of the path until the peer says that it has sent it.
        let (mut listen_deadline, mut report) = (self.control.deadline, None);
        loop {
            for index in 0..self.openings.len() {
                let advanced = self.openings[index].advance();
                if advanced.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::ConnectionReset) {
                    self.await_peers_error().await?;
                }
                advanced.context(ErrorKind::Connect, self.cannot_open(index))?;
            }
            if let Some(first) = self.first_expected() {
                let accepted = self.listeners.accept();
                for (index, socket) in
                    accepted.context(ErrorKind::Connect, self.cannot_open(first))?
                {
                    self.openings[index] = Opening::Open(socket);
                }
            }
            let connecting = self.openings.iter().position(|it| it.connecting().is_some());
            let listening = self.first_expected();
            let Some(late) = connecting.or(listening) else { return Ok(report) };
            let deadline = if connecting.is_some() { connect_deadline } else { listen_deadline };
            if Instant::now() >= deadline {
                let cause = "nothing got through; check the firewalls and routes on its path";
                return Err(self.error(late, cause));
            }
            let mut watched = Vec::from_iter(self.openings.iter().filter_map(Opening::interest));
            watched.extend(self.listeners.interests());
            let control_index = watched.len();
            watched
                .extend(report.is_none().then(|| (self.control.stream().as_fd(), PollFlags::IN)));
            if ready(&watched, Some(deadline)).await.get(control_index) == Some(&true) {
                report = Some(self.control.receive().await?);
                if report == Some(Report::CannotReach) {
                    return Ok(report);
                }
                listen_deadline = self.control.deadline_for_lane(timeout);
            }
        }
    }

    /// A peer that gives up resets the connections at its listeners just before it says why.
    async fn await_peers_error(&mut self) -> Result<()> {
        let deadline = self.control.deadline_for_lane(SLOW_CONNECT);
        if ready(&[(self.control.stream().as_fd(), PollFlags::IN)], Some(deadline)).await[0] {
            self.control.receive::<Report>().await?;
        }
        Ok(())
    }

    fn error(&self, index: usize, cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Connect, cause).during(self.cannot_open(index))
    }

    fn cannot_open(&self, index: usize) -> String {
        format!("cannot open {}", self.plan.describe(index))
    }
}
