//! Ordinary memory, and a daemon on the same machine.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use outrigger::{Buffer, Communicator, Operation, ReduceOp};
use rustix::process::Signal;

use crate::support::*;

const COUNT: usize = 300_001;

/// Makes calls on ordinary memory, alone and beside pool memory. Returns the bytes that the host sent.
fn sum_ordinary_memory(world: &Communicator) -> u64 {
    let values = |weight| Vec::from_iter((0..COUNT as u32).map(|index| index * weight));
    let (input, expected) = (values(world.rank() as u32 + 1), values(3));
    let (mut in_place, mut output) = (input.clone(), vec![0; COUNT]);
    let mut pooled = Buffer::zeroed(COUNT).unwrap();
    world.allreduce(&mut in_place, ReduceOp::Sum).unwrap();
    world.allreduce((&input, &mut pooled), ReduceOp::Sum).unwrap();
    world.allreduce((&Buffer::from_slice(&input).unwrap(), &mut output), ReduceOp::Sum).unwrap();
    assert!(in_place == expected && *pooled == expected && output == expected);
    world.stats().to_dpu[0].link.lanes[0].sent_bytes
}

#[test]
fn the_daemon_moves_it_and_the_host_copies_nothing() {
    let daemons = [(); 2].map(|()| Daemon::start("", &[]));
    // Yama lets only root attach to a process that is not its child.
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let is_allowed = match scope.trim() {
        "" | "0" => true,
        "1" | "2" => rustix::process::geteuid().is_root(),
        _ => false,
    };
    each(join(&daemons.each_ref().map(|daemon| daemon.address), MAPPED), |world| {
        let sent = sum_ordinary_memory(&world);
        assert_eq!(
            sent < 4096,
            is_allowed && outrigger_fabric::memory::keeps_pinned_pages(),
            "{sent} bytes"
        );
    });
}

#[test]
fn the_host_moves_it_where_the_kernel_refuses() {
    let daemons = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev].map(|call| {
        let mut command = outrigger("dpu-server --listen 127.0.0.1 --port 0");
        // SAFETY: the closure makes only system calls.
        Daemon::run(unsafe { command.pre_exec(move || forbid(call)) })
    });
    each(join(&daemons.each_ref().map(|daemon| daemon.address), MAPPED), |world| {
        assert!(sum_ordinary_memory(&world) > 4 * COUNT as u64);
    });
    daemons.iter().for_each(|daemon| assert_has(daemon.log(), "the kernel refuses"));
}

/// Makes a system call fail with EPERM, by a seccomp filter.
fn forbid(call: libc::c_long) -> std::io::Result<()> {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel copies the program.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[test]
fn a_daemon_that_was_stopped_in_a_call_does_not_write_it_afterwards() {
    const LATE: u32 = 1000;
    for delay in [0, 2, 5] {
        let daemons = [(); 2].map(|()| Daemon::start("", &[]));
        let job = join(&daemons.each_ref().map(|daemon| daemon.address), MAPPED);
        let inputs = [(); 2].map(|()| vec![1u32; 16 << 20]);
        let sum = Operation::allreduce(ReduceOp::Sum);
        let mut requests =
            Vec::from_iter(job.iter().zip(inputs).map(|(it, data)| it.start(&sum, data)));
        eventually("the daemon has the call", || daemons[0].status().totals.calls == 1);
        thread::sleep(Duration::from_millis(delay));
        daemons[0].stop();
        job[0].abort("its daemon is stopped");
        // A machine that is very quick has finished the call.
        let given_back = requests.remove(0).wait().map_or_else(|it| it.into_parts().1, Some);
        let mut data = given_back.expect("ordinary memory is never quarantined");
        data.fill(LATE);
        daemons[0].process.signal(Signal::CONT);
        drop((requests, job));
        daemons[0].await_empty();
        assert!(data.iter().all(|&value| value == LATE));
    }
}
