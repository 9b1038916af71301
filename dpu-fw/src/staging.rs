//! The daemon's staging memory, and each session's lease on a part of it.
//!
//! A session keeps its part from admission to its end, and enough is held back for the sessions yet
//! to come. So no job ever waits for memory that another holds.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outrigger_core::memory::{Span, View};
use outrigger_core::pool::Pool;
use outrigger_fabric::memory::Region;
use outrigger_fabric::session::MIN_STAGING_BYTES as SLOT_BYTES;
use outrigger_fabric::{Error, ErrorKind, Result};

pub struct Staging {
    region: Arc<Region>,
    max_sessions: u64,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    pool: Pool,
    free_slots: u64,
    sessions: u64,
}

/// Whole slots, zeroed when they are given back.
pub struct Lease {
    staging: Arc<Staging>,
    span: Span,
}

impl Staging {
    pub fn new(bytes: u64, max_sessions: u32) -> Result<Arc<Self>> {
        let slots = bytes / SLOT_BYTES;
        if slots == 0 {
            let cause =
                format!("DPU_DATA_BUFFER_SIZE is {bytes} bytes, and must be at least {SLOT_BYTES}");
            return Err(Error::new(ErrorKind::Config, cause));
        }
        let region = Region::local((slots * SLOT_BYTES) as usize)
            .map_err(|error| error.during("DPU_DATA_BUFFER_SIZE"))?;
        let mut pool = Pool::default();
        pool.give(region.view().span);
        // At most half is held back, so that a lone job still has room to pipeline.
        let max_sessions = u64::from(max_sessions).min(slots.div_ceil(2));
        let ledger = Mutex::new(Ledger { pool, free_slots: slots, sessions: 0 });
        Ok(Arc::new(Self { region, max_sessions, ledger }))
    }

    /// Admits a session, with one slot and most of those that are not held back.
    pub fn lease(self: &Arc<Self>) -> Result<Lease> {
        let mut ledger = self.ledger();
        let still_to_come = self.max_sessions - ledger.sessions;
        let spare = ledger.free_slots - still_to_come;
        let sizes = std::iter::successors(Some(1 + spare * 3 / 4), |&slots| {
            (slots > 1).then_some(slots / 2)
        });
        let span = sizes
            .filter(|_| still_to_come > 0)
            .find_map(|slots| ledger.pool.take(slots * SLOT_BYTES));
        let span = span.ok_or_else(|| {
            let cause = format!(
                "it has its limit of {} sessions; raise --max-sessions or DPU_DATA_BUFFER_SIZE",
                self.max_sessions
            );
            Error::new(ErrorKind::Connect, cause)
        })?;
        ledger.free_slots -= span.len / SLOT_BYTES;
        ledger.sessions += 1;
        Ok(Lease { staging: Arc::clone(self), span })
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    fn give(&mut self, span: Span) {
        if span.len > 0 {
            self.pool.give(span);
            self.free_slots += span.len / SLOT_BYTES;
        }
    }
}

impl Lease {
    pub fn view(&self) -> View {
        self.staging.region.view().part(self.span.offset, self.span.len).unwrap_or(View::EMPTY)
    }

    /// Gives back the slots beyond `bytes`, before any has been used.
    pub fn trim(&mut self, bytes: u64) {
        let kept = bytes.clamp(1, self.span.len).next_multiple_of(SLOT_BYTES);
        self.staging.ledger().give(Span {
            offset: self.span.offset + kept,
            len: self.span.len - kept,
            ..self.span
        });
        self.span.len = kept;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let view = self.view();
        // SAFETY: every shard holds the lease until its links are fenced, so nothing else uses this.
        unsafe { view.address.write_bytes(0, view.len()) };
        let mut ledger = self.staging.ledger();
        ledger.give(self.span);
        ledger.sessions -= 1;
    }
}
