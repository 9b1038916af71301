//! What all of a daemon's sessions share, and what it says of itself.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use outrigger_fabric::ControlConnection;
use outrigger_fabric::connect::Listener;
use outrigger_fabric::session::{DaemonStatus, Queries};
use outrigger_fabric::task::send_all;

use crate::session_table::SessionTable;
use crate::staging::Staging;
use crate::worker::Workers;

pub struct Daemon {
    pub listener: Listener,
    pub workers: Workers,
    pub staging: Arc<Staging>,
    pub session_table: SessionTable,
    pub status_queries: Queries,
    pub started: Instant,
}

impl Daemon {
    pub fn status(&self) -> DaemonStatus {
        let (staging, link_memory) = self.staging.usage();
        let table = self.session_table.snapshot();
        let open = table.open.iter().map(|session| session.status(&self.staging));
        DaemonStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_s: self.started.elapsed().as_secs(),
            draining: table.is_closed,
            workers: self.workers.count(),
            max_sessions: self.staging.max_sessions,
            staging,
            link_memory,
            sessions_admitted: table.admitted,
            sessions_refused: table.refused,
            sessions_failed: table.failed,
            totals: table.totals(),
            sessions: open.collect(),
        }
    }

    pub fn report(&self, connection: ControlConnection) {
        let Ok(message) = ControlConnection::encode(&self.status()) else { return };
        let answer = async move { send_all(connection.stream().as_fd(), &message).await };
        self.listener.tasks().spawn(self.status_queries.admit(answer));
    }
}
