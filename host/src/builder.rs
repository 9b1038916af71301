use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use outrigger_core::Rank;
use outrigger_core::config::Quoted;
use outrigger_fabric::job::{self, Launch, local_addresses};
use outrigger_fabric::settings::{Settings, check_environment, nearest_name};

use crate::endpoint::Threads;
use crate::joining::Joining;
use crate::offload::Occasion;
use crate::{Communicator, Error, ErrorKind, Port, Result, Transport};

/// Sets up a [`Communicator`]. What it is not told, it reads from the environment.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Builder {{ overrides: {overrides:?}, .. }}")]
#[must_use]
pub struct Builder {
    overrides: BTreeMap<String, OsString>,
    local_rank: Option<usize>,
    is_manual: bool,
    is_threadless: bool,
}

impl Communicator {
    /// Joins the job that a launcher's variables describe, with the environment's settings.
    pub fn from_env() -> Result<Self> {
        Self::builder().connect()
    }

    /// For other ways to join, and settings from the program.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Gives one of the variables in `docs/settings.md` a value for this communicator alone. A name
    /// that no communicator reads makes connecting fail, as a bad value does.
    pub fn set(mut self, variable: &str, value: impl Into<OsString>) -> Self {
        self.overrides.insert(variable.into(), value.into());
        self
    }

