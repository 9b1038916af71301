//! Links over RDMA verbs.

use super::{DrivenLink, LinkSpec};
use crate::settings::Settings;
use crate::{Conversation, Error, ErrorKind, Result};

const NOT_BUILT: &str = "this program was built without RDMA; rebuild it with `--features verbs`";

/// Whether this process can make verbs links.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Availability {
    /// It can.
    Usable,
    /// The machine has no RDMA device.
    NoDevice,
    /// The machine has a device, and this is why it cannot be used.
    Unusable(String),
}

/// Looks at the machine's RDMA devices.
pub fn availability(_: &Settings) -> Availability {
    let devices = std::fs::read_dir("/sys/class/infiniband");
    match devices.is_ok_and(|mut devices| devices.next().is_some()) {
        true => Availability::Unusable(NOT_BUILT.to_owned()),
        false => Availability::NoDevice,
    }
}

/// Sets up a link with the other end of `talk`, which does the same.
pub fn establish(talk: &mut Conversation, _: &LinkSpec) -> Result<Box<dyn DrivenLink>> {
    let error = Error::new(ErrorKind::Config, NOT_BUILT);
    talk.refuse(&error);
    Err(error)
}
