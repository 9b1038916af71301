//! The choices that ranks make on machines as clusters have them.

use super::*;
use crate::inventory::{EFA, common_numa_node};

fn at_rate(gbit_s: u32, port: Port) -> Port {
    Port { rate_mbit_s: gbit_s * 1000, ..port }
}

fn rank(ports: &[Port], from: &str, local_rank: u32) -> Result<Candidates> {
    Candidates::new(ports, Requirements { local_rank: Some(local_rank), ..any_rail(from) })
}

/// Eight InfiniBand NICs on two sockets and a RoCE port for management, as a rank sees them that is
/// bound to `socket`. Each two share a PCIe switch. NIC 3 of host 1 has LID 13.
fn training_host(host: u16, socket: Option<u32>) -> Vec<Port> {
    let nic = |index: u16| {
        let (device, node) = (format!("mlx5_{}", index + 1), u32::from(index / 4));
        let is_near = socket.is_none_or(|socket| socket == node);
        let port = Port { device, numa_node: Some(node), is_near, ..infiniband(10 * host + index) };
        behind(&[index / 2, index / 2, index], at_rate(400, port))
    };
    let management = at_rate(25, roce("mlx5_0", &[&format!("10.0.0.{host}")]));
    [Port { numa_node: Some(0), ..management }].into_iter().chain((0..8).map(nic)).collect()
}

fn training_rank(host: u16, local_rank: u32, socket: Option<u32>) -> Result<Candidates> {
    rank(&training_host(host, socket), &format!("10.0.0.{host}"), local_rank)
}

fn behind(bridges: &[u16], port: Port) -> Port {
    Port { bridges: bridges.iter().map(u16::to_string).collect(), ..port }
}

/// The rails of the first `ranks` ranks of two hosts.
fn rails_of_ranks(ranks: u32, [ours, theirs]: [&[Port]; 2]) -> Vec<String> {
    let rail = |it| joined(rank(ours, "192.0.2.1", it), rank(theirs, "192.0.2.2", it));
    (0..ranks).flat_map(rail).collect()
}

#[test]
fn ranks_share_a_pcie_link_only_when_they_must() {
    let rails = rails_of_ranks(4, [&training_host(1, None), &training_host(2, None)]);
    assert_eq!(rails, ["10 20", "12 22", "14 24", "16 26"]);

    // A card with two ports and another behind one switch, and a third in a slot of the CPU's.
    let host = |host: u16| {
        let slots = [&[0, 1, 2][..], &[0, 1, 2], &[0, 1, 3], &[4]].into_iter().zip(0..);
        Vec::from_iter(slots.map(|(bridges, index)| {
            behind(
                bridges,
                Port { device: format!("mlx5_{index}"), ..infiniband(10 * host + index) },
            )
        }))
    };
    assert_eq!(rails_of_ranks(4, [&host(1), &host(2)]), ["13 23", "10 20", "12 22", "11 21"]);
}

#[test]
fn rails_stay_aligned_when_a_nic_is_down_or_hosts_number_them_differently() {
    let aligned =
        |lids: &[u16]| Vec::from_iter(lids.iter().map(|lid| format!("{lid} {}", lid + 10)));
    let (ours, mut theirs) = (training_host(1, None), training_host(2, None));
    theirs[2] = down(at_rate(10, theirs[2].clone()));
    let mut rails = rails_of_ranks(7, [&ours, &theirs]);
    rails.sort();
    assert_eq!(rails, aligned(&[10, 12, 13, 14, 15, 16, 17]));

    let rename = |(port, index)| Port { device: format!("mlx5_{index}"), ..port };
    let theirs = Vec::from_iter(training_host(2, None).into_iter().skip(1).zip(0..).map(rename));
    assert_eq!(rails_of_ranks(4, [&ours, &theirs]), aligned(&[10, 12, 14, 16]));
}

#[test]
fn shared_memory_goes_on_the_node_of_the_fast_nics() {
    let mut host = training_host(1, None);
    assert_eq!(common_numa_node(&host), None);
    assert_eq!(common_numa_node(&training_host(1, Some(1))), Some(1));
    host.drain(1..5);
    assert_eq!(common_numa_node(&host), Some(1));
    host[0].fault = Some("cannot be opened".into());
    assert_eq!(common_numa_node(&host[..1]), None);
    host[1] = down(host[1].clone());
    assert_eq!(common_numa_node(&host[..2]), Some(1));
}

#[test]
fn an_efa_host_is_told_why_it_has_no_rail() {
    let efa = |device| Port { fault: Some(EFA.into()), ..at_rate(100, roce(device, &[])) };
    let mut ports = vec![efa("rdmap16s27"), efa("rdmap32s27")];
    let error = rank(&ports, "10.0.0.1", 0).unwrap_err().to_string();
    assert!(error.contains("rdmap32s27:1 is an EFA device, which has no reliable"), "{error}");
    ports.push(at_rate(25, roce("mlx5_0", &["10.0.0.1"])));
    assert_eq!(rails_of_ranks(1, [&ports, &host(2)]), ["10.0.0.1 10.0.0.2"]);
}

