//! What the kernel knows about a TCP socket, where no safe wrapper asks it.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use outrigger_core::lanes::Nanos;
use socket2::Socket;

/// How the peer's kernel has been answering. It does so whether or not the peer is polling.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pulse {
    /// The time since its last acknowledgement.
    pub quiet_for: Nanos,
    /// Whether something has been sent since, that it should have answered.
    pub owes_answer: bool,
}

pub(super) fn pulse(socket: &Socket) -> Option<Pulse> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct is plain integers, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (fd, into) = (socket.as_raw_fd(), (&raw mut info).cast());
        (libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len) == 0)
            .then_some(info)?
    };
    // A peer that is not reading answers probes of its closed window, but may skip one.
    let asked = info.tcpi_last_data_sent < info.tcpi_last_ack_recv || info.tcpi_probes >= 2;
    Some(Pulse {
        quiet_for: Nanos::from(info.tcpi_last_ack_recv) * 1_000_000,
        owes_answer: asked && has_undelivered_bytes(socket),
    })
}

/// Whether bytes were written that the peer's kernel has not acknowledged.
pub(super) fn has_undelivered_bytes(socket: &Socket) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request, known as SIOCOUTQ on a socket, writes one int.
    let failed = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) } != 0;
    failed || bytes > 0
}

/// Lets `connect` pick the port, so that one port can serve many peers. Only an economy.
pub(super) fn defer_port_choice(socket: &Socket) {
    let on: libc::c_int = 1;
    let (fd, len) = (socket.as_raw_fd(), size_of_val(&on) as libc::socklen_t);
    let option = libc::IP_BIND_ADDRESS_NO_PORT;
    // SAFETY: the option is one int, which the kernel only reads.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_IP, option, (&raw const on).cast(), len) };
}
