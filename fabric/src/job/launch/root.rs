//! The root is the host and port of the rendezvous. This is how rank 0 takes the port, and how the
//! other ranks find it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Instant;
use std::{fmt, io};

use itertools::Itertools;
use outrigger_core::config::{HostPort, Quoted};

use crate::connect::acceptor::ListenSocket;
use crate::connect::attempts::{Attempts, Failure};
use crate::connect::digest;
use crate::settings::PortRange;
use crate::socket::{self, EVERYWHERE};
use crate::task::pause;
use crate::timeouts::{LIVENESS_CHECK, SLOW_CONNECT};
use crate::{Context, ErrorKind, Result};

/// Ports that a job may pick for itself. They lie below the kernel's ephemeral range, torchrun's
/// defaults and Kubernetes' node ports.
const DERIVED_PORTS: Range<u16> = 20_000..29_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    /// Rank 0 is on one of these.
    pub hosts: Vec<String>,
    pub port: u16,
    /// The port to use when another program holds the first.
    spare: Option<u16>,
    /// The port that was derived for the job, if `port` was not given. A range does not change it.
    derived: Option<u16>,
}

impl Root {
    /// Exactly `host:port`. Given a job id, the port may be left out.
    pub fn parse(text: &str, job_id: Option<&str>) -> Result<Self, String> {
        let HostPort { host, port } = text.parse()?;
        match (port, job_id) {
            (Some(port), _) => Ok(Self { hosts: vec![host], port, spare: None, derived: None }),
            (None, Some(job_id)) => Ok(Self::derived(vec![host], job_id)),
            (None, None) => Err(format!("{} has no port; expected HOST:PORT", Quoted(text))),
        }
    }

    /// At ports that every rank works out from `seed`.
    pub fn derived(hosts: Vec<String>, seed: &str) -> Self {
        let port = |label: &str| {
            let offset = digest(format!("{label} {seed}")) % DERIVED_PORTS.len() as u64;
            DERIVED_PORTS.start + offset as u16
        };
        let (port, spare) = (port("first"), Some(port("spare")));
        Self { hosts, port, spare, derived: Some(port) }
    }

    /// At `MASTER_PORT`, unless PyTorch's store is known or found to be there.
    pub fn beside_store(hosts: Vec<String>, port: u16, is_taken: bool, job_id: &str) -> Self {
        let derived = Self::derived(hosts, &format!("{port} {job_id}"));
        if is_taken {
            derived
        } else {
            Self { port, spare: Some(derived.port), derived: None, ..derived }
        }
    }

    /// With the port that `range` keeps for rendezvous in place of those that were derived.
    pub fn within(self, range: &PortRange) -> Self {
        match (range.rendezvous_port(), self.derived) {
            (None, _) => self,
            (Some(port), Some(_)) => Self { port, spare: None, ..self },
            (Some(port), None) => Self { spare: self.spare.and(Some(port)), ..self },
        }
    }

    /// The id with which this job's rendezvous greets its clients.
    pub fn id(&self, job_id: &str) -> u64 {
        digest(format!("rendezvous {} {job_id}", self.derived.unwrap_or(self.port)))
    }

    /// The loopback address, if the job is confined to it. A name that merely resolves to loopback
    /// here does not count: other hosts may know it by a real address.
    pub fn loopback(&self) -> Option<IpAddr> {
        match &self.hosts[..] {
            [host] if host.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            [host] => host.parse().ok().filter(IpAddr::is_loopback),
            _ => None,
        }
    }

