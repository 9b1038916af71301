use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use outrigger_fabric::connect::{SessionPolicy, Switchboard};
use outrigger_fabric::settings::Settings;
use outrigger_fabric::{Conversation, Result};

use crate::session;
use crate::staging::Staging;
use crate::worker::Worker;

/// How a [`Server`] is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Where it listens.
    pub listen: SocketAddr,
    /// Its worker threads.
    pub threads: u32,
    /// The staging memory that all its sessions share.
    pub staging_bytes: u64,
    /// The most sessions at once. A small staging memory lowers it.
    pub max_sessions: u32,
}

impl Options {
    /// The defaults, at `listen`.
    pub fn new(listen: SocketAddr) -> Self {
        Self { listen, threads: 1, staging_bytes: 16 << 20, max_sessions: 64 }
    }
}

/// A running daemon.
pub struct Server(Arc<Daemon>);

/// What sessions share.
pub(crate) struct Daemon {
    pub switchboard: Switchboard,
    pub workers: Vec<Worker>,
    pub staging: Arc<Staging>,
}

impl Server {
    /// Takes its memory, starts its workers and listens.
    pub fn start(options: &Options, settings: Settings) -> Result<Self> {
        let staging = Staging::new(options.staging_bytes, options.max_sessions)?;
        let workers = (0..options.threads).map(Worker::start).collect::<Result<_>>()?;
        let switchboard = Switchboard::open(options.listen, Arc::new(settings))?;
        let daemon = Arc::new(Daemon { switchboard, workers, staging });
        let weak = Arc::downgrade(&daemon);
        daemon.switchboard.serve_sessions(SessionPolicy::default(), move |talk| admit(&weak, talk));
        Ok(Self(daemon))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0.switchboard.address()
    }
}

fn admit(daemon: &Weak<Daemon>, mut talk: Conversation) {
    let Some(daemon) = daemon.upgrade() else { return };
    match daemon.staging.lease() {
        Ok(lease) => {
            let thread = std::thread::Builder::new().name("session".into());
            if let Err(error) = thread.spawn(move || session::run(&daemon, talk, lease)) {
                tracing::warn!(%error, "cannot start a session's thread");
            }
        }
        Err(error) => talk.refuse(&error),
    }
}
