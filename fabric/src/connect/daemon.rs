//! How a host connects to its daemon. The daemon's side is in `admission`.

use std::time::{Duration, Instant};

use outrigger_core::config::Endpoint;

use super::Key;
use super::admission::HostIdentity;
use super::attempts::Attempts;
use super::handshake::encode;
use super::listener::Purpose;
use crate::settings::Settings;
use crate::socket::resolve;
use crate::task::block_on;
use crate::timeouts::{DAEMON_START, HANDSHAKE};
use crate::{ControlConnection, Error, ErrorKind, Result};

/// Connects to a daemon for a session. The connection's deadline is the connect timeout.
pub fn connect_to_daemon(host: &str, port: u16, settings: &Settings) -> Result<ControlConnection> {
    let timeout = settings.connect_timeout;
    block_on(connect((host, port), settings, Purpose::Session, DAEMON_START, timeout))
}

/// The same as a task, which does not wait for a daemon that is not listening.
pub async fn reconnect_to_daemon(
    host: &str,
    port: u16,
    settings: &Settings,
) -> Result<ControlConnection> {
    connect((host, port), settings, Purpose::Session, Duration::ZERO, HANDSHAKE).await
}

pub fn connect_for_status(host: &str, port: u16, settings: &Settings) -> Result<ControlConnection> {
    block_on(connect((host, port), settings, Purpose::Status, Duration::ZERO, HANDSHAKE))
}

async fn connect(
    (host, port): (&str, u16),
    settings: &Settings,
    purpose: fn(HostIdentity) -> Purpose,
    retry_time: Duration,
    timeout: Duration,
) -> Result<ControlConnection> {
    let connected = async {
        let targets = resolve(host, port)?;
        let (purpose, now) = (encode(&purpose(HostIdentity::local(settings)))?, Instant::now());
        // The other ranks are waiting at the rendezvous, and must learn the outcome in time.
        let deadline = now + HANDSHAKE.min(settings.connect_timeout / 2);
        let mut attempts = Attempts::new(targets, deadline);
        attempts.retry_until = now + retry_time;
        attempts.connect(&Key::of_secret(settings), |_| Ok(purpose.clone())).await
    };
    let mut connection = connected.await.map_err(|error: Error| {
        let is_local = error.kind() == ErrorKind::System;
        let kind = if is_local { ErrorKind::System } else { ErrorKind::Connect };
        let daemon = Endpoint { host: host.to_owned(), port: Some(port) };
        Error::new(kind, error).during(format_args!("cannot use the daemon at {daemon}"))
    })?;
    connection.deadline = Instant::now() + timeout;
    Ok(connection)
}
