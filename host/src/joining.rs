//! The steps that every way of making a communicator shares.

use std::sync::Arc;
use std::time::Instant;

use outrigger_core::schedule::Tuning;
use outrigger_fabric::connect::choose_geometry;
use outrigger_fabric::endpoint::{RankMap, engine_config, share_cache};
use outrigger_fabric::job::{Bootstrap, Group, Launch, listen_address};
use outrigger_fabric::session::SessionInfo;
use outrigger_fabric::settings::Settings;
use serde::{Deserialize, Serialize};

use crate::endpoint::{Claim, Endpoint, Threads};
use crate::handle::Handle;
use crate::offload::{Client, Daemons, Occasion, Reconnector, Session, Sessions};
use crate::runtime::Driver;
use crate::{Communicator, Error, Result};

/// What a rank tells the others about its daemon.
#[derive(Serialize, Deserialize)]
pub enum OffloadStatus {
    HostOnly,
    /// It has no session if its daemon is away.
    Daemon(Option<SessionInfo>),
    /// Its daemon is of no use, and the user allows the job to go on without.
    FallsBack(Error),
}

/// A rank that has connected to its daemon, and has yet to exchange addresses with the other ranks.
pub struct Joining {
    pub bootstrap: Bootstrap<OffloadStatus>,
    session: Option<(Option<Arc<Session>>, Arc<Reconnector>)>,
    endpoint: Result<Arc<Endpoint>>,
    local_rank: u32,
    waits: bool,
    _claim: Option<Claim>,
}

impl Joining {
    /// Bad settings or an unreachable daemon are not an error yet: every rank is to be told of
    /// them.
    pub fn new(
        settings: Result<Arc<Settings>>,
        launch: Option<&Launch>,
        threads: Threads,
        local_rank: u32,
        occasion: Occasion,
    ) -> Result<Self> {
        let claim = settings.clone().and_then(|settings| {
            Endpoint::claim(listen_address(&settings, launch), &settings, threads, local_rank)
        });
        let endpoint = claim.as_ref().map(|claim| Arc::clone(&claim.0)).map_err(Error::clone);
        Ok(Self { _claim: claim.ok(), ..Self::on(endpoint, settings, local_rank, occasion)? })
    }

    /// On the endpoint of `parent`, reaching the other ranks by the addresses that work there.
    pub fn beside(parent: &Parent, settings: Arc<Settings>) -> Result<Self> {
        let endpoint = Ok(Arc::clone(parent.endpoint));
        let joining = Self::on(endpoint, Ok(settings), parent.local_rank, Occasion::Regroup)?;
        Ok(Self { bootstrap: joining.bootstrap.beside(parent.group), ..joining })
    }

    fn on(
        endpoint: Result<Arc<Endpoint>>,
        settings: Result<Arc<Settings>>,
        local_rank: u32,
        occasion: Occasion,
    ) -> Result<Self> {
        let connect = || {
            let (settings, endpoint) = (settings.clone()?, endpoint.clone()?);
            if !settings.offload.enabled {
                return Ok((OffloadStatus::HostOnly, None));
            }
            match endpoint.session(settings.daemon(local_rank)?, &settings, occasion) {
                Ok(daemon) => {
                    let info = daemon.0.as_ref().map(|session| session.info.clone());
                    Ok((OffloadStatus::Daemon(info), Some(daemon)))
                }
                Err(it) if settings.offload.fallback => Ok((OffloadStatus::FallsBack(it), None)),
                Err(error) => Err(error),
            }
        };
        let (status, session) = match connect() {
            Ok((status, session)) => (Ok(status), session),
            Err(error) => (Err(error), None),
        };
        let control = endpoint.as_ref().ok().map(|endpoint| Arc::clone(&endpoint.control));
        let bootstrap = Bootstrap::new(settings, status)?.on(control);
        Ok(Self { bootstrap, session, endpoint, local_rank, waits: true, _claim: None })
    }

    /// Has [`Joining::finish`] return the communicator before it has reached its neighbours. A loss
    /// then fails the communicator on every rank, and not the making of it on some.
    pub fn without_waiting(self) -> Self {
        Self { waits: false, ..self }
    }

