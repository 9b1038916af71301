//! The shared secret.

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use super::file::{self, config_error};
use crate::Result;

const MAX_BYTES: u64 = 64 << 10;
const ADVISED_BYTES: usize = 16;

/// Bytes that only a cluster's own processes know. They are never printed.
#[derive(Clone)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    /// A secret of exactly these bytes.
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    /// Reads a secret. What an editor may add around it is not part of it.
    pub(super) fn load(path: &Path) -> Result<Self> {
        let bytes = file::read(path, MAX_BYTES)?;
        let secret = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        if secret.is_empty() {
            return Err(config_error(format_args!("{} is empty", path.display())));
        }
        if secret.len() < ADVISED_BYTES {
            tracing::warn!(
                "the secret in {path:?} is under {ADVISED_BYTES} bytes and can be guessed"
            );
        }
        if path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o004 != 0) {
            tracing::warn!("every user can read the secret in {path:?}; run `chmod o-r` on it");
        }
        Ok(Self::new(secret))
    }

    /// The bytes, for use as a key.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
