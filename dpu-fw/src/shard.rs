//! One worker's part of a session: an engine that stands in for the host's rank.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::engine::{Config, Engine, Fault};
use outrigger_core::memory::View;
use outrigger_fabric::driver::Links;
use outrigger_fabric::{Error, ErrorKind, Result};

use crate::host::Host;
use crate::session::Session;

/// How long the last frames are given to leave, and peers to let go of the host's memory.
const CLOSE_GRACE: Duration = Duration::from_millis(300);
const CLOSE_CHECK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    Draining { until: Instant },
    Fencing { until: Instant },
    Closed,
}

pub struct Shard {
    engine: Engine,
    host: Host,
    phase: Phase,
    session: Arc<Session>,
}

impl Shard {
    pub fn new(
        session: Arc<Session>,
        index: u16,
        config: Config,
        links: Links,
        scratch: Option<View>,
    ) -> Result<Self> {
        let host = Host::new(links, index, &config);
        // SAFETY: the scratch is this shard's own part of the session's lease, which outlasts it.
        let engine = scratch.and_then(|scratch| unsafe { Engine::new(config, scratch) });
        let engine =
            engine.ok_or_else(|| Error::new(ErrorKind::System, "the staging memory is short"))?;
        Ok(Self { engine, host, phase: Phase::Running, session })
    }

    pub fn links(&mut self) -> &mut Links {
        &mut self.host.links
    }

    pub fn session(&self) -> u64 {
        self.session.id()
    }

    pub fn is_busy(&self) -> bool {
        self.phase == Phase::Running && self.engine.in_flight() > 0
    }

    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub fn wake_at(&mut self) -> Option<Instant> {
        match self.phase {
            Phase::Running => self.links().wake_at(),
            _ => Some(Instant::now() + CLOSE_CHECK),
        }
    }

    /// Does a bounded amount of work, and returns whether there was any.
    pub fn step(&mut self) -> bool {
        let after_grace = || Instant::now() + CLOSE_GRACE;
        self.phase = match self.phase {
            Phase::Running if !self.session.is_over() => {
                return self.serve().unwrap_or_else(|fault| {
                    self.fail(fault);
                    true
                });
            }
            Phase::Running if self.engine.in_flight() == 0 => {
                Phase::Draining { until: after_grace() }
            }
            Phase::Running => Phase::Fencing { until: after_grace() },
            Phase::Draining { until }
                if self.host.links.is_drained() || Instant::now() >= until =>
            {
                Phase::Fencing { until: after_grace() }
            }
            // What is still unfenced then is the host's memory, which the host goes on withholding.
            Phase::Fencing { until } if self.host.links.fence() || Instant::now() >= until => {
                Phase::Closed
            }
            _ => return false,
        };
        true
    }

    pub fn fail(&mut self, fault: Error) {
        self.session.fail(fault);
        self.phase = Phase::Fencing { until: Instant::now() + CLOSE_GRACE };
    }

    fn serve(&mut self) -> Result<bool> {
        let Self { engine, host, session, .. } = self;
        let mut moved = host.listen(engine, &session.tally)?;
        moved |= engine.poll(host)?;
        moved |= host.complete(engine, &session.tally).map_err(Fault::Host)?;
        host.links.flush();
        if let Some((call, algorithm)) = engine.take_choice() {
            tracing::debug!(rank = engine.config().rank(), %call, %algorithm, "chose an algorithm");
        }
        if moved || host.links.poll() || host.links.answer_bell()? {
            return Ok(true);
        }
        if host.is_idle() {
            host.links.sweep();
        }
        Ok(false)
    }
}
