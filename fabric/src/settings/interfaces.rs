//! The addresses of this machine's network interfaces.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use if_addrs::{IfAddr, Interface};
use itertools::Itertools;
use outrigger_core::config::Quoted;

use super::variables::items;
use crate::{Context, ErrorKind, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InterfaceAddress {
    pub interface: String,
    pub address: IpAddr,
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

/// The interface that has `address`, if it is one of a BlueField's slow management interfaces and
/// one of `all` is faster.
pub fn slow_management_interface(all: &[InterfaceAddress], address: IpAddr) -> Option<&str> {
    let position = |prefixes: [&str; 2], entry: &InterfaceAddress| {
        prefixes.iter().position(|prefix| entry.interface.starts_with(prefix))
    };
    let slowness = |entry| position(["oob_net", "tmfifo_net"], entry);
    let leaves_machine = |entry: &&InterfaceAddress| {
        !entry.address.is_loopback() && position(["docker", "virbr"], entry).is_none()
    };
    let own = all.iter().find(|entry| entry.address == address)?;
    let is_outdone = all.iter().filter(leaves_machine).any(|it| slowness(it) < slowness(own));
    is_outdone.then_some(&own.interface)
}

/// The ways to `target`. A peer's link-local address does not say which of this machine's interfaces
/// leads to it. That is one which has an address in `offered`, or else any.
pub(crate) fn with_scopes(target: SocketAddr, offered: &[IpAddr]) -> Vec<SocketAddr> {
    let SocketAddr::V6(v6) = target else { return vec![target] };
    if !v6.ip().is_unicast_link_local() {
        return vec![target];
    }
    let mut interfaces = link_local_interfaces();
    if interfaces.iter().any(|it| offered.contains(&it.ip())) {
        interfaces.retain(|it| offered.contains(&it.ip()) || it.ip() == target.ip());
    }
    let scopes = interfaces.iter().filter_map(|it| it.index).unique();
    scopes.map(|scope| SocketAddrV6::new(*v6.ip(), v6.port(), 0, scope).into()).collect()
}

fn link_local_interfaces() -> Vec<Interface> {
    let mut all = if_addrs::get_if_addrs().unwrap_or_default();
    all.retain(|it| matches!(it.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    all
}

/// Reads a list of addresses and interface names, each of which stands for its addresses.
pub(super) fn parse_addresses(list: &str) -> Result<Vec<IpAddr>, String> {
    let mut addresses = Vec::new();
    for item in items(list) {
        let bare = item.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(item);
        // A scope means nothing to a peer.
        let bare = bare.split_once('%').map_or(bare, |(address, _)| address);
        match bare.parse().map(|address: IpAddr| address.to_canonical()) {
            Ok(address) if address.is_unspecified() || address.is_multicast() => {
                return Err(format!("no peer could connect to {address}"));
            }
            Ok(address) => addresses.push(address),
            Err(_) => addresses.extend(addresses_of(item)?),
        }
    }
    Ok(addresses)
}

fn addresses_of(name: &str) -> Result<Vec<IpAddr>, String> {
    let all = interface_addresses().map_err(|error| error.to_string())?;
    let named = all.iter().filter(|entry| entry.interface == name);
    let mut addresses: Vec<_> = named.map(|entry| entry.address).collect();
    if addresses.is_empty() {
        let named = link_local_interfaces().into_iter().filter(|it| it.name == name);
        addresses.extend(named.map(|it| it.ip()));
    }
    if addresses.is_empty() {
        let known = all.iter().map(|entry| &entry.interface).sorted().dedup().join(", ");
        let name = Quoted(name);
        return Err(format!(
            "{name} is neither an address nor an interface that has one ({known})"
        ));
    }
    Ok(addresses)
}
