//! Gathers every rank's information at rank 0, which checks it and makes the address table.
//!
//! Rank 0 listens on the job's [root](super::root) port, and every other rank connects to it.
//!
//! ```text
//! rank r                               rank 0
//!    ── handshake, with a JoinRequest ──▶  its rank, the job's size and its RankInfo
//!                                          ... until all have come, or the first would time out
//!    ◀── Directions, or an error ────────  where to fetch the table, as `tree` describes
//! ```
//!
//! A rank with bad settings still connects, and sends its error. Whatever stops the job, rank 0
//! sends the same error to every rank, so all of them name the real cause.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use itertools::Itertools;
use outrigger_core::{MAX_RANKS, Rank};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::address_table::AddressTable;
use super::rank_info::RankInfo;
use super::relay::Relay;
use super::torchrun::Store;
use super::{Bootstrap, Launch, name_ranks, tree};
use crate::connect::acceptor::{Acceptor, ListenSocket};
use crate::connect::handshake::{Incoming, encode};
use crate::connect::{EndpointAddress, Key};
use crate::settings::Settings;
use crate::task::block_on;
use crate::timeouts::{LIVENESS_CHECK, RENDEZVOUS_VERDICT};
use crate::{ControlConnection, Error, ErrorKind, Result};

/// Descriptors that rank 0 needs beyond one for each rank.
const SPARE_DESCRIPTORS: u64 = 256;

#[derive(Serialize, Deserialize)]
struct JoinRequest {
    rank: Rank,
    size: u32,
    /// How much longer the rank will wait.
    time_left: Duration,
    info: Result<RankInfo>,
}

pub fn run<T>(launch: &Launch, bootstrap: &Bootstrap<T>) -> Result<(AddressTable, Relay)> {
    let settings = &*bootstrap.settings;
    launch.check_identity()?;
    let id = launch.root.id(&launch.job_id);
    let deadline = Instant::now() + settings.connect_timeout;
    let key = Key::of_secret(settings).derive(&launch.job_id);
    let store = launch.store.as_ref().map(|(host, port)| Store::connect(host, *port, deadline));
    let store = store.transpose()?;
    let rendezvous = Rendezvous { launch, bootstrap, settings, id, key, deadline, store };
    if launch.rank == 0
        && let Some(socket) = launch.root.claim(id, &settings.port_range, deadline)?
    {
        return rendezvous.serve(socket);
    }
    // A second rank 0 joins like any other rank, so that the first can report the duplicate.
    rendezvous.join()
}

struct Rendezvous<'a, T> {
    launch: &'a Launch,
    bootstrap: &'a Bootstrap<T>,
    settings: &'a Settings,
    id: u64,
    key: Key,
    deadline: Instant,
    store: Option<Store>,
}

impl<T> Rendezvous<'_, T> {
    /// This rank's information, given its ends of the rendezvous' connections. A job that is
    /// confined to loopback has no interface to choose.
    fn info(&self, local_ips: &[IpAddr]) -> Result<RankInfo> {
        let at = |ips: &[IpAddr]| self.bootstrap.info_at(Some(self.launch), Some(ips));
        match self.settings.interfaces.as_ref().filter(|_| self.launch.root.loopback().is_none()) {
            Some(filter) => at(&filter.addresses(local_ips)?),
            None => at(local_ips),
        }
    }

    fn check_store(&self) -> Result<()> {
        self.store.as_ref().map_or(Ok(()), Store::check)
    }

    fn join(&self) -> Result<(AddressTable, Relay)> {
        let Launch { rank, size, ref root, .. } = *self.launch;
        let request = |connection: &ControlConnection| {
            self.check_store()?;
            let time_left = self.deadline.saturating_duration_since(Instant::now());
            let info = self.info(&[connection.local.ip()]);
            encode(&JoinRequest { rank, size, time_left, info })
        };
        let attempts = root.attempts(self.id, &self.settings.port_range, self.deadline);
        let connected = attempts.and_then(|mut it| block_on(it.connect(&self.key, request)));
        let action = format!("cannot meet rank 0 at {root}");
        let mut connection = connected.map_err(|error| error.during(action).blaming([0]))?;
        tracing::debug!(rank, "rank 0 has the address");
        connection.deadline = self.deadline + RENDEZVOUS_VERDICT;
        let (reservation, timeout) = (self.bootstrap.reservation(), self.settings.connect_timeout);
        let receive = tree::receive(connection, reservation.clone(), size..=size, timeout);
        let table = match reservation {
            Ok(reservation) => reservation.control.tasks().run(receive),
            Err(_) => block_on(receive),
        };
        // An error from rank 0 always blames some rank. Any other error is the connection's own.
        table.map_err(|error| match error.ranks() {
            [] => error.during("waiting for rank 0 at the rendezvous").blaming([0]),
            _ => error,
        })
    }

    fn serve(&self, socket: ListenSocket) -> Result<(AddressTable, Relay)> {
        let size = self.launch.size;
        let mut acceptor = Acceptor::new(socket, self.id)?;
        let (deadline, fault) = (self.deadline, reserve_descriptors(size).err());
        let (infos, connections) = Default::default();
        let mut arrivals =
            Arrivals { size, largest_size: size, deadline, infos, connections, fault };
        let mut refusal = None;
        // After a fault rank 0 keeps listening, so that the ranks which come later learn of it too.
        while arrivals.infos.len() + 1 < arrivals.largest_size as usize {
            let poll = self.store.as_ref().map(|_| Instant::now() + LIVENESS_CHECK);
            let until = poll.map_or(arrivals.deadline, |poll| poll.min(arrivals.deadline));
            let incoming = block_on(acceptor.next(Some(until)));
            self.check_store()?;
            let incoming = match incoming {
                Some(incoming) => incoming,
                None if until < arrivals.deadline => continue,
                None => break,
            };
            match incoming.and_then(|incoming| self.admit(incoming)) {
                Ok((request, connection)) => arrivals.add(request, connection),
                Err(error) if error.kind() == ErrorKind::System => {
                    arrivals.fail(error.during("rank 0 at the rendezvous").blaming([0]));
                }
                Err(error) => refusal = Some(error),
            }
        }
        // The next communicator may want this port as soon as any rank has the address table.
        drop(acceptor);
        let table = arrivals.check_complete(refusal).and_then(|()| self.compile(&mut arrivals));
        tree::announce(table, arrivals.connections, self.settings.connect_timeout)
    }

    fn admit(&self, incoming: Incoming) -> Result<(JoinRequest, ControlConnection)> {
        let request = incoming.purpose()?;
        let refusal = "OUTRIGGER_SECRET_FILE differs from rank 0's, or is set on only one of them";
        Ok((request, incoming.admit(&self.key, refusal)?))
    }

    fn compile(&self, arrivals: &mut Arrivals) -> Result<AddressTable> {
        let ends = arrivals.connections.iter().map(|(_, connection)| connection.local.ip());
        let mut reached_by: Vec<_> = ends.sorted().dedup().collect();
        if !reached_by.iter().all(IpAddr::is_loopback) {
            reached_by.retain(|address| !address.is_loopback());
        }
        let own = self.info(&reached_by);
        let mut infos: Vec<_> = std::mem::take(&mut arrivals.infos).into_values().collect();
        // Ranks on rank 0's host may know their own host's name as loopback, which other hosts
        // cannot use. They can be reached wherever rank 0 can.
        let is_confined = |it: &EndpointAddress| it.node.ips.iter().all(IpAddr::is_loopback);
        if let Some(own) = own.as_ref().ok().map(|it| &it.address).filter(|it| !is_confined(it)) {
            for RankInfo { address, .. } in infos.iter_mut().flatten() {
                if address.is_local_to(own) && is_confined(address) {
                    *address = address.at(&own.node.ips).or_at(&own.node.other_ips);
                }
            }
        }
        infos.insert(0, own);
        AddressTable::compile(infos, self.settings)
    }
}

