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
use rustix::net::SendFlags;
use socket2::Socket;

use super::FlowFactory;
use super::auto::{self, Choice};
use super::timestamps::{discard_stamped, stamp_arrivals};
use crate::link::tcp::Lanes;
use crate::link::tcp::listener::Listener;
use crate::link::tcp::opening::{Hello, Opening, Token, bind};
use crate::link::{DrivenLink, LinkSpec, secret};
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
    ) -> Result<Vec<Listener>> {
        let expected = Vec::from_iter((0..flows).map(|flow| (flow, Hello::new(token, flow, 0))));
        let (first, repeats) = expected.split_at(flows.saturating_sub(self.repeated));
        let open = |flows| Listener::open_all(control.local, &self.settings.port_range, flows);
        let until = control.deadline_for_lane(port_wait(self.settings.connect_timeout));
        loop {
            match open(first).and_then(|it| Ok(it.into_iter().chain(open(repeats)?).collect())) {
                Err(it) if it.kind() == io::ErrorKind::AddrInUse && Instant::now() < until => {}
                opened => return opened.context(ErrorKind::Connect, CANNOT_ACCEPT),
            }
            pause(LIVENESS_CHECK).await;
        }
    }
}

impl FlowFactory for Connections<'_> {
    type Sender = Sender;
    type Receiver = Receiver;

    async fn open(&self, control: &mut ControlConnection, ports: &[u16]) -> Result<Sender> {
        let (token, peer_ports): (Token, Vec<u16>) = control.receive().await?;
        let mut usual_congestion = None;
        let mut connect = |flow: usize| {
            let peer_port = *peer_ports.get(flow).ok_or(io::ErrorKind::NotFound)?;
            let socket = bind(control.local, ports[flow])?;
            usual_congestion = socket.tcp_congestion().ok();
            // BBR and its like take care to build no queue. Every kernel has Reno, for any user.
            let _ = socket.set_tcp_congestion(b"reno");
            Opening::connect(socket, control.peer, peer_port, Hello::new(&token, flow, 0))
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
    async fn receive(&self, control: &mut ControlConnection, flows: usize) -> Result<Receiver> {
        let token = secret()?;
        let mut listeners = self.listen(control, &token, flows).await?;
        control.send(&(token, Listener::ports(&listeners, flows)))?;
        let flows = (0..flows).map(|_| ReceivingFlow::default());
        let (mut receiver, mut scratch) = (Receiver(flows.collect()), vec![0; READ_BYTES]);
        while let Some([ready, accepting]) = receiver.wait(&listeners, control).await {
            for at in accepting {
                let accepted = listeners[at].accept().context(ErrorKind::System, CANNOT_ACCEPT)?;
                for (index, socket) in accepted {
                    stamp_arrivals(&socket, true);
                    receiver.0[index].opening = Opening::Open(socket);
                }
            }
            listeners.retain(|listener| !listener.expected.is_empty());
            for index in ready {
                match receiver.0[index].advance(&mut scratch) {
                    Err(error) if is_shortage(&error) => {
                        return Err(error).context(ErrorKind::System, CANNOT_ACCEPT);
                    }
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                        receiver.0[index].opening = Opening::Closed;
                    }
                    _ => {}
                }
            }
        }
        Ok(receiver)
    }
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
                let sockets =
                    flows.iter().map(|(a, b)| [sender.take(a.index), receiver.take(b.index)]);
                lanes.sockets = sockets.collect();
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
        let Some(socket) = self.opening.socket() else { return self.opening.interests().pop() };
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
        let interests = self.flows.iter().enumerate();
        let (flows, mut watched): (Vec<_>, Vec<_>) =
            interests.filter_map(|(index, flow)| Some((index, flow.interest()?))).unzip();
        watched.push((self.control.stream().as_fd(), PollFlags::IN));
        let are_ready = ready(&watched, Some(self.opened + Duration::from_nanos(until))).await;
        for (&flow, _) in flows.iter().zip(&are_ready).filter(|&(_, &is_ready)| is_ready) {
            self.flows[flow].advance(&self.filler, true);
        }
        !are_ready[flows.len()]
    }
}

pub(super) struct Receiver(Vec<ReceivingFlow>);

#[derive(Default)]
struct ReceivingFlow {
    opening: Opening,
    received_bytes: u64,
}

impl Receiver {
    /// The socket of the flow that the peer names, as an ordinary connection.
    fn take(&mut self, flow: usize) -> Option<Socket> {
        self.0.get_mut(flow)?.opening.take().inspect(|socket| stamp_arrivals(socket, false))
    }

    /// Returns the flows and the listeners that are ready, or `None` when it is time to stop.
    async fn wait(
        &self,
        listeners: &[Listener],
        control: &ControlConnection,
    ) -> Option<[Vec<usize>; 2]> {
        let sockets = self.0.iter().enumerate().filter_map(|(index, flow)| {
            Some((index, (flow.opening.socket()?.as_fd(), PollFlags::IN)))
        });
        let (mut flows, mut watched): (Vec<_>, Vec<_>) = sockets.unzip();
        let mut accepting = Vec::new();
        for (index, listener) in listeners.iter().enumerate() {
            watched.extend(listener.interests());
            accepting.resize(watched.len() - flows.len(), index);
        }
        watched.push((control.stream().as_fd(), PollFlags::IN));
        control.deadline.checked_duration_since(Instant::now())?;
        let mut are_ready = ready(&watched, Some(control.deadline)).await.into_iter();
        flows.retain(|_| are_ready.next() == Some(true));
        accepting.retain(|_| are_ready.next() == Some(true));
        accepting.dedup();
        (are_ready.next() == Some(false)).then_some([flows, accepting])
    }
}

impl ReceivingFlow {
    fn advance(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        let Some(socket) = self.opening.socket() else { return Ok(()) };
        let (len, time) = discard_stamped(socket, scratch)?;
        self.received_bytes += len as u64;
        let echo =
            Echo { received_bytes: Le64::new(self.received_bytes), arrived_at: Le64::new(time) };
        // There is always room, unless the peer has stopped reading.
        match rustix::net::send(socket, bytemuck::bytes_of(&echo), SendFlags::NOSIGNAL) {
            Ok(len) if len == size_of::<Echo>() => Ok(()),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }
}
