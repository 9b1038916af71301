//! Opens a session with this rank's daemon, and watches it for as long as it lasts.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use outrigger_core::Rank;
use outrigger_fabric::connect::{Uninherited, dial_daemon};
use outrigger_fabric::job::Group;
use outrigger_fabric::link::{self, DrivenLink, LinkSpec};
use outrigger_fabric::session::{Offer, Start, Terms, never};
use outrigger_fabric::settings::{DaemonAddress, Settings};
use outrigger_fabric::{Context, Conversation};
use serde::{Deserialize, Serialize};

use super::Client;
use crate::runtime::report;
use crate::{Error, ErrorKind, Result};

type WorkerLinks = Vec<Box<dyn DrivenLink>>;

/// What a rank tells the others about its daemon.
#[derive(Serialize, Deserialize)]
pub enum Stance {
    /// It was not asked to offload.
    HostOnly,
    Offers(Offer),
    /// Its daemon is of no use, and the user allows the job to go on without.
    FallsBack(Error),
}

/// A session that has its daemon's offer, and waits for the other ranks.
pub struct Opening {
    talk: Uninherited<Conversation>,
    address: DaemonAddress,
}

impl Opening {
    /// Calls the daemon, if the settings ask for offload.
    pub fn begin(settings: &Settings, local_rank: u32) -> Result<(Option<Self>, Stance)> {
        if !settings.offload.enabled {
            return Ok((None, Stance::HostOnly));
        }
        let address = settings.daemon(local_rank)?;
        let call = || {
            let mut talk =
                Uninherited::conversation(dial_daemon(&address.host, address.port, settings)?);
            let offer: Offer = talk.receive().map_err(|error| {
                error.during(format_args!("cannot use the daemon at {address}"))
            })?;
            Ok::<_, Error>((talk, offer.forcing(settings.transport)))
        };
        match call() {
            Ok((talk, offer)) => Ok((Some(Self { talk, address }), Stance::Offers(offer))),
            Err(error) if settings.offload.fallback => Ok((None, Stance::FallsBack(error))),
            Err(error) => Err(error),
        }
    }

    /// Starts the session if every rank has one. Returns the client and its links to the workers.
    pub fn finish(
        self,
        group: &Arc<Group>,
        stances: Vec<Stance>,
        settings: &Arc<Settings>,
    ) -> Result<Option<(Client, WorkerLinks)>> {
        let offer = |stance| if let Stance::Offers(offer) = stance { Some(offer) } else { None };
        let Some(offers) = stances.into_iter().map(offer).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let Self { mut talk, address } = self;
        let rank = group.rank();
        let name = format!("the daemon of rank {rank} at {address}");
        let terms = Terms::agree(&offers, settings)?;
        let start = Start {
            rank,
            host: group.contacts()[rank as usize].clone(),
            daemons: offers.into_iter().map(|offer| offer.contact).collect(),
            key: group.key().derive("daemons").seal(settings)?,
            terms,
            algorithm: settings.algorithm.map(|algorithm| algorithm.name().into()),
            reproducible: settings.reproducible,
        };
        let mut toward_dpu = Arc::clone(settings);
        if let Some(device) = address.device {
            Arc::make_mut(&mut toward_dpu).rdma.devices = vec![device];
        }
        let geometry = terms.geometry()?;
        let spec = LinkSpec {
            geometry,
            leads: true,
            settings: toward_dpu,
            protection: Default::default(),
        };
        talk.set_deadline(Instant::now() + settings.connect_timeout);
        let mut connect = || {
            talk.send(&start)?;
            talk.receive::<()>()?;
            let daemon = &start.daemons[rank as usize];
            let links =
                (0..terms.workers).map(|_| link::establish(&mut talk, &spec, daemon, &start.host));
            links.collect::<Result<Vec<_>>>()
        };
        let links = connect()
            .map_err(|error| error.during(format_args!("cannot use {name}")).blaming([rank]))?;
        tracing::info!(rank, ?terms, "offloading to {name}");
        let session = Session::watch(talk, Arc::clone(group), name)?;
        let threshold_bytes = settings.offload.threshold_bytes;
        Ok(Some((
            Client::new(session, threshold_bytes, group.size(), geometry, terms.workers),
            links,
        )))
    }
}

/// A running session. Whatever ends it, other than hanging up, becomes the job's failure.
pub struct Session {
    name: String,
    rank: Rank,
    line: Uninherited<Conversation>,
    has_hung_up: Arc<AtomicBool>,
    watcher: Option<JoinHandle<()>>,
}

impl Session {
    fn watch(mut talk: Uninherited<Conversation>, group: Arc<Group>, name: String) -> Result<Self> {
        let stream: TcpStream =
            talk.stream().try_clone().context(ErrorKind::System, "cannot keep the session")?;
        let line = Uninherited::conversation(Conversation::new(stream, never())?);
        let (rank, has_hung_up) = (group.rank(), Arc::new(AtomicBool::new(false)));
        let (daemon, is_over) = (name.clone(), Arc::clone(&has_hung_up));
        talk.set_deadline(never());
        let watch = move || {
            let news = talk.receive::<Error>();
            if is_over.load(Ordering::Acquire) {
                return;
            }
            match news {
                Ok(fault) => drop(report(&group, fault.during(daemon))),
                Err(loss) => {
                    let cause = format!("{daemon} is gone: {loss}");
                    group.report(Error::new(ErrorKind::PeerLost, cause).blaming([rank]));
                }
            }
        };
        let watcher = std::thread::Builder::new().name("outrigger-dpu".into()).spawn(watch);
        let watcher = Some(watcher.context(ErrorKind::System, "cannot start a thread")?);
        Ok(Self { name, rank, line, has_hung_up, watcher })
    }

    /// The daemon, as messages name it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    pub fn hang_up(&mut self) {
        self.has_hung_up.store(true, Ordering::Release);
        // Fails only if the daemon has closed it already.
        let _ = self.line.stream().shutdown(Shutdown::Both);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.hang_up();
        self.watcher.take().map(JoinHandle::join);
    }
}
