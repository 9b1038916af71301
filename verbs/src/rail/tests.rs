mod machines;

use super::*;

fn roce(device: &str, addresses: &[&str]) -> Port {
    let gids = addresses.iter().zip(0..).map(|(address, index)| {
        let value = match address.parse().unwrap() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Gid { index, value, protocol: Protocol::RoceV2, interface: None }
    });
    let device = device.to_owned();
    let pkeys = vec![Pkey::DEFAULT];
    Port { device, number: 1, gids: gids.collect(), pkeys, is_near: true, ..Port::default() }
}

fn infiniband(lid: u16) -> Port {
    let mut port = Port { lid, ..roce("ib0", &[&format!("fe80::{lid}")]) };
    port.gids[0].protocol = Protocol::InfiniBand;
    port
}

/// A host with two devices on different networks.
fn host(n: u8) -> [Port; 2] {
    [
        roce("nic0", &["fe80::1", &format!("10.0.0.{n}"), &format!("fd00::{n}")]),
        roce("nic1", &["fe80::2", &format!("10.1.0.{n}")]),
    ]
}

fn candidates(
    ports: &[Port],
    devices: &[&str],
    index: Option<u8>,
    from: &str,
) -> Result<Candidates> {
    let devices: Vec<_> = devices.iter().map(|&device| (device.to_owned(), 1)).collect();
    Candidates::new(ports, Requirements { devices: &devices, gid_index: index, ..any_rail(from) })
}

fn any_rail(from: &str) -> Requirements<'static> {
    let control_ip = from.parse().unwrap();
    Requirements { devices: &[], gid_index: None, pkey: None, control_ip, local_rank: None }
}

fn down(port: Port) -> Port {
    Port { fault: Some(DOWN.into()), ..port }
}

/// The rails as text, once both ends are seen to agree.
fn joined(a: Result<Candidates>, b: Result<Candidates>) -> Vec<String> {
    let (a, b) = (a.unwrap(), b.unwrap());
    let (there, back) = (a.rails(&b, true).unwrap(), b.rails(&a, false).unwrap());
    assert!(
        there.iter().map(|r| (&r.local, &r.remote)).eq(back.iter().map(|r| (&r.remote, &r.local)))
    );
    let name = |end: &NicAddress| end.address().map_or(end.lid.to_string(), |ip| ip.to_string());
    there.iter().map(|rail| format!("{} {}", name(&rail.local), name(&rail.remote))).collect()
}

#[test]
fn the_address_in_use_picks_the_device_and_the_gid() {
    for (a, b) in [("10.0.0.1", "10.0.0.2"), ("10.1.0.1", "10.1.0.2"), ("fd00::1", "fd00::2")] {
        let rails = joined(candidates(&host(1), &[], None, a), candidates(&host(2), &[], None, b));
        assert_eq!(rails, [format!("{a} {b}")]);
    }
}

#[test]
fn a_management_network_falls_back_to_a_shared_subnet() {
    let far = [roce("nic0", &["172.16.0.2"]), roce("nic1", &["10.1.0.2"])];
    let rails = joined(
        candidates(&host(1), &[], None, "192.0.2.1"),
        candidates(&far, &[], None, "192.0.2.2"),
    );
    assert_eq!(rails, ["10.1.0.1 10.1.0.2"]);
    let local = |from| candidates(&host(1), &[], None, from);
    assert_eq!(joined(local("127.0.0.1"), local("127.0.0.1")), ["10.0.0.1 10.0.0.1"]);
    assert_eq!(joined(local("::1"), local("::1")), ["fd00::1 fd00::1"]);
}

#[test]
fn listed_devices_each_get_a_rail() {
    let both = || candidates(&host(1), &["nic0", "nic1"], None, "10.0.0.1");
    let rails = joined(both(), candidates(&host(2), &["nic0", "nic1"], None, "10.0.0.2"));
    assert_eq!(rails, ["10.0.0.1 10.0.0.2", "10.1.0.1 10.1.0.2"]);
    let rails = joined(both(), candidates(&host(2), &["nic1"], None, "10.0.0.2"));
    assert_eq!(rails, ["10.0.0.1 10.1.0.2", "10.1.0.1 10.1.0.2"]);
}

