//! Gives each worker a CPU from the mask that the daemon inherited.
//!
//! Daemons on one machine often inherit the same mask. So a worker claims its CPU by binding a name
//! in the abstract socket namespace, which the kernel frees when the daemon ends, and no CPU gets a
//! second worker before each has one. Nothing listens on these sockets.

use std::os::fd::OwnedFd;

use outrigger_fabric::{Context, ErrorKind, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Past this many workers on every CPU, an even spread no longer matters.
const MAX_SHARERS: usize = 64;

pub struct Claim {
    pub cpu: usize,
    _name: Option<OwnedFd>,
}

pub fn claim(workers: u32) -> Result<Vec<Claim>> {
    let mask = sched_getaffinity(None).context(ErrorKind::System, "cannot read the CPU mask")?;
    let mut cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect();
    // Claims do not cross network namespaces. There, the scheduler's own choice spreads daemons.
    let here = cpus.iter().position(|&cpu| cpu == sched_getcpu());
    cpus.rotate_left(here.unwrap_or(0));

    let mut sharers = vec![0; cpus.len()];
    let mut claim_one = |worker: usize| {
        // A daemon's own workers come first: each round of them covers the mask once.
        let round = worker / cpus.len();
        let free: Vec<usize> = (0..cpus.len()).filter(|&at| sharers[at] == round).collect();
        let mut names =
            (0..MAX_SHARERS).flat_map(|sharer| free.iter().map(move |&at| (at, sharer)));
        let taken = names.find_map(|(at, sharer)| Some((at, Some(take_name(cpus[at], sharer)?))));
        let (at, name) = taken.unwrap_or((free[0], None));
        sharers[at] += 1;
        Claim { cpu: cpus[at], _name: name }
    };
    Ok((0..workers as usize).map(&mut claim_one).collect())
}

fn take_name(cpu: usize, sharer: usize) -> Option<OwnedFd> {
    let name = format!("outrigger-worker-cpu-{cpu}-{sharer}");
    let name = SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    socket.ok().filter(|socket| bind(socket, &name).is_ok())
}

pub fn pin(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    if let Err(error) = sched_setaffinity(None, &only) {
        tracing::warn!(cpu, %error, "cannot pin a worker");
    }
}
