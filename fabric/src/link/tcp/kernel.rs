//! What the kernel knows about a TCP socket, where no safe wrapper asks it.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, UNIX_EPOCH};

use outrigger_core::timing::Nanos;
use socket2::Socket;

use crate::socket::set_flag;

/// How the peer's kernel has been answering. It does so whether or not the peer is polling.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TcpInfo {
    /// The time since its last packet.
    pub quiet_for: Nanos,
    pub has_undelivered_bytes: bool,
    /// Whether something that it should have answered has been sent since that packet.
    pub owes_answer: bool,
    /// How often in a row the same bytes have timed out.
    pub timeouts: u8,
}

impl TcpInfo {
    pub fn of(socket: &Socket) -> Option<Self> {
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the struct is plain integers, and the kernel writes at most `len` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (fd, into) = (socket.as_raw_fd(), (&raw mut info).cast());
            (libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len) == 0)
                .then_some(info)?
        };
        // Data that acknowledges nothing new may not count as an acknowledgement.
        let quiet_ms = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        // A peer that is not reading answers probes of its closed window, but may skip one.
        let asked = info.tcpi_last_data_sent < quiet_ms || info.tcpi_probes >= 2;
        let has_undelivered_bytes = has_undelivered_bytes(socket);
        Some(Self {
            quiet_for: Nanos::from(quiet_ms) * 1_000_000,
            has_undelivered_bytes,
            owes_answer: asked && has_undelivered_bytes,
            timeouts: info.tcpi_retransmits,
        })
    }
}

/// Whether bytes were written that the peer's kernel has not acknowledged.
pub(crate) fn has_undelivered_bytes(socket: &impl AsRawFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request, known as SIOCOUTQ on a socket, writes one int.
    let failed = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) } != 0;
    failed || bytes > 0
}

/// Has the kernel note when packets arrive, which a busy receiver cannot blur.
pub(crate) fn stamp_arrivals(socket: &Socket, on: bool) {
    set_flag(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, on);
}

/// Throws away up to `scratch.len()` bytes. Returns how many, never 0, and the time of day at which
/// the last of them arrived: by the kernel's note, or else now.
pub(crate) fn discard_stamped(socket: &Socket, scratch: &mut [u8]) -> io::Result<(usize, Nanos)> {
    #[repr(C)]
    struct Stamp(libc::cmsghdr, libc::timespec);
    let mut piece = libc::iovec { iov_base: scratch.as_mut_ptr().cast(), iov_len: scratch.len() };
    // SAFETY: both structs are plain data, and the kernel writes within the lengths that it is given.
    let (len, Stamp(header, time)) = unsafe {
        let (mut message, mut stamp): (libc::msghdr, Stamp) = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut piece, 1);
        message.msg_control = (&raw mut stamp).cast();
        message.msg_controllen = size_of::<Stamp>() as _;
        (libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_TRUNC), stamp)
    };
    let len = match usize::try_from(len) {
        Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(len) => len,
        Err(_) => return Err(io::Error::last_os_error()),
    };
    let time = match (header.cmsg_level, header.cmsg_type) {
        (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS) => {
            Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
        }
        _ => UNIX_EPOCH.elapsed().unwrap_or_default(),
    };
    Ok((len, time.as_nanos() as Nanos))
}
