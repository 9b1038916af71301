//! What a host and its daemon say to each other, outside the links.
//!
//! ```text
//! daemon: Offer        the memory and workers that it has set aside
//! host:   Start        once the ranks have shared their offers and worked out the same Terms
//! daemon: ()           it accepts; a link is then set up for each worker
//! daemon: ()           its workers have reached the neighbouring ranks' daemons
//! host:   Question     any number of times, each answered by News
//! ```
//!
//! The connection stays open. The daemon reports a failure on it, and either side's closing ends
//! the session.

mod status;
mod terms;

use std::time::Duration;

use outrigger_core::Rank;
use outrigger_core::schedule::{Algorithm, Tuning};
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};

pub use self::status::{SessionStatus, Status, Totals, Usage};
pub use self::terms::{Allowance, Terms};
use crate::connect::{Contact, SealedKey};
use crate::driver::PeerStats;
use crate::link::Transport;
use crate::{Context, Conversation, Error, ErrorKind, Result};

/// The most worker threads of one daemon.
pub const MAX_WORKERS: u32 = 64;

/// The staging memory that every session is sure of.
pub const MIN_STAGING_BYTES: u64 = 64 << 10;

/// The longest message that has an entry for each rank or each session.
pub const MAX_LIST_BYTES: usize = 16 << 20;

/// How long a machine may be silent before it is probed, and then between probes.
const PROBE_PERIOD: Duration = Duration::from_secs(5);

/// How long a machine may be silent before its sessions end.
const SILENCE_LIMIT: Duration = Duration::from_secs(20);

/// Has the kernel end `talk` if the other machine vanishes without a word. A process that is only
/// stopped or busy keeps its connection, since its kernel answers for it.
pub fn keep_alive(talk: &Conversation) -> Result<()> {
    let socket = SockRef::from(talk.stream());
    socket
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_PERIOD).with_interval(PROBE_PERIOD))
        .and_then(|()| socket.set_tcp_user_timeout(Some(SILENCE_LIMIT)))
        .context(ErrorKind::System, "cannot turn on TCP keepalive")
}

/// What a daemon can give a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    /// How other daemons reach it.
    pub contact: Contact,
    /// Its worker threads.
    pub workers: u32,
    /// The memory that it has set aside.
    pub allowance: Allowance,
    /// A name for that memory, which only the host's job knows.
    pub ticket: u64,
}

impl Offer {
    /// The same offer, for a job whose hosts force `transport` on every link.
    pub fn forcing(mut self, transport: Option<Transport>) -> Self {
        self.contact.transport = self.contact.transport.or(transport);
        self
    }

    /// The tickets of those of `offers` that came from the same daemon as this one.
    pub fn pooled_among(&self, offers: &[Self]) -> Vec<u64> {
        let siblings = offers.iter().filter(|other| other.contact.id == self.contact.id);
        siblings.map(|sibling| sibling.ticket).collect()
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
    /// The communicator's offers from this daemon, whose memory its ranks divide evenly.
    pub tickets: Vec<u64>,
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
        Tuning::new(self.algorithm.as_deref().and_then(Algorithm::from_name), self.reproducible)
    }
}

/// What a host may ask while its session runs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Question {
    /// What have the links to other daemons carried?
    Links,
    /// How long is it since a call moved?
    Stillness,
}

/// What a daemon tells a host while its session runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum News {
    /// The answer to [`Question::Links`].
    Links(Vec<PeerStats>),
    /// The answer to [`Question::Stillness`].
    Stillness(Duration),
    /// The session is over, for this reason.
    Failed(Error),
}

impl News {
    /// Whether this is the kind of answer that `question` has.
    pub fn answers(&self, question: Question) -> bool {
        matches!(
            (self, question),
            (Self::Links(_), Question::Links) | (Self::Stillness(_), Question::Stillness)
        )
    }
}

/// Adds up the workers' links to each peer, lane by lane.
pub fn sum_by_peer(mut links: Vec<PeerStats>) -> Vec<PeerStats> {
    links.sort_by_key(|peer| (peer.rank, peer.is_tagged));
    links.dedup_by(|next, sum| {
        if (next.rank, next.is_tagged) != (sum.rank, sum.is_tagged) {
            return false;
        }
        let (sum, next) = (&mut sum.link, &next.link);
        for (sum, next) in sum.lanes.iter_mut().zip(&next.lanes) {
            sum.is_down |= next.is_down;
            sum.sent_bytes += next.sent_bytes;
            sum.received_bytes += next.received_bytes;
        }
        sum.copied_bytes += next.copied_bytes;
        sum.work_requests += next.work_requests;
        sum.doorbells += next.doorbells;
        sum.completions += next.completions;
        true
    });
    links
}
