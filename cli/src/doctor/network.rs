//! Checks of addresses, io_uring and RDMA devices.

use outrigger_fabric::link::Transport;
use outrigger_fabric::link::tcp::probe_io_uring;
use outrigger_fabric::link::verbs::inventory::{DOWN, Gid, Port};
use outrigger_fabric::link::verbs::{Availability, availability, flow, ports};
use outrigger_fabric::settings::{InterfaceAddress, Settings, interface_addresses};

use super::Check;

pub fn io_uring(settings: &Settings) -> Check {
    if !settings.io_uring {
        return Check::new("io_uring", "turned off by OUTRIGGER_IO_URING, so TCP uses epoll");
    }
    match probe_io_uring() {
        Ok(()) => Check::new("io_uring", "available"),
        Err(error) => Check::new("io_uring", format_args!("{error}, so TCP uses epoll")).warns(
            "run `sysctl kernel.io_uring_disabled=0`, and allow io_uring in the container's \
             seccomp profile",
        ),
    }
}

pub fn addresses(settings: &Settings) -> Check {
    let all = match interface_addresses() {
        Ok(all) => all,
        Err(error) => return Check::new("addresses", error).warns("set OUTRIGGER_ADDR"),
    };
    let describe = |entry: &InterfaceAddress| {
        format!("{} {}/{}", entry.interface, entry.address, entry.prefix_len)
    };
    let is_ours = |address| all.iter().any(|entry| entry.address == address);
    let foreign = settings.addresses.iter().find(|ip| !ip.is_loopback() && !is_ours(**ip));
    let check = match foreign {
        Some(address) => Check::new("addresses", format_args!("no interface has {address}"))
            .warns("unless it is translated on the way here, set OUTRIGGER_ADDR to one of these"),
        None if all.iter().all(|entry| entry.address.is_loopback()) => {
            Check::new("addresses", "loopback only, so a job cannot leave this machine")
        }
        None => Check::new("addresses", format_args!("{} found", all.len())),
    };
    check.details(all.iter().map(describe))
}

/// What the variable of Gloo, NCCL or HCCL selects, if one is in force.
pub fn interfaces(settings: &Settings) -> Option<Check> {
    let filter = settings.interfaces.as_ref()?;
    Some(match filter.addresses(&[]) {
        Ok(addresses) => Check::new("interfaces", format_args!("{filter}, so ranks offer"))
            .details(addresses.iter().map(ToString::to_string)),
        Err(error) => {
            Check::new("interfaces", error).fails("name an interface of this machine in either")
        }
    })
}

/// Whether verbs can be used, and then each port.
pub fn rdma(settings: &Settings) -> Vec<Check> {
    let is_forced = settings.transport == Some(Transport::Verbs);
    let overall = match availability(settings) {
        Availability::Usable => Check::new("RDMA", "usable"),
        Availability::NoDevice if is_forced => Check::new("RDMA", "no device")
            .fails("load the NIC's RDMA driver, or unset OUTRIGGER_TRANSPORT"),
        Availability::NoDevice => {
            Check::new("RDMA", "no device, so other hosts are reached by TCP")
        }
        Availability::Unusable(why) if is_forced => {
            Check::new("RDMA", why).fails("remove that cause, or unset OUTRIGGER_TRANSPORT")
        }
        Availability::Unusable(why) => {
            Check::new("RDMA", why).warns("remove that cause, or set OUTRIGGER_TRANSPORT=tcp")
        }
    };
    [overall].into_iter().chain(ports(&settings.rdma).iter().map(port)).collect()
}

fn port(port: &Port) -> Check {
    let state = port.fault.as_deref().unwrap_or("is active");
    let rate = f64::from(port.rate_mbit_s) / 1e3;
    let node = port.numa_node.map(|node| format!(", NUMA node {node}")).unwrap_or_default();
    let driver = port.driver.as_deref().unwrap_or("software");
    let lid = if port.lid == 0 { String::new() } else { format!(", LID {}", port.lid) };
    let check = Check::new(
        "RDMA device",
        format_args!("{port} ({driver}, {rate} Gbit/s{node}{lid}) {state}"),
    )
    .details(port.firmware.iter().map(|version| format!("firmware {version}")))
    .details((!port.bridges.is_empty()).then(|| format!("behind {}", port.bridges.join(", "))))
    .details(port.gids.iter().map(describe_gid));
    match port.gids.iter().find(|gid| gid.is_usable()) {
        _ if state == DOWN => check.warns("check its cable, and bring its interface up"),
        _ if port.fault.is_some() => check,
        None => check.warns("give its interface an address that is not link-local"),
        Some(gid) => {
            let doubt = flow::doubt(gid.protocol, port.driver.as_deref());
            check.details(doubt.map(|why| format!("pinning source ports may do nothing: {why}")))
        }
    }
}

fn describe_gid(gid: &Gid) -> String {
    let interface = gid.interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    let skipped = if gid.is_usable() { "" } else { " (skipped)" };
    format!("GID {}: {} {}{interface}{skipped}", gid.index, gid.protocol, gid.address())
}
