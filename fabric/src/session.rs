//! What a host and its daemon say to each other, outside the links.
//!
//! The daemon makes an [`Offer`] when a host calls. The ranks share their offers, and each works out
//! the same [`Terms`] and sends a [`Start`]. Then a link is set up for each worker. The connection
//! stays open: the daemon reports a failure on it, and either side's closing ends the session.

use std::time::{Duration, Instant};

use outrigger_core::Rank;
use outrigger_core::engine::Config;
use outrigger_core::link::Geometry;
use outrigger_core::schedule::{Algorithm, Tuning};
use serde::{Deserialize, Serialize};

use crate::connect::{Contact, SealedKey, choose_geometry};
use crate::link::Transport;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// The most worker threads of one daemon.
pub const MAX_WORKERS: u32 = 64;

/// The staging memory that every session is sure of.
pub const MIN_STAGING_BYTES: u64 = 64 << 10;

/// The longest [`Start`], which has a contact for each rank.
pub const MAX_START_BYTES: usize = 16 << 20;

/// A deadline for a session's standing connection, which has none.
pub fn never() -> Instant {
    Instant::now() + Duration::from_secs(100 * 365 * 24 * 3600)
}

/// Segments shrink to this before a slice is given fewer of them.
const SMALL_SEGMENT_BYTES: u32 = 16 << 10;

/// Segments shrink to this before a session is given fewer workers.
const LEAST_SEGMENT_BYTES: u32 = 4 << 10;

/// What a daemon can give a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    /// How other daemons reach it.
    pub contact: Contact,
    /// Its worker threads.
    pub workers: u32,
    /// The staging memory that it has set aside.
    pub staging_bytes: u64,
}

impl Offer {
    /// The same offer, for a job whose hosts force `transport` on every link.
    pub fn forcing(mut self, transport: Option<Transport>) -> Self {
        self.contact.transport = self.contact.transport.or(transport);
        self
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
        let contacts: Vec<Contact> = offers.iter().map(|offer| offer.contact.clone()).collect();
        let wanted = choose_geometry(&contacts, settings);
        let workers = offers.iter().map(|offer| offer.workers).min().unwrap_or(1);
        let tightest = (0..).zip(offers).min_by_key(|(_, offer)| offer.staging_bytes);
        let (rank, bytes) = tightest.map_or((0, 0), |(rank, offer)| (rank, offer.staging_bytes));
        Self::fit(wanted, workers, offers.len(), bytes)
            .map_err(|error| error.blaming([rank]).during(format_args!("rank {rank}'s daemon")))
    }

    fn fit(wanted: Geometry, workers: u32, ranks: usize, staging_bytes: u64) -> Result<Self> {
        let least = LEAST_SEGMENT_BYTES
            .max((Config::SEGMENT_BYTES_PER_RANK * ranks).next_power_of_two() as u32);
        let mut terms = Self {
            workers: workers.clamp(1, MAX_WORKERS),
            segment_bytes: wanted.segment_bytes() as u32,
            slice_segments: wanted.slice_segments() as u32,
        };
        while terms.staging_bytes()? > staging_bytes {
            match terms {
                _ if terms.segment_bytes > least.max(SMALL_SEGMENT_BYTES) => {
                    terms.segment_bytes /= 2
                }
                Self { slice_segments: 2.., .. } => terms.slice_segments /= 2,
                _ if terms.segment_bytes > least => terms.segment_bytes /= 2,
                Self { workers: 2.., .. } => terms.workers -= 1,
                _ => {
                    let needed = terms.staging_bytes()?;
                    let cause = format!(
                        "{ranks} ranks need {needed} bytes of staging memory and {staging_bytes} are free; raise DPU_DATA_BUFFER_SIZE"
                    );
                    return Err(Error::new(ErrorKind::System, cause));
                }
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

    /// The staging memory that all the workers need together.
    pub fn staging_bytes(&self) -> Result<u64> {
        Ok(Config::staging_bytes(self.geometry()?) as u64 * u64::from(self.workers))
    }
}

/// A host's word that its communicator is complete.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// The host's rank.
    pub rank: Rank,
    /// The host itself, for the choice of a transport to it.
    pub host: Contact,
    /// Every rank's daemon.
    pub daemons: Vec<Contact>,
    /// What admits the daemons to each other.
    pub key: SealedKey,
    /// The same for every daemon.
    pub terms: Terms,
    /// The name of [`Tuning::algorithm`].
    pub algorithm: Option<String>,
    /// [`Tuning::reproducible`].
    pub reproducible: bool,
}

impl Start {
    /// How the daemons choose algorithms.
    pub fn tuning(&self) -> Tuning {
        Tuning {
            algorithm: self.algorithm.as_deref().and_then(Algorithm::from_name),
            reproducible: self.reproducible,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit(workers: u32, ranks: usize, staging_bytes: u64) -> Result<(u32, u32, u32)> {
        let terms =
            Terms::fit(Geometry::new(256 << 10, 4).unwrap(), workers, ranks, staging_bytes)?;
        assert!(terms.staging_bytes()? <= staging_bytes);
        Ok((terms.workers, terms.segment_bytes, terms.slice_segments))
    }

    #[test]
    fn segments_shrink_before_workers_are_given_up() {
        assert_eq!(fit(1, 2, 16 << 20).unwrap(), (1, 256 << 10, 4));
        assert_eq!(fit(4, 2, 16 << 20).unwrap(), (4, 64 << 10, 4));
        assert_eq!(fit(4, 2, 256 << 10).unwrap(), (4, 4 << 10, 1));
        assert_eq!(fit(4, 2, 128 << 10).unwrap(), (2, 4 << 10, 1));
    }

    #[test]
    fn the_least_share_serves_256_ranks_and_more_are_told_the_fix() {
        assert_eq!(fit(8, 256, MIN_STAGING_BYTES).unwrap(), (1, 4 << 10, 1));
        let error = fit(8, 257, MIN_STAGING_BYTES).unwrap_err().to_string();
        assert!(error.contains("raise DPU_DATA_BUFFER_SIZE"), "{error}");
    }
}
