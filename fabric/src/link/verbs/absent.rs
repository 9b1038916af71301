//! Stands in for `setup.rs` in a build without RDMA.

use outrigger_core::memory::RegionId;

use super::inventory::Port;
use crate::link::{DrivenLink, LinkSpec};
use crate::paths::{Finding, Terms};
use crate::settings::RdmaSettings;
use crate::{Conversation, Error, ErrorKind, Result};

pub(super) fn check(_: &[Port], _: &RdmaSettings) -> Result<()> {
    Err(not_built())
}

pub(super) async fn establish(_: &mut Conversation, _: &LinkSpec) -> Result<Box<dyn DrivenLink>> {
    Err(not_built())
}

pub(crate) fn revoke(_: RegionId) -> bool {
    true
}

pub(in crate::link) async fn examine_paths(
    _: &mut Conversation,
    _: &LinkSpec,
    _: &Terms,
) -> Result<Vec<Finding>> {
    Err(not_built())
}

fn not_built() -> Error {
    let message = "this program was built without RDMA; rebuild it with `--features verbs`";
    Error::new(ErrorKind::Config, message)
}