    /// How long a call may wait with no progress before it fails.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set("OUTRIGGER_TIMEOUT", timeout.as_secs_f64().to_string())
    }

    /// Whether every element is reduced in rank order and rounded once.
    pub fn reproducible(self, is_on: bool) -> Self {
        self.set("OUTRIGGER_REPRODUCIBLE", u8::from(is_on).to_string())
    }

    /// Whether calls are handed to the DPUs.
    pub fn offload(self, is_on: bool) -> Self {
        self.set("XCCL_TEAM_DPU_ENABLE", u8::from(is_on).to_string())
    }

    /// Makes every link use `transport`.
    pub fn transport(self, transport: Transport) -> Self {
        self.set("OUTRIGGER_TRANSPORT", transport.to_string())
    }

    /// This process's index on its host, by which it picks among the host's DPUs.
    pub fn local_rank(self, local_rank: usize) -> Self {
        Self { local_rank: Some(local_rank), ..self }
    }

    /// With `false` no thread runs calls in the background, and the program must call
    /// [`Communicator::progress`] itself.
    pub fn progress_thread(self, is_on: bool) -> Self {
        Self { is_manual: !is_on, ..self }
    }

    /// With `false` the communicator starts no thread at all, whatever [`Builder::progress_thread`]
    /// says. It then answers its peers, and hears of their failures, only inside
    /// [`Communicator::progress`] or a wait.
    pub fn threads(self, are_on: bool) -> Self {
        Self { is_threadless: !are_on, ..self }
    }

    /// Joins the job that a launcher's variables describe.
    pub fn connect(self) -> Result<Communicator> {
        let settings = self.settings();
        let fallback = Settings::default();
        let launch =
            Launch::from_lookup(settings.as_deref().unwrap_or(&fallback), |name| self.lookup(name));
        let launch = launch.map_err(|error| settings.clone().err().unwrap_or(error))?;
        self.rendezvous(settings, &launch)
    }

    /// Joins as `rank` of `size`. `root` is a `host:port` on which rank 0 can listen.
    ///
    /// Ranks that no one launcher started need an `OUTRIGGER_JOB_ID`, from the environment or from
    /// [`Builder::set`], to tell them from another job that names the same root.
    pub fn connect_at(self, rank: usize, size: usize, root: &str) -> Result<Communicator> {
        let launch = Launch::new(narrow(rank), narrow(size), root)?;
        self.rendezvous(self.settings(), &launch.identified_by(|name| self.lookup(name)))
    }

    /// Joins as `rank` by the embedding runtime's own exchange. `allgather` is called once with this
    /// rank's bytes, at most [`MAX_CARD_BYTES`](crate::MAX_CARD_BYTES), and returns every rank's in rank
    /// order. It may pad them with zeros.
    pub fn connect_by<E: fmt::Display>(
        self,
        rank: usize,
        allgather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<Communicator> {
        let settings = self.settings().and_then(|mut settings| {
            Arc::make_mut(&mut settings).addresses =
                local_addresses(&settings, |name| self.lookup(name))?;
            Ok(settings)
        });
        let joining = self.joining(settings, None, narrow(rank), Occasion::Start)?;
        let addresses = allgather(&joining.bootstrap.address());
        let addresses = addresses.map_err(|error| {
            Error::new(ErrorKind::Connect, error).during("the allgather callback failed")
        })?;
        joining.finish(|bootstrap| bootstrap.join(narrow(rank), &addresses))
    }

    /// Listens at `address`, a `host:port` on this machine, for processes that want to
    /// [join](Builder::join) the job. Like them, it needs an `OUTRIGGER_JOB_ID`.
    pub fn open_port(self, address: &str) -> Result<Port> {
        let settings = self.settings()?;
        job::Port::open(&self.meeting_at(address)?, &settings).map(Port)
    }

    /// Joins a running job, which has or will have a [port](Builder::open_port) at `address`. It
    /// waits until the ranks [grow](Communicator::grow), for up to the connect timeout.
    pub fn join(self, address: &str) -> Result<Communicator> {
        let (mut settings, launch) = (self.settings()?, self.meeting_at(address)?);
        launch.keep_port_free(&mut settings);
        launch.check_identity()?;
        let launched = Launch::from_lookup(&settings, |name| self.lookup(name));
        let local_rank = launched.map_or(0, |it| it.local_rank);
        let joining = self.joining(Ok(settings), Some(&launch), local_rank, Occasion::Join)?;
        joining.without_waiting().finish(|bootstrap| bootstrap.join_running(&launch))
    }

    /// A port and a newcomer meet as two ranks would. No launcher's job id is common to both.
    fn meeting_at(&self, address: &str) -> Result<Launch> {
        let job_id = |name: &str| self.lookup(name).filter(|_| name == "OUTRIGGER_JOB_ID");
        Ok(Launch::new(0, 2, address)?.identified_by(job_id))
    }

    fn rendezvous(
        &self,
        mut settings: Result<Arc<Settings>>,
        launch: &Launch,
    ) -> Result<Communicator> {
        // A bad setting says more: it may be the job id's own variable, misspelt.
        launch.check_identity().map_err(|error| settings.clone().err().unwrap_or(error))?;
        settings.iter_mut().for_each(|settings| launch.keep_port_free(settings));
        self.joining(settings, Some(launch), launch.local_rank, Occasion::Start)?
            .finish(|bootstrap| bootstrap.rendezvous(launch))
    }

    fn joining(
        &self,
        settings: Result<Arc<Settings>>,
        launch: Option<&Launch>,
        local_rank: u32,
        occasion: Occasion,
    ) -> Result<Joining> {
        let threads = match (self.is_threadless, self.is_manual) {
            (true, _) => Threads::None,
            (false, true) => Threads::Helpers,
            (false, false) => Threads::All,
        };
        let set = || self.overrides.get("LOCAL_RANK")?.to_str()?.trim().parse().ok();
        let chosen = self.local_rank.map(narrow).or_else(set);
        Joining::new(settings, launch, threads, chosen.unwrap_or(local_rank), occasion)
    }

    fn settings(&self) -> Result<Arc<Settings>> {
        let is_unknown = |name: &&String| !Settings::reads(name) && !Launch::reads(name);
        if let Some(name) = self.overrides.keys().find(is_unknown) {
            let hint = nearest_name(name).map(|nearest| format!("; did you mean {nearest}?"));
            let (name, hint) = (Quoted(name), hint.unwrap_or_default());
            let cause = format!("{name} is not a setting of a communicator{hint}");
            return Err(Error::new(ErrorKind::Config, cause));
        }
        check_environment()?;
        Settings::from_lookup(|name| self.lookup(name)).map(Arc::new)
    }

    fn lookup(&self, name: &str) -> Option<OsString> {
        self.overrides.get(name).cloned().or_else(|| std::env::var_os(name))
    }
}

/// A number too large for a rank stays too large, and is refused with the others.
fn narrow(number: usize) -> Rank {
    number.try_into().unwrap_or(Rank::MAX)
}
