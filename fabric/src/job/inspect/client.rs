//! The command's side: finds this host's ranks, and has one of them gather its job's report.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::mem::take;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{JobReport, socket};
use crate::connect::PeerId;
use crate::session::JobId;
use crate::socket::send_some;
use crate::task::{block_on, readable};
use crate::timeouts::REPORT_DELIVERY;
use crate::{Context, Error, ErrorKind, Result};

/// How many ranks are tried at once.
const MOST_TRIED: usize = 16;
const MAX_REPORT_BYTES: usize = 256 << 20;

/// An endpoint on this host. The kernel vouches for its process and user.
#[derive(Clone, Debug)]
pub struct LocalProcess {
    pub job: JobId,
    pub endpoint: PeerId,
    pub pid: u32,
    pub uid: u32,
}

/// Those that this user may ask. None has to be running.
pub fn local_processes() -> Result<Vec<LocalProcess>> {
    let sockets =
        fs::read("/proc/net/unix").context(ErrorKind::System, "cannot read /proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets.lines().filter_map(|line| socket::parse_name(line.rsplit_once(" @")?.1));
    let own = geteuid().as_raw();
    let found = BTreeSet::from_iter(names).into_iter().filter_map(|(job, endpoint)| {
        let libc::ucred { pid, uid, .. } = connect(job, endpoint).ok()?.1;
        (own == 0 || own == uid).then_some(LocalProcess { job, endpoint, pid: pid as u32, uid })
    });
    Ok(found.collect())
}

/// Asks whichever of a job's `processes` greets first. `None` if none has answered by `deadline`.
pub fn ask_for_report(processes: &[LocalProcess], deadline: Instant) -> Result<Option<JobReport>> {
    let reach = |it: &LocalProcess| {
        // Another user may have taken the name since.
        connect(it.job, it.endpoint).ok().filter(|(_, peer)| peer.uid == it.uid).map(|it| it.0)
    };
    let mut tried = Vec::from_iter(processes.iter().filter_map(reach).take(MOST_TRIED));
    block_on(async {
        while !tried.is_empty() {
            let files = Vec::from_iter(tried.iter().map(AsFd::as_fd));
            let Some(first) = readable(&files, Some(deadline)).await else { break };
            let (mut stream, mut greeting) = (tried.remove(first), [0]);
            let time = deadline.saturating_duration_since(Instant::now() + REPORT_DELIVERY);
            let time = u16::try_from(time.as_millis()).unwrap_or(u16::MAX);
            if stream.read_exact(&mut greeting).is_ok()
                && greeting == [socket::ADMITTED]
                && send_some(&stream, &time.to_le_bytes()).is_ok()
                && let Some(report) = receive(stream, deadline).await?
            {
                return Ok(Some(report));
            }
        }
        Ok(None)
    })
}

/// Takes in the lines that come by `deadline`, or before the rank ends.
async fn receive(stream: UnixStream, deadline: Instant) -> Result<Option<JobReport>> {
    let mut stream = BufReader::new(stream.take(MAX_REPORT_BYTES as u64));
    let (mut line, mut report) = (Vec::new(), None::<JobReport>);
    loop {
        match stream.read_until(b'\n', &mut line) {
            Ok(_) if line.ends_with(b"\n") => match &mut report {
                None => report = Some(parse(&take(&mut line))?),
                Some(report) => {
                    let (index, reply): (usize, _) = parse(&take(&mut line))?;
                    if let Some(member) = report.get_mut(index) {
                        member.reply = reply;
                    }
                }
            },
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                readable(&[stream.get_ref().get_ref().as_fd()], Some(deadline)).await;
            }
            _ => return Ok(report),
        }
        if Instant::now() >= deadline {
            return Ok(report);
        }
    }
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    serde_json::from_slice(line).map_err(|error| {
        Error::new(ErrorKind::Protocol, error)
            .during("cannot read the job's report; use the command of the job's own release")
    })
}

/// It does not block, even if the process is stopped and its queue is full.
fn connect(job: JobId, endpoint: PeerId) -> io::Result<(UnixStream, libc::ucred)> {
    let client = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    client.connect(&SockAddr::unix(format!("\0{}", socket::name(job, endpoint)))?)?;
    let stream = UnixStream::from(OwnedFd::from(client));
    let peer = crate::socket::credentials(&stream)?;
    Ok((stream, peer))
}

#[cfg(test)]
mod tests;
