//! What the fuzz targets share. They reach only files and loopback sockets of their own making.

pub mod arena;
mod choices;
mod peers;

use std::fmt::{Debug, Display};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use outrigger_core::config::{Diagnostic, decode, split_lines};
use outrigger_core::wire::{MAGIC, VERSION};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::SockRef;
use tempfile::{TempDir, tempdir, tempdir_in};

pub use self::choices::Choices;
pub use self::peers::Peers;

/// Parses `bytes`, and checks that a fault is reported well, and that a file which is accepted means
/// the same when it is saved on Windows.
pub fn parse_and_check<T: Debug + PartialEq>(
    bytes: &[u8],
    parser: fn(&str) -> Result<T, Diagnostic>,
) -> Option<T> {
    let parse = |bytes: &[u8]| parser(&decode(bytes));
    let parsed = parse(bytes).inspect_err(|fault| {
        assert_one_line(fault);
        let places = 1..=bytes.len() as u32 + 1;
        assert!(places.contains(&fault.line) && places.contains(&fault.column), "{fault}");
    });
    let parsed = parsed.ok()?;

    let from_windows =
        format!("\u{feff}{}", Vec::from_iter(split_lines(&decode(bytes))).join("\r\n"));
    let from_windows: Vec<u8> = from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(parse(&from_windows).unwrap(), parsed);
    Some(parsed)
}

/// Nothing in an error can start a line or drive a terminal.
pub fn assert_one_line(error: &impl Display) {
    let message = error.to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
}

/// Polls until there is nothing to do. Returns false after a fault.
pub fn settles<E: Display>(mut poll: impl FnMut() -> Result<bool, E>) -> bool {
    let last = (0..200).map(|_| poll()).find(|moved| !matches!(moved, Ok(true)));
    last.is_none_or(|last| last.inspect_err(assert_one_line).is_ok())
}

/// `value` survives being sent on to another process.
pub fn assert_round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) {
    let json = serde_json::to_vec(value).unwrap();
    assert_eq!(&serde_json::from_slice::<T>(&json).unwrap(), value);
}

/// The bytes that a peer sends. Input that starts like JSON gets a right prefix, which the fuzzer
/// would seldom keep up with the length; any other input goes as it is.
pub fn framed(input: &[u8]) -> Vec<u8> {
    if !input.starts_with(b"{") {
        return input.to_vec();
    }
    [&MAGIC[..], &VERSION.to_le_bytes(), &(input.len() as u32).to_le_bytes(), input].concat()
}

/// A connection that leaves no port in TIME_WAIT, since a run makes millions.
pub fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
    stream
}

/// A directory in memory if there is one, since waiting for a disk would take most of the run.
pub fn directory() -> TempDir {
    tempdir_in("/dev/shm").or_else(|_| tempdir()).unwrap()
}
