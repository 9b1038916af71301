//! A device's asynchronous events.
//!
//! Each event goes to one reader, and several workers may share a device. So whoever reads an event
//! records it in the device, and then signals a descriptor that all of them watch.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::event::{EventfdFlags, eventfd};

use super::sys::ibv_event_type as Kind;
use super::{Device, sys};

const CQ_ERR: u32 = Kind::IBV_EVENT_CQ_ERR as u32;
const SRQ_ERR: u32 = Kind::IBV_EVENT_SRQ_ERR as u32;
const DEVICE_FATAL: u32 = Kind::IBV_EVENT_DEVICE_FATAL as u32;
const QP_FATAL: u32 = Kind::IBV_EVENT_QP_FATAL as u32;
const QP_REQ_ERR: u32 = Kind::IBV_EVENT_QP_REQ_ERR as u32;
const QP_ACCESS_ERR: u32 = Kind::IBV_EVENT_QP_ACCESS_ERR as u32;
const LAST_WQE_REACHED: u32 = Kind::IBV_EVENT_QP_LAST_WQE_REACHED as u32;
const PORT_ACTIVE: u32 = Kind::IBV_EVENT_PORT_ACTIVE as u32;
const PORT_ERR: u32 = Kind::IBV_EVENT_PORT_ERR as u32;

/// `ibv_async_event` with its kind as a number, since a new kernel has kinds that the enum lacks.
#[repr(C)]
struct Event {
    element: Element,
    kind: u32,
}

#[repr(C)]
union Element {
    qp: *mut sys::ibv_qp,
    port: c_int,
}

const _: () = assert!(size_of::<Event>() == size_of::<sys::ibv_async_event>());

/// What the events so far have said of a device.
#[derive(Debug)]
pub(super) struct Health {
    faults: AtomicU64,
    has_failed: AtomicBool,
    /// Written at each fault, and never read.
    signal: OwnedFd,
}

impl Health {
    pub(super) fn new() -> io::Result<Self> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { faults: AtomicU64::new(0), has_failed: AtomicBool::new(false), signal })
    }

    fn note_fault(&self, is_fatal: bool) {
        self.has_failed.fetch_or(is_fatal, Ordering::Release);
        self.faults.fetch_add(1, Ordering::Release);
        let _ = rustix::io::write(&self.signal, &1u64.to_ne_bytes());
    }
}

impl Device {
    /// Counts the ports that have gone down, and the device's own failure.
    #[inline]
    pub(crate) fn faults(&self) -> u64 {
        self.health.faults.load(Ordering::Acquire)
    }

    /// Whether it has to be opened again before it is of any use.
    pub(crate) fn has_failed(&self) -> bool {
        self.health.has_failed.load(Ordering::Acquire)
    }

    /// Whether its failure explains an error that a call has just returned.
    #[cold]
    pub(crate) fn turns_out_failed(&self) -> bool {
        if !self.has_failed() {
            self.take_events();
        }
        self.has_failed()
    }

    /// Whether an object is gone, given the status of the call that destroys it. The kernel destroys
    /// the objects of a device that it removes, and then answers every call with `EIO`.
    pub(super) fn has_destroyed(&self, status: c_int) -> bool {
        status == 0 || (status == libc::EIO && self.turns_out_failed())
    }

    /// An edge on either means that it is time for [`Device::take_events`] and [`Device::faults`].
    pub(crate) fn event_descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the descriptor is open for as long as the context is.
        let events = unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) };
        [events, self.health.signal.as_fd()]
    }

    /// Logs and records the events that have come. It never waits.
    pub(crate) fn take_events(&self) {
        let mut event = Event { element: Element { qp: std::ptr::null_mut() }, kind: 0 };
        // SAFETY: the context is open, and the struct is laid out as libibverbs has it. What an event
        // names cannot be destroyed until the event is acknowledged.
        unsafe {
            while sys::ibv_get_async_event(self.context.as_ptr(), (&raw mut event).cast()) == 0 {
                self.record(&event);
                sys::ibv_ack_async_event((&raw mut event).cast());
            }
        }
    }

    /// # Safety
    ///
    /// The event must be this device's, and not yet acknowledged.
    unsafe fn record(&self, &Event { ref element, kind }: &Event) {
        let name = &self.name;
        // SAFETY: each is called only for the kinds of event that have such an element.
        let (qp, port) = (|| unsafe { &*element.qp }, || unsafe { element.port });
        let stopped = |cause| tracing::warn!("QP {} on {name} has stopped: {cause}", qp().qp_num);
        let failed = |what| {
            tracing::warn!("{name} is out of use: {what} has failed; see `dmesg`");
            self.health.note_fault(true);
        };
        match kind {
            // SAFETY: a QP's context is its flag, which outlives it.
            LAST_WQE_REACHED => unsafe {
                AtomicBool::from_ptr(qp().qp_context.cast()).store(true, Ordering::Release);
            },
            QP_FATAL => stopped("the NIC reported a fault"),
            QP_REQ_ERR => stopped("the peer's request was invalid"),
            QP_ACCESS_ERR => stopped("the peer tried to reach memory that is closed to it"),
            DEVICE_FATAL => failed("the device"),
            CQ_ERR => failed("a completion queue"),
            SRQ_ERR => failed("a shared receive queue"),
            PORT_ERR => {
                tracing::warn!("{name}:{} has gone down", port());
                self.health.note_fault(false);
            }
            PORT_ACTIVE => tracing::info!("{name}:{} is up", port()),
            _ => tracing::info!("{name} raised asynchronous event {kind}"),
        }
    }
}
