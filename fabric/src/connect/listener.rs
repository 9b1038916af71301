//! One TCP listener for all of an endpoint's, or a daemon's, incoming connections.
//!
//! A client states its [`Purpose`] in the handshake. The listener finds the service that has
//! registered for it, authenticates the client with that service's key, and hands the connection
//! over.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};

use super::acceptor::{Acceptor, ListenSocket};
use super::admission::HostIdentity;
use super::endpoint_address::{best_first, has_rdma};
use super::handshake::Incoming;
use super::{EndpointAddress, Generation, Identity, Key, PeerId, SessionPolicy};
use crate::lock;
use crate::settings::{InterfaceAddress, Settings, interface_addresses};
use crate::task::Tasks;
use crate::timeouts::WARNING_INTERVAL;
use crate::{Context, ControlConnection, Error, ErrorKind, Result};

#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    Session(HostIdentity),
    Status(HostIdentity),
    /// To speak to an endpoint, or to one worker's part of it.
    Peer {
        to: PeerId,
        shard: u32,
        from: Box<EndpointAddress>,
        request: PeerRequest,
    },
}

/// What a host comes to a daemon for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visit {
    Session,
    Status,
}

/// What one endpoint wants of another. Each endpoint has its own id for a communicator, and a
/// request has the server's. A rank in a request is the client's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum PeerRequest {
    Link(Generation),
    /// A lasting connection for notifications of failures and departures, as the server sees it.
    Monitor(Direction),
    /// How far a communicator has come.
    Status(CommunicatorId),
    /// To join the communicator that its survivors are forming.
    Regroup(CommunicatorId, Rank),
    /// Whether it is regrouping, and what it has decided.
    Decision(CommunicatorId),
    /// An address table, and how often to say "not yet" while the server itself waits for it.
    Table(CommunicatorId, (u64, Rank), Duration),
    /// What the endpoint is doing, with at most so many recent calls.
    Report(u32),
    Probe,
    /// To report what its probes find.
    Findings,
    /// To be the connection that the server has asked for with this token, since it cannot connect.
    Reversed(u64),
}

/// Which way a connection's messages go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Direction {
    In,
    Out,
    Both,
}

impl PeerRequest {
    fn service(self) -> Service {
        if matches!(self, Self::Link(_)) { Service::Links } else { Service::Control }
    }
}

/// The part of an endpoint that handles a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Service {
    Links,
    Control,
}

/// An endpoint, a shard and one of its services.
type ServiceId = (PeerId, u32, Service);
type Handler = dyn Fn(EndpointAddress, PeerRequest, ControlConnection) + Send + Sync;
type HostHandler = dyn Fn(Visit, ControlConnection) + Send + Sync;

struct Shared {
    settings: Arc<Settings>,
    tasks: Tasks,
    handlers: Mutex<HashMap<ServiceId, (Key, Arc<Handler>)>>,
    hosts: OnceLock<(SessionPolicy, Box<HostHandler>)>,
}

/// A listener and its task. Dropping it frees the port at once.
pub struct Listener {
    shared: Arc<Shared>,
    socket: ListenSocket,
    address: EndpointAddress,
}

impl Listener {
    /// Listens at `listen`. `[::]` stands for every address, also on a machine without IPv6.
    pub fn open(listen: SocketAddr, settings: Arc<Settings>) -> Result<Self> {
        Self::with_tasks(listen, settings, Tasks::new(true)?)
    }

    /// The same, with `tasks` for the listener and its siblings for the services.
    pub(crate) fn with_tasks(
        listen: SocketAddr,
        settings: Arc<Settings>,
        tasks: Tasks,
    ) -> Result<Self> {
        let socket = settings
            .port_range
            .listen(listen, ListenSocket::open)
            .context(ErrorKind::System, format_args!("cannot listen on {listen}"))?;
        let mut address = EndpointAddress::local(socket.address().port(), &settings)?;
        address.is_threadless = tasks.threadless().is_some();
        let acceptor = Acceptor::new(socket.clone(), address.listener)?;
        let (handlers, hosts) = (Mutex::default(), OnceLock::new());
        let shared = Arc::new(Shared { settings, tasks, handlers, hosts });
        shared.tasks.spawn(Arc::clone(&shared).serve(acceptor));
        Ok(Self { shared, socket, address })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.socket.address()
    }

    pub fn settings(&self) -> &Arc<Settings> {
        &self.shared.settings
    }

    /// The tasks that end with it.
    pub fn tasks(&self) -> &Tasks {
        &self.shared.tasks
    }

    /// How peers can reach it now. A daemon passes the address by which its host reached it.
    pub fn address(&self, reached_by: Option<IpAddr>) -> EndpointAddress {
        let mut address = self.address_at(&best_first(&self.interfaces(), reached_by));
        // A daemon may have started before its ports were up. A host's address must stay the one
        // that its connector has, or the two ends of a link could choose different transports.
        if reached_by.is_some() {
            address.node.has_rdma = has_rdma(&self.shared.settings);
        }
        address
    }

    /// Its address with these IP addresses, unless the operator chose others or it listens at just
    /// one.
    pub(crate) fn address_at(&self, addresses: &[IpAddr]) -> EndpointAddress {
        match (&self.shared.settings.addresses[..], self.local_addr().ip()) {
            ([], listening) if listening.is_unspecified() => self.address.at(addresses),
            ([], listening) => self.address.at(&[listening]),
            (chosen, _) => self.address.at(chosen),
        }
    }

