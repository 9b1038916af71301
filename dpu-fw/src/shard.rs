//! One worker's part of a session: its links, and a driver for each communicator.

use std::sync::Arc;
use std::time::Instant;

use outrigger_core::mux::CommunicatorId;
use outrigger_fabric::endpoint::{Notifier, RankMap, Worker};
use outrigger_fabric::link::LinkId;
use outrigger_fabric::session::{CommunicatorSpec, Report};
use outrigger_fabric::timeouts::{DAEMON_QUIESCE, backoff};
use outrigger_fabric::{Error, ErrorKind};

use crate::proxy_driver::ProxyDriver;
use crate::session::Session;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Running,
    /// Its last frames are on their way to other daemons.
    Lingering {
        since: Instant,
    },
    Quiescing {
        since: Instant,
    },
    Closed,
}

pub struct Shard {
    pub worker: Worker<ProxyDriver>,
    pub notifier: Notifier,
    pub host_link: LinkId,
    pub phase: Phase,
    pub session: Arc<Session>,
}

impl Shard {
    pub fn is_busy(&self) -> bool {
        self.worker.active().any(ProxyDriver::has_calls)
    }

    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub fn open(&mut self, spec: &CommunicatorSpec, driver: ProxyDriver) {
        let (id, geometry) = (spec.members[spec.rank as usize].id, spec.geometry());
        if self.worker.knows(id) {
            let twice = "the host opened a communicator twice";
            self.session.fail(Error::new(ErrorKind::Protocol, twice));
            return;
        }
        // The session ended while the request was on its way, and nothing would end the driver.
        if self.phase != Phase::Running {
            return self.refuse(id);
        }
        let map = RankMap::new(spec.rank, Arc::clone(&spec.members), geometry);
        self.worker.insert(map.with_offload(&[self.host_link], id, geometry), |_| driver);
    }

    /// Closes the channels that are opened for a communicator which will never run here.
    pub fn refuse(&self, id: CommunicatorId) {
        self.notifier.abandon(id);
    }

    pub fn report(&mut self, id: CommunicatorId) -> Option<Report> {
        let (driver, links, _) = self.worker.enter(self.worker.find(id)?);
        Some(Report { links: links.stats(), idle_time: driver.idle_time() })
    }

    /// What [`ProxyDriver::idle_after`] says of each communicator, unless one is busy.
    pub fn idle_after(&mut self) -> Option<Vec<(CommunicatorId, u64)>> {
        self.worker.keys().into_iter().map(|key| self.worker.get(key).idle_after()).collect()
    }

    /// Does a bounded amount of work, and returns whether there was any.
    #[inline]
    pub fn step(&mut self) -> bool {
        let moved = self.worker.progress();
        if self.phase == Phase::Running && !self.session.is_over() {
            moved
        } else {
            self.close() | moved
        }
    }

    /// Looks at everything. Returns when to do so again at the latest, or `None` if there was work.
    pub fn poll_all(&mut self) -> Option<Option<Instant>> {
        let wake_at = self.worker.poll_all()?;
        let (Phase::Lingering { since } | Phase::Quiescing { since }) = self.phase else {
            return Some(wake_at);
        };
        Some(wake_at.into_iter().chain([Instant::now() + backoff(since.elapsed())]).min())
    }

    /// Ends it at once, with no further turn for its worker.
    pub fn abandon(&mut self, fault: Error) {
        self.session.fail(fault);
        self.phase = Phase::Closed;
    }

    /// Takes the next step to its end, if it can.
    #[cold]
    fn close(&mut self) -> bool {
        self.phase = match self.phase {
            Phase::Running => {
                for key in self.worker.keys() {
                    let (driver, mut links, _) = self.worker.enter(key);
                    driver.end(&mut links);
                    self.worker.notify(key);
                }
                Phase::Lingering { since: Instant::now() }
            }
            Phase::Lingering { since } => {
                let is_late = since.elapsed() >= DAEMON_QUIESCE;
                let may_leave =
                    self.worker.is_drained() || (is_late && self.session.fault().is_some());
                if !(may_leave && (is_late || self.worker.is_empty())) {
                    return false;
                }
                Phase::Quiescing { since: Instant::now() }
            }
            // If time runs out, only the host's memory may still be written, and the host keeps
            // that in quarantine.
            Phase::Quiescing { since }
                if self.worker.quiesce_all() || since.elapsed() >= DAEMON_QUIESCE =>
            {
                Phase::Closed
            }
            _ => return false,
        };
        true
    }
}
