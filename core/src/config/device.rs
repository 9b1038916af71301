//! Names of RDMA devices, and how they are told from the names of hosts.

use alloc::format;
use alloc::string::String;
use core::str::FromStr;

use super::Quoted;
use super::host_port::{is_host_name, parse_port, split_port};

/// Drivers that put a number, or `bond` and a number, after one of these.
const DRIVERS: [&str; 10] =
    ["bnxt_re", "cxgb4_", "efa_", "erdma_", "hfi1_", "hns_", "ionic_", "mana_", "rxe_", "siw_"];
/// What udev puts before a device's location, as in `ibp3s0`, `rocep65s0f1` and `roceo1`.
const PROTOCOLS: [&str; 5] = ["ib", "iw", "opa", "rdma", "roce"];
/// With a number, these are devices' names that a host could have too.
const WORDS: [&str; 5] = ["irdma", "qedr", "roce", "rxe", "siw"];
/// Whatever follows one of these, a device could have been given the name.
const STEMS: [&str; 5] = ["bnxt_re", "hns_", "ibp", "irdma", "roce"];

/// An RDMA device and one of its ports: `mlx5_0:1`, or `mlx5_0` for port 1.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{name}:{port}")]
pub struct Device {
    pub name: String,
    /// The port, counted from 1.
    pub port: u8,
}

/// How likely a word is to mean a device, where a host could also stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Confidence {
    None,
    /// It only begins as devices do: `roce-a`.
    Possible,
    /// `roce0`, `irdma1`.
    Likely,
    /// `mlx5_0`, `ibp3s0`, `anything:1`.
    Certain,
}

impl Confidence {
    pub fn of(word: &str) -> Self {
        let (name, port) = split_port(word);
        let after = |prefixes: &[&str], test: fn(&str) -> bool| {
            prefixes.iter().any(|prefix| name.strip_prefix(prefix).is_some_and(test))
        };
        // No daemon listens on a TCP port below 10, and no device has more ports than that.
        let low_port = port.and_then(parse_port).is_some_and(|port| port < 10);
        if after(&["mlx4_", "mlx5_"], |_| true) || (low_port && is_host_name(name)) {
            Self::Certain
        } else if port.is_some() || name.contains('.') {
            Self::None
        } else if after(&DRIVERS, is_index) || after(&PROTOCOLS, is_pci_address) {
            Self::Certain
        } else if after(&WORDS, is_number) || after(&PROTOCOLS, is_location) {
            Self::Likely
        } else if after(&STEMS, |_| true) {
            Self::Possible
        } else {
            Self::None
        }
    }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// `0`, `bond0` or `_bond_0`.
fn is_index(text: &str) -> bool {
    let text = text.trim_start_matches('_');
    is_number(text.strip_prefix("bond").unwrap_or(text).trim_start_matches('_'))
}

/// Letters that each have a number, beginning with a PCI domain, a bus, a slot or an onboard index.
fn is_location(text: &str) -> bool {
    text.starts_with(['P', 'p', 's', 'o'])
        && text[1..].split(|c: char| c.is_ascii_alphabetic()).all(is_number)
}

/// A location that has both a bus and a slot.
fn is_pci_address(text: &str) -> bool {
    is_location(text) && text.contains('p') && text.contains('s')
}

impl Device {
    /// Whether `word`, found where a host or an interface could also stand, means a device.
    pub fn is_meant_by(word: &str) -> bool {
        Confidence::of(word) == Confidence::Certain
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, port) = split_port(text);
        match port.map_or(Some(1), parse_port).map(u8::try_from) {
            Some(Ok(port)) if is_host_name(name) => Ok(Self { name: name.into(), port }),
            _ => Err(format!("{} is not an RDMA device and port, such as mlx5_0:1", Quoted(text))),
        }
    }
}
