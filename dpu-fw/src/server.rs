//! Puts the daemon together, and takes it apart in order.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use outrigger_core::config::parse_size;
use outrigger_fabric::connect::{IpNet, Listener, SessionPolicy, Visit};
use outrigger_fabric::link::verbs::inventory::common_numa_node;
use outrigger_fabric::link::verbs::{self, Availability};
use outrigger_fabric::session::{DaemonStatus, MAX_WORKERS, Queries};
use outrigger_fabric::settings::{DEFAULT_DAEMON_PORT, Settings};
use outrigger_fabric::timeouts::never;
use outrigger_fabric::{Error, ErrorKind, Result};

use crate::daemon::Daemon;
use crate::session_table::SessionTable;
use crate::staging::Staging;
use crate::worker::Workers;
use crate::{metrics, serve};

const DEFAULT_MAX_SESSIONS: u32 = 64;

/// The part of the command line that a [`Server`] goes by.
#[derive(Clone, Debug, Parser)]
pub struct Options {
    /// Worker threads
    #[arg(default_value_t = 1, value_parser = value_parser!(u32).range(1..=i64::from(MAX_WORKERS)))]
    pub threads: u32,
    /// The address to listen on
    #[arg(long, value_name = "ADDR", default_value = "::")]
    pub listen: IpAddr,
    /// The port to listen on, or 0 for any
    #[arg(long, default_value_t = DEFAULT_DAEMON_PORT)]
    pub port: u16,
    /// Admit these subnets or addresses, instead of the first host to connect from a shared subnet
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = parse_subnet)]
    pub allow: Vec<IpNet>,
    /// The most sessions at once; each process has one [default: 64]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    pub max_sessions: Option<u32>,
    /// The most memory that the slots of all links may take
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "2G")]
    pub link_memory: u64,
    /// Serve Prometheus metrics at http://ADDR:PORT/metrics
    #[arg(long, value_name = "ADDR:PORT")]
    pub metrics: Option<SocketAddr>,
    /// The staging memory that all its sessions share.
    #[arg(skip = 16u64 << 20)]
    pub staging_bytes: u64,
}

impl Options {
    pub fn new(address: SocketAddr) -> Self {
        Self { listen: address.ip(), port: address.port(), ..Self::parse_from(["dpu_server"]) }
    }
}

fn parse_subnet(text: &str) -> Result<IpNet, &'static str> {
    let subnet = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    subnet.ok_or("expected a subnet such as 10.1.0.0/16, or an address")
}

/// A running daemon. Dropping it fails its sessions, ends its threads and frees its port.
pub struct Server {
    pub metrics_address: Option<SocketAddr>,
    daemon: Arc<Daemon>,
}

impl Server {
    /// Takes its memory, starts its workers and listens.
    pub fn start(options: &Options, settings: Settings) -> Result<Self> {
        let max_sessions = options.max_sessions.unwrap_or(DEFAULT_MAX_SESSIONS);
        if !(1..=MAX_WORKERS).contains(&options.threads) || max_sessions == 0 {
            let cause = format!("a daemon needs 1 to {MAX_WORKERS} threads, and a session or more");
            return Err(Error::new(ErrorKind::InvalidArgument, cause));
        }
        // The ports come first, so that a second daemon fails before it has taken any memory.
        let listener = Listener::open((options.listen, options.port).into(), Arc::new(settings))?;
        let policy = SessionPolicy::new(options.allow.clone())
            .with_dpu_list(listener.settings(), listener.local_addr().port())?;
        let metrics = options.metrics.map(metrics::bind).transpose()?;
        let numa_node = common_numa_node(&verbs::ports(&listener.settings().rdma));
        let staging =
            Staging::new(options.staging_bytes, options.link_memory, max_sessions, numa_node)?;
        if options.max_sessions.is_some_and(|asked| asked > staging.max_sessions) {
            let most = staging.max_sessions;
            tracing::warn!("there is room for only {most} sessions; raise DPU_DATA_BUFFER_SIZE");
        }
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

    pub fn status(&self) -> DaemonStatus {
        self.daemon.status()
    }

    /// Refuses new sessions, gives the open ones up to `timeout` to finish their calls, and stops.
    pub fn drain(self, timeout: Duration) {
        let open = self.daemon.session_table.close();
        tracing::info!("draining {} sessions, for at most {timeout:?}", open.len());
        let midpoint = Instant::now().checked_add(timeout / 2).unwrap_or_else(never);
        open.iter().for_each(|session| session.drain(midpoint));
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
