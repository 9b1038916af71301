//! How endpoints prove to each other that they belong together.
//!
//! An endpoint's key is made from the seed in its address and the shared secret, if there is one. So
//! it admits whoever has been given its address: the members of its communicators.

use std::sync::{Arc, OnceLock, Weak};

use super::attempts::{Attempts, Failure};
use super::handshake::encode;
use super::listener::Purpose;
use super::{EndpointAddress, Key, PeerRequest, Reverser};
use crate::settings::Settings;
use crate::{ControlConnection, Error, ErrorKind, Result};

/// What an endpoint needs in order to connect to others and to admit them.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its address. A communicator may know it at other IP addresses.
    pub(crate) address: Arc<EndpointAddress>,
    /// Which of a daemon's workers it is. Each connects only to the same worker of other daemons.
    pub(super) shard: u32,
    pub(crate) settings: Arc<Settings>,
    /// A daemon has none, since it has no control connections to other daemons.
    pub(crate) reverser: Arc<OnceLock<Weak<dyn Reverser>>>,
}

impl Identity {
    pub fn new(address: EndpointAddress, shard: u32, settings: Arc<Settings>) -> Self {
        Self { address: Arc::new(address), shard, settings, reverser: Arc::default() }
    }

    /// The key that admits clients to the endpoint that has `address`.
    pub(super) fn key_of(&self, address: &EndpointAddress) -> Key {
        Key::of_secret(&self.settings).derive(address.seed.to_le_bytes())
    }

    /// Connects to `theirs` by `attempts` alone. If it has gone, the error's kind is `PeerLost`.
    pub(super) async fn connect_by(
        &self,
        mut attempts: Attempts<'_>,
        ours: &EndpointAddress,
        theirs: &EndpointAddress,
        request: PeerRequest,
    ) -> Result<ControlConnection> {
        let from = Box::new(self.address.redacted());
        let purpose = Purpose::Peer { to: theirs.endpoint, shard: self.shard, from, request };
        let (purpose, key) = (encode(&purpose)?, self.key_of(theirs));
        attempts.expected = Some(theirs.listener);
        let connected = attempts.connect(&key, |_| Ok(purpose.clone())).await;
        connected.map_err(|error| match (error.kind(), attempts.failure()) {
            // It was listening before it published its address, so a refusal means that it has
            // ended.
            (ErrorKind::Connect, Some(Failure::Refused)) | (ErrorKind::Aborted, _) => {
                Error::new(ErrorKind::PeerLost, error)
            }
            // Its port has a new owner. Across a network, the address might just lead elsewhere.
            (_, Some(Failure::OtherListener | Failure::OtherProgram))
                if theirs.is_local_to(ours) =>
            {
                Error::new(ErrorKind::PeerLost, error).during("it has gone")
            }
            _ => error,
        })
    }
}
