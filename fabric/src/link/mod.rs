//! The kinds of link, and what a worker asks of them beyond moving frames.

mod any;
pub mod shm;
pub mod tcp;
pub mod verbs;

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::Pod;
use outrigger_core::link::{COPIED_BYTES, Geometry, Link, LinkError};
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

pub(crate) use self::any::AnyLink;
use crate::settings::Settings;
pub use crate::settings::Transport;
use crate::wait::FutexWord;
use crate::{Context, ErrorKind, Result};

/// What both ends know when they set up a link.
#[derive(Clone, Debug)]
pub struct LinkSpec {
    /// The same at both ends.
    pub geometry: Geometry,
    /// True at exactly one end.
    pub leads: bool,
    pub settings: Arc<Settings>,
    pub context: LinkContext,
}

/// What the links of one worker share. A clone is the same context.
#[derive(Clone, Debug, Default)]
pub struct LinkContext {
    pub shm: shm::Context,
    pub verbs: verbs::Context,
    /// A rank's index on its host, by which it picks a NIC. A daemon has none.
    pub local_rank: Option<u32>,
}

impl LinkContext {
    pub fn new(protection: verbs::Protection) -> Self {
        Self { verbs: verbs::Context::new(protection), ..Self::default() }
    }
}

/// Names a link among those of one worker.
pub type LinkId = u32;

/// What a link can tell of its peer's worker. It is a hint for a waiter, and may be out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerState {
    /// It runs, or would if it had a core.
    Awake {
        /// Where it last ran, if that is known and on this machine.
        cpu: Option<u32>,
    },
    Asleep,
}

/// What one lane has carried.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneStats {
    /// The source port that it is pinned to.
    pub source_port: Option<u16>,
    /// Whether it has been given up, and has not come back yet.
    pub is_down: bool,
    /// Payload bytes sent, whether copied, read in place by the peer or put.
    pub sent_bytes: u64,
    /// Payload bytes received or read.
    pub received_bytes: u64,
}

/// What a link has done since it opened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkStats {
    /// Each lane.
    pub lanes: Vec<LaneStats>,
    /// Payload bytes that the link's own code copied.
    pub copied_bytes: u64,
    /// Work requests or socket operations posted.
    pub work_requests: u64,
    /// Doorbells rung, or system calls made to submit work or wake the peer.
    pub doorbells: u64,
    /// Completions reaped.
    pub completions: u64,
    /// How often a lane that it sends on has failed, and its traffic has moved to the others.
    #[serde(default)]
    pub failovers: u64,
}

/// A [`Link`] that a worker can run. It has one owner at a time, which may change threads.
///
/// A [`LinkSet`](crate::progress::LinkSet) repeats `poll`, the engine's calls, `flush`. To sleep it
/// arms the links and their [context](LinkContext), does that once more, and if nothing moved waits
/// for a descriptor to be readable. A failure is kept, and reported by the [`Link`] call that it
/// defeats.
pub trait DrivenLink: Link + Send + Any {
    fn transport(&self) -> Transport;

    /// Gives it the name by which its [context](LinkContext) is to report its events.
    fn set_id(&mut self, _: LinkId) {}

    /// Lets it [expose](Link::expose) memory outside any region, if it has a way to. That costs more than
    /// a copy, but a host can then leave a whole call to its daemon.
    fn expose_ordinary_memory(&mut self) {}

    /// The context on whose doorbell its peer marks it, if it is a shared-memory link.
    fn shm_context(&self) -> Option<&shm::Context> {
        None
    }

    /// The longest payload that [`Link::send`] is sure to copy.
    fn most_copied_bytes(&self) -> usize {
        COPIED_BYTES
    }

    /// Takes in what has arrived or completed. Returns whether anything had, or the link has just
    /// failed.
    fn poll(&mut self) -> bool;

    /// The same, when one of its descriptors was found readable.
    fn poll_readable(&mut self) -> bool {
        self.poll()
    }

    /// Pushes out queued frames and credits, and wakes a peer that sleeps.
    fn flush(&mut self);

    /// Asks that its context or its descriptor tell of the next event, if they do not tell of all.
    fn arm(&mut self) {}

    /// In place of `arm`, for a [futex wait](crate::wait::FutexWait), if this kind of link can end one.
    fn futex_word(&mut self) -> Option<FutexWord> {
        None
    }

    /// Takes back `arm` or `futex_word`, for a link that is going to be polled anyway.
    fn disarm(&mut self) {}

    /// What to sleep on. It never changes, and may stay readable once the link has failed.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// A second one to sleep on, if the first can miss the peer's death.
    fn exit_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Whether the peer could answer soon.
    fn peer_state(&self) -> PeerState {
        PeerState::Awake { cpu: None }
    }

    /// When the link wants a `poll` even if nothing happens.
    fn wake_at(&self) -> Option<Instant> {
        None
    }

    /// Whether every frame sent would still reach the peer if this process closed the link now.
    fn is_drained(&mut self) -> bool;

    /// Ends the link. Returns true once no peer, NIC or kernel can write memory that was given to
    /// it. It never waits for the peer; after false it may be asked again.
    fn quiesce(&mut self) -> bool;

    /// Lets go of regions that their owner has freed.
    fn sweep(&mut self) {}

    fn stats(&self) -> LinkStats;

    /// Each pair of network addresses that it joins, for a person to read.
    fn rails(&self) -> Vec<String> {
        Vec::new()
    }

    fn failure(&self) -> Option<LinkError>;
}

/// Random bytes from the kernel, which nobody can guess.
pub fn secure_random<T: Pod>() -> Result<T> {
    let mut value = T::zeroed();
    // A request of up to 256 bytes is never cut short.
    retry_on_intr(|| getrandom(bytemuck::bytes_of_mut(&mut value), GetRandomFlags::empty()))
        .context(ErrorKind::System, "cannot get random bytes")?;
    Ok(value)
}

fn system_error(action: &'static str, error: impl Into<io::Error>) -> LinkError {
    LinkError::System { action, errno: error.into().raw_os_error().unwrap_or(libc::EINVAL) }
}
