//! The Unix socket at which an endpoint serves the command.
//!
//! It is in the abstract namespace, so it needs no directory and a killed job leaves nothing behind.
//! Any local user can connect there, so the kernel is asked who has.
//!
//! The endpoint sends [`ADMITTED`], the client how many milliseconds the ranks have to answer, and
//! the endpoint lines of JSON. A client can thus try several ranks, and put only one that is running
//! to work. The first line is a [`JobReport`](super::JobReport) with no replies, and each other line
//! adds one, so that a client which runs out of time has those that came.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use rustix::process::geteuid;
use serde::Serialize;

use super::gather::gather;
use crate::connect::PeerId;
use crate::job::control::Shared;
use crate::session::JobId;
use crate::socket::{Uninherited, credentials, is_shortage};
use crate::task::{pause, readable, send_all};
use crate::timeouts::ACCEPT_RETRY;

const PREFIX: &str = "outrigger-status-";
pub const ADMITTED: u8 = b'+';

pub fn name(job: JobId, endpoint: PeerId) -> String {
    format!("{PREFIX}{job}-{endpoint:016x}")
}

pub fn parse_name(name: &str) -> Option<(JobId, PeerId)> {
    let (job, endpoint) = name.strip_prefix(PREFIX)?.split_once('-')?;
    Some((job.to_owned().try_into().ok()?, PeerId::from_str_radix(endpoint, 16).ok()?))
}

pub fn listen(shared: &Arc<Shared>, job: JobId) -> io::Result<()> {
    let name = name(job, shared.identity.address.endpoint);
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    shared.tasks.spawn(serve(Arc::clone(shared), Uninherited::new(listener.as_raw_fd(), listener)));
    Ok(())
}

async fn serve(shared: Arc<Shared>, listener: Uninherited<UnixListener>) {
    while readable(&[listener.as_fd()], None).await.is_some() {
        match listener.accept() {
            Ok((client, _)) if may_ask(&client) => {
                let client = Uninherited::new(client.as_raw_fd(), client);
                let task = shared.inspection.queries.admit(answer(Arc::clone(&shared), client));
                // A large job's report must not delay the notification of a failure.
                shared.tasks.spawn_dedicated("status", task);
            }
            Err(error) if is_shortage(&error) => pause(ACCEPT_RETRY).await,
            _ => {}
        }
    }
}

fn may_ask(client: &UnixStream) -> bool {
    let user = credentials(client).map(|it| it.uid);
    user.is_ok_and(|user| user == 0 || user == geteuid().as_raw())
}

async fn answer(shared: Arc<Shared>, client: Uninherited<UnixStream>) -> io::Result<()> {
    client.set_nonblocking(true)?;
    send_all(client.as_fd(), &[ADMITTED]).await?;
    readable(&[client.as_fd()], None).await;
    let mut time = [0; 2];
    (&*client).read_exact(&mut time)?;
    let time = Duration::from_millis(u16::from_le_bytes(time).into());
    let (report, replies) = gather(shared, time);
    send_all(client.as_fd(), &line(&report)?).await?;
    let mut replies = pin!(replies);
    while let Some(reply) = replies.next().await {
        send_all(client.as_fd(), &line(&reply)?).await?;
    }
    Ok(())
}

fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}
