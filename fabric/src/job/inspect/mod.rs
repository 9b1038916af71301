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
mod socket;

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;

pub use self::client::{LocalProcess, ask_for_report, local_processes};
pub use self::report::*;
use super::Control;
use super::control::Shared;
use crate::ControlConnection;
use crate::connect::PeerId;
use crate::endpoint::Member;
use crate::session::JobId;
use crate::task::{pause, send_all, unless};
use crate::timeouts::JOB_STATUS;

/// The most queries that an endpoint serves at once, since each takes a descriptor and a thread.
const MAX_QUERIES: usize = 16;

#[derive(Clone, Copy)]
pub struct Query {
    pub asker: PeerId,
    /// How many recent calls to report.
    pub most_calls: u32,
}

/// Describes the endpoint, unless that has ended. The future may block its thread for a moment.
pub type Reporter = Box<dyn Fn(Query) -> BoxFuture<'static, Option<ProcessReport>> + Send + Sync>;

/// An endpoint's part in this.
#[derive(Default)]
pub(super) struct Inspection {
    reporter: OnceLock<Reporter>,
    job: OnceLock<JobId>,
    /// Each query that is being served holds a clone.
    queries: Arc<()>,
}

impl Control {
    pub fn set_reporter(&self, reporter: Reporter) {
        self.shared.inspection.reporter.get_or_init(|| reporter);
    }

    /// The endpoint's job, which its first communicator's `members` name. From then on the command
    /// can find it.
    pub fn publish_job(&self, members: &[Member]) -> JobId {
        *self.shared.inspection.job.get_or_init(|| {
            let job = JobId::led_by(&members[0]);
            if let Err(error) = socket::listen(&self.shared, job) {
                tracing::warn!("`outrigger status` will not find this process: {error}");
            }
            job
        })
    }
}

impl Shared {
    /// Sends this endpoint's report to another rank, which sees a closed connection if there is none.
    pub(super) fn send_report(self: &Arc<Self>, query: Query, connection: ControlConnection) {
        let this = Arc::clone(self);
        self.serve_query(async move {
            let report = this.own_report(query).await;
            if let Ok(message) = ControlConnection::encode(&report) {
                _ = send_all(connection.stream().as_fd(), &message).await;
            }
        });
    }

    async fn own_report(&self, query: Query) -> Option<ProcessReport> {
        self.inspection.reporter.get()?(query).await
    }

    /// Runs `answer` for as long as its client would wait, unless too many are running.
    fn serve_query(&self, answer: impl Future + Send + 'static) {
        let place = Arc::clone(&self.inspection.queries);
        if Arc::strong_count(&place) <= MAX_QUERIES + 1 {
            self.tasks.spawn_dedicated("status", async move {
                unless(answer, pause(JOB_STATUS)).await;
                drop(place);
            });
        }
    }
}
