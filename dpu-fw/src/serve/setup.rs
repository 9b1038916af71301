//! Sets up a session's shards, and then each of its communicators on them.

use std::sync::{Arc, Once, Weak};
use std::time::Instant;

use itertools::Itertools;
use outrigger_core::engine::Config;
use outrigger_core::link::Geometry;
use outrigger_core::offload::{Proxy, geometries};
use outrigger_core::schedule::{Algorithm, Tuning};
use outrigger_fabric::connect::{Connector, EndpointAddress, Identity, establish, link_geometry};
use outrigger_fabric::endpoint::{Notifier, STANDBY, Worker, engine_config, share_cache};
use outrigger_fabric::link::{LinkContext, LinkSpec, verbs};
use outrigger_fabric::session::{
    CommunicatorSpec, SessionInfo, SessionRequest, keep_alive, limit_silence,
};
use outrigger_fabric::task::block_on;
use outrigger_fabric::timeouts::{host_silence, keepalive_interval};
use outrigger_fabric::{ControlConnection, Error, ErrorKind, Result, lock};

use crate::daemon::Daemon;
use crate::proxy_driver::{Communicator, ProxyDriver};
use crate::session::Session;
use crate::shard::{Phase, Shard};
use crate::staging::Lease;

const MAX_COMMUNICATORS: u32 = 4096;
/// What is kept of the name that a host gives. Linux allows no more.
const MAX_NAME_CHARS: usize = 64;

/// Gives each worker a link to the host, and registers it with the listener for its peers'
/// connections. Every wait has the connect timeout, and ends at once if the host leaves or the
/// session is failed.
pub fn open(
    daemon: &Daemon,
    session: &Arc<Session>,
    connection: &mut ControlConnection,
) -> Result<(Arc<EndpointAddress>, Vec<Shard>)> {
    let (settings, workers) = (daemon.listener.settings(), daemon.workers.count());
    keep_alive(connection, keepalive_interval(settings.host_timeout))?;
    limit_silence(connection, host_silence(settings.host_timeout))?;
    connection.deadline = Instant::now() + settings.connect_timeout;
    let SessionRequest { host } = connection.receive_blocking()?;
    lock(&session.status).host = host.node.name.chars().take(MAX_NAME_CHARS).collect();
    let address =
        Arc::new(daemon.listener.address(Some(connection.local.ip())).for_session(&host)?);
    let protection = verbs::Protection::session();
    let worker = |shard| {
        let (notifier, context) = (Notifier::new()?, LinkContext::new(protection));
        let identity = Identity::new(EndpointAddress::clone(&address), shard, Arc::clone(settings));
        let wakeup = notifier.wakeup.clone();
        let connector = Connector::new(&daemon.listener, identity, context.clone(), wakeup)?;
        Ok((Worker::new(connector, notifier.clone(), Default::default())?, notifier, context))
    };
    // This comes before the session's address is sent, so that no daemon can know of the session
    // and find it missing.
    let parts = (0..workers).map(worker).collect::<Result<Vec<_>>>()?;
    connection.send(&SessionInfo { address: Arc::clone(&address), workers })?;

    let geometry = link_geometry(&host, &address);
    let shard = |(mut worker, notifier, context): (Worker<ProxyDriver>, _, _)| {
        let spec = LinkSpec { geometry, leads: false, settings: Arc::clone(settings), context };
        let host_link =
            worker.add_link(block_on(establish(connection, &spec, &host, &address))?)?;
        Ok(Shard { worker, notifier, host_link, phase: Phase::Running, session: session.clone() })
    };
    let shards = parts.into_iter().map(shard).collect::<Result<_>>()?;
    Ok((address, shards))
}

/// Checks what only a faulty host would get wrong.
pub fn check(spec: &CommunicatorSpec, address: &EndpointAddress, workers: u32) -> Result<()> {
    let own = spec.members.get(spec.rank as usize).map(|own| own.address.endpoint);
    let are_distinct = spec.members.iter().map(|it| it.address.endpoint).all_unique();
    let fault = match () {
        () if own != Some(address.endpoint) => "the host's rank is not this session's",
        () if !are_distinct => "the host gives two ranks one session",
        () if !(1..=workers).contains(&spec.workers) => "the host's number of workers is wrong",
        () if spec.members[spec.rank as usize].id >= STANDBY => {
            "the host's id for a communicator is too large"
        }
        () => return Ok(()),
    };
    Err(Error::new(ErrorKind::Protocol, fault))
}

/// A communicator and its drivers, one for each of its workers, if there is room for it.
pub fn drivers(
    daemon: &Daemon,
    session: &Arc<Session>,
    lease: &Arc<Lease>,
    spec: &CommunicatorSpec,
) -> Result<(Weak<Communicator>, Vec<ProxyDriver>)> {
    let &CommunicatorSpec { rank, ref members, workers, timeout, preconnect, .. } = spec;
    let tuning =
        Tuning::new(spec.algorithm.as_deref().and_then(Algorithm::from_name), spec.reproducible);
    let mut config = engine_config(rank, members, spec.geometry(), tuning)?;
    share_cache(rank, members);
    config.stages = true;
    let own = &members[rank as usize];
    let neighbours =
        members.iter().filter(|it| it.address.listener == own.address.listener).count();
    if lock(&session.status).communicators >= MAX_COMMUNICATORS {
        let cause =
            format!("a process may offload at most {MAX_COMMUNICATORS} communicators at once");
        return Err(Error::new(ErrorKind::System, cause));
    }
    let grade = admit(lease, &config, workers, neighbours).map_err(|error| {
        error.during(format_args!("it has no room for {} ranks", members.len()))
    })?;
    session.note_start(spec);
    let communicator = Arc::new(Communicator {
        id: own.id,
        session: Arc::clone(session),
        lease: Arc::clone(lease),
        sharers: neighbours * workers as usize,
        timeout,
        unready: workers.into(),
        failure: Once::new(),
        gate: Default::default(),
    });
    let start_by = preconnect.then(|| Instant::now() + daemon.listener.settings().connect_timeout);
    let driver = |index| {
        let proxy = Proxy::new(config.clone(), index, grade);
        ProxyDriver::new(Arc::clone(&communicator), proxy, index == 0, start_by)
    };
    Ok((Arc::downgrade(&communicator), (0..workers as u16).map(driver).try_collect()?))
}

/// Reserves a communicator's memory. Its possible geometries are graded, largest first, and this
/// returns the first grade that its links have room for.
fn admit(lease: &Lease, config: &Config, workers: u32, neighbours: usize) -> Result<usize> {
    let geometries = Vec::from_iter(geometries(config.geometry(), config.ranks()));
    // One channel to the host and two to each peer, each with credit for some frames in both directions.
    let channels = u64::from(workers) * (2 * u64::from(config.ranks()) - 1);
    let link_bytes = |it: &Geometry| channels * 2 * (it.window() * it.segment_bytes()) as u64;
    let floor_bytes = geometries.last().map_or(0, |&least| config.collective_scratch_bytes(least));
    let link_bytes = Vec::from_iter(geometries.iter().map(link_bytes));
    lease.admit(floor_bytes as u64, &link_bytes, neighbours as u64)
}
