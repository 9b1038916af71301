//! Reading the files that settings name.

use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use outrigger_core::config::{Diagnostic, decode};

use crate::{Context, Error, ErrorKind, Result};

/// Room for a full port file of IPv6 addresses, saved as UTF-16.
pub(super) const MAX_TEXT_BYTES: u64 = 128 << 20;

/// Reads a regular file of at most `limit` bytes. Anything else is refused without waiting on it.
pub(super) fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let action = format!("cannot read {}", path.display());
    let too_large = || config_error(format!("it is larger than {limit} bytes")).during(&action);
    let metadata = fs::metadata(path).context(ErrorKind::Config, &action)?;
    if !metadata.is_file() {
        let kind = match metadata.file_type() {
            kind if kind.is_dir() => "a directory",
            kind if kind.is_fifo() => "a pipe",
            kind if kind.is_socket() => "a socket",
            _ => "a device",
        };
        return Err(config_error(format!("it is {kind}, not a regular file")).during(&action));
    }
    if metadata.len() > limit {
        return Err(too_large());
    }
    // The file may be swapped or grow after that look, so neither step below may trust it.
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .context(ErrorKind::Config, &action)?;
    if bytes.len() as u64 > limit { Err(too_large()) } else { Ok(bytes) }
}

pub(super) fn parse<T>(
    path: &Path,
    parser: impl FnOnce(&str) -> Result<T, Diagnostic>,
) -> Result<T> {
    parser(&decode(&read(path, MAX_TEXT_BYTES)?)).map_err(|fault| located(path, &fault))
}

/// `fault` as `FILE:LINE:COLUMN: CAUSE`.
pub(super) fn located(path: &Path, fault: &Diagnostic) -> Error {
    config_error(format_args!("{}:{fault}", path.display()))
}

pub(super) fn config_error(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Config, message)
}
