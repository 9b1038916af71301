//! The endpoint that a process's communicators share: a listener, links, a progress thread, a session.
//!
//! Threads of one process may be ranks of one job, and two ranks cannot be one endpoint. So a new
//! communicator takes its thread's endpoint, or else the main thread's, unless that is joining a job.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use outrigger_fabric::endpoint::Member;
use outrigger_fabric::job::Control;
use outrigger_fabric::link::LinkContext;
use outrigger_fabric::lock;
use outrigger_fabric::session::JobId;
use outrigger_fabric::settings::{DaemonAddress, Settings};
use rustix::process::{Pid, getpid};
use rustix::thread::gettid;

use crate::Result;
use crate::offload::{Occasion, Reconnector, Session};
use crate::runtime::Background;

static ENDPOINTS: Mutex<Vec<Weak<Endpoint>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    All,
    /// Only those that listen, connect and watch.
    Helpers,
    None,
}

/// It lasts as long as any of its communicators.
#[derive(derive_more::Deref)]
pub struct Endpoint {
    #[deref(forward)]
    background: Background,
    pub control: Arc<Control>,
    context: LinkContext,
    pub threads: Threads,
    listen: IpAddr,
    settings: Arc<Settings>,
    /// The thread that opened it.
    owner: Pid,
    is_joining: AtomicBool,
    daemons: Mutex<Vec<Weak<Reconnector>>>,
}

/// An endpoint that no other thread may take for a new job, until this is dropped.
pub struct Claim(pub Arc<Endpoint>);

impl Endpoint {
    /// An endpoint that listens at `listen`, and whose links suit `settings`. A new one picks its NIC
    /// by `local_rank`.
    pub fn claim(
        listen: IpAddr,
        settings: &Arc<Settings>,
        threads: Threads,
        local_rank: u32,
    ) -> Result<Claim> {
        let mut endpoints = lock(&ENDPOINTS);
        endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        // These may be the last owners by now, and an endpoint's end must not hold the list.
        let open = Vec::from_iter(endpoints.iter().filter_map(Weak::upgrade));
        drop(endpoints);
        let suits = |endpoint: &&Arc<Self>| {
            !endpoint.is_inherited()
                && (endpoint.listen, endpoint.threads) == (listen, threads)
                && endpoint.settings.shares_links_with(settings)
        };
        for owner in [gettid(), getpid()] {
            let mut owned = open.iter().filter(|endpoint| endpoint.owner == owner).filter(suits);
            if let Some(free) = owned.find(|it| !it.is_joining.swap(true, Ordering::AcqRel)) {
                return Ok(Claim(Arc::clone(free)));
            }
        }
        let endpoint = Arc::new(Self::open(listen, Arc::clone(settings), threads, local_rank)?);
        lock(&ENDPOINTS).push(Arc::downgrade(&endpoint));
        Ok(Claim(endpoint))
    }

    fn open(
        listen: IpAddr,
        settings: Arc<Settings>,
        threads: Threads,
        local_rank: u32,
    ) -> Result<Self> {
        let control = Control::open(listen, Arc::clone(&settings), threads == Threads::None)?;
        let context = LinkContext { local_rank: Some(local_rank), ..LinkContext::default() };
        let background = Background::start(&control, context.clone(), threads == Threads::All)?;
        Ok(Self {
            background,
            control,
            context,
            threads,
            listen,
            settings,
            owner: gettid(),
            is_joining: AtomicBool::new(true),
            daemons: Mutex::default(),
        })
    }

    /// Its job, as `outrigger status` names it. The first communicator's `members` decide that.
    pub fn job(&self, members: &[Member]) -> JobId {
        self.control.job().unwrap_or_else(|| {
            let open = Vec::from_iter(lock(&ENDPOINTS).iter().filter_map(Weak::upgrade));
            let others = open.iter().filter(|it| !it.is_inherited() && !std::ptr::eq(&***it, self));
            let others = Vec::from_iter(others.map(|other| Arc::clone(&other.control)));
            self.control.publish_job(members, &others)
        })
    }

    /// Its session with the daemon at `address`, as [`Reconnector::open`] gives it.
    pub fn session(
        &self,
        address: DaemonAddress,
        settings: &Settings,
        occasion: Occasion,
    ) -> Result<(Option<Arc<Session>>, Arc<Reconnector>)> {
        let mut daemons = lock(&self.daemons);
        daemons.retain(|daemon| daemon.strong_count() > 0);
        let known = daemons.iter().filter_map(Weak::upgrade).find(|it| it.address == address);
        let daemon = known.unwrap_or_else(|| {
            let new =
                Arc::new(Reconnector::new(address.clone(), settings.clone(), self.context.clone()));
            daemons.push(Arc::downgrade(&new));
            new
        });
        let add_link = |link| self.lock().worker.add_link(link);
        Ok((daemon.open(occasion, (&self.control, settings), add_link)?, daemon))
    }

    /// Whether this is a forked child's copy, in which the threads and the lock's holder are gone.
    pub fn is_inherited(&self) -> bool {
        self.control.tasks().is_inherited()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.is_joining.store(false, Ordering::Release);
    }
}