    /// Makes the communicator, given a way to `join` the other ranks.
    pub fn finish(
        self,
        join: impl FnOnce(Bootstrap<OffloadStatus>) -> Result<(Group, Vec<OffloadStatus>)>,
    ) -> Result<Communicator> {
        let mut settings = Arc::clone(&self.bootstrap.settings);
        let (group, statuses) = join(self.bootstrap)?;
        let (endpoint, group) = (self.endpoint?, Arc::new(group));
        let mut infos = Vec::new();
        for (rank, status) in statuses.into_iter().enumerate() {
            match status {
                OffloadStatus::Daemon(info) => infos.push(info),
                OffloadStatus::FallsBack(error) if group.rank() == 0 => {
                    tracing::warn!("running on the hosts, because of rank {rank}: {error}");
                }
                _ => {}
            }
        }
        let session = self.session.filter(|_| infos.len() == group.size() as usize);
        let daemons = session.map(|(session, reconnector)| {
            let sessions = session.zip(infos.into_iter().collect());
            Daemons { reconnector, sessions: sessions.map(|(own, infos)| Sessions { own, infos }) }
        });
        let may_fall_back = settings.offload.fallback && daemons.is_some();
        if daemons.is_none() && settings.offload.enabled {
            Arc::make_mut(&mut settings).offload.enabled = false;
        }
        let parent = Parent { endpoint: &endpoint, group: &group, local_rank: self.local_rank };
        if !self.waits {
            return assemble(&parent, settings, daemons, None);
        }
        let start_by = Instant::now() + settings.connect_timeout;
        let start = |world: Communicator| {
            let handle = &world.handle;
            let state = handle.wait(handle.lock(), None, |driver| !driver.is_starting());
            let outcome = handle.driver(&state).start_failure().map_or(Ok(()), Err);
            drop(state);
            // No rank may go on with its daemon while another's can still fail to start.
            outcome.and_then(|()| if may_fall_back { world.barrier() } else { Ok(()) })?;
            Ok(world)
        };
        let started =
            assemble(&parent, Arc::clone(&settings), daemons, Some(start_by)).and_then(start);
        match started.map_err(|error| endpoint.control.tasks().run(group.report_cause(error))) {
            Err(error) if may_fall_back => fall_back(&parent, settings, error),
            outcome => outcome,
        }
    }
}

/// A group on its endpoint, from which a communicator is made.
pub struct Parent<'a> {
    pub endpoint: &'a Arc<Endpoint>,
    pub group: &'a Arc<Group>,
    pub local_rank: u32,
}

/// Has the ranks of a group that failed with `cause` form another, without their daemons.
fn fall_back(failed: &Parent, mut settings: Arc<Settings>, cause: Error) -> Result<Communicator> {
    Arc::make_mut(&mut settings).offload.enabled = false;
    let again = Joining::beside(failed, settings)?.finish(|bootstrap| {
        let (group, statuses, _) = failed.group.regroup(bootstrap)?;
        if group.size() == failed.group.size() { Ok((group, statuses)) } else { Err(cause.clone()) }
    });
    if again.is_ok() && failed.group.rank() == 0 {
        tracing::warn!("running on the hosts: {cause}");
    }
    again.map_err(|_| cause)
}

/// The communicator of a group. With `start_by` it begins to reach its neighbours, and the caller waits
/// for that. Otherwise it waits here if the endpoint has no threads, and not at all if it has.
pub fn assemble(
    &Parent { endpoint, group, local_rank }: &Parent,
    settings: Arc<Settings>,
    daemons: Option<Daemons>,
    start_by: Option<Instant>,
) -> Result<Communicator> {
    let (rank, members) = (group.rank(), group.members());
    let geometry = choose_geometry(members.iter().map(|member| &*member.address));
    let tuning = Tuning::new(settings.algorithm, settings.reproducible);
    let config = engine_config(rank, members, geometry, tuning)?;
    share_cache(rank, members);
    let map = RankMap::new(rank, Arc::clone(members), geometry);
    let mut opening = None;
    let handle = Handle::new(Arc::clone(endpoint), Arc::clone(group), map, |links| {
        let client = daemons.as_ref().map(|daemons| {
            Client::new(daemons, group, (&settings, config.clone()), start_by.is_some(), links)
        });
        opening = client.as_ref().and_then(Client::opening);
        Driver::new(config, client, Arc::clone(group), settings.timeout, start_by)
    });
    let job = endpoint.job(members);
    if let Some((session, spec)) = opening {
        session.name_job(job);
        if spec.preconnect {
            let (workers, daemon) = (spec.workers, session.connection.name(rank));
            tracing::info!(rank, workers, "offloading to {daemon}");
        }
        session.start(group, spec);
    }
    // Every collective is announced to the next rank, which does not wait for that. Without threads
    // it could return to its program before the link is open, and leave this rank waiting.
    if start_by.is_none() && endpoint.threads == Threads::None {
        handle.open_ring(Instant::now() + settings.connect_timeout);
    }
    Ok(Communicator { handle: Arc::new(handle), settings, daemons, local_rank })
}
