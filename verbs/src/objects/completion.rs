use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, process, ptr};

use super::sys::{ibv_wc_flags, ibv_wc_status};
use super::{Device, Handle, succeeded, sys};

/// How many completions one call into the driver may return.
const BATCH: usize = 32;

/// A descriptor that becomes readable when an armed [`CompletionQueue`] gets an entry.
#[derive(Debug)]
pub struct CompletionChannel {
    handle: Handle<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

impl CompletionChannel {
    /// A channel that never blocks.
    pub fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        let context = device.context.as_ptr();
        // SAFETY: the context is open, and queues hold their channel.
        let handle = unsafe {
            Handle::new(sys::ibv_create_comp_channel(context), sys::ibv_destroy_comp_channel)
        }?;
        let channel = Self { handle, device: device.clone() };
        rustix::io::ioctl_fionbio(&channel, true)?;
        Ok(Arc::new(channel))
    }

    /// Takes the events that have come, which quiets the descriptor.
    pub fn clear(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and an event names a queue, which cannot be destroyed
        // until the event is acknowledged.
        unsafe {
            while sys::ibv_get_cq_event(self.handle.as_ptr(), &mut queue, &mut context) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel lives.
        unsafe { BorrowedFd::borrow_raw((*self.handle.as_ptr()).fd) }
    }
}

#[derive(Debug)]
pub struct CompletionQueue {
    pub(super) handle: Handle<sys::ibv_cq>,
    pub channel: Arc<CompletionChannel>,
}

impl CompletionQueue {
    /// A queue of at least `entries`, on the device of `channel`.
    pub fn new(channel: &Arc<CompletionChannel>, entries: usize) -> io::Result<Arc<Self>> {
        let (context, entries) = (channel.device.context.as_ptr(), entries as i32);
        // A vector is an interrupt, and so a core. A host's processes and their queues take turns.
        static MADE: AtomicU32 = AtomicU32::new(0);
        let turn = process::id().wrapping_add(MADE.fetch_add(1, Ordering::Relaxed));
        // SAFETY: the context and the channel are live, and outlive the queue. QPs hold their queue,
        // and every event that is taken is acknowledged.
        let handle = unsafe {
            let vector = (turn % (*context).num_comp_vectors.max(1) as u32) as i32;
            let events = channel.handle.as_ptr();
            let queue = sys::ibv_create_cq(context, entries, ptr::null_mut(), events, vector);
            Handle::new(queue, sys::ibv_destroy_cq)
        }?;
        Ok(Arc::new(Self { handle, channel: Arc::clone(channel) }))
    }

    /// Makes room for at least `entries`, while it is in use. Some providers cannot.
    pub fn resize(&self, entries: usize) -> io::Result<()> {
        // SAFETY: the queue is live.
        succeeded(unsafe { sys::ibv_resize_cq(self.handle.as_ptr(), entries as i32) })
    }

    /// Asks for one event on the channel, at the next completion.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        succeeded(unsafe { sys::ibv_req_notify_cq(self.handle.as_ptr(), 0) })
    }

    /// Moves every completion that is there to the end of `reaped`.
    #[inline]
    pub fn poll(&self, reaped: &mut Vec<Completion>) -> io::Result<()> {
        let mut batch = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; BATCH];
        loop {
            // SAFETY: the queue is live, and the batch has room for the entries asked for.
            let count = unsafe {
                sys::ibv_poll_cq(self.handle.as_ptr(), BATCH as i32, batch.as_mut_ptr().cast())
            };
            let count = usize::try_from(count).or(Err(io::Error::from_raw_os_error(libc::EIO)))?;
            for entry in &batch[..count] {
                // SAFETY: the driver has just filled this entry.
                reaped.push(unsafe { Completion::of(entry.as_ptr()) });
            }
            if count < BATCH {
                return Ok(());
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub id: u64,
    pub qp: u32,
    /// The bytes that a successful receive got.
    pub len: usize,
    /// The immediate value, if a receive got one, or why it failed.
    pub outcome: Result<Option<u32>, Fault>,
}

impl Completion {
    /// # Safety
    ///
    /// The driver must have filled `entry`. It sets only the fields that the status calls for.
    unsafe fn of(entry: *const sys::ibv_wc) -> Self {
        // SAFETY: each field is read only when the ones before it say that it is set.
        unsafe {
            let outcome = match (*entry).status {
                ibv_wc_status::IBV_WC_SUCCESS => {
                    let has_immediate = (*entry).wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
                    let immediate = || (*entry).imm_data_invalidated_rkey_union.imm_data;
                    Ok(has_immediate.then(|| u32::from_be(immediate())))
                }
                ibv_wc_status::IBV_WC_WR_FLUSH_ERR => Err(Fault::FLUSHED),
                status => Err(Fault::of(status, (*entry).vendor_err, (*entry).qp_num)),
            };
            let is_receive = outcome.is_ok() && (*entry).opcode == sys::ibv_wc_opcode::IBV_WC_RECV;
            let len = if is_receive { (*entry).byte_len as usize } else { 0 };
            Self { id: (*entry).wr_id, qp: (*entry).qp_num, len, outcome }
        }
    }
}

/// Why a work request failed. Its QP has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The path or the QP is at fault, so another QP may do better.
    Path(&'static str),
    /// The request is at fault, and would fail anywhere.
    Request(&'static str),
}

impl Fault {
    /// The request was on a QP that had stopped.
    pub const FLUSHED: Self = Self::Path("the QP has stopped");
    pub const DEVICE: Self = Self::Path("the RDMA device has failed");

    #[cold]
    fn of(status: ibv_wc_status::Type, vendor_err: u32, qp: u32) -> Self {
        use ibv_wc_status::*;
        match status {
            // A peer that has died looks like the first, and like the others while its kernel takes its
            // queues and memory away. The link's own error names the cause.
            IBV_WC_RETRY_EXC_ERR
            | IBV_WC_RNR_RETRY_EXC_ERR
            | IBV_WC_REM_ACCESS_ERR
            | IBV_WC_REM_INV_REQ_ERR
            | IBV_WC_REM_OP_ERR => tracing::info!(qp, status, vendor_err, "a work request failed"),
            _ => tracing::warn!(qp, status, vendor_err, "a work request failed"),
        }
        match status {
            IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => {
                Self::Path("the peer's NIC does not answer")
            }
            IBV_WC_RNR_RETRY_EXC_ERR => Self::Path("the peer has no receive posted"),
            IBV_WC_REM_ACCESS_ERR => Self::Request("the peer's NIC refused access to its memory"),
            IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => {
                Self::Request("the peer's NIC refused a request")
            }
            IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => {
                Self::Request("the NIC refused access to local memory")
            }
            IBV_WC_LOC_LEN_ERR => Self::Request("a message is too long"),
            _ => Self::Path("the NIC reported a fault"),
        }
    }
}
