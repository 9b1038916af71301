//! Answers `outrigger status`.
//!
//! ```text
//! the command          any rank on its host                every other rank
//!    ── Unix socket ──────▶  checks the user
//!                            ── handshake, Report ──────────▶
//!                            ◀── ProcessReport ──────────────
//!    ◀──── JobReport ──────
//! ```
//!
//! A rank does the asking because it has the job's addresses and keys, which never leave the job.

mod client;
mod gather;
mod report;
mod siblings;
mod socket;

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use futures::future::BoxFuture;

pub use self::client::{LocalProcess, ask_for_report, local_processes};
pub use self::report::*;
use super::Control;
use super::control::Shared;
use crate::connect::PeerId;
use crate::endpoint::Member;
use crate::session::{JobId, Queries};
use crate::task::send_all;
use crate::{ControlConnection, lock};

#[derive(Clone, Copy)]
pub struct Query {
    pub asker: PeerId,
    /// How many recent calls to report.
    pub most_calls: u32,
}

/// Describes the endpoint, unless that has ended.
pub type Reporter = Box<dyn Fn(Query) -> BoxFuture<'static, Option<ProcessReport>> + Send + Sync>;

/// An endpoint's part in this.
#[derive(Default)]
pub(super) struct Inspection {
    reporter: OnceLock<Reporter>,
    job: OnceLock<Job>,
    /// The id of the running job that it has joined. That job's first rank 0 may be gone.
    inherited: Mutex<Option<JobId>>,
    /// The endpoints whose primary this is.
    siblings: Mutex<Vec<Weak<Shared>>>,
    queries: Queries,
}

struct Job {
    id: JobId,
    /// The size of the endpoint's first communicator.
    ranks: usize,
    primary: Option<Weak<Shared>>,
}

impl Control {
    pub fn set_reporter(&self, reporter: Reporter) {
        self.shared.inspection.reporter.get_or_init(|| reporter);
    }

    /// The endpoint's job, once that is [published](Control::publish_job).
    pub fn job(&self) -> Option<JobId> {
        self.shared.inspection.job.get().map(|job| job.id)
    }

    pub(super) fn inherit_job(&self, id: Option<JobId>) {
        *lock(&self.shared.inspection.inherited) = id;
    }

    /// Names the endpoint's job by the `members` of its first communicator and the `others` of its
    /// process. From then on the command can find it.
    pub fn publish_job(&self, members: &[Member], others: &[Arc<Self>]) -> JobId {
        let publish = || {
            let primary = siblings::choose_primary(members, others);
            let id = primary.and_then(Self::job).or(*lock(&self.shared.inspection.inherited));
            let id = id.unwrap_or_else(|| JobId::led_by(&members[0]));
            if let Some(primary) = primary {
                let mut siblings = lock(&primary.shared.inspection.siblings);
                siblings.retain(|sibling| sibling.strong_count() > 0);
                siblings.push(Arc::downgrade(&self.shared));
            }
            if let Err(error) = socket::listen(&self.shared, id) {
                tracing::warn!("`outrigger status` will not find this process: {error}");
            }
            Job { id, ranks: members.len(), primary: primary.map(|it| Arc::downgrade(&it.shared)) }
        };
        self.shared.inspection.job.get_or_init(publish).id
    }
}

impl Shared {
    /// Sends this endpoint's report to another rank, which sees a closed connection if there is none.
    pub(super) fn send_report(self: &Arc<Self>, query: Query, connection: ControlConnection) {
        let this = Arc::clone(self);
        let answer = async move {
            let report = siblings::report(&this, query).await;
            if let Ok(message) = ControlConnection::encode(&report) {
                _ = send_all(connection.stream().as_fd(), &message).await;
            }
        };
        self.tasks.spawn(self.inspection.queries.admit(answer));
    }
}