#[test]
fn a_listed_port_that_is_down_leaves_the_others_paired() {
    let listing = |ports: &[Port]| candidates(ports, &["nic0", "nic1"], None, "192.0.2.1");
    let ([a0, a1], [b0, b1]) = (host(1), host(2));
    let first_down = || listing(&[down(a0.clone()), a1.clone()]);
    assert_eq!(joined(first_down(), listing(&host(2))), ["10.1.0.1 10.1.0.2"]);
    let error = first_down().unwrap().rails(&listing(&[b0, down(b1)]).unwrap(), true).unwrap_err();
    assert!(error.to_string().contains("every rail is down"), "{error}");
    assert!(listing(&[down(a0), down(a1)]).unwrap_err().to_string().contains("nic0:1 is down"));
}

#[test]
fn an_index_overrides_the_address() {
    let at = |n, index| candidates(&host(n), &["nic0"], Some(index), "10.0.0.1");
    assert_eq!(joined(at(1, 2), at(2, 2)), ["fd00::1 fd00::2"]);
    assert_eq!(joined(at(1, 0), at(2, 0)), ["fe80::1 fe80::1"]);
}

#[test]
fn infiniband_is_addressed_by_lid() {
    let at = |lid| candidates(&[infiniband(lid)], &[], None, "192.0.2.1");
    assert_eq!(joined(at(7), at(9)), ["7 9"]);
}

#[test]
fn each_fault_is_named() {
    let down = [down(roce("nic0", &["10.0.0.1"])), roce("nic1", &["fe80::1"])];
    for (candidates, expected) in [
        (candidates(&[], &[], None, "::1"), "this host has no RDMA device"),
        (
            candidates(&host(1), &["x"], None, "::1"),
            "no RDMA device x:1; this host has nic0:1, nic1:1",
        ),
        (candidates(&host(1), &["nic1"], Some(2), "::1"), "nic1:1 has no GID at index 2"),
        (candidates(&down, &[], None, "::1"), "nic0:1 is down, nic1:1 has no RoCEv2 GID"),
    ] {
        let message = candidates.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let ours = candidates(&host(1), &[], None, "::1").unwrap();
    let theirs = candidates(&[infiniband(9)], &[], None, "::1").unwrap();
    assert!(ours.rails(&theirs, true).unwrap_err().to_string().contains("[LID 9 (ib0:1"));
    for rails in [Vec::new(), vec![Vec::new()]] {
        assert!(ours.rails(&Candidates { rails, local_rank: None }, false).is_err());
    }
}

#[test]
fn a_port_with_no_address_chooses_one_when_it_has_some() {
    let late = [roce("nic1", &["fe80::2", "fd01::1", "10.9.0.1", "10.1.0.1"])];
    for (index, theirs, chosen) in [
        (None, "10.1.0.2", "10.1.0.1"),
        (None, "fd01::2", "fd01::1"),
        (Some(0), "fe80::9", "fe80::2"),
    ] {
        let mut port = roce("nic1", &[]);
        port.expect_gid(index);
        let ours = candidates(&[port], &["nic1"], index, "10.0.0.1").unwrap();
        let theirs = candidates(&[roce("nic1", &[theirs])], &["nic1"], index, "10.0.0.2").unwrap();
        let mut rail = ours.rails(&theirs, true).unwrap().remove(0);
        rail.choose_late_gid(|| vec![roce("nic1", &[])]);
        assert!(!rail.local.has_gid() && rail.pinnable_addresses().is_none());
        rail.choose_late_gid(|| late.to_vec());
        assert_eq!(rail.local.address(), chosen.parse().ok());
        assert_eq!(late[0].gids[usize::from(rail.local.gid_index)].value, rail.local.gid);
    }
}
