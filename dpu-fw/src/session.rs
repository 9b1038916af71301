//! One rank's session, from the offer to its end. It has a thread of its own, which mostly sleeps.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use outrigger_fabric::connect::{Connector, Contact, Membership};
use outrigger_fabric::driver::{Links, Source, engine_config, sleep};
use outrigger_fabric::link::{self, LinkSpec, verbs};
use outrigger_fabric::session::{MAX_START_BYTES, Offer, Start};
use outrigger_fabric::{Bell, Conversation, Error, ErrorKind, Result};

use crate::server::Daemon;
use crate::shard::Shard;
use crate::staging::Lease;

/// How long a host may take to gather the rest of its job.
const GATHERING: Duration = Duration::from_secs(3600);

/// How long a host is given to hear why its session ends.
const FAREWELL: Duration = Duration::from_secs(2);

/// What a session's thread and its shards share.
pub struct Session {
    /// Given back when the last shard has gone.
    lease: Lease,
    fault: OnceLock<Error>,
    is_over: AtomicBool,
    /// Wakes the session's thread.
    bell: Bell,
}

impl Session {
    pub fn fail(&self, fault: Error) {
        self.fault.get_or_init(|| fault);
        self.bell.ring();
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }
}

pub fn run(daemon: &Daemon, mut talk: Conversation, lease: Lease) {
    let host = talk.peer();
    let _span = tracing::info_span!("session", %host).entered();
    let session = match open(daemon, &mut talk, lease) {
        Ok(session) => session,
        Err(error) => {
            tracing::info!(%error, "the session did not start");
            return talk.refuse(&error);
        }
    };
    tracing::info!("started");
    // The host says no more, so anything to read is its leaving.
    while sleep([talk.stream().as_fd(), session.bell.as_fd()], None) == [false; 2] {}
    session.is_over.store(true, Ordering::Release);
    daemon.workers.iter().for_each(|worker| worker.wake());
    match session.fault.get() {
        Some(fault) => {
            tracing::warn!(%fault, "failed");
            talk.set_deadline(Instant::now() + FAREWELL);
            // A host that is gone needs no reason.
            let _ = talk.send(fault);
        }
        None => tracing::info!("ended"),
    }
}

fn open(daemon: &Daemon, talk: &mut Conversation, mut lease: Lease) -> Result<Arc<Session>> {
    let settings = daemon.switchboard.settings();
    let contact = daemon.switchboard.contact(Some(talk.local().ip()));
    let (workers, staging_bytes) = (daemon.workers.len() as u32, lease.view().span.len);
    talk.set_deadline(Instant::now() + GATHERING);
    talk.set_limit(MAX_START_BYTES);
    talk.send(&Offer { contact, workers, staging_bytes })?;

    let start: Start = talk.receive()?;
    let (rank, terms, key) = (start.rank, start.terms, start.key.open(settings)?);
    let (geometry, needed_bytes) = (terms.geometry()?, terms.staging_bytes()?);
    let mut config = engine_config(rank, &start.daemons, geometry, &key, start.tuning())?;
    config.stages = true;
    if terms.workers > workers || needed_bytes > staging_bytes {
        return Err(Error::new(ErrorKind::Protocol, "the host asks for more than it was offered"));
    }
    lease.trim(needed_bytes);
    talk.set_deadline(Instant::now() + settings.connect_timeout);
    talk.set_limit(Conversation::DEFAULT_LIMIT_BYTES);
    talk.send(&())?;

    let contacts: Arc<[Contact]> = start.daemons.into();
    let protection = verbs::Protection::session();
    let spec = LinkSpec { geometry, leads: false, settings: Arc::clone(settings), protection };
    let mut all_links = Vec::new();
    for shard in 0..terms.workers {
        let host_link = link::establish(talk, &spec, &start.host, &contacts[rank as usize])?;
        let (member, bell) = (
            Membership { key, shard, rank, contacts: Arc::clone(&contacts), geometry, protection },
            Bell::new()?,
        );
        let source = Source::Connector(Connector::new(&daemon.switchboard, member, bell.clone()));
        all_links.push(Links::new(config.ranks(), source, bell, vec![host_link])?);
    }

    let session = Arc::new(Session {
        lease,
        fault: OnceLock::new(),
        is_over: AtomicBool::new(false),
        bell: Bell::new()?,
    });
    let host_is_there = || match sleep([talk.stream().as_fd()], Some(Instant::now())) {
        [false] => Ok(()),
        [true] => Err(Error::new(ErrorKind::PeerLost, "the host left")),
    };
    let share_bytes = needed_bytes / u64::from(terms.workers);
    let shards = (0..).zip(all_links).map(|(index, mut links)| {
        links.open_ring(rank, host_is_there)?;
        let scratch = session.lease.view().part(u64::from(index) * share_bytes, share_bytes);
        Shard::new(Arc::clone(&session), index, config.clone(), links, scratch)
    });
    for (shard, worker) in shards.collect::<Result<Vec<_>>>()?.into_iter().zip(&daemon.workers) {
        worker.adopt(shard);
    }
    Ok(session)
}
