use std::ffi::CStr;
use std::sync::{Arc, OnceLock};
use std::{io, mem, slice};

use super::events::Health;
use super::{Handle, created, succeeded, sys};
use crate::fork::Pins;
use crate::limits::Limits;

#[cfg(not(feature = "verbs-dlopen"))]
use sys::ibv_query_port;
#[cfg(feature = "verbs-dlopen")]
use sys::ibv_query_port_compat as ibv_query_port;

const IBV_QPF_GRH_REQUIRED: u8 = 1;

#[derive(Debug)]
pub struct Device {
    pub(super) context: Handle<sys::ibv_context>,
    pub(crate) name: String,
    pub(super) most_region_bytes: u64,
    pub(super) health: Health,
}

/// What may change about a port while it is open.
#[derive(Clone, Copy, Debug, Default)]
pub struct PortState {
    pub is_up: bool,
    pub lid: u16,
    pub mtu_bytes: u32,
}

impl Device {
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        prepare_for_forks()?;
        let mut count = 0;
        // SAFETY: `count` is valid for the call.
        let list = created(unsafe { sys::ibv_get_device_list(&mut count) }).map_err(explain)?;
        // SAFETY: the list holds `count` devices with terminated names until it is freed, and an
        // open context does not depend on it. All that is made from the context holds this device.
        let context = unsafe {
            let devices = slice::from_raw_parts(list.as_ptr(), count as usize);
            let named = |device| CStr::from_ptr(sys::ibv_get_device_name(device)).to_bytes();
            let device = devices.iter().find(|&&device| named(device) == name.as_bytes());
            let context = device
                .map(|&device| Handle::new(sys::ibv_open_device(device), sys::ibv_close_device));
            sys::ibv_free_device_list(list.as_ptr());
            context
        };
        let unlisted = "libibverbs does not list it; install ibverbs-providers, load ib_uverbs, \
                        and give a container /dev/infiniband";
        let context = context.unwrap_or_else(|| Err(io::Error::other(unlisted)))?;
        let (name, health) = (name.to_owned(), Health::new()?);
        let device = Self { context, name, most_region_bytes: 0, health };
        rustix::io::ioctl_fionbio(device.event_descriptors()[0], true)?;
        Ok(Arc::new(Self { most_region_bytes: device.attributes()?.max_mr_size, ..device }))
    }

    /// Whether this process is a forked child of the one that opened it.
    pub fn is_inherited(&self) -> bool {
        self.context.is_inherited()
    }

    pub fn limits(&self, port: u8) -> io::Result<Limits> {
        let (device, attributes) = (self.attributes()?, self.port_attributes(port)?);
        Ok(Limits {
            completions: device.max_cqe.max(0) as usize,
            work_requests: device.max_qp_wr.max(0) as usize,
            shared_receives: if device.max_srq > 0 { device.max_srq_wr.max(0) as usize } else { 0 },
            message_bytes: attributes.max_msg_sz as usize,
            mtu_bytes: mtu_bytes(&attributes),
            reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(1, 16) as u8,
            needs_grh: attributes.flags & IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    /// A port that cannot be queried is down.
    pub(crate) fn port_state(&self, port: u8) -> PortState {
        self.port_attributes(port).map_or(PortState::default(), |it| PortState {
            is_up: it.state == sys::ibv_port_state::IBV_PORT_ACTIVE && !self.has_failed(),
            lid: it.lid,
            mtu_bytes: mtu_bytes(&it),
        })
    }

    fn port_attributes(&self, port: u8) -> io::Result<sys::ibv_port_attr> {
        // SAFETY: the struct is plain data.
        let mut attributes: sys::ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open. The call fills an older, shorter form of the same struct.
        succeeded(unsafe {
            ibv_query_port(self.context.as_ptr(), port, (&raw mut attributes).cast())
        })?;
        Ok(attributes)
    }

    fn attributes(&self) -> io::Result<sys::ibv_device_attr> {
        // SAFETY: the struct is plain data, and the context is open.
        unsafe {
            let mut attributes = mem::zeroed();
            succeeded(sys::ibv_query_device(self.context.as_ptr(), &mut attributes))?;
            Ok(attributes)
        }
    }
}

fn mtu_bytes(port: &sys::ibv_port_attr) -> u32 {
    128 << port.active_mtu.clamp(1, 5)
}

/// Has libibverbs keep all that is pinned out of forked children, where the kernel needs that. The
/// providers' own queues are among it, and nothing else can reach those.
fn prepare_for_forks() -> io::Result<()> {
    // This installs the handlers, which a fork that had already begun would not run.
    drop(Pins::lock());
    // The library's first call is not safe for threads. A child inherits a finished one.
    static ERRNO: OnceLock<i32> = OnceLock::new();
    // SAFETY: it takes no argument, and only one thread calls it.
    let init = || if crate::keeps_pinned_pages() { 0 } else { unsafe { sys::ibv_fork_init() } };
    match *ERRNO.get_or_init(init) {
        0 => Ok(()),
        libc::EINVAL => Err(io::Error::other(
            "a fork would corrupt RDMA on this kernel, since another library began without fork \
             support; set RDMAV_FORK_SAFE=1",
        )),
        errno => Err(explain(io::Error::from_raw_os_error(errno))),
    }
}

/// This error number is how the run-time loader says that it found no library.
fn explain(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => io::Error::other("libibverbs.so.1 is not installed"),
        _ => error,
    }
}

/// A set of QPs and the memory that they may reach.
#[derive(Debug)]
pub struct ProtectionDomain {
    pub(super) handle: Handle<sys::ibv_pd>,
    pub device: Arc<Device>,
}

impl ProtectionDomain {
    pub fn new(device: Arc<Device>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open, and QPs and memory regions hold their domain.
        let handle = unsafe {
            Handle::new(sys::ibv_alloc_pd(device.context.as_ptr()), sys::ibv_dealloc_pd)
        }?;
        Ok(Arc::new(Self { handle, device }))
    }
}
