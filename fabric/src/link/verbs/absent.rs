//! Stands in for `setup.rs` in a build without RDMA.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use outrigger_core::memory::RegionId;

use crate::link::LinkId;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct Shared;

pub(super) fn share() -> Arc<Shared> {
    Arc::new(Shared)
}

impl Shared {
    pub fn poll(&self, _: &mut dyn FnMut(LinkId)) {}

    pub fn arm(&self) {}

    pub fn devices(&self) -> usize {
        0
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

pub(super) fn try_device(_: &str) -> Result<()> {
    Err(not_built())
}

pub(crate) fn revoke(_: RegionId) -> bool {
    true
}

pub(crate) fn not_built() -> Error {
    let message = "this program was built without RDMA; rebuild it with `--features verbs`";
    Error::new(ErrorKind::Config, message)
}
