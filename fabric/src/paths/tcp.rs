//! Flows for a probe that are TCP connections.
//!
//! After its hello a connection carries filler one way. Each time the receiver has read some, it
//! answers with an [`Echo`]. A connection that owes nothing has nothing unread either way, so it can
//! become a lane, and keep its path whatever the switches hash.
//!
//! ```text
//! sender ◀── control connection: a token, and a port for each flow ── receiver
//!        ─── each flow: a hello, and then filler ───────────────────▶
//!        ◀── each flow: how much has arrived, and when ──────────────
//! ```

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use outrigger_core::paths::Flows;
use outrigger_core::timing::{Nanos, TCP_JITTER};
use outrigger_core::wire::Le64;
use rustix::event::PollFlags;
use socket2::Socket;

use super::FlowFactory;
use super::auto::{self, Choice};
use crate::link::tcp::Lanes;
use crate::link::tcp::kernel::{discard_stamped, stamp_arrivals};
use crate::link::tcp::listener::Listeners;
use crate::link::tcp::opening::{Opening, Token, bind, hello};
use crate::link::{DrivenLink, LinkSpec, secure_random};
use crate::settings::Settings;
use crate::socket::{is_shortage, send_some};
use crate::task::{pause, ready};
use crate::timeouts::{LIVENESS_CHECK, port_wait};
use crate::{Context, ControlConnection, Error, ErrorKind, Result};

const FILLER_BYTES: usize = 256 << 10;
const CANNOT_ACCEPT: &str = "cannot accept connections to probe with";
const READ_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Echo {
    /// Since the hello.
    received_bytes: Le64,
    /// When the last of them arrived, in nanoseconds on the receiver's clock.
    arrived_at: Le64,
}

pub(super) struct Connections<'a> {
    pub settings: &'a Settings,
    /// How many of the last flows repeat the source port of another, and so need another destination.
    pub repeated: usize,
}

impl Connections<'_> {
    /// Listeners for `flows`. If the port range is full, it waits for other links to finish opening.
    async fn listen(
        &self,
        control: &ControlConnection,
        token: &Token,
        flows: usize,
    ) -> Result<Listeners> {
        let all = Vec::from_iter(0..flows);
        let (first, repeats) = all.split_at(flows.saturating_sub(self.repeated));
        let open =
            |flows| Listeners::open(control.local, &self.settings.port_range, flows, token, 0);
        let open_both = || -> io::Result<_> {
            let mut listeners = open(first)?;
            listeners.append(open(repeats)?);
            Ok(listeners)
        };
        let until = control.deadline_for_lane(port_wait(self.settings.connect_timeout));
        loop {
            match open_both() {
                Err(it) if it.kind() == io::ErrorKind::AddrInUse && Instant::now() < until => {}
                opened => return opened.context(ErrorKind::Connect, CANNOT_ACCEPT),
            }
            pause(LIVENESS_CHECK).await;
        }
    }
}

