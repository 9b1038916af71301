//! Carries out on sockets what [failover](outrigger_core::lanes::failover) decides.

use std::time::Duration;

use outrigger_core::lanes::failover::{Action, Cause};
use outrigger_core::link::LinkError;
use outrigger_core::stream::Stream;
use outrigger_core::timing::Nanos;

use super::listener::Listeners;
use super::opening::Opening;
use super::plan::ConnectionPlan;
use super::sockets::Sockets;
use super::stalls::Sampler;

pub(super) struct Recovery {
    pub plan: ConnectionPlan,
    /// By connection.
    openings: Vec<Opening>,
    listeners: Listeners,
    sampler: Sampler,
}

impl Recovery {
    pub fn new(plan: ConnectionPlan) -> Self {
        let openings = plan.roles.iter().map(|_| Opening::Closed).collect();
        Self {
            openings,
            listeners: Listeners::default(),
            sampler: Sampler::new(plan.roles.len()),
            plan,
        }
    }

    pub fn run(
        &mut self,
        stream: &mut Stream,
        sockets: &mut Sockets,
        now: Nanos,
    ) -> Result<(), LinkError> {
        while let Some(action) = stream.poll_failover(now) {
            let plan = &self.plan;
            match action {
                Action::Close { connection, cause } => {
                    self.openings[connection] = Opening::Closed;
                    self.listeners.cancel(|it| it == connection);
                    self.sampler.reset(connection);
                    close(connection, cause, stream, sockets, now)?;
                }
                Action::Down { connection, cause: Some(cause), .. } => {
                    let (lane, cause) = (plan.describe(connection), cause.as_str());
                    tracing::warn!(
                        "{lane} is down: {cause}; the other lanes take over until it is back"
                    );
                }
                // An attempt that cannot start times out like any other, and is then repeated.
                Action::Reopen { connection, generation, port } if plan.connects(connection) => {
                    let connect = |socket| plan.connect(socket, connection, generation, port);
                    self.openings[connection] =
                        plan.bind(connection).and_then(connect).unwrap_or_default();
                }
                Action::Reopen { connection, generation, .. } => {
                    let listeners = plan.listen(&[connection], generation).unwrap_or_default();
                    for (_, port) in listeners.expected() {
                        stream.failover.on_listening(connection, port);
                    }
                    self.listeners.append(listeners);
                }
                Action::Check { previous } => {
                    self.advance_openings(stream, sockets, now);
                    self.sampler.check(stream, sockets, previous, now);
                }
                Action::Fail { cause, .. } if cause.is_hang_up() => return Err(LinkError::Closed),
                Action::Fail { connection, cause } => {
                    let lane = plan.roles[connection].lane as u16;
                    let port = plan.source_ports[connection].unwrap_or(0);
                    return Err(LinkError::Lane { lane, port, cause: cause.as_str() });
                }
                Action::Down { .. } | Action::Resend(_) | Action::Probe { .. } => {}
            }
        }
        Ok(())
    }

    /// Ends every attempt to reopen a connection.
    pub fn stop(&mut self) {
        self.openings.fill_with(Opening::default);
        self.listeners = Listeners::default();
    }

    fn advance_openings(&mut self, stream: &mut Stream, sockets: &mut Sockets, now: Nanos) {
        for (connection, socket) in self.listeners.accept().unwrap_or_default() {
            self.openings[connection] = Opening::Open(socket);
        }
        for (connection, opening) in self.openings.iter_mut().enumerate() {
            if opening.advance().is_ok()
                && let Some(socket) = opening.take()
                && sockets.insert(connection, socket, !self.plan.connects(connection)).is_ok()
            {
                stream.on_open(connection, now);
                tracing::info!("{} is back", self.plan.describe(connection));
                // Frames that were refused for want of a lane can be sent now.
                sockets.has_progress = true;
            }
        }
    }
}

fn close(
    connection: usize,
    cause: Cause,
    stream: &mut Stream,
    sockets: &mut Sockets,
    now: Nanos,
) -> Result<(), LinkError> {
    let Some(socket) = &sockets.open[connection] else { return Ok(()) };
    if !cause.is_hang_up() {
        // What the kernel still holds to send would only be sent again into a dead path.
        let _ = socket.set_linger(Some(Duration::ZERO));
    }
    let mut unread = rustix::io::ioctl_fionread(socket).unwrap_or(0) as usize;
    while unread > 0 {
        let bytes = sockets.read(1 << connection, stream, now)?.bytes;
        unread = if bytes == 0 { 0 } else { unread.saturating_sub(bytes) };
    }
    sockets.remove(connection);
    stream.on_close(connection);
    Ok(())
}