    /// `address` with its machine's other IP addresses to fall back on, where that is allowed.
    pub(crate) fn with_other_ips(&self, address: EndpointAddress) -> EndpointAddress {
        if self.shared.settings.has_chosen_network || !self.local_addr().ip().is_unspecified() {
            return address;
        }
        address.or_at(&best_first(&self.interfaces(), None))
    }

    /// The addresses of this machine in the families that it listens to.
    fn interfaces(&self) -> Vec<InterfaceAddress> {
        let mut interfaces = interface_addresses().unwrap_or_else(|error| {
            tracing::warn!("{error}; set OUTRIGGER_ADDR");
            Vec::new()
        });
        interfaces.retain(|found| found.address.is_ipv4() || self.local_addr().is_ipv6());
        interfaces
    }

    pub(crate) fn handlers(&self) -> Handlers {
        Handlers(Arc::downgrade(&self.shared))
    }

    /// Starts to admit hosts, for sessions and for status queries alike. Only the first `handler`
    /// counts. It runs on the listener's thread, so it must pass the connection on and not block.
    pub fn serve_hosts(
        &self,
        policy: SessionPolicy,
        handler: impl Fn(Visit, ControlConnection) + Send + Sync + 'static,
    ) {
        self.shared.hosts.get_or_init(|| (policy, Box::new(handler)));
    }

    /// Gives `handler`, which must not block, the connections for one of an endpoint's services.
    pub(crate) fn register(
        &self,
        identity: &Identity,
        service: Service,
        handler: impl Fn(EndpointAddress, PeerRequest, ControlConnection) + Send + Sync + 'static,
    ) -> HandlerGuard {
        let id = (identity.address.endpoint, identity.shard, service);
        let key = identity.key_of(&identity.address);
        lock(&self.shared.handlers).insert(id, (key, Arc::new(handler)));
        HandlerGuard { shared: Arc::clone(&self.shared), id }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.shared.tasks.is_inherited() {
            self.shared.tasks.cancel();
            self.socket.close();
        }
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, mut acceptor: Acceptor) {
        let mut quiet_until = Instant::now();
        loop {
            let Err(error) = acceptor.next().await.and_then(|it| self.dispatch(it)) else {
                continue;
            };
            let is_notable = matches!(error.kind(), ErrorKind::System | ErrorKind::Connect);
            if is_notable && Instant::now() >= quiet_until {
                quiet_until = Instant::now() + WARNING_INTERVAL;
                tracing::warn!("refused a connection: {error}");
            } else {
                tracing::debug!("refused a connection: {error}");
            }
        }
    }

    fn dispatch(&self, mut incoming: Incoming) -> Result<()> {
        incoming.connection.deadline = Instant::now() + self.settings.connect_timeout;
        let (host, visit) = match incoming.purpose()? {
            Purpose::Session(host) => (host, Visit::Session),
            Purpose::Status(host) => (host, Visit::Status),
            Purpose::Peer { to, shard, from, request } => {
                // Services register before anyone can know of their endpoint.
                let Some((key, handler)) = self.find((to, shard, request.service())) else {
                    return Err(incoming.refuse(Error::new(ErrorKind::Aborted, "it has gone")));
                };
                let connection = incoming.admit(&key, "the client lacks this endpoint's key")?;
                handler(*from, request, connection);
                return Ok(());
            }
        };
        let Some((policy, handler)) = self.hosts.get() else { return incoming.defer() };
        if let Some(connection) = policy.admit(incoming, &host, visit, &self.settings)? {
            handler(visit, connection);
        }
        Ok(())
    }

    fn find(&self, id: ServiceId) -> Option<(Key, Arc<Handler>)> {
        lock(&self.handlers).get(&id).cloned()
    }
}

/// A listener's services, for connections that come about in another way.
pub(crate) struct Handlers(Weak<Shared>);

impl Handlers {
    pub fn find(&self, identity: &Identity, request: PeerRequest) -> Option<Arc<Handler>> {
        let id = (identity.address.endpoint, identity.shard, request.service());
        self.0.upgrade()?.find(id).map(|(_, handler)| handler)
    }
}

/// Unregisters a handler when it is dropped.
pub(crate) struct HandlerGuard {
    shared: Arc<Shared>,
    id: ServiceId,
}

impl Drop for HandlerGuard {
    fn drop(&mut self) {
        if !self.shared.tasks.is_inherited() {
            // The handler is dropped after the lock is released.
            let _handler = lock(&self.shared.handlers).remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_daemon_looks_for_rdma_again() {
        let ip = IpAddr::from([127, 0, 0, 1]);
        let mut listener = Listener::open((ip, 0).into(), Arc::default()).unwrap();
        // As if a port had come up or gone down since it opened.
        let has_rdma_now = listener.address.node.has_rdma;
        listener.address.node.has_rdma = !has_rdma_now;
        assert_eq!(listener.address(None).node.has_rdma, !has_rdma_now);
        assert_eq!(listener.address(Some(ip)).node.has_rdma, has_rdma_now);
    }
}