impl FlowFactory for Connections<'_> {
    type Sender = Sender;
    type Receiver = Vec<ReceivingFlow>;

    async fn open(&self, control: &mut ControlConnection, ports: &[u16]) -> Result<Sender> {
        let (token, peer_ports): (Token, Vec<u16>) = control.receive().await?;
        let mut usual_congestion = None;
        let mut connect = |flow: usize| {
            let peer_port = *peer_ports.get(flow).ok_or(io::ErrorKind::NotFound)?;
            let socket = bind(control.local, ports[flow])?;
            usual_congestion = socket.tcp_congestion().ok();
            // BBR and its like take care to build no queue. Every kernel has Reno, for any user.
            let _ = socket.set_tcp_congestion(b"reno");
            Opening::connect(socket, control.peer, peer_port, hello(&token, flow, 0))
        };
        let flows = (0..ports.len()).map(|flow| match connect(flow) {
            Err(error) if is_shortage(&error) => Err(error),
            // If another program has the port, the flow is dead from the start.
            opening => {
                Ok(SendingFlow { opening: opening.unwrap_or_default(), ..SendingFlow::default() })
            }
        });
        let flows = flows.collect::<io::Result<_>>();
        let flows = flows.context(ErrorKind::System, "cannot open connections to probe with")?;
        let (filler, control) = (vec![0; FILLER_BYTES], control.duplicate()?);
        Ok(Sender { flows, filler, usual_congestion, control, opened: Instant::now() })
    }

    /// Accepts and echoes flows until the peer sends a message, or the deadline of `control` passes.
    async fn receive(
        &self,
        control: &mut ControlConnection,
        count: usize,
    ) -> Result<Self::Receiver> {
        let token = secure_random()?;
        let mut listeners = self.listen(control, &token, count).await?;
        control.send(&(token, listeners.ports(count)))?;
        let mut flows = Vec::from_iter((0..count).map(|_| ReceivingFlow::default()));
        let mut scratch = vec![0; READ_BYTES];
        while Instant::now() < control.deadline {
            let interests =
                flows.iter().map(|it| Some((it.socket.as_ref()?.as_fd(), PollFlags::IN)));
            let waiting =
                wait(interests.chain(listeners.interests().map(Some)), control, control.deadline);
            let Some(ready) = waiting.await else { break };
            for &index in ready.iter().filter(|&&index| index < count) {
                flows[index].advance(&mut scratch).context(ErrorKind::System, CANNOT_ACCEPT)?;
            }
            if ready.last().is_some_and(|&index| index >= count) {
                for (index, socket) in
                    listeners.accept().context(ErrorKind::System, CANNOT_ACCEPT)?
                {
                    stamp_arrivals(&socket, true);
                    flows[index].socket = Some(socket);
                }
            }
        }
        Ok(flows)
    }
}

