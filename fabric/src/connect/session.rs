//! The door by which a host opens a session with its daemon.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use outrigger_core::config::Endpoint;

use super::Key;
use super::dial::{Dial, resolve};
use super::handshake::{Caller, encode};
use super::switchboard::Purpose;
use crate::settings::{Settings, interface_addresses};
use crate::task::block_on;
use crate::{Conversation, Error, ErrorKind, Result};

/// How long a daemon that is not listening is given to start.
const STARTING: Duration = Duration::from_secs(3);

/// The longest wait for a daemon that does not answer.
const SILENCE: Duration = Duration::from_secs(10);

/// Reaches a daemon and is admitted by it. The talk's deadline is the connect timeout.
pub fn dial_daemon(host: &str, port: u16, settings: &Settings) -> Result<Conversation> {
    let purpose = Purpose::Session { has_secret: settings.secret.is_some() };
    call(host, port, settings, &purpose, STARTING)
}

/// The same, only to hear its status.
pub(crate) fn dial_daemon_for_status(
    host: &str,
    port: u16,
    settings: &Settings,
) -> Result<Conversation> {
    let purpose = Purpose::Status { has_secret: settings.secret.is_some() };
    let mut talk = call(host, port, settings, &purpose, Duration::ZERO)?;
    talk.set_deadline(Instant::now() + SILENCE);
    Ok(talk)
}

fn call(
    host: &str,
    port: u16,
    settings: &Settings,
    purpose: &Purpose,
    starting: Duration,
) -> Result<Conversation> {
    let dial = || {
        let purpose = encode(purpose)?;
        let (targets, now) = (resolve(host, port)?, Instant::now());
        // The other ranks are waiting at the rendezvous, and must hear the outcome in time.
        let deadline = now + SILENCE.min(settings.connect_timeout / 2);
        let mut dial = Dial::new(targets, deadline).persisting(now + starting);
        let mut talk = block_on(dial.call(&Key::of_secret(settings), &purpose))?;
        talk.set_deadline(Instant::now() + settings.connect_timeout);
        Ok(talk)
    };
    dial().map_err(|error: Error| {
        let kind =
            if error.kind() == ErrorKind::System { error.kind() } else { ErrorKind::Connect };
        let daemon = Endpoint { host: host.to_owned(), port: Some(port) };
        Error::new(kind, error).during(format_args!("cannot use the daemon at {daemon}"))
    })
}

/// Who may open a session when no secret is set. With a secret, anyone who proves it may.
#[derive(Clone, Debug, Default)]
pub struct SessionPolicy {
    allowed: Vec<IpNet>,
}

impl SessionPolicy {
    /// Admits loopback, the directly attached subnets and `allowed`.
    pub fn new(allowed: Vec<IpNet>) -> Self {
        Self { allowed }
    }

    /// The subnets admitted now. Interfaces come and go while a daemon runs.
    pub fn subnets(&self) -> Result<Vec<IpNet>> {
        let attached = interface_addresses()?.into_iter();
        let attached =
            attached.filter_map(|found| IpNet::new(found.address, found.prefix_len).ok());
        Ok(IpNet::aggregate(&attached.chain(self.allowed.iter().copied()).collect()))
    }

    /// Whether a caller at `address` is admitted without a secret.
    pub fn covers(&self, address: IpAddr) -> Result<bool> {
        let address = address.to_canonical();
        Ok(address.is_loopback() || self.subnets()?.iter().any(|subnet| subnet.contains(&address)))
    }

    pub(super) fn admit(
        &self,
        caller: Caller,
        has_secret: bool,
        settings: &Settings,
    ) -> Result<Conversation> {
        let address = caller.talk.peer().ip();
        let refuse = |reason: &str| Err(Error::new(ErrorKind::Connect, reason));
        let allowed = match (settings.secret.is_some(), has_secret) {
            (true, true) => Ok(()),
            (true, false) => refuse("it wants a secret; set OUTRIGGER_SECRET_FILE on the host"),
            (false, true) => refuse("it has no secret; set OUTRIGGER_SECRET_FILE for the daemon"),
            (false, false) => self.covers(address).and_then(|covered| match covered {
                true => Ok(()),
                false => refuse(&format!(
                    "{address} is not on one of its subnets; give it --allow, or give both sides \
                     OUTRIGGER_SECRET_FILE"
                )),
            }),
        };
        match allowed {
            Ok(()) => caller.admit(&Key::of_secret(settings), "the two sides' secrets differ"),
            Err(error) => Err(caller.refuse(error)),
        }
    }
}
