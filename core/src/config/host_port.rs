//! Names of hosts and ports.

use alloc::format;
use alloc::string::String;
use core::fmt;
use core::net::{Ipv4Addr, Ipv6Addr};
use core::str::FromStr;

use super::Quoted;

/// A host name or an address, with an optional port: `dpu1`, `dpu1:14000`, `[fd00::1]:14000`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// A name, or an address without brackets.
    pub host: String,
    pub port: Option<u16>,
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("{} is not a host name or an address", Quoted(text));
        let (host, port) = if is_ipv6(text) {
            (text, None)
        } else if let Some(rest) = text.strip_prefix('[') {
            match rest.split_once(']').filter(|(address, _)| is_ipv6(address)) {
                Some((address, "")) => (address, None),
                Some((address, rest)) if rest.starts_with(':') => (address, Some(&rest[1..])),
                _ => return Err(malformed()),
            }
        } else {
            let (host, port) = split_port(text);
            let is_host = is_host_name(host) || host.parse::<Ipv4Addr>().is_ok();
            if !is_host || port.is_some_and(|port| port.contains(':')) {
                return Err(malformed());
            }
            (host, port)
        };
        let port = port.map(|port| parse_port(port).ok_or_else(|| not_a_port(port))).transpose()?;
        Ok(Self { host: host.into(), port })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
            None => f.write_str(&self.host),
        }
    }
}

/// Reads a decimal port from 1 to 65535. Unlike `str::parse` it refuses a sign.
pub(super) fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0 && !text.starts_with('+'))
}

pub(super) fn not_a_port(text: &str) -> String {
    match text {
        "" => "a port is missing".into(),
        _ => format!("{} is not a port: ports are decimal, 1 to 65535", Quoted(text)),
    }
}

pub(super) fn split_port(text: &str) -> (&str, Option<&str>) {
    text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)))
}

/// An IPv6 address, perhaps with the interface that a link-local one needs: `fe80::1%eth0`.
fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, "0"));
    address.parse::<Ipv6Addr>().is_ok() && zone.split('.').all(is_label)
}

/// A name that a resolver would not take for a mistyped IPv4 address.
pub(super) fn is_host_name(text: &str) -> bool {
    text.len() <= 254
        && text.strip_suffix('.').unwrap_or(text).split('.').all(is_label)
        && !text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}

fn is_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    !text.is_empty() && !text.starts_with('-') && text.bytes().all(is_allowed)
}
