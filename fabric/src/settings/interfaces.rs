//! The addresses of this machine's network interfaces.

use std::net::IpAddr;

use if_addrs::IfAddr;

use crate::{Context, ErrorKind, Result};

/// One address of one interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InterfaceAddress {
    /// The interface's name.
    pub interface: String,
    /// The address.
    pub address: IpAddr,
    /// How many leading bits its subnet shares.
    pub prefix_len: u8,
}

/// Every address in this network namespace, loopback included and IPv6 link-local left out.
pub fn interface_addresses() -> Result<Vec<InterfaceAddress>> {
    let found = if_addrs::get_if_addrs().context(ErrorKind::System, "listing interfaces")?;
    let addresses = found.into_iter().filter_map(|entry| {
        let (address, prefix_len) = match entry.addr {
            IfAddr::V4(v4) => (v4.ip.into(), v4.prefixlen),
            IfAddr::V6(v6) if v6.ip.is_unicast_link_local() => return None,
            IfAddr::V6(v6) => (v6.ip.into(), v6.prefixlen),
        };
        Some(InterfaceAddress { interface: entry.name, address, prefix_len })
    });
    Ok(addresses.collect())
}
