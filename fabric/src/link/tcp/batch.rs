//! A round of non-blocking sends or receives, one for each socket. With io_uring it is one system call.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use io_uring::{EnterFlags, IoUring, opcode, squeue, types};
use outrigger_core::lanes::members;
use outrigger_core::link::LinkError;
use outrigger_core::memory::View;
use outrigger_core::stream::{MOST_PIECES, Stream};
use rustix::io::Errno;
use socket2::Socket;

use crate::{Context, Error, ErrorKind, Result};

/// With `MSG_DONTWAIT` io_uring answers `EAGAIN` and does not park the request. A parked request
/// would be resumed by the thread that submitted it, which may be busy or gone by then.
const FLAGS: libc::c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// What one socket did in a round.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outcome {
    pub connection: usize,
    pub asked: usize,
    pub moved: Result<usize, Errno>,
}

struct SocketCall {
    socket: RawFd,
    pieces: Range<usize>,
    message: libc::msghdr,
    outcome: Outcome,
}

pub(super) struct Batch {
    /// `None` where io_uring is forbidden or has refused a request.
    ring: Option<IoUring>,
    calls: Vec<SocketCall>,
    pieces: Vec<libc::iovec>,
}

// SAFETY: the pointers are followed only during `run`, whose caller answers for them.
unsafe impl Send for Batch {}

impl Batch {
    /// A batch for rounds of up to `sockets` operations.
    pub fn new(sockets: usize, may_use_ring: bool) -> Self {
        let ring = may_use_ring.then(|| probe_io_uring().and_then(|()| open_ring(sockets)));
        if let Some(Err(error)) = &ring {
            tracing::debug!(%error, "TCP falls back to epoll");
        }
        Self {
            ring: ring.and_then(Result::ok),
            calls: Vec::with_capacity(sockets),
            pieces: Vec::with_capacity(sockets * MOST_PIECES),
        }
    }

    pub fn len(&self) -> usize {
        self.calls.len()
    }

    pub fn outcome(&self, index: usize) -> Outcome {
        self.calls[index].outcome
    }

    pub fn clear(&mut self) {
        self.calls.clear();
        self.pieces.clear();
    }

    /// Runs a round on the connections in `set` alone. Returns how many system calls that took.
    pub fn run_on(
        &mut self,
        direction: Direction,
        set: u64,
        sockets: &[Option<Socket>],
        stream: &mut Stream,
    ) -> Result<u64, LinkError> {
        self.clear();
        self.add(direction, set, sockets, stream)?;
        // SAFETY: the sockets and the stream have been borrowed since they were added.
        Ok(unsafe { self.run(direction) })
    }

    /// Adds an operation for each open connection in `set`, or after an error for none. A stream's
    /// pieces are its own buffers, sources whose tickets are not done, and checked parts of windows.
    pub fn add(
        &mut self,
        direction: Direction,
        set: u64,
        sockets: &[Option<Socket>],
        stream: &mut Stream,
    ) -> Result<(), LinkError> {
        let before = self.calls.len();
        for connection in members(set) {
            let Some(socket) = &sockets[connection] else { continue };
            match direction {
                Direction::Send => self.push(connection, socket, stream.outbox.pieces(connection)),
                Direction::Receive => {
                    let pieces = stream.inbox.pieces(connection);
                    let pieces = pieces.inspect_err(|_| self.calls.truncate(before))?;
                    self.push(connection, socket, pieces);
                }
            }
        }
        Ok(())
    }

    /// Runs the round, and returns how many system calls that took. The kernel is finished with every
    /// piece when this returns.
    ///
    /// # Safety
    ///
    /// Everything must have been added in this `direction`, and no socket or stream used since.
    pub unsafe fn run(&mut self, direction: Direction) -> u64 {
        let pieces = self.pieces.as_mut_ptr();
        for call in &mut self.calls {
            call.message.msg_iov = pieces.wrapping_add(call.pieces.start);
            call.message.msg_iovlen = call.pieces.len() as _;
        }
        // One operation is quicker as a plain call.
        // SAFETY: the caller's promise, and the messages now point at their pieces.
        let done = if self.calls.len() > 1 { unsafe { self.submit(direction) } } else { 0 };
        // SAFETY: the same.
        self.calls[done..].iter_mut().for_each(|call| unsafe { call.run(direction) });
        (usize::from(done > 0) + self.calls.len() - done) as u64
    }

    fn push(&mut self, connection: usize, socket: &Socket, pieces: impl IntoIterator<Item = View>) {
        let (first, mut asked) = (self.pieces.len(), 0);
        for piece in pieces.into_iter().filter(|piece| !piece.is_empty()) {
            asked += piece.len();
            self.pieces.push(libc::iovec { iov_base: piece.address.cast(), iov_len: piece.len() });
        }
        self.calls.push(SocketCall {
            socket: socket.as_raw_fd(),
            pieces: first..self.pieces.len(),
            // SAFETY: all zeros is an empty message.
            message: unsafe { std::mem::zeroed() },
            outcome: Outcome { connection, asked, moved: Err(Errno::AGAIN) },
        });
    }

