//! The name by which operators know a job.

use std::num::ParseIntError;

use serde::{Deserialize, Serialize};

use crate::connect::digest;
use crate::endpoint::Member;

/// It is shown to anyone who can read a daemon's metrics, so it must not be made from the launcher's
/// id, which admits a rank to the rendezvous.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display,
)]
#[display("{_0:08x}")]
#[serde(into = "String", try_from = "String")]
pub struct JobId(u32);

impl JobId {
    /// The id of the job whose first communicator has this rank 0.
    pub fn led_by(first: &Member) -> Self {
        Self(digest(first.address.endpoint.to_le_bytes()) as u32)
    }
}

impl From<JobId> for String {
    fn from(id: JobId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for JobId {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, ParseIntError> {
        u32::from_str_radix(&text, 16).map(Self)
    }
}
