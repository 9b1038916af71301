//! One rank's session, from the offer to its end. It has a thread of its own, which mostly sleeps.

mod opening;
mod state;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_fabric::driver::sleep;
use outrigger_fabric::session::{News, Question, sum_by_peer};
use outrigger_fabric::{Conversation, ErrorKind, Result};

pub use self::state::Session;
use crate::roster::turn_away;
use crate::server::Daemon;
use crate::shard::Shard;
use crate::worker::Posting;

/// How long a host has to finish a question, or to take what it is told.
const PATIENCE: Duration = Duration::from_secs(5);

/// Starts to serve a host that has been let in. It does not block.
pub fn begin(daemon: &Arc<Daemon>, talk: Conversation) {
    let shared = Arc::clone(daemon);
    daemon.roster.spawn(talk, move |mut talk| match shared.roster.enter(&talk) {
        Ok(place) => serve(&shared, &place.session, &mut talk),
        Err(refusal) => turn_away(&mut talk, &refusal),
    });
}

fn serve(daemon: &Daemon, session: &Arc<Session>, talk: &mut Conversation) {
    let _span = tracing::warn_span!("session", id = session.id(), host = %talk.peer()).entered();
    let (lease, allowance) = match daemon.staging.lease(session.id()) {
        Ok(leased) => leased,
        Err(error) => return turn_away(talk, &error),
    };
    // The shards are gone by the end of either arm, and only then does the lease end.
    match opening::open(daemon, session, talk, &lease, allowance) {
        Ok(Some(shards)) => run(daemon, session, talk, shards),
        Ok(None) => tracing::info!("the host left before its job started"),
        Err(error) => {
            let fault = session.fail(error);
            talk.set_deadline(Instant::now() + PATIENCE);
            talk.refuse(fault);
            tracing::warn!("did not start: {fault}");
        }
    }
}

fn run(daemon: &Daemon, session: &Session, talk: &mut Conversation, shards: Vec<Shard>) {
    let posting = daemon.workers.post(session.id(), shards);
    session.note_seats(posting.seats());
    if let Err(error) = answer_questions(session, talk, &posting) {
        session.fail(error);
    }
    session.end();
    if let Some(fault) = session.fault() {
        talk.set_deadline(Instant::now() + PATIENCE);
        // A host that is gone needs no reason.
        let _ = talk.send(&News::Failed(fault.clone()));
    }
    drop(posting);
    let totals = session.totals();
    match session.fault() {
        Some(fault) => tracing::warn!(totals.calls, totals.bytes, "failed: {fault}"),
        None => tracing::info!(totals.calls, totals.bytes, "ended"),
    }
}

/// Returns when the host leaves or the session fails.
fn answer_questions(session: &Session, talk: &mut Conversation, posting: &Posting) -> Result<()> {
    talk.send(&())?;
    while session.fault().is_none() {
        if sleep([talk.stream().as_fd()], None) == [false] {
            continue;
        }
        talk.set_deadline(Instant::now() + PATIENCE);
        match talk.receive() {
            Ok(Question::Links) => talk.send(&News::Links(sum_by_peer(posting.links())))?,
            Ok(Question::Stillness) => talk.send(&News::Stillness(posting.stillness()))?,
            // A host that leaves between calls has done nothing wrong.
            Err(error) if error.kind() == ErrorKind::PeerLost && session.is_idle() => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
