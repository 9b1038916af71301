//! How a host connects to its daemon. The daemon's side is in `admission`.

use std::time::{Duration, Instant};

use outrigger_core::config::HostPort;

use super::Key;
use super::admission::HostIdentity;
use super::attempts::{Attempts, Failure};
use super::handshake::encode;
use super::listener::Purpose;
use crate::settings::Settings;
use crate::socket::resolve;
use crate::task::block_on;
use crate::timeouts::{DAEMON_START, HANDSHAKE, daemon_handshake};
use crate::{ControlConnection, Error, ErrorKind, Result};

/// Connects to a daemon for a session. The connection's deadline is the connect timeout.
pub fn connect_to_daemon(host: &str, port: u16, settings: &Settings) -> Result<ControlConnection> {
    let timeout = settings.connect_timeout;
    let if_absent = (DAEMON_START, ErrorKind::Connect);
    block_on(connect((host, port), settings, Purpose::Session, if_absent, timeout))
}

/// The same as a task, which does not wait for a daemon that is not listening. That error is a
/// [`ErrorKind::PeerLost`], unlike a refusal.
pub async fn reconnect_to_daemon(
    host: &str,
    port: u16,
    settings: &Settings,
) -> Result<ControlConnection> {
    let if_absent = (Duration::ZERO, ErrorKind::PeerLost);
    connect((host, port), settings, Purpose::Session, if_absent, HANDSHAKE).await
}

pub fn connect_for_status(host: &str, port: u16, settings: &Settings) -> Result<ControlConnection> {
    let if_absent = (Duration::ZERO, ErrorKind::Connect);
    block_on(connect((host, port), settings, Purpose::Status, if_absent, HANDSHAKE))
}

async fn connect(
    (host, port): (&str, u16),
    settings: &Settings,
    purpose: fn(HostIdentity) -> Purpose,
    (retry_time, absent_kind): (Duration, ErrorKind),
    timeout: Duration,
) -> Result<ControlConnection> {
    let mut kind = ErrorKind::Connect;
    let connected = async {
        let targets = resolve(host, port)?;
        let (purpose, now) = (encode(&purpose(HostIdentity::local(settings)))?, Instant::now());
        let deadline = now + daemon_handshake(settings.connect_timeout);
        let mut attempts = Attempts::new(targets, deadline);
        attempts.retry_until = now + retry_time;
        let outcome = attempts.connect(&Key::of_secret(settings), |_| Ok(purpose.clone())).await;
        let is_silent = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Timeout);
        if is_silent || attempts.failure().is_some_and(|it| it <= Failure::NotYet) {
            kind = absent_kind;
        }
        outcome
    };
    let mut connection = connected.await.map_err(|error: Error| {
        let is_local = error.kind() == ErrorKind::System;
        let kind = if is_local { ErrorKind::System } else { kind };
        let daemon = HostPort { host: host.to_owned(), port: Some(port) };
        Error::new(kind, error).during(format_args!("cannot use the daemon at {daemon}"))
    })?;
    connection.deadline = Instant::now() + timeout;
    Ok(connection)
}
