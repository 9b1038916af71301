//! Where the rendezvous is: how rank 0 takes the port, and how the others find it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use sha2::{Digest, Sha256};

use crate::connect::crew::Crew;
use crate::connect::dial::{self, Dial, Miss};
use crate::connect::lobby::{Door, EVERYWHERE};
use crate::{Context, ErrorKind, Result};

/// Ports that a job may pick for itself. They lie below the kernel's ephemeral range, torchrun's
/// defaults and Kubernetes' node ports.
const DERIVED_PORTS: Range<u16> = 20_000..29_000;

/// A listener that has not greeted by then is some other program's.
const GREETING: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    /// Rank 0 is on one of these.
    hosts: Vec<String>,
    port: u16,
    /// The port to use when another program holds the first.
    spare: Option<u16>,
}

impl Root {
    /// Exactly `host:port`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let parts = text.rsplit_once(':').and_then(|(host, port)| {
            let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            let host = bracketed.or((!host.contains(':')).then_some(host))?;
            Some((host, port.parse().ok()?)).filter(|&(host, port)| !host.is_empty() && port != 0)
        });
        let (host, port) = parts.ok_or_else(|| {
            format!("is {text:?}; expected HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535")
        })?;
        Ok(Self { hosts: vec![host.to_owned()], port, spare: None })
    }

    /// At ports that every rank works out from `seed`.
    pub fn derived(hosts: Vec<String>, seed: &str) -> Self {
        let port = |label: &str| {
            let offset = digest(&format!("{label} {seed}")) % DERIVED_PORTS.len() as u64;
            DERIVED_PORTS.start + offset as u16
        };
        Self { hosts, port: port("first"), spare: Some(port("spare")) }
    }

    /// At `MASTER_PORT`, unless PyTorch's store is known or found to be there.
    pub fn beside_store(hosts: Vec<String>, port: u16, is_taken: bool, job_id: &str) -> Self {
        let derived = Self::derived(hosts, &format!("{port} {job_id}"));
        if is_taken { derived } else { Self { port, spare: Some(derived.port), ..derived } }
    }

    /// What this job's rendezvous greets with.
    pub fn id(&self, job_id: &str) -> u64 {
        digest(&format!("rendezvous {} {job_id}", self.port))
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
    pub fn claim(&self, id: u64, crew: &Crew, deadline: Instant) -> Result<Option<Door>> {
        let (mut port, mut spare) = (self.port, self.spare);
        loop {
            let address = SocketAddr::new(self.loopback().unwrap_or(EVERYWHERE.into()), port);
            let action = format!("rank 0 cannot listen for the rendezvous on port {port}");
            let error = match Door::open(address) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => error,
                opened => return opened.map(Some).context(ErrorKind::Connect, action),
            };
            let local = (self.loopback().unwrap_or(Ipv4Addr::LOCALHOST.into()), port).into();
            let mut holder = Dial::new(vec![local], crew, Instant::now() + GREETING).wanting(id);
            if holder.reach().is_ok() {
                return Ok(None);
            }
            // Another job's rendezvous, or a connection that is closing, soon frees the port.
            let is_passing = matches!(holder.miss(), Some(Miss::Stranger | Miss::Refused));
            if is_passing && Instant::now() < deadline {
                thread::sleep(PAUSE);
            } else if let Some(spare) = spare.take().filter(|_| !is_passing) {
                port = spare;
            } else if holder.miss() == Some(Miss::Stranger) {
                let cause = io::Error::other("it belongs to another job");
                return Err(cause).context(ErrorKind::Connect, action);
            } else {
                return Err(error).context(ErrorKind::Connect, action);
            }
        }
    }

    /// Starts to look for the rendezvous `id`, which need not be up yet.
    pub fn dial<'a>(&self, id: u64, crew: &'a Crew, deadline: Instant) -> Result<Dial<'a>> {
        // In a cluster that is still starting, a name may take a while to exist.
        let targets = loop {
            match self.resolve() {
                Err(_) if Instant::now() + 10 * PAUSE < deadline => thread::sleep(10 * PAUSE),
                targets => break targets?,
            }
        };
        let at = |port| targets.iter().map(move |target| SocketAddr::new(target.ip(), port));
        let spares = self.spare.into_iter().flat_map(at).collect();
        Ok(Dial::new(targets, crew, deadline).wanting(id).with_spares(spares).persisting(deadline))
    }

    /// Fails only if no host has an address.
    fn resolve(&self) -> Result<Vec<SocketAddr>> {
        if let Some(loopback) = self.loopback() {
            return Ok(vec![(loopback, self.port).into()]);
        }
        let (mut targets, mut failure) = (Vec::new(), None);
        for host in &self.hosts {
            match dial::resolve(host, self.port) {
                Ok(found) => targets.extend(found),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.filter(|_| targets.is_empty()).map_or(Ok(targets), Err)
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts[..] {
            [host] if host.contains(':') => write!(f, "[{host}]:{}", self.port),
            [host] => write!(f, "{host}:{}", self.port),
            hosts => write!(f, "port {} of the {} listed hosts", self.port, hosts.len()),
        }
    }
}

fn digest(text: &str) -> u64 {
    let digest = Sha256::digest(text);
    u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
}
