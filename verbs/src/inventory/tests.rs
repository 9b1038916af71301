use super::*;

/// The ports that a process on core 5 finds, given these files under `/sys/class/infiniband`. A
/// `driver` or a `device` is a link.
fn ports_of(files: &[(&str, &str)]) -> Vec<Port> {
    let (sys, mut cores) = (tempfile::tempdir().unwrap(), CpuSet::new());
    for (name, text) in files {
        let file = sys.path().join("class/infiniband").join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        match name.ends_with("/driver") || name.ends_with("/device") {
            true => std::os::unix::fs::symlink(format!("../../../devices/{text}"), file).unwrap(),
            false => fs::write(file, format!("{text}\n")).unwrap(),
        }
    }
    cores.set(5);
    ports_under(sys.path(), &cores)
}

#[test]
fn empty_and_unreadable_entries_are_left_out() {
    let ports = ports_of(&[
        ("roce/ports/1/link_layer", "Ethernet"),
        ("roce/ports/1/state", "4: ACTIVE"),
        ("roce/ports/1/gids/0", "fe80:0000:0000:0000:5054:00ff:fe77:0001"),
        ("roce/ports/1/gid_attrs/types/0", "RoCE v2"),
        ("roce/ports/1/gids/1", "0000:0000:0000:0000:0000:0000:0000:0000"),
        ("roce/ports/1/gid_attrs/types/1", "RoCE v2"),
        ("roce/ports/1/gids/2", "0000:0000:0000:0000:0000:ffff:0a00:0001"),
        ("roce/ports/1/gid_attrs/types/2", "IB/RoCE v1"),
        ("roce/ports/1/gids/3", "0000:0000:0000:0000:0000:ffff:0a00:0009"),
        ("roce/ports/1/gids/10", "0000:0000:0000:0000:0000:ffff:0a00:0001"),
        ("roce/ports/1/gid_attrs/types/10", "RoCE v2"),
        ("ib/ports/2/link_layer", "InfiniBand"),
        ("ib/ports/2/state", "1: DOWN"),
        ("ib/ports/2/lid", "0x1f"),
        ("ib/ports/2/gids/0", "fe80:0000:0000:0000:0002:c903:0001:0002"),
        ("ib/ports/2/gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000"),
        ("broken/ports/1/state", "4: ACTIVE"),
        ("ib/ports/2/pkeys/0", "0x7fff"),
        ("ib/ports/2/pkeys/1", "0x8000"),
        ("ib/ports/2/pkeys/2", "0x8012"),
    ]);
    let [ib, roce] = &ports[..] else { panic!("expected two ports") };
    let usable = |port: &Port| -> Vec<_> {
        port.gids.iter().map(|gid| (gid.index, gid.is_usable())).collect()
    };
    assert_eq!((ib.to_string().as_str(), ib.fault.as_deref(), ib.lid), ("ib:2", Some(DOWN), 31));
    assert_eq!(usable(ib), [(0, true)]);
    assert_eq!(ib.pkeys, [Pkey { index: 0, value: 0x7fff }, Pkey { index: 2, value: 0x8012 }]);
    assert_eq!((&roce.fault, &roce.pkeys[..]), (&None, &[Pkey::DEFAULT][..]));
    assert_eq!(usable(roce), [(0, false), (2, false), (10, true)]);
    assert_eq!(roce.gids[2].address(), IpAddr::from([10, 0, 0, 1]));
}

#[test]
fn a_bond_has_its_members_rate_and_a_port_its_node() {
    let ports = ports_of(&[
        ("bond/ports/1/link_layer", "Ethernet"),
        ("bond/ports/1/state", "4: ACTIVE"),
        ("bond/ports/1/rate", "100 Gb/sec (4X EDR)"),
        ("bond/ports/1/gids/3", "0000:0000:0000:0000:0000:ffff:0a00:0001"),
        ("bond/ports/1/gid_attrs/types/3", "RoCE v2"),
        ("bond/ports/1/gid_attrs/ndevs/3", "bond0"),
        ("../net/bond0/speed", "200000"),
        ("bond/device/numa_node", "0"),
        ("ib/ports/1/link_layer", "InfiniBand"),
        ("ib/ports/1/state", "4: ACTIVE"),
        ("ib/ports/1/rate", "2.5 Gb/sec (1X SDR)"),
        ("ib/device/numa_node", "1"),
        ("virtual/ports/1/link_layer", "Ethernet"),
        ("virtual/ports/1/state", "4: ACTIVE"),
        ("virtual/device/numa_node", "-1"),
        ("../../devices/system/node/node0/cpu4/online", "1"),
        ("../../devices/system/node/node1/cpu5/online", "1"),
    ]);
    let found = Vec::from_iter(ports.iter().map(|it| (it.rate_mbit_s, it.numa_node, it.is_near)));
    assert_eq!(found, [(200_000, Some(0), false), (2500, Some(1), true), (0, None, true)]);
}

#[test]
fn efa_and_iwarp_are_called_that() {
    let ports = ports_of(&[
        ("efa_0/ports/1/link_layer", "Unknown"),
        ("efa_0/ports/1/state", "4: ACTIVE"),
        ("efa_0/device/driver", "efa"),
        ("irdma0/ports/1/link_layer", "Ethernet"),
        ("irdma0/ports/1/state", "4: ACTIVE"),
        ("irdma0/node_type", "4: RNIC"),
    ]);
    assert!(ports[0].fault.as_ref().unwrap().contains("EFA"));
    assert!(ports[1].fault.as_ref().unwrap().contains("iWARP"));
}

#[test]
fn a_sub_function_has_the_bridges_and_the_node_of_its_card() {
    let card = "pci0000:00/0000:00:01.1/0000:01:00.0/0000:02:08.0/0000:03:00.0";
    let ports = ports_of(&[
        (&format!("../../devices/{card}/numa_node"), "1"),
        (&format!("../../devices/{card}/mlx5_core.sf.2/sfnum"), "0"),
        ("mlx5_0/device", card),
        ("mlx5_0/ports/1/link_layer", "Ethernet"),
        ("mlx5_0/ports/1/state", "4: ACTIVE"),
        ("mlx5_2/device", &format!("{card}/mlx5_core.sf.2")),
        ("mlx5_2/ports/1/link_layer", "Ethernet"),
        ("mlx5_2/ports/1/state", "4: ACTIVE"),
    ]);
    assert_eq!(ports.len(), 2);
    for port in ports {
        assert_eq!(port.bridges, ["0000:00:01.1", "0000:01:00.0", "0000:02:08.0"], "{port}");
        assert_eq!(port.numa_node, Some(1), "{port}");
    }
}
