//! The daemon's staging memory and its budget for links, and each session's lease on a part.
//!
//! A session keeps its part from admission to its end, and enough is held back for the sessions yet
//! to come. So no job ever waits for memory that another holds.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use outrigger_core::memory::{Span, View};
use outrigger_core::pool::Pool;
use outrigger_fabric::connect::Key;
use outrigger_fabric::memory::Region;
use outrigger_fabric::session::{Allowance, MIN_STAGING_BYTES as SLOT_BYTES, Usage};
use outrigger_fabric::task::lock;
use outrigger_fabric::{Error, ErrorKind, Result};

pub struct Staging {
    region: Arc<Region>,
    whole: Allowance,
    max_sessions: u32,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    pool: Pool,
    free: Allowance,
    /// By ticket.
    holdings: HashMap<u64, Holding>,
}

#[derive(Clone, Copy)]
struct Holding {
    session: u64,
    span: Span,
    link_bytes: u64,
    /// Until then it is only an offer: the memory is untouched, and may be traded for other.
    is_settled: bool,
}

/// A session's part. Its staging memory is zeroed when it is given back.
pub struct Lease<'a> {
    staging: &'a Staging,
    ticket: u64,
}

impl Staging {
    pub fn new(mut whole: Allowance, max_sessions: u32) -> Result<Self> {
        for (setting, bytes) in
            [("DPU_DATA_BUFFER_SIZE", whole.staging_bytes), ("--link-memory", whole.link_bytes)]
        {
            if bytes < SLOT_BYTES {
                let cause =
                    format!("{setting} is {bytes} bytes, and must be at least {SLOT_BYTES}");
                return Err(Error::new(ErrorKind::Config, cause));
            }
        }
        let slots = whole.staging_bytes / SLOT_BYTES;
        whole.staging_bytes = slots * SLOT_BYTES;
        let region = Region::local(whole.staging_bytes as usize)
            .map_err(|error| error.during("DPU_DATA_BUFFER_SIZE"))?;
        let mut pool = Pool::default();
        pool.give(region.view().span);
        // At most half is held back, so that a lone job still has room to pipeline.
        let max_sessions = u64::from(max_sessions).min(slots.div_ceil(2)) as u32;
        let ledger = Mutex::new(Ledger { pool, free: whole, holdings: HashMap::new() });
        Ok(Self { region, whole, max_sessions, ledger })
    }

    pub fn max_sessions(&self) -> u32 {
        self.max_sessions
    }

    /// Of the staging memory, then of the budget for links.
    pub fn usage(&self) -> (Usage, Usage) {
        let (whole, free) = (self.whole, lock(&self.ledger).free);
        let usage = |bytes, free| Usage { bytes, held_bytes: bytes - free };
        (usage(whole.staging_bytes, free.staging_bytes), usage(whole.link_bytes, free.link_bytes))
    }

    pub fn held_by(&self, session: u64) -> u64 {
        let ledger = lock(&self.ledger);
        let holding = ledger.holdings.values().find(|holding| holding.session == session);
        holding.map_or(0, |holding| holding.span.len)
    }

    /// Sets aside the least share and most of what is not held back. Also returns how much that is.
    pub fn lease(&self, session: u64) -> Result<(Lease<'_>, Allowance)> {
        let ticket = Key::random()?.id();
        let mut ledger = lock(&self.ledger);
        let to_come = u64::from(self.max_sessions) - ledger.holdings.len() as u64;
        let share = |free: u64, least: u64| least + free.saturating_sub(to_come * least) / 4 * 3;
        let link_bytes = share(ledger.free.link_bytes, self.least_link_bytes());
        let slots = share(ledger.free.staging_bytes, SLOT_BYTES) / SLOT_BYTES;
        // The free slots may not be in one piece.
        let holding = (1..=slots).rev().find_map(|slots| {
            ledger.take(session, Allowance { staging_bytes: slots * SLOT_BYTES, link_bytes })
        });
        let holding = holding.ok_or_else(exhausted)?;
        ledger.holdings.insert(ticket, holding);
        Ok((Lease { staging: self, ticket }, holding.allowance()))
    }

    fn least_link_bytes(&self) -> u64 {
        self.whole.link_bytes / 2 / u64::from(self.max_sessions)
    }

    fn view(&self, span: Span) -> View {
        self.region.view().part(span.offset, span.len).unwrap_or(View::EMPTY)
    }
}

impl fmt::Display for Staging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (staging, links) = (self.whole.staging_bytes >> 10, self.whole.link_bytes >> 10);
        let pinned = if self.region.is_pinned() { "pinned" } else { "not pinned" };
        write!(f, "{staging} KiB of staging memory on {}, {pinned}; ", self.region.pages())?;
        write!(f, "at most {} sessions, and {links} KiB for their links", self.max_sessions)
    }
}

