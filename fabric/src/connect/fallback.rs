//! What a client tries when a peer's addresses do not lead to it.
//!
//! - The peer is asked to connect instead. That is *connection reversal*, as in RFC 5128.
//! - The addresses of the peer's other interfaces are tried, from whichever source the route gives.
//!
//! Their failures are never reported. Such an address may be one that every machine has, so its
//! refusal says nothing of the peer.

use std::future::pending;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};

use super::attempts::Attempts;
use super::{EndpointAddress, Identity, PeerId, PeerRequest};
use crate::task::{before, pause};
use crate::timeouts::{CONNECT_STAGGER, OTHER_NETWORK, SLOW_CONNECT};
use crate::{ControlConnection, Error, ErrorKind, Result};

/// A way to ask a peer to connect to this endpoint.
pub(crate) trait Reverser: Send + Sync {
    /// The peer's connection, on which it waits for a [`PeerRequest`]. `None` if it cannot be asked
    /// or cannot connect.
    fn reverse(self: Arc<Self>, peer: PeerId) -> BoxFuture<'static, Option<ControlConnection>>;
}

enum Found {
    Reversed(ControlConnection),
    Address(SocketAddr),
}

impl Identity {
    /// Connects to `theirs`, preferably from one of the IP addresses of `ours`. If it has gone, the
    /// error's kind is `PeerLost`.
    pub(crate) async fn connect(
        &self,
        ours: &EndpointAddress,
        theirs: &EndpointAddress,
        request: PeerRequest,
        deadline: Instant,
    ) -> Result<ControlConnection> {
        let has_reached = AtomicBool::new(false);
        let mut attempts = Attempts::new(theirs.targets(ours), deadline);
        (attempts.sources, attempts.has_reached) = (&ours.node.ips, Some(&has_reached));
        let direct = pin!(self.connect_by(attempts, ours, theirs, request));
        if theirs.is_local_to(ours) {
            return direct.await;
        }
        // A peer whose kernel has answered is only busy, and may have acted on the request already.
        let is_unreached = || !has_reached.load(Ordering::Relaxed);
        let search = async |error: Option<&Error>| {
            before(deadline, self.search([ours, theirs], request, error, deadline)).await?
        };
        let search_if_silent = async {
            pause(SLOW_CONNECT).await;
            if is_unreached()
                && let Some(found) = search(None).await
                && is_unreached()
            {
                return found;
            }
            pending().await
        };
        let found = match select(direct, search_if_silent.boxed()).await {
            Either::Right((found, _)) => found,
            Either::Left((Err(error), searching))
                if matches!(error.kind(), ErrorKind::Connect | ErrorKind::PeerLost)
                    && is_unreached() =>
            {
                drop(searching);
                search(Some(&error)).await.ok_or(error)?
            }
            Either::Left((connected, _)) => return connected,
        };
        let name = &theirs.node.name;
        match found {
            Found::Reversed(mut connection) => {
                tracing::debug!("{name} cannot be reached, and has connected instead");
                connection.deadline = deadline;
                connection.send(&request).map(|()| connection)
            }
            Found::Address(target) => {
                if !theirs.node.ips.contains(&target.ip()) {
                    tracing::info!("{name} can be reached only by another network, at {target}");
                }
                self.connect_by(Attempts::new(vec![target], deadline), ours, theirs, request).await
            }
        }
    }

    /// Looks for another way to a peer whose addresses are silent, or have failed with `error`.
    async fn search(
        &self,
        [ours, theirs]: [&EndpointAddress; 2],
        request: PeerRequest,
        error: Option<&Error>,
        deadline: Instant,
    ) -> Option<Found> {
        let reversed = pin!(async {
            let may_reverse = !matches!(request, PeerRequest::Reversed(_));
            let reverser = self.reverser.get().filter(|_| may_reverse)?.upgrade()?;
            reverser.reverse(theirs.endpoint).await.map(Found::Reversed)
        });
        let elsewhere = pin!(async {
            match error.map(Error::kind) {
                // A refusal most often means that the peer has ended, and that must be known soon.
                Some(ErrorKind::PeerLost) => return None,
                Some(_) => {}
                None => {
                    let left = deadline.saturating_duration_since(Instant::now());
                    pause(OTHER_NETWORK.min(left / 4)).await;
                }
            }
            let others = theirs.node.other_ips.iter().map(|&ip| (ip, theirs.outer_port).into());
            let targets = Vec::from_iter(theirs.targets(ours).into_iter().chain(others));
            let by = Instant::now() + OTHER_NETWORK + CONNECT_STAGGER * targets.len() as u32;
            let mut attempts = Attempts::new(targets, by);
            attempts.expected = Some(theirs.listener);
            Some(Found::Address(attempts.await_greeting().await.ok()?.0))
        });
        match select(reversed, elsewhere).await {
            Either::Left((None, elsewhere)) => elsewhere.await,
            Either::Right((None, reversed)) => reversed.await,
            Either::Left((found, _)) | Either::Right((found, _)) => found,
        }
    }
}
