//! One worker's part of a session: an engine that stands in for the host's rank.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::engine::{Config, Engine};
use outrigger_core::memory::View;
use outrigger_core::offload::Proxy;
use outrigger_fabric::driver::Links;
use outrigger_fabric::{Error, ErrorKind, Result};

use crate::session::Session;

/// How long the last frames are given to leave, and peers to let go of the host's memory. A host
/// waits only a little longer for that memory, so there is no time to fail over.
const CLOSE_GRACE: Duration = Duration::from_millis(300);
const CLOSE_CHECK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    Draining { since: Instant },
    Fencing { until: Instant },
    Closed,
}

pub struct Shard {
    proxy: Proxy,
    links: Links,
    is_first: bool,
    /// When its calls were first seen not to move.
    still_since: Option<Instant>,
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
        // SAFETY: the scratch is this shard's own part of the session's lease, which outlasts it.
        let engine = scratch.and_then(|scratch| unsafe { Engine::new(config, scratch) });
        let engine =
            engine.ok_or_else(|| Error::new(ErrorKind::System, "the staging memory is short"))?;
        let (proxy, is_first) = (Proxy::new(engine, index), index == 0);
        Ok(Self { proxy, links, is_first, still_since: None, phase: Phase::Running, session })
    }

    pub fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    pub fn session(&self) -> u64 {
        self.session.id()
    }

    pub fn is_busy(&self) -> bool {
        self.phase == Phase::Running && self.proxy.engine().in_flight() > 0
    }

    pub fn stillness(&self) -> Duration {
        self.still_since.map_or(Duration::ZERO, |since| since.elapsed())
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
            Phase::Running if self.proxy.engine().in_flight() == 0 => {
                Phase::Draining { since: Instant::now() }
            }
            Phase::Running => Phase::Fencing { until: after_grace() },
            Phase::Draining { since }
                if since.elapsed() >= CLOSE_GRACE || self.links.may_close(since.elapsed()) =>
            {
                Phase::Fencing { until: after_grace() }
            }
            // What is still unfenced then is the host's memory, which the host goes on withholding.
            Phase::Fencing { until } if self.links.fence() || Instant::now() >= until => {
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
        let Self { proxy, links, session, is_first, .. } = self;
        let count = |event| {
            if *is_first {
                session.tally.count(event);
            }
        };
        // SAFETY: the links are this shard's, and are swept as the proxy allows.
        let moved = unsafe { proxy.poll(links, count) }?;
        links.flush();
        if let Some((call, algorithm)) = proxy.take_choice() {
            let rank = proxy.engine().config().rank();
            tracing::debug!(rank, %call, %algorithm, "chose an algorithm");
        }
        if moved {
            self.still_since = None;
            return Ok(true);
        }
        self.still_since.get_or_insert_with(Instant::now);
        if links.poll() || links.answer_bell()? {
            return Ok(true);
        }
        if !proxy.engine().may_hold_windows() {
            links.sweep(|region| proxy.uses(region));
        }
        Ok(false)
    }
}
