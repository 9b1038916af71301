//! Puts the daemon together, and takes it apart in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_fabric::connect::{IpNet, Listener, SessionPolicy, Visit};
use outrigger_fabric::link::verbs::inventory::common_numa_node;
use outrigger_fabric::link::verbs::{self, Availability};
use outrigger_fabric::session::{MAX_WORKERS, Queries, Status};
use outrigger_fabric::settings::Settings;
use outrigger_fabric::timeouts::never;
use outrigger_fabric::{Error, ErrorKind, Result};

use crate::daemon::Daemon;
use crate::session_table::SessionTable;
use crate::staging::Staging;
use crate::worker::Workers;
use crate::{metrics, serve};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    pub listen: SocketAddr,
    pub threads: u32,
    /// The staging memory that all its sessions share.
    pub staging_bytes: u64,
    /// The most that the slots of all its links may take.
    pub link_bytes: u64,
    /// The most sessions at once. A small staging memory lowers it.
    pub max_sessions: u32,
    /// The subnets that it admits, beside its own machine and its own host.
    pub allowed: Vec<IpNet>,
    pub metrics: Option<SocketAddr>,
}

impl Options {
    pub fn new(listen: SocketAddr) -> Self {
        Self {
            listen,
            threads: 1,
            staging_bytes: 16 << 20,
            link_bytes: 2 << 30,
            max_sessions: 64,
            allowed: Vec::new(),
            metrics: None,
        }
    }
}

/// A running daemon. Dropping it fails its sessions, ends its threads and frees its port.
pub struct Server {
    pub metrics_address: Option<SocketAddr>,
    daemon: Arc<Daemon>,
}

impl Server {
    /// Takes its memory, starts its workers and listens.
    pub fn start(options: &Options, settings: Settings) -> Result<Self> {
        if !(1..=MAX_WORKERS).contains(&options.threads) || options.max_sessions == 0 {
            let cause = format!("a daemon needs 1 to {MAX_WORKERS} threads, and a session or more");
            return Err(Error::new(ErrorKind::InvalidArgument, cause));
        }
        // The ports come first, so that a second daemon fails before it has taken any memory.
        let listener = Listener::open(options.listen, Arc::new(settings))?;
        let policy = SessionPolicy::new(options.allowed.clone())
            .with_dpu_list(listener.settings(), listener.local_addr().port())?;
        let metrics = options.metrics.map(metrics::bind).transpose()?;
        let Options { staging_bytes, link_bytes, .. } = *options;
        let numa_node = common_numa_node(&verbs::ports(&listener.settings().rdma));
        let staging = Staging::new(staging_bytes, link_bytes, options.max_sessions, numa_node)?;
        let daemon = Arc::new(Daemon {
            listener,
            workers: Workers::start(options.threads)?,
            session_table: SessionTable::new(staging.max_sessions),
            staging,
            status_queries: Queries::default(),
            started: Instant::now(),
        });
        let metrics_address = metrics.map(|(socket, address)| {
            let (tasks, daemon) = (daemon.listener.tasks(), Arc::downgrade(&daemon));
            let status = move || daemon.upgrade().map(|daemon| daemon.status());
            tasks.spawn(metrics::serve(socket, tasks.clone(), status));
            address
        });
        let server = Self { metrics_address, daemon };

        server.log_setup(&policy);
        // The listener is part of the daemon, so its handler must not keep the daemon alive.
        let daemon = Arc::downgrade(&server.daemon);
        server.daemon.listener.serve_hosts(policy, move |visit, connection| {
            match (daemon.upgrade(), visit) {
                (Some(daemon), Visit::Session) => serve::begin(&daemon, connection),
                (Some(daemon), Visit::Status) => daemon.report(connection),
                (None, _) => {}
            }
        });
        Ok(server)
    }

    pub fn address(&self) -> SocketAddr {
        self.daemon.listener.local_addr()
    }

    pub fn status(&self) -> Status {
        self.daemon.status()
    }

    /// Refuses new sessions, gives the open ones up to `timeout` to finish their calls, and stops.
    pub fn drain(self, timeout: Duration) {
        let open = self.daemon.session_table.close();
        tracing::info!("draining {open} sessions, for at most {timeout:?}");
        let midpoint = Instant::now().checked_add(timeout / 2).unwrap_or_else(never);
        self.daemon
            .session_table
            .snapshot()
            .open
            .iter()
            .for_each(|session| session.drain(midpoint));
        self.daemon.session_table.wait_until_empty(timeout);
        drop(self);
        tracing::info!("stopped");
    }

    fn log_setup(&self, policy: &SessionPolicy) {
        let Daemon { listener, workers, staging, .. } = &*self.daemon;
        const LOOKS_AGAIN: &str = "each new session looks again";
        let (version, address) = (env!("CARGO_PKG_VERSION"), self.address());
        let cpus = workers.cpus();
        tracing::info!("dpu_server {version} at {address}, with workers on CPUs {cpus:?}");
        tracing::info!("{staging}");
        let settings = listener.settings();
        match verbs::availability(settings) {
            Availability::Usable => tracing::info!("RDMA is usable"),
            Availability::NoDevice => tracing::info!("there is no RDMA device; {LOOKS_AGAIN}"),
            Availability::Unusable(why) => tracing::info!("{why}; {LOOKS_AGAIN}"),
        }
        if settings.secret.is_none() {
            tracing::info!("there is no secret, so sessions are admitted only from {policy}");
        } else if policy.applies(settings) {
            tracing::info!("sessions are admitted by proof of the secret, only from {policy}");
        } else {
            tracing::info!("sessions are admitted from any address, by proof of the secret");
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.daemon.session_table.shut_down();
    }
}
