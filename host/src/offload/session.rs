//! Opens a session with this rank's daemon, and watches it for as long as it lasts.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use outrigger_core::Rank;
use outrigger_core::link::Geometry;
use outrigger_fabric::connect::{Uninherited, dial_daemon};
use outrigger_fabric::driver::{PeerStats, sleep};
use outrigger_fabric::job::Group;
use outrigger_fabric::link::{self, DrivenLink, LinkSpec};
use outrigger_fabric::session::{
    MAX_LIST_BYTES, News, Offer, Question, Start, Terms, keep_alive, never,
};
use outrigger_fabric::settings::{DaemonAddress, Settings};
use outrigger_fabric::{Context, Conversation};
use serde::{Deserialize, Serialize};

use crate::runtime::report;
use crate::{Error, ErrorKind, Result};

type WorkerLinks = Vec<Box<dyn DrivenLink>>;

/// How often a wait for the daemon asks whether the job has failed meanwhile.
const FAILURE_CHECK: Duration = Duration::from_millis(20);

/// How long the daemon has to answer a question, or to say why it could not start in time.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);

/// How long a rank that is about to time out waits to hear that its daemon is at work.
const STILLNESS_PATIENCE: Duration = Duration::from_secs(1);

/// Room for an answer behind those that came too late for their questions.
const KEPT_ANSWERS: usize = 8;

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
            keep_alive(&talk)?;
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

    /// Starts the session if every rank has one. Also returns its links to the workers.
    pub fn finish(
        self,
        group: &Arc<Group>,
        stances: Vec<Stance>,
        settings: &Arc<Settings>,
    ) -> Result<Option<(Session, WorkerLinks)>> {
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
            tickets: offers[rank as usize].pooled_among(&offers),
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
            await_consent(&mut talk, group)?;
            let daemon = &start.daemons[rank as usize];
            let links =
                (0..terms.workers).map(|_| link::establish(&mut talk, &spec, daemon, &start.host));
            let links = links.collect::<Result<Vec<_>>>()?;
            talk.set_deadline(Instant::now() + settings.connect_timeout + ANSWER_PATIENCE);
            await_consent(&mut talk, group).map(|()| links)
        };
        let links = connect().map_err(|error| {
            let is_gone = error.kind() == ErrorKind::PeerLost && error.ranks().is_empty();
            let error = blame(error.during(format_args!("cannot use {name}")), rank);
            // At once, so that the other daemons' failures to connect are known for echoes.
            if is_gone {
                group.report(error.clone());
            }
            error
        })?;
        tracing::info!(rank, ?terms, "offloading to {name}");
        Ok(Some((Session::watch(talk, Arc::clone(group), name, geometry)?, links)))
    }
}

/// Waits for the daemon to go on, unless another rank fails first.
fn await_consent(talk: &mut Conversation, group: &Group) -> Result<()> {
    while Instant::now() < talk.deadline()
        && sleep([talk.stream().as_fd()], Some(Instant::now() + FAILURE_CHECK)) == [false]
    {
        group.failure().map_or(Ok(()), Err)?;
    }
    talk.receive()
}

/// What a daemon does not blame on some rank is its own fault, and so its rank's.
fn blame(error: Error, rank: Rank) -> Error {
    if error.ranks().is_empty() { error.blaming([rank]) } else { error }
}

/// A running session. Whatever ends it, other than hanging up, becomes the job's failure.
pub struct Session {
    name: String,
    rank: Rank,
    geometry: Geometry,
    line: Uninherited<Conversation>,
    has_hung_up: Arc<AtomicBool>,
    answers: Answers,
    watcher: Option<JoinHandle<()>>,
}

/// Locked by whoever has a question out.
type Answers = Arc<Mutex<Receiver<News>>>;

impl Session {
    fn watch(
        mut talk: Uninherited<Conversation>,
        group: Arc<Group>,
        name: String,
        geometry: Geometry,
    ) -> Result<Self> {
        let line = another_end(&talk)?;
        let (answered, answers) = mpsc::sync_channel(KEPT_ANSWERS);
        let (rank, has_hung_up) = (group.rank(), Arc::new(AtomicBool::new(false)));
        let (daemon, is_over) = (name.clone(), Arc::clone(&has_hung_up));
        talk.set_deadline(never());
        talk.set_limit(MAX_LIST_BYTES);
        let watch = move || {
            let news = loop {
                match talk.receive() {
                    Ok(News::Failed(fault)) => break Ok(fault),
                    // An answer that nobody waits for any more is dropped.
                    Ok(answer) => drop(answered.try_send(answer)),
                    Err(loss) => break Err(loss),
                }
            };
            if is_over.load(Ordering::Acquire) {
                return;
            }
            match news {
                Ok(fault) => drop(report(&group, blame(fault.during(daemon), rank))),
                Err(loss) => {
                    let cause = format!("{daemon} is gone: {loss}");
                    group.report(Error::new(ErrorKind::PeerLost, cause).blaming([rank]));
                }
            }
        };
        let watcher = std::thread::Builder::new().name("outrigger-dpu".into()).spawn(watch);
        let watcher = Some(watcher.context(ErrorKind::System, "cannot start a thread")?);
        Ok(Self {
            name,
            rank,
            geometry,
            line,
            has_hung_up,
            answers: Arc::new(Mutex::new(answers)),
            watcher,
        })
    }

    /// The daemon, as messages name it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How the daemon cuts chunks up.
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// Prepares to ask the daemon about its links to other daemons. The question is put by calling
    /// the result, so that the wait for the answer holds nothing of the communicator's.
    pub fn inquiry(&self) -> impl FnOnce() -> Option<Vec<PeerStats>> + use<> {
        let ask = self.prepare(Question::Links, ANSWER_PATIENCE);
        move || if let News::Links(links) = ask()? { Some(links) } else { None }
    }

    /// How long it is since any call moved in the daemon, if that answers.
    pub fn stillness(&self) -> Option<Duration> {
        let answer = self.prepare(Question::Stillness, STILLNESS_PATIENCE)()?;
        if let News::Stillness(time) = answer { Some(time) } else { None }
    }

    fn prepare(
        &self,
        question: Question,
        patience: Duration,
    ) -> impl FnOnce() -> Option<News> + use<> {
        let (line, answers) = (another_end(&self.line), Arc::clone(&self.answers));
        move || {
            let (mut line, answers) = (line.ok()?, answers.lock().ok()?);
            answers.try_iter().for_each(drop);
            line.set_deadline(Instant::now() + patience);
            line.send(&question).ok()?;
            let next = || {
                answers.recv_timeout(line.deadline().saturating_duration_since(Instant::now())).ok()
            };
            std::iter::from_fn(next).find(|answer| answer.answers(question))
        }
    }

    pub fn hang_up(&mut self) {
        self.has_hung_up.store(true, Ordering::Release);
        // Fails only if the daemon has closed it already.
        let _ = self.line.stream().shutdown(Shutdown::Both);
    }
}

/// A second handle on the connection of `talk`.
fn another_end(talk: &Conversation) -> Result<Uninherited<Conversation>> {
    let stream = talk.stream().try_clone().context(ErrorKind::System, "cannot keep the session")?;
    Conversation::new(stream, never()).map(Uninherited::conversation)
}

impl Drop for Session {
    fn drop(&mut self) {
        self.hang_up();
        self.watcher.take().map(JoinHandle::join);
    }
}
