//! Runs a round of non-blocking sends or receives, one for each socket. This is all that differs
//! between the back ends: io_uring makes one system call of the round, and the fallback one each.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use io_uring::{EnterFlags, IoUring, opcode, squeue, types};
use outrigger_core::memory::View;
use outrigger_core::stream::MOST_PIECES;
use rustix::io::Errno;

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

struct Call {
    socket: RawFd,
    pieces: Range<usize>,
    message: libc::msghdr,
    outcome: Outcome,
}

pub(super) struct Batch {
    ring: Option<IoUring>,
    calls: Vec<Call>,
    pieces: Vec<libc::iovec>,
    pub operations: u64,
    pub system_calls: u64,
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
            operations: 0,
            system_calls: 0,
        }
    }

    /// Starts a new round.
    pub fn clear(&mut self) {
        self.calls.clear();
        self.pieces.clear();
    }

    pub fn add(
        &mut self,
        connection: usize,
        socket: &impl AsRawFd,
        pieces: impl IntoIterator<Item = View>,
    ) {
        let (first, mut asked) = (self.pieces.len(), 0);
        for piece in pieces.into_iter().filter(|piece| !piece.is_empty()) {
            asked += piece.len();
            self.pieces.push(libc::iovec { iov_base: piece.address.cast(), iov_len: piece.len() });
        }
        self.calls.push(Call {
            socket: socket.as_raw_fd(),
            pieces: first..self.pieces.len(),
            // SAFETY: all zeros is an empty message.
            message: unsafe { std::mem::zeroed() },
            outcome: Outcome { connection, asked, moved: Err(Errno::AGAIN) },
        });
    }

    /// Runs the round. The kernel is finished with every piece when this returns.
    ///
    /// # Safety
    ///
    /// The sockets must still be open, and the pieces readable or writable as `direction` needs.
    pub unsafe fn run(&mut self, direction: Direction) {
        let pieces = self.pieces.as_mut_ptr();
        for call in &mut self.calls {
            call.message.msg_iov = pieces.wrapping_add(call.pieces.start);
            call.message.msg_iovlen = call.pieces.len() as _;
        }
        // One operation is quicker as a plain call.
        // SAFETY: the caller's promise.
        let done = if self.calls.len() > 1 { unsafe { self.run_on_ring(direction) } } else { 0 };
        for call in &mut self.calls[done..] {
            // SAFETY: the caller's promise.
            call.outcome.moved = unsafe { call.run(direction) };
            self.system_calls += 1;
        }
        self.operations += self.calls.len() as u64;
    }

    pub fn outcomes(&self) -> impl Iterator<Item = Outcome> {
        self.calls.iter().map(|call| call.outcome)
    }

    /// Returns how many calls, from the first, the ring took. Safety is as for [`Batch::run`].
    unsafe fn run_on_ring(&mut self, direction: Direction) -> usize {
        let Some(ring) = &mut self.ring else { return 0 };
        for (index, call) in self.calls.iter_mut().enumerate() {
            // SAFETY: the message and its pieces stay put until the entry is reaped, below.
            let pushed = unsafe { ring.submission().push(&call.entry(direction, index)) };
            debug_assert!(pushed.is_ok(), "the ring has an entry for each socket");
        }
        let submitted = ring.submit().unwrap_or(0);
        self.system_calls += 1;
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

impl Call {
    fn entry(&mut self, direction: Direction, index: usize) -> squeue::Entry {
        let (socket, message) = (types::Fd(self.socket), &raw mut self.message);
        let entry = match direction {
            Direction::Send => opcode::SendMsg::new(socket, message).flags(FLAGS as u32).build(),
            Direction::Receive => opcode::RecvMsg::new(socket, message).flags(FLAGS as u32).build(),
        };
        entry.user_data(index as u64)
    }

    /// Safety is as for [`Batch::run`], which has filled in the message.
    unsafe fn run(&mut self, direction: Direction) -> Result<usize, Errno> {
        let (socket, first) = (self.socket, self.message.msg_iov);
        // SAFETY: the message points at `pieces.len()` pieces, for which the caller answers.
        let result = unsafe {
            match (direction, self.pieces.len()) {
                (Direction::Send, 1) => {
                    libc::send(socket, (*first).iov_base, (*first).iov_len, FLAGS)
                }
                (Direction::Receive, 1) => {
                    libc::recv(socket, (*first).iov_base, (*first).iov_len, FLAGS)
                }
                (Direction::Send, _) => libc::sendmsg(socket, &self.message, FLAGS),
                (Direction::Receive, _) => libc::recvmsg(socket, &mut self.message, FLAGS),
            }
        };
        usize::try_from(result)
            .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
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