    /// Returns how many calls, from the first, the ring took. Safety is as for [`SocketCall::run`].
    unsafe fn submit(&mut self, direction: Direction) -> usize {
        let Some(ring) = &mut self.ring else { return 0 };
        for (index, call) in (0..).zip(&mut self.calls) {
            // SAFETY: the call and its pieces stay put until the entry is reaped, below.
            let pushed = unsafe { ring.submission().push(&call.entry(direction).user_data(index)) };
            debug_assert!(pushed.is_ok(), "the ring has an entry for each call");
        }
        let submitted = ring.submit().unwrap_or(0);
        for _ in 0..submitted {
            let completion = loop {
                if let Some(completion) = ring.completion().next() {
                    break completion;
                }
                // The probe saw this kernel answer at once, but safety must not rest on that.
                let wait = EnterFlags::GETEVENTS.bits();
                // SAFETY: it submits nothing and passes no argument.
                let _ = unsafe { ring.submitter().enter::<libc::sigset_t>(0, 1, wait, None) };
            };
            let result = completion.result();
            self.calls[completion.user_data() as usize].outcome.moved =
                usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
        }
        if submitted < self.calls.len() {
            // The entries that are left must never run.
            self.ring = None;
            tracing::debug!("io_uring refused a request, so TCP falls back to epoll");
        }
        submitted
    }
}

impl SocketCall {
    /// Safety is as for [`SocketCall::run`].
    unsafe fn entry(&mut self, direction: Direction) -> squeue::Entry {
        use Direction::{Receive, Send};
        let (socket, flags) = (types::Fd(self.socket), FLAGS as u32);
        // SAFETY: the message points at `pieces.len()` pieces.
        let only = (self.pieces.len() == 1).then(|| unsafe { *self.message.msg_iov });
        let only = only.map(|piece| (piece.iov_base.cast::<u8>(), piece.iov_len as u32));
        let message = &raw mut self.message;
        match (direction, only) {
            (Send, Some((at, len))) => opcode::Send::new(socket, at, len).flags(FLAGS).build(),
            (Receive, Some((at, len))) => opcode::Recv::new(socket, at, len).flags(FLAGS).build(),
            (Send, None) => opcode::SendMsg::new(socket, message).flags(flags).build(),
            (Receive, None) => opcode::RecvMsg::new(socket, message).flags(flags).build(),
        }
    }

    /// Safety is as for [`Batch::run`], and the message must point at its pieces.
    unsafe fn run(&mut self, direction: Direction) {
        let (whole, pieces) = match direction {
            Direction::Send => (libc::SYS_sendto, libc::SYS_sendmsg),
            Direction::Receive => (libc::SYS_recvfrom, libc::SYS_recvmsg),
        };
        let (socket, first) = (self.socket, self.message.msg_iov);
        // libc's own functions are points at which a thread can be cancelled, which takes time.
        // SAFETY: the message points at `pieces.len()` pieces, for which the caller answers.
        let result = unsafe {
            match self.pieces.len() {
                1 => libc::syscall(
                    whole,
                    socket,
                    (*first).iov_base,
                    (*first).iov_len,
                    FLAGS,
                    0usize,
                    0usize,
                ),
                _ => libc::syscall(pieces, socket, &raw mut self.message, FLAGS),
            }
        };
        self.outcome.moved = usize::try_from(result)
            .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
}

/// Whether TCP links can use io_uring in this process. The error says why not.
pub fn probe_io_uring() -> Result<()> {
    static VERDICT: OnceLock<Result<()>> = OnceLock::new();
    VERDICT.get_or_init(receive_from_silent_socket).clone()
}

fn receive_from_silent_socket() -> Result<()> {
    let (socket, _peer) = UnixStream::pair().context(ErrorKind::System, "cannot open a socket")?;
    let mut ring = open_ring(2)?;
    let receive = opcode::Recv::new(types::Fd(socket.as_raw_fd()), std::ptr::dangling_mut(), 1);
    // SAFETY: nothing is ever sent on the socket, so the buffer is never written.
    unsafe { ring.submission().push(&receive.flags(FLAGS).build()) }
        .map_err(|full| Error::new(ErrorKind::System, full))?;
    ring.submit().context(ErrorKind::System, "cannot submit to io_uring")?;
    match ring.completion().next() {
        Some(completion) if completion.result() == -libc::EAGAIN => Ok(()),
        _ => Err(Error::new(ErrorKind::System, "io_uring has no non-blocking receive here")),
    }
}

fn open_ring(entries: usize) -> Result<IoUring> {
    IoUring::builder()
        .dontfork()
        .build(entries.next_power_of_two() as u32)
        .context(ErrorKind::System, "cannot set up io_uring")
}