impl Ledger {
    fn take(&mut self, session: u64, amount: Allowance) -> Option<Holding> {
        let link_bytes = self.free.link_bytes.checked_sub(amount.link_bytes)?;
        let span = self.pool.take(amount.staging_bytes)?;
        self.free = Allowance { staging_bytes: self.free.staging_bytes - span.len, link_bytes };
        Some(Holding { session, span, link_bytes: amount.link_bytes, is_settled: false })
    }

    fn give_back(&mut self, ticket: u64) {
        if let Some(holding) = self.holdings.remove(&ticket) {
            self.pool.give(holding.span);
            self.free.staging_bytes += holding.span.len;
            self.free.link_bytes += holding.link_bytes;
        }
    }

    /// Trades the offers that have these tickets for `need` each.
    fn divide(&mut self, tickets: impl Fn(u64) -> bool, need: Allowance) -> Result<()> {
        let offers =
            self.holdings.iter().filter(|&(&ticket, it)| !it.is_settled && tickets(ticket));
        let offers: Vec<_> = offers.map(|(&ticket, &holding)| (ticket, holding)).collect();
        need.check_shared(&Vec::from_iter(offers.iter().map(|(_, offer)| offer.allowance())))?;
        offers.iter().for_each(|&(ticket, _)| self.give_back(ticket));
        for (ticket, offer) in offers {
            let holding = self.take(offer.session, need).ok_or_else(exhausted)?;
            self.holdings.insert(ticket, Holding { is_settled: true, ..holding });
        }
        Ok(())
    }
}

impl Holding {
    fn allowance(&self) -> Allowance {
        Allowance { staging_bytes: self.span.len, link_bytes: self.link_bytes }
    }
}

impl Lease<'_> {
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// Keeps just what the session needs, and returns its staging memory. The first of a
    /// communicator's sessions to come here divides all the `pooled` offers among them.
    pub fn settle(&self, need: Allowance, pooled: &[u64]) -> Result<View> {
        let mut ledger = lock(&self.staging.ledger);
        if ledger.holdings.get(&self.ticket).is_some_and(|holding| !holding.is_settled) {
            ledger.divide(|ticket| ticket == self.ticket || pooled.contains(&ticket), need)?;
        }
        let holding = ledger.holdings.get(&self.ticket).ok_or_else(exhausted)?;
        need.check_shared(&[holding.allowance()])?;
        Ok(self.staging.view(holding.span))
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut ledger = lock(&self.staging.ledger);
        if let Some(used) = ledger.holdings.get(&self.ticket).filter(|holding| holding.is_settled) {
            let view = self.staging.view(used.span);
            drop(ledger);
            // SAFETY: a settled holding does not move, and the session's shards and links are gone.
            unsafe { view.address.write_bytes(0, view.len()) };
            ledger = lock(&self.staging.ledger);
        }
        ledger.give_back(self.ticket);
    }
}

fn exhausted() -> Error {
    Error::new(ErrorKind::System, "its staging memory is used up")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn staging() -> Staging {
        Staging::new(Allowance { staging_bytes: 16 << 20, link_bytes: 1 << 30 }, 64).unwrap()
    }

    #[test]
    fn greedy_sessions_leave_the_least_share_for_all_the_others() {
        let staging = staging();
        let leases = (0..64).map(|session| {
            let (lease, offered) = staging.lease(session).unwrap();
            assert!(offered.staging_bytes >= SLOT_BYTES && offered.link_bytes >= 8 << 20);
            lease.settle(offered, &[]).unwrap();
            lease
        });
        drop(Vec::from_iter(leases));
        let (memory, links) = staging.usage();
        assert_eq!((memory.held_bytes, links.held_bytes), (0, 0));
    }

    #[test]
    fn ranks_divide_their_own_offers_and_no_others() {
        let staging = staging();
        let [first, other_job, second, third] = [0, 1, 2, 3].map(|id| staging.lease(id).unwrap());
        let need = Allowance { staging_bytes: 3 << 20, link_bytes: 1 << 20 };
        assert!(third.0.settle(need, &[]).is_err());

        let ranks = [third.0, second.0, first.0];
        let tickets = ranks.each_ref().map(Lease::ticket);
        let mut spans = ranks.each_ref().map(|rank| rank.settle(need, &tickets).unwrap().span);
        spans.sort_by_key(|span| span.offset);
        assert!(spans.windows(2).all(|pair| pair[0].offset + (3 << 20) <= pair[1].offset));
        assert_eq!(staging.held_by(1), other_job.1.staging_bytes);
    }

    #[test]
    fn the_next_job_finds_zeros() {
        let staging = staging();
        let need = Allowance { staging_bytes: 1 << 20, link_bytes: 0 };
        let spans = [0, 1].map(|session| {
            let (lease, _) = staging.lease(session).unwrap();
            let view = lease.settle(need, &[]).unwrap();
            // SAFETY: the lease is this test's.
            let bytes = unsafe { std::slice::from_raw_parts_mut(view.address, view.len()) };
            assert!(bytes.iter().all(|&byte| byte == 0));
            bytes.fill(0xa5);
            view.span
        });
        assert_eq!(spans[0], spans[1]);
    }
}