/// Waits for one of `interests`, at most until the given time. Returns the indices of those that are
/// ready, or `None` if the peer has sent a message.
async fn wait(
    interests: impl Iterator<Item = Option<(BorrowedFd<'_>, PollFlags)>>,
    control: &ControlConnection,
    until: Instant,
) -> Option<Vec<usize>> {
    let (mut indices, mut watched): (Vec<_>, Vec<_>) =
        interests.enumerate().filter_map(|(index, interest)| Some((index, interest?))).unzip();
    watched.push((control.stream().as_fd(), PollFlags::IN));
    let mut are_ready = ready(&watched, Some(until)).await.into_iter();
    indices.retain(|_| are_ready.next() == Some(true));
    (are_ready.next() == Some(false)).then_some(indices)
}

pub(super) async fn establish(
    control: &mut ControlConnection,
    spec: &LinkSpec,
) -> Result<Box<dyn DrivenLink>> {
    let mut lanes = Lanes::agree(control, spec).await?;
    if lanes.is_auto {
        let factory = Connections { settings: &spec.settings, repeated: 0 };
        match auto::choose(control, spec.leads, &factory, lanes.ports.len()).await? {
            Choice::Unpinned(count) => lanes.ports = vec![(None, None); count],
            Choice::Pinned { flows, mut sender, mut receiver } => {
                lanes.ports = flows.iter().map(|(a, b)| (Some(a.port), Some(b.port))).collect();
                for (ours, theirs) in flows {
                    let incoming = receiver.get_mut(theirs.index).and_then(ReceivingFlow::take);
                    lanes.sockets.push([sender.take(ours.index), incoming]);
                }
            }
        }
    }
    if lanes.sockets.iter().flatten().any(Option::is_none) {
        let message = format!("a connection to {} broke as it was probed", control.peer.ip());
        return Err(Error::new(ErrorKind::Connect, message));
    }
    lanes.open(control, spec).await
}

pub(super) struct Sender {
    flows: Vec<SendingFlow>,
    filler: Vec<u8>,
    /// The congestion control that a socket has by default.
    usual_congestion: Option<Vec<u8>>,
    /// It is silent until the probe is over, unless the peer gives up.
    control: ControlConnection,
    opened: Instant,
}

#[derive(Default)]
struct SendingFlow {
    opening: Opening,
    given_bytes: u64,
    written_bytes: u64,
    arrived_bytes: u64,
    arrived_at: Nanos,
    partial_echo: Vec<u8>,
}

impl Sender {
    /// The socket of a flow that owes nothing, as an ordinary connection.
    fn take(&mut self, flow: usize) -> Option<Socket> {
        let socket = self.flows[flow].opening.take()?;
        if let Some(congestion) = &self.usual_congestion {
            // If this fails the lane keeps Reno, which works too.
            let _ = socket.set_tcp_congestion(congestion);
        }
        Some(socket)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        for socket in self.flows.iter().filter_map(|flow| flow.opening.socket()) {
            // A reset sends no more of a burst, and leaves no port in TIME_WAIT.
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
    }
}

impl SendingFlow {
    /// Moves what can be moved without waiting.
    fn advance(&mut self, filler: &[u8], reads: bool) {
        if self.write(filler).and_then(|()| if reads { self.read() } else { Ok(()) }).is_err() {
            self.opening = Opening::Closed;
        }
    }

    fn write(&mut self, filler: &[u8]) -> io::Result<()> {
        self.opening.advance()?;
        let Some(socket) = self.opening.socket() else { return Ok(()) };
        while self.written_bytes < self.given_bytes {
            let len = (self.given_bytes - self.written_bytes).min(filler.len() as u64) as usize;
            match send_some(socket, &filler[..len])? {
                0 => break,
                written => self.written_bytes += written as u64,
            }
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<()> {
        const ECHO_BYTES: usize = size_of::<Echo>();
        let Some(mut socket) = self.opening.socket() else { return Ok(()) };
        let (mut bytes, echoes) = ([0; 64 * ECHO_BYTES], &mut self.partial_echo);
        match socket.read(&mut bytes) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
            len => echoes.extend_from_slice(&bytes[..len?]),
        }
        let Some(last) = echoes.chunks_exact(ECHO_BYTES).next_back() else { return Ok(()) };
        let echo: Echo = bytemuck::pod_read_unaligned(last);
        echoes.drain(..echoes.len() / ECHO_BYTES * ECHO_BYTES);
        if !(self.arrived_bytes..=self.written_bytes).contains(&echo.received_bytes.get()) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        (self.arrived_bytes, self.arrived_at) = (echo.received_bytes.get(), echo.arrived_at.get());
        Ok(())
    }

    fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let Some(socket) = self.opening.socket() else { return self.opening.interest() };
        let mut events = PollFlags::IN;
        events.set(PollFlags::OUT, self.written_bytes < self.given_bytes);
        (self.arrived_bytes < self.given_bytes).then(|| (socket.as_fd(), events))
    }
}

impl Flows for Sender {
    const JITTER: Nanos = TCP_JITTER;

    fn count(&self) -> usize {
        self.flows.len()
    }

    fn now(&self) -> Nanos {
        self.opened.elapsed().as_nanos() as Nanos
    }

    fn send(&mut self, flow: usize, bytes: u64) {
        self.flows[flow].given_bytes += bytes;
        self.flows[flow].advance(&self.filler, false);
    }

    fn owed_bytes(&self, flow: usize) -> u64 {
        self.flows[flow].given_bytes - self.flows[flow].arrived_bytes
    }

    fn arrived_at(&self, flow: usize) -> Nanos {
        self.flows[flow].arrived_at
    }

    async fn wait(&mut self, until: Nanos) -> bool {
        let interests = self.flows.iter().map(SendingFlow::interest);
        let until = self.opened + Duration::from_nanos(until);
        let Some(ready) = wait(interests, &self.control, until).await else { return false };
        ready.into_iter().for_each(|flow| self.flows[flow].advance(&self.filler, true));
        true
    }
}

#[derive(Default)]
pub(super) struct ReceivingFlow {
    socket: Option<Socket>,
    received_bytes: u64,
}

impl ReceivingFlow {
    /// Its socket, as an ordinary connection.
    fn take(&mut self) -> Option<Socket> {
        self.socket.take().inspect(|socket| stamp_arrivals(socket, false))
    }

    /// Reads and echoes. A flow that breaks is closed, and only a shortage on this host is an error.
    fn advance(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        let Some(socket) = &self.socket else { return Ok(()) };
        match discard_stamped(socket, scratch) {
            Ok((len, time)) => {
                self.received_bytes += len as u64;
                let echo = Echo {
                    received_bytes: Le64::new(self.received_bytes),
                    arrived_at: Le64::new(time),
                };
                // There is always room, unless the peer has stopped reading.
                if send_some(socket, bytemuck::bytes_of(&echo)).ok() != Some(size_of::<Echo>()) {
                    self.socket = None;
                }
            }
            Err(error) if is_shortage(&error) => return Err(error),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => self.socket = None,
        }
        Ok(())
    }
}
