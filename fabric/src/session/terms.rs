//! Fits a communicator into the memory that its daemons offer.

use std::collections::BTreeMap;

use outrigger_core::Rank;
use outrigger_core::engine::Config;
use outrigger_core::link::Geometry;
use serde::{Deserialize, Serialize};

use super::{MAX_WORKERS, MIN_STAGING_BYTES, Offer};
use crate::connect::{Contact, choose_geometry};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// Segments shrink to this before a slice is given fewer of them.
const SMALL_SEGMENT_BYTES: u32 = 16 << 10;

/// Segments shrink to this before a session is given fewer workers.
const LEAST_SEGMENT_BYTES: u32 = 4 << 10;

/// An amount of a daemon's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    /// Staging memory, in multiples of [`MIN_STAGING_BYTES`].
    pub staging_bytes: u64,
    /// What the slots of links may take.
    pub link_bytes: u64,
}

impl Allowance {
    /// Checks that each of the sessions that were given `offered` can have this much of the whole.
    /// A session's staging memory is one piece, so it must be cut from a single offer.
    pub fn check_shared(self, offered: &[Self]) -> Result<()> {
        let sessions = offered.len() as u64;
        let sum =
            |part: &dyn Fn(&Self) -> u64| offered.iter().map(part).fold(0, u64::saturating_add);
        let short = |kind: &str, needed: u64, free: u64, fix: &str| {
            let needed = needed.saturating_mul(sessions);
            let cause = format!("{needed} bytes of {kind} are needed and {free} are free");
            Err(Error::new(ErrorKind::System, format_args!("{cause}; raise {fix}")))
        };
        if sum(&|offer| offer.staging_bytes / self.staging_bytes.max(1)) < sessions {
            let free = sum(&|offer| offer.staging_bytes);
            return short("staging memory", self.staging_bytes, free, "DPU_DATA_BUFFER_SIZE");
        }
        match sum(&|offer| offer.link_bytes) {
            free if free < self.link_bytes.saturating_mul(sessions) => {
                short("link memory", self.link_bytes, free, "--link-memory")
            }
            _ => Ok(()),
        }
    }
}

/// What every daemon of a communicator can meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The workers that each daemon uses.
    pub workers: u32,
    segment_bytes: u32,
    slice_segments: u32,
}

impl Terms {
    /// The most workers and largest segments that fit all `offers`, which are in rank order.
    pub fn agree(offers: &[Offer], settings: &Settings) -> Result<Self> {
        let mut daemons: BTreeMap<u64, (Rank, Vec<Allowance>)> = BTreeMap::new();
        for (rank, offer) in (0..).zip(offers) {
            daemons.entry(offer.contact.id).or_insert((rank, Vec::new())).1.push(offer.allowance);
        }
        let contacts: Vec<Contact> = offers.iter().map(|offer| offer.contact.clone()).collect();
        let workers = offers.iter().map(|offer| offer.workers).min().unwrap_or(1);
        Self::fit(choose_geometry(&contacts, settings), workers, offers.len(), |need| {
            daemons.values().try_for_each(|(rank, offered)| {
                need.check_shared(offered).map_err(|error| {
                    let ranks = offers.len();
                    let what = format_args!("rank {rank}'s daemon has no room for {ranks} ranks");
                    error.blaming([*rank]).during(what)
                })
            })
        })
    }

    fn fit(
        wanted: Geometry,
        workers: u32,
        ranks: usize,
        check: impl Fn(Allowance) -> Result<()>,
    ) -> Result<Self> {
        let least = LEAST_SEGMENT_BYTES
            .max((Config::SEGMENT_BYTES_PER_RANK * ranks).next_power_of_two() as u32);
        let mut terms = Self {
            workers: workers.clamp(1, MAX_WORKERS),
            segment_bytes: wanted.segment_bytes() as u32,
            slice_segments: wanted.slice_segments() as u32,
        };
        while let Err(shortage) = check(terms.need(ranks)?) {
            match terms {
                _ if terms.segment_bytes > least.max(SMALL_SEGMENT_BYTES) => {
                    terms.segment_bytes /= 2
                }
                Self { slice_segments: 2.., .. } => terms.slice_segments /= 2,
                _ if terms.segment_bytes > least => terms.segment_bytes /= 2,
                Self { workers: 2.., .. } => terms.workers -= 1,
                _ => return Err(shortage),
            }
        }
        Ok(terms)
    }

    /// How the daemons cut chunks up.
    pub fn geometry(&self) -> Result<Geometry> {
        let geometry = Geometry::new(self.segment_bytes, self.slice_segments);
        let geometry = geometry.filter(|_| (1..=MAX_WORKERS).contains(&self.workers));
        geometry
            .ok_or_else(|| Error::new(ErrorKind::Protocol, "the session's terms are out of range"))
    }

    /// The most that one session's workers can use together, in a communicator of `ranks`.
    pub fn need(&self, ranks: usize) -> Result<Allowance> {
        let (geometry, workers) = (self.geometry()?, u64::from(self.workers));
        // One link to the host and two to each peer, each with a window of slots in both directions.
        let links = 1 + 2 * ranks.saturating_sub(1) as u64;
        let bytes_per_link = 2 * (geometry.window() * geometry.segment_bytes()) as u64;
        let staging_bytes = workers * Config::staging_bytes(geometry) as u64;
        Ok(Allowance {
            staging_bytes: staging_bytes.next_multiple_of(MIN_STAGING_BYTES),
            link_bytes: workers * links * bytes_per_link,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn staging(staging_bytes: u64) -> Allowance {
        Allowance { staging_bytes, link_bytes: u64::MAX }
    }

    fn fit(workers: u32, ranks: usize, offered: &[Allowance]) -> Result<(u32, u32, u32)> {
        let wanted = Geometry::new(256 << 10, 4).unwrap();
        let terms = Terms::fit(wanted, workers, ranks, |need| need.check_shared(offered))?;
        Ok((terms.workers, terms.segment_bytes, terms.slice_segments))
    }

    #[test]
    fn segments_shrink_before_workers_are_given_up() {
        assert_eq!(fit(1, 2, &[staging(16 << 20)]).unwrap(), (1, 256 << 10, 4));
        assert_eq!(fit(4, 2, &[staging(16 << 20)]).unwrap(), (4, 64 << 10, 4));
        assert_eq!(fit(4, 2, &[staging(256 << 10)]).unwrap(), (4, 4 << 10, 1));
        assert_eq!(fit(4, 2, &[staging(128 << 10)]).unwrap(), (2, 4 << 10, 1));
    }

    #[test]
    fn ranks_on_one_daemon_pool_their_offers() {
        let offered = [12 << 20, 64 << 10, 64 << 10, 64 << 10].map(staging);
        assert_eq!(fit(1, 4, &offered).unwrap(), (1, 64 << 10, 4));
    }

    #[test]
    fn the_least_share_serves_256_ranks_and_more_are_told_the_fix() {
        let least = Allowance { staging_bytes: MIN_STAGING_BYTES, link_bytes: 16 << 20 };
        assert_eq!(fit(8, 256, &[least]).unwrap(), (1, 4 << 10, 1));
        let error = fit(8, 257, &[least]).unwrap_err().to_string();
        assert!(error.ends_with("raise DPU_DATA_BUFFER_SIZE"), "{error}");
        let error = fit(8, 257, &[Allowance { staging_bytes: 1 << 30, ..least }]).unwrap_err();
        assert!(error.to_string().ends_with("raise --link-memory"), "{error}");
    }
}
