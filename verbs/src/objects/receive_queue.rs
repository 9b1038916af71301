use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};
use std::{io, mem};

use super::{Handle, Piece, ProtectionDomain, succeeded, sys};
use crate::mutex::lock;

/// A QP's own receive queue, for whoever reaps its completions. It may outlive the QP.
#[derive(Clone, Debug)]
pub struct ReceiveQueue {
    qp: Arc<Mutex<Qp>>,
    pub number: u32,
}

/// `None` once the QP is being destroyed.
#[derive(Debug)]
struct Qp(Option<NonNull<sys::ibv_qp>>);

// SAFETY: libibverbs allows calls on a QP from any thread, also at the same time.
unsafe impl Send for Qp {}

impl ReceiveQueue {
    pub(super) fn new(qp: NonNull<sys::ibv_qp>, number: u32) -> Self {
        Self { qp: Arc::new(Mutex::new(Qp(Some(qp)))), number }
    }

    /// Posts one receive. The QP must not be new.
    ///
    /// # Safety
    ///
    /// The buffer must be left to the NIC until the receive completes, or the QP is gone.
    pub unsafe fn post(&self, id: u64, mut buffer: Piece) -> io::Result<()> {
        let handle = lock(&self.qp);
        let qp = handle.0.ok_or_else(|| io::Error::from_raw_os_error(libc::EBADF))?;
        let mut receive = buffer.receive(id);
        // SAFETY: the lock keeps the QP live, the request and its list outlive the call, and the
        // caller answers for the memory.
        succeeded(unsafe { sys::ibv_post_recv(qp.as_ptr(), &mut receive, &mut ptr::null_mut()) })
    }

    /// Makes every later post fail. The QP does this before it is destroyed.
    pub(super) fn end(&self) {
        lock(&self.qp).0 = None;
    }
}

/// Receives that any of several QPs may take.
#[derive(Debug)]
pub struct SharedReceiveQueue {
    pub(super) handle: Handle<sys::ibv_srq>,
    _domain: Arc<ProtectionDomain>,
}

impl SharedReceiveQueue {
    /// An empty queue with room for `depth` receives of one buffer each.
    pub fn new(domain: &Arc<ProtectionDomain>, depth: usize) -> io::Result<Arc<Self>> {
        // SAFETY: the struct is plain data.
        let mut init: sys::ibv_srq_init_attr = unsafe { mem::zeroed() };
        (init.attr.max_wr, init.attr.max_sge) = (depth as u32, 1);
        let pd = domain.handle.as_ptr();
        // SAFETY: the domain is live, and the result holds it. QPs hold their queue.
        let handle =
            unsafe { Handle::new(sys::ibv_create_srq(pd, &mut init), sys::ibv_destroy_srq) }?;
        Ok(Arc::new(Self { handle, _domain: domain.clone() }))
    }

    /// Posts one receive. Its completion goes to the CQ of the QP that takes it.
    ///
    /// # Safety
    ///
    /// The buffer must be left to the NIC until the receive completes or is deregistered.
    #[inline]
    pub unsafe fn post(&self, id: u64, mut buffer: Piece) -> io::Result<()> {
        let mut receive = buffer.receive(id);
        // SAFETY: the request and its list outlive the call, and the caller answers for the memory.
        succeeded(unsafe {
            sys::ibv_post_srq_recv(self.handle.as_ptr(), &mut receive, &mut ptr::null_mut())
        })
    }
}