    /// Takes the port for rank 0. `None` if this job has a rank 0 there already.
    pub async fn claim(
        &self,
        id: u64,
        range: &PortRange,
        deadline: Instant,
    ) -> Result<Option<ListenSocket>> {
        let (mut port, mut spare) = (range.inner(self.port), self.spare.map(|it| range.inner(it)));
        loop {
            let address = SocketAddr::new(self.loopback().unwrap_or(EVERYWHERE.into()), port);
            let action = format!("rank 0 cannot listen for the rendezvous on port {port}");
            let error = match ListenSocket::open(address) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => error,
                opened => return opened.map(Some).context(ErrorKind::Connect, action),
            };
            let local = (self.loopback().unwrap_or(Ipv4Addr::LOCALHOST.into()), port).into();
            let mut holder = Attempts::new(vec![local], Instant::now() + SLOW_CONNECT);
            holder.expected = Some(id);
            if holder.await_greeting().await.is_ok() {
                return Ok(None);
            }
            // Another job's rendezvous, or a connection that is closing, soon frees the port.
            let is_passing =
                matches!(holder.failure(), Some(Failure::OtherListener | Failure::Refused));
            if is_passing && Instant::now() < deadline {
                pause(LIVENESS_CHECK).await;
            } else if let Some(spare) = spare.take().filter(|_| !is_passing) {
                port = spare;
            } else if holder.failure() == Some(Failure::OtherListener) {
                let cause = io::Error::other("it belongs to another job");
                return Err(cause).context(ErrorKind::Connect, action);
            } else {
                return Err(error).context(ErrorKind::Connect, action);
            }
        }
    }

    /// Starts to look for the rendezvous `id`, which need not be up yet.
    pub async fn attempts(
        &self,
        id: u64,
        range: &PortRange,
        deadline: Instant,
    ) -> Result<Attempts<'static>> {
        // In a cluster that is still starting, a name may take a while to exist.
        let targets = loop {
            match self.resolve() {
                Err(_) if Instant::now() + SLOW_CONNECT < deadline => pause(SLOW_CONNECT).await,
                targets => break targets?,
            }
        };
        let at = |port| {
            targets.iter().copied().map(move |mut target| {
                // Rank 0's own machine is on this side of its port mapping.
                let inner = range.inner(port);
                let is_inside = inner != port && !socket::is_foreign(target.ip());
                target.set_port(if is_inside { inner } else { port });
                target
            })
        };
        let spares = self.spare.into_iter().flat_map(at).collect();
        let mut attempts = Attempts::new(at(self.port).collect(), deadline);
        (attempts.expected, attempts.spares, attempts.retry_until) = (Some(id), spares, deadline);
        Ok(attempts)
    }

    /// Fails only if no host has an address.
    fn resolve(&self) -> Result<Vec<SocketAddr>> {
        if let Some(loopback) = self.loopback() {
            return Ok(vec![(loopback, self.port).into()]);
        }
        let (found, failures): (Vec<_>, Vec<_>) =
            self.hosts.iter().map(|host| socket::resolve(host, self.port)).partition_result();
        let targets = found.concat();
        failures.into_iter().next().filter(|_| targets.is_empty()).map_or(Ok(targets), Err)
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts[..] {
            [host] => HostPort { host: host.clone(), port: Some(self.port) }.fmt(f),
            hosts => write!(f, "port {} of the {} listed hosts", self.port, hosts.len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::task::block_on;

    #[test]
    fn the_port_of_torchruns_store_is_never_used() {
        let root = |port, is_taken| Root::beside_store(vec!["n0".into()], port, is_taken, "none");
        assert_eq!(root(29500, false).port, 29500);
        assert!(DERIVED_PORTS.contains(&root(29500, true).port));
        assert_ne!(root(29500, true).port, root(29501, true).port);
    }

    #[test]
    fn ranks_move_to_the_spare_port_when_another_program_has_the_first() {
        let bind = || ListenSocket::open((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let (store, spare) = (bind(), bind());
        let [port, spare_port] = [&store, &spare].map(|socket| socket.address().port());
        let root =
            Root { hosts: vec!["127.0.0.1".into()], port, spare: Some(spare_port), derived: None };
        let (tasks, deadline) =
            (crate::task::Tasks::new(true).unwrap(), Instant::now() + Duration::from_secs(30));
        spare.close();
        let range = PortRange::default();
        let socket = block_on(root.claim(7, &range, deadline)).unwrap().unwrap();
        let mut acceptor = crate::connect::acceptor::Acceptor::new(socket, 7).unwrap();
        tasks.spawn(async move { while acceptor.next().await.is_ok() {} });
        let mut attempts = block_on(root.attempts(7, &range, deadline)).unwrap();
        let (reached, ..) = block_on(attempts.await_greeting()).unwrap();
        assert_eq!(reached.port(), spare_port);
        tasks.cancel();
    }
}