struct Arrivals {
    size: u32,
    /// The largest size that any rank has given. That many are awaited, so that all get the error.
    largest_size: u32,
    /// When the first of them stops waiting.
    deadline: Instant,
    infos: BTreeMap<Rank, Result<RankInfo>>,
    connections: Vec<(Rank, ControlConnection)>,
    fault: Option<Error>,
}

impl Arrivals {
    fn add(&mut self, request: JoinRequest, connection: ControlConnection) {
        let JoinRequest { rank, size, time_left, info } = request;
        let from = connection.peer.ip();
        let fault = if size != self.size || rank >= size {
            Some(format!("the world size is {} on rank 0 but {size} on rank {rank}", self.size))
        } else if rank == 0 || self.infos.contains_key(&rank) {
            Some(format!("duplicate rank {rank}: a second process claims it, from {from}"))
        } else {
            None
        };
        self.largest_size = self.largest_size.max(size.min(MAX_RANKS));
        self.deadline =
            self.deadline.min(Instant::now().checked_add(time_left).unwrap_or(self.deadline));
        if (1..self.largest_size).contains(&rank) {
            self.infos.insert(rank, info);
        }
        self.connections.push((rank, connection));
        let fault = fault.map(|why| Error::new(ErrorKind::Mismatch, why).blaming([rank]));
        if let Some(fault) = self.fault.clone().or(fault) {
            self.fail(fault);
        }
    }

    /// Keeps the first error, and sends it to every rank that is waiting.
    fn fail(&mut self, fault: Error) {
        let fault = self.fault.get_or_insert(fault);
        self.connections.drain(..).for_each(|(_, mut connection)| connection.refuse(fault));
    }

    fn check_complete(&self, refusal: Option<Error>) -> Result<()> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let missing: Vec<_> =
            (1..self.size).filter(|rank| !self.infos.contains_key(rank)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let hint =
            refusal.map_or(String::new(), |why| format!("; a connection was refused: {why}"));
        let (names, size) = (name_ranks(&missing), self.size);
        let message = format!(
            "missing {names} of {size}: not at the rendezvous within OUTRIGGER_CONNECT_TIMEOUT{hint}"
        );
        Err(Error::new(ErrorKind::Timeout, message).blaming(missing))
    }
}

/// Raises the soft limit if it leaves no room for a connection from each of `size` ranks.
pub fn reserve_descriptors(size: u32) -> Result<()> {
    let (needed, limit) = (u64::from(size) + SPARE_DESCRIPTORS, getrlimit(Resource::Nofile));
    let raised = Some(limit.maximum.map_or(needed, |hard| hard.min(needed)));
    if limit.current.is_some_and(|soft| soft < needed) {
        // If this fails, the shortage is reported when it comes.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: raised, ..limit });
    }
    let Some(hard) = limit.maximum.filter(|&hard| hard < u64::from(size)) else { return Ok(()) };
    let message = format!(
        "rank 0 needs {needed} file descriptors to gather {size} ranks, and its limit is {hard}; \
         raise `ulimit -n`"
    );
    Err(Error::new(ErrorKind::System, message).blaming([0]))
}