#[test]
fn eight_ranks_get_a_fast_nic_each_on_their_own_socket() {
    let bindings: [fn(u32) -> Option<u32>; 3] = [|_| None, |r| Some(r / 4), |r| Some(r % 2)];
    for socket_of in bindings {
        let mut taken = Vec::new();
        for local_rank in 0..8 {
            let socket = socket_of(local_rank);
            let [ours, theirs] =
                [1, 2].map(|host| training_rank(host, local_rank, socket).unwrap());
            let Rail { local, remote } = ours.rails(&theirs, true).unwrap().remove(0);
            assert_eq!(local.lid + 10, remote.lid, "the rail is not aligned");
            assert!(local.is_near && remote.is_near);
            taken.push(local.lid);
        }
        taken.sort_unstable();
        assert_eq!(taken, Vec::from_iter(10..18), "rank 1 is on socket {:?}", socket_of(1));
    }
}

#[test]
fn ranks_with_different_nics_meet_on_the_leaders_rail() {
    assert_eq!(joined(training_rank(1, 2, Some(0)), training_rank(2, 7, Some(1))), ["11 21"]);
}

#[test]
fn a_dual_port_host_uses_both_however_they_are_addressed() {
    let plans: [fn(u32, u32) -> String; 3] = [
        |host, port| format!("10.{port}.0.{host}"),
        |host, port| format!("10.0.0.{}", 2 * host + port),
        |host, port| format!("10.{host}.{port}.1"),
    ];
    for (address, local_rank) in plans.into_iter().flat_map(|plan| [(plan, 0), (plan, 1)]) {
        let end = |host| {
            let port = |port| at_rate(100, roce(&format!("mlx5_{port}"), &[&address(host, port)]));
            rank(&[port(0), port(1)], &address(host, 0), local_rank)
        };
        let expected = format!("{} {}", address(1, local_rank), address(2, local_rank));
        assert_eq!(joined(end(1), end(2)), [expected]);
    }
}

#[test]
fn a_bond_beats_a_single_port() {
    let end = |host| {
        let (single, bond) = (format!("10.0.0.{host}"), format!("10.1.0.{host}"));
        let ports =
            [at_rate(100, roce("mlx5_2", &[&single])), at_rate(200, roce("bond", &[&bond]))];
        rank(&ports, &single, 0)
    };
    assert_eq!(joined(end(1), end(2)), ["10.1.0.1 10.1.0.2"]);
}

#[test]
fn a_container_uses_the_one_function_that_it_can_open() {
    let end = |host: u16, own: u16| {
        let function = |index| {
            let fault = (index != own).then(|| "cannot be opened".into());
            Port { device: format!("mlx5_{index}"), fault, ..infiniband(10 * host + index) }
        };
        rank(&Vec::from_iter((0..8).map(function)), "192.0.2.1", 5)
    };
    assert_eq!(joined(end(1, 3), end(2, 6)), ["13 26"]);
}

#[test]
fn a_host_reaches_its_bluefield_by_the_port_that_they_share() {
    let host =
        [at_rate(400, roce("mlx5_0", &["10.9.0.1"])), at_rate(200, roce("mlx5_1", &["10.1.0.1"]))];
    // The Arm side's physical functions have no routable address. Its sub-functions have.
    let arm = [("mlx5_0", "fe80::1"), ("mlx5_2", "10.0.0.2"), ("mlx5_3", "10.1.0.2")];
    let arm = arm.map(|(device, address)| at_rate(200, roce(device, &[address])));
    for (from_host, from_arm) in [("10.1.0.1", "10.1.0.2"), ("192.168.100.1", "192.168.100.2")] {
        let rails =
            joined(candidates(&host, &[], None, from_host), candidates(&arm, &[], None, from_arm));
        assert_eq!(rails, ["10.1.0.1 10.1.0.2"]);
    }
}

#[test]
fn both_ends_take_one_partition_and_prefer_full_membership() {
    let end = |values: &[u16], pkey| {
        let pkeys = values.iter().zip(0..).map(|(&value, index)| Pkey { index, value }).collect();
        Candidates::new(
            &[Port { pkeys, ..infiniband(7) }],
            Requirements { pkey, ..any_rail("::1") },
        )
    };
    let indices = |ours: &[u16], theirs: &[u16], pkey| {
        let rail = end(ours, pkey)?.rails(&end(theirs, pkey)?, true)?.remove(0);
        Ok::<_, Error>((rail.local.pkey.index, rail.remote.pkey.index))
    };
    assert_eq!(indices(&[0x7fff, 0x8012], &[0xffff, 0x8005, 0x8012], None), Ok((1, 2)));
    assert_eq!(indices(&[0x7fff], &[0xffff], None), Ok((0, 0)));
    assert_eq!(indices(&[0xffff, 0x8012], &[0xffff, 0x8012], Some(0x12)), Ok((1, 1)));
    assert!(indices(&[0x7fff], &[0x7fff], None).is_err());
    let error = indices(&[0xffff], &[0xffff], Some(0x8012)).unwrap_err().to_string();
    assert!(error.contains("ib0:1 is not in partition 0x8012"), "{error}");
}
