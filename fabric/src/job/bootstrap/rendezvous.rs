//! Gathers every rank's information at rank 0, which checks it and makes the address table.
//!
//! Rank 0 listens on the port of the job's root, and every other rank connects to it.
//!
//! ```text
//! rank r                               rank 0
//!    ── handshake, with a JoinRequest ──▶  its rank, the job's size and its RankInfo
//!                                          ... until all have come, or the first would time out
//!    ◀── its parent, or an error ────────  where to fetch the table, as `tree` describes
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

use super::Bootstrap;
use super::address_table::AddressTable;
use super::rank_info::RankInfo;
use super::tree::{self, Clients};
use crate::connect::acceptor::{Acceptor, ListenSocket};
use crate::connect::handshake::{Incoming, encode};
use crate::job::launch::torchrun::Store;
use crate::job::{Launch, name_ranks};
use crate::settings::Settings;
use crate::task::{before, unless};
use crate::timeouts::RENDEZVOUS_VERDICT;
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

pub async fn run<T>(launch: &Launch, bootstrap: &Bootstrap<T>) -> Result<(AddressTable, Clients)> {
    launch.check_identity()?;
    let settings = &*bootstrap.settings;
    let (id, deadline) =
        (launch.root.id(&launch.job_id), Instant::now() + settings.connect_timeout);
    let store = Store::connect(launch.store.as_ref(), deadline).await?;
    let rendezvous = Rendezvous { launch, bootstrap, settings, id, deadline, store };
    if launch.rank == 0
        && let Some(socket) = launch.root.claim(id, &settings.port_range, deadline).await?
    {
        return rendezvous.serve(socket).await;
    }
    // A second rank 0 joins like any other rank, so that the first can report the duplicate.
    Ok((rendezvous.join().await?, Clients::default()))
}

struct Rendezvous<'a, T> {
    launch: &'a Launch,
    bootstrap: &'a Bootstrap<T>,
    settings: &'a Settings,
    id: u64,
    deadline: Instant,
    store: Store,
}

impl<T> Rendezvous<'_, T> {
    async fn join(&self) -> Result<AddressTable> {
        let Launch { rank, size, ref root, .. } = *self.launch;
        let request = |info| {
            self.store.check()?;
            let time_left = self.deadline.saturating_duration_since(Instant::now());
            encode(&JoinRequest { rank, size, time_left, info })
        };
        let connected =
            self.bootstrap.call_root(self.launch, self.id, self.deadline, request).await;
        let action = format!("cannot meet rank 0 at {root}");
        let mut connection = connected.map_err(|error| error.during(action).blaming([0]))?;
        tracing::debug!(rank, "rank 0 has the address");
        connection.deadline = self.deadline + RENDEZVOUS_VERDICT;
        let reservation = self.bootstrap.reservation(Some(self.launch));
        let table = tree::receive(connection, reservation, size, self.settings.connect_timeout);
        // An error from rank 0 always blames some rank. Any other error is the connection's own.
        table.await.map_err(|error| match error.ranks() {
            [] => error.during("waiting for rank 0 at the rendezvous").blaming([0]),
            _ => error,
        })
    }

    async fn serve(&self, socket: ListenSocket) -> Result<(AddressTable, Clients)> {
        let mut acceptor = Acceptor::new(socket, self.id)?;
        let (mut arrivals, mut refusal) = (Arrivals::new(self.launch.size, self.deadline), None);
        // After a fault rank 0 keeps listening, so that the ranks which come later learn of it too.
        while arrivals.is_waiting() {
            let next = before(arrivals.deadline, acceptor.next());
            let incoming = unless(next, self.store.end()).await.flatten();
            self.store.check()?;
            let Some(incoming) = incoming else { break };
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
        let table = table.inspect_err(|error| arrivals.fail(error.clone()))?;
        let clients = Clients::direct(&table, arrivals.connections);
        Ok((table, clients))
    }

    fn admit(&self, incoming: Incoming) -> Result<(JoinRequest, ControlConnection)> {
        let refusal = "OUTRIGGER_SECRET_FILE differs from rank 0's, or is set on only one of them";
        Ok((incoming.purpose()?, incoming.admit(&self.launch.key(self.settings), refusal)?))
    }

    fn compile(&self, arrivals: &mut Arrivals) -> Result<AddressTable> {
        let ends = arrivals.connections.iter().map(|(_, connection)| connection.local.ip());
        let mut reached_by: Vec<_> = ends.sorted().dedup().collect();
        if !reached_by.iter().all(IpAddr::is_loopback) {
            reached_by.retain(|address| !address.is_loopback());
        }
        let own = self.bootstrap.info_by(self.launch, &reached_by);
        let mut infos: Vec<_> = std::mem::take(&mut arrivals.infos).into_values().collect();
        if let Ok(own) = &own {
            infos.iter_mut().flatten().for_each(|info| info.address.borrow_ips(&own.address));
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
    fn new(size: u32, deadline: Instant) -> Self {
        let (infos, connections) = (BTreeMap::new(), Vec::new());
        let fault = reserve_descriptors(size).err();
        Self { size, largest_size: size, deadline, infos, connections, fault }
    }

    fn is_waiting(&self) -> bool {
        self.infos.len() + 1 < self.largest_size as usize && Instant::now() < self.deadline
    }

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
