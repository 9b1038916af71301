use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStringExt;

use tempfile::TempDir;

use super::*;
use crate::ErrorKind;

/// Settings from `variables` alone: this machine's stored policies are not read.
fn read(variables: &[(&str, &str)]) -> Result<Settings> {
    let defaults = [("OUTRIGGER_ETC", "/nonexistent")];
    let all = || variables.iter().chain(&defaults);
    Settings::from_lookup(|name| all().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
}

fn file_with(directory: &TempDir, content: &str) -> String {
    let path = directory.path().join("a file");
    fs::write(&path, content).unwrap();
    path.into_os_string().into_string().unwrap()
}

#[test]
fn the_listed_names_are_those_that_are_read() {
    let asked = RefCell::new(BTreeSet::new());
    let lookup = |name: &str| {
        asked.borrow_mut().insert(name.to_owned());
        (name == "OUTRIGGER_ETC").then(|| "/nonexistent".into())
    };
    Settings::from_lookup(lookup).unwrap();
    assert_eq!(Vec::from_iter(asked.into_inner()), names::NAMES);
}

#[test]
fn each_variable_takes_effect_and_reads_back() {
    let defaults = Settings::default().in_force();
    assert_eq!(read(&[]).unwrap().in_force(), defaults);
    assert_eq!(read(&[("OUTRIGGER_TIMEOUT", " ")]).unwrap().in_force(), defaults);
    let spelt_out: Vec<_> = defaults.iter().map(|(name, value)| (*name, value.as_str())).collect();
    assert_eq!(read(&spelt_out).unwrap().in_force(), defaults);

    let table = [
        ("OUTRIGGER_TRANSPORT", "TCP", "tcp"),
        ("OUTRIGGER_TIMEOUT", "2.5\r", "2.5"),
        ("OUTRIGGER_CONNECT_TIMEOUT", "7", "7"),
        ("OUTRIGGER_HOST_TIMEOUT", "90", "90"),
        ("OUTRIGGER_PORT_RANGE", "7010-7019, 7000", "7000,7010-7019"),
        ("OUTRIGGER_ADDR", "::ffff:192.0.2.1, [fd00::1]", "192.0.2.1,fd00::1"),
        ("OUTRIGGER_IO_URING", "off", "0"),
        ("OUTRIGGER_DEVICES", "mlx5_0:2,rxe0", "mlx5_0:2,rxe0:1"),
        ("OUTRIGGER_GID_INDEX", "3", "3"),
        ("OUTRIGGER_PKEY", "0x8003", "0x8003"),
        ("HCCL_MULTI_QP_THRESHOLD", "8192", "8192"),
        ("HCCL_RDMA_TC", "252", "252"),
        ("HCCL_RDMA_SL", "0", "0"),
        ("HCCL_RDMA_TIMEOUT", "24", "24"),
        ("HCCL_RDMA_RETRY_CNT", "1", "1"),
        ("OUTRIGGER_REPRODUCIBLE", "Yes", "1"),
        ("OUTRIGGER_ALGO", "Recursive-Doubling", "recursive_doubling"),
        ("OUTRIGGER_SEGMENT_SIZE", "64K", "65536"),
        ("XCCL_TEAM_DPU_ENABLE", "1", "1"),
        ("OUTRIGGER_OFFLOAD_THRESHOLD", "0", "0"),
        ("OUTRIGGER_OFFLOAD_FALLBACK", "true", "1"),
    ];
    let settings = read(&table.map(|(name, written, _)| (name, written))).unwrap();
    assert_eq!(settings.in_force(), table.map(|(name, _, shown)| (name, shown.to_owned())));
    assert_eq!(settings.split_threshold_bytes, 8 << 20);
}

#[test]
fn a_bad_value_names_its_variable() {
    let long_path = "a/".repeat(2049);
    for (name, values) in [
        ("OUTRIGGER_TRANSPORT", &["udp"][..]),
        ("OUTRIGGER_TIMEOUT", &["0", "-1", "NaN", "inf", "1e30", "10s", "1,5"]),
        ("OUTRIGGER_CONNECT_TIMEOUT", &["soon"]),
        ("OUTRIGGER_ADDR", &["0.0.0.0", "ff02::1", "10.0.0.256", "no-such-nic"]),
        ("OUTRIGGER_IO_URING", &["2"]),
        ("OUTRIGGER_DEVICES", &["mlx5_0:0", "mlx5_0:256", "../x", ":1"]),
        ("OUTRIGGER_GID_INDEX", &["256", "-1"]),
        ("OUTRIGGER_ALGO", &["fastest"]),
        ("OUTRIGGER_SEGMENT_SIZE", &["128", "1000", "8M", "4G"]),
        ("OUTRIGGER_OFFLOAD_THRESHOLD", &["1.5M"]),
        ("OUTRIGGER_SECRET_FILE", &["/nonexistent", "/dev/zero", "/"]),
        ("HCCL_RDMA_QPS_PER_CONNECTION", &["0", "33", "4.0"]),
        ("HCCL_MULTI_QP_THRESHOLD", &["0", "8193", "512K"]),
        ("HCCL_RDMA_TC", &["-1", "256"]),
        ("HCCL_RDMA_SL", &["16"]),
        ("HCCL_RDMA_TIMEOUT", &["4", "25"]),
        ("HCCL_RDMA_RETRY_CNT", &["0", "8"]),
        ("HCCL_RDMA_QP_PORT_CONFIG_PATH", &["/nonexistent", &long_path]),
        ("XCCL_TEAM_DPU_ENABLE", &["maybe"]),
        ("XCCL_TEAM_DPU_SERVER_PORT", &["0", "65536"]),
        ("XCCL_TEAM_DPU_SERVER_HOSTNAME", &["two words"]),
        ("XCCL_TEAM_DPU_HOST_DPU_LIST", &["/nonexistent", "/"]),
    ] {
        for value in values {
            let error = read(&[(name, value), ("XCCL_TEAM_DPU_ENABLE", "1")]).expect_err(value);
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().starts_with(name), "{error}");
        }
    }
    let not_utf8 = |name: &str| (name == "HCCL_RDMA_SL").then(|| OsString::from_vec(vec![0xff]));
    assert!(Settings::from_lookup(not_utf8).unwrap_err().to_string().starts_with("HCCL_RDMA_SL"));
}

#[test]
fn an_interface_stands_for_its_addresses() {
    let loopback = IpAddr::from([127, 0, 0, 1]);
    assert!(read(&[("OUTRIGGER_ADDR", "lo")]).unwrap().addresses.contains(&loopback));
    let all = interface_addresses().unwrap();
    assert!(all.iter().any(|entry| (entry.address, entry.prefix_len) == (loopback, 8)));
}

#[test]
fn only_rdma_devices_are_taken_from_ucx() {
    let devices = |value| read(&[("UCX_NET_DEVICES", value)]).unwrap().rdma.devices;
    assert_eq!(devices("eth0,mlx5_3:1"), [("mlx5_3".to_owned(), 1)]);
    for (list, excludes_all) in
        [("all", false), ("mlx5_0:1,all", false), ("eth0", true), ("lo:1", true), ("?", true)]
    {
        let rdma = read(&[("UCX_NET_DEVICES", list)]).unwrap().rdma;
        assert_eq!((rdma.devices, rdma.excludes_all), (Vec::new(), excludes_all), "{list}");
    }
    let overruled = read(&[("UCX_NET_DEVICES", "eth0"), ("OUTRIGGER_DEVICES", "all")]).unwrap();
    assert!(!overruled.rdma.excludes_all);
    let none = read(&[("OUTRIGGER_DEVICES", "none")]).unwrap().rdma;
    assert!(none.excludes_all && none.devices.is_empty());
    let both = read(&[("UCX_NET_DEVICES", "mlx5_3:1"), ("OUTRIGGER_DEVICES", "rxe0")]).unwrap();
    assert_eq!(both.rdma.devices, [("rxe0".to_owned(), 1)]);
}

#[test]
fn nccl_and_ucx_choose_devices_and_partitions_unless_overruled() {
    let rdma = |variables: &[_]| read(variables).map(|settings| settings.rdma);
    let (hca, ucx) = (("NCCL_IB_HCA", "^mlx5_0"), ("UCX_IB_PKEY", "0x12"));
    let inherited = rdma(&[hca, ucx]).unwrap();
    assert!(!inherited.filter.unwrap().allows("mlx5_0", 1) && inherited.pkey == Some(0x12));
    let own =
        rdma(&[hca, ucx, ("OUTRIGGER_DEVICES", "all"), ("OUTRIGGER_PKEY", "0x8003")]).unwrap();
    assert!(own.filter.is_none() && own.pkey == Some(0x8003));
    for pkey in ["12", "0x8000", "0x18012"] {
        assert!(rdma(&[("OUTRIGGER_PKEY", pkey)]).is_err(), "{pkey}");
    }
}

#[test]
fn devices_that_ucx_leaves_out_are_left_out() {
    let classes = TempDir::new().unwrap();
    for port in ["mlx5_0/ports/1", "mlx5_0/ports/2", "mlx5_1/ports/1", "mlx5_2/ports/1"] {
        fs::create_dir_all(classes.path().join("infiniband").join(port)).unwrap();
    }
    let devices = rdma::ucx_devices("^mlx5_0:1,eth0,mlx5_2", classes.path()).unwrap();
    assert_eq!(or_auto(devices), "mlx5_0:2,mlx5_1:1");
    assert_eq!(rdma::ucx_devices("^mlx5_0,mlx5_1,mlx5_2", classes.path()), Some(Vec::new()));
}

#[test]
fn torch_asks_for_offload_unless_xccl_says_otherwise() {
    let enabled = |variables: &[_]| read(variables).unwrap().offload.enabled;
    assert!(enabled(&[("TORCH_UCC_TLS", "ucx,dpu")]));
    assert!(!enabled(&[("TORCH_UCC_TLS", "ucx")]));
    assert!(!enabled(&[("TORCH_UCC_TLS", "^ucx,dpu")]));
    assert!(!enabled(&[("TORCH_UCC_TLS", "dpu"), ("XCCL_TEAM_DPU_ENABLE", "0")]));
}

#[test]
fn ranks_take_their_hosts_dpus_in_turn_and_the_list_wins() {
    let directory = TempDir::new().unwrap();
    let list = file_with(&directory, &format!("elsewhere x\n{} a b:14000\n", host_name()));
    let server = ("XCCL_TEAM_DPU_SERVER_HOSTNAME", "::1");
    let settings = read(&[server, ("XCCL_TEAM_DPU_HOST_DPU_LIST", &list)]).unwrap();
    let daemons = [0, 1, 2].map(|rank| settings.daemon(rank).unwrap().to_string());
    assert_eq!(daemons, ["a:13337", "b:14000", "a:13337"]);
    assert_eq!(settings.offload.listed_hosts(), ["elsewhere".to_owned(), host_name()]);
    assert_eq!(read(&[server]).unwrap().daemon(5).unwrap().to_string(), "[::1]:13337");
}

#[test]
fn offload_settings_do_no_harm_while_offload_is_off() {
    let list = ("XCCL_TEAM_DPU_HOST_DPU_LIST", "/nonexistent");
    let settings = read(&[list, ("OUTRIGGER_OFFLOAD_THRESHOLD", "1")]).unwrap();
    assert_eq!(settings.shared(), Settings::default().shared());
    assert!(settings.daemon(0).unwrap_err().to_string().contains("/nonexistent"));
}

#[test]
fn a_secret_is_the_same_however_it_was_saved_and_is_never_shown() {
    let directory = TempDir::new().unwrap();
    let load = |content| read(&[("OUTRIGGER_SECRET_FILE", &file_with(&directory, content))]);
    for content in ["open sesame", "open sesame\n", "\u{feff}open sesame\r\n"] {
        let secret = load(content).unwrap().secret.unwrap();
        assert_eq!(&*secret.bytes, b"open sesame");
        assert_eq!(format!("{secret:?}"), "Secret(..)");
    }
    assert!(load("\n").unwrap_err().to_string().ends_with("is empty"));
}

#[test]
fn two_ends_agree_by_priority_then_by_number() {
    let address = IpAddr::from([192, 0, 2, 1]);
    let choose = |policy: LanePolicy| policy.resolve(address, address);
    let listed = |ports| choose(LanePolicy::with_port_file(&format!("::,::={ports}")).unwrap());
    let (two, three) = (listed("1,2"), listed("7,8,9"));
    let eight_unpinned = choose(LanePolicy::with_lanes(8));
    let management = LaneChoice { source: LaneSource::Management, ..listed("5") };

    assert_eq!(two.agree(&eight_unpinned), [Some(1), Some(2)]);
    assert_eq!(eight_unpinned.agree(&two), [None; 2]);
    assert_eq!(two.agree(&three), [Some(1), Some(2), Some(1)]);
    assert_eq!(three.agree(&two), [Some(7), Some(8), Some(9)]);
    assert_eq!(three.agree(&management), [Some(7)]);
    assert_eq!(management.agree(&three), [Some(5)]);
    assert_eq!(choose(LanePolicy::default()).agree(&eight_unpinned), [None; 8]);
    for (claimed, lanes) in [(0, 1), (u32::MAX, 32)] {
        assert_eq!(two.agree(&LaneChoice { qps: claimed, ..management.clone() }).len(), lanes);
    }
}

#[test]
fn auto_decides_only_where_no_source_at_either_end_has_spoken() {
    let directory = TempDir::new().unwrap();
    let (listed, other) = (IpAddr::from([192, 0, 2, 1]), IpAddr::from([192, 0, 2, 2]));
    let (auto, file) = (("OUTRIGGER_LANES", "Auto"), file_with(&directory, "::,192.0.2.1=7\n"));
    let choose = |variables: &[_], peer| read(variables).unwrap().lanes.resolve(other, peer);
    let with_file = [auto, (PORT_FILE_VARIABLE, &file)];
    let (probing, silent) = (choose(&with_file, other), choose(&[("OUTRIGGER_LANES", "1")], other));
    assert!(probing.is_auto_with(&silent) && silent.is_auto_with(&probing));
    assert!(!silent.is_auto_with(&silent));
    let counted = choose(&[auto, ("HCCL_RDMA_QPS_PER_CONNECTION", "1")], other);
    for spoken in [choose(&with_file, listed), counted] {
        assert!(!probing.is_auto_with(&spoken) && !spoken.is_auto_with(&probing));
        assert_eq!(probing.agree(&spoken), [None]);
    }
    let error = read(&[("OUTRIGGER_LANES", "4")]).unwrap_err().to_string();
    assert!(error.starts_with("OUTRIGGER_LANES is") && error.contains("auto or 1"), "{error}");
}

#[test]
fn most_lanes_covers_every_source_that_can_speak() {
    let directory = TempDir::new().unwrap();
    let file = file_with(&directory, "::1,::2=1,2,3\n::2,::1=1\n");
    let etc = directory.path().to_str().unwrap();
    let most = |qps| {
        let qps = ("HCCL_RDMA_QPS_PER_CONNECTION", qps);
        read(&[(PORT_FILE_VARIABLE, &file), qps, ("OUTRIGGER_ETC", etc)])
            .unwrap()
            .lanes
            .most_lanes()
    };
    assert_eq!((most("2"), most("5")), (3, 5));
    PolicyStore::at(etc).set_multi_qp("50000,50001").unwrap();
    assert_eq!(most("5"), 2);
}

#[test]
fn the_queue_is_the_fabrics_default_unless_a_variable_says_otherwise() {
    for (variables, expected) in [
        (&[][..], (0, 0, None)),
        (&[("HCCL_RDMA_QPS_PER_CONNECTION", "2")], (132, 4, None)),
        (&[("HCCL_RDMA_TC", "106"), ("NCCL_IB_TC", "many")], (106, 4, None)),
        (
            &[("NCCL_IB_TC", "106"), ("NCCL_IB_SL", "9"), ("NCCL_IB_GID_INDEX", "3")],
            (106, 9, Some(3)),
        ),
        (
            &[("NCCL_IB_TC", "-1"), ("UCX_IB_TRAFFIC_CLASS", "41"), ("UCX_IB_SL", "auto")],
            (41, 0, None),
        ),
        (&[("OUTRIGGER_GID_INDEX", "1"), ("UCX_IB_GID_INDEX", "3")], (0, 0, Some(1))),
    ] {
        let rdma = read(variables).unwrap().rdma;
        assert_eq!(
            (rdma.traffic_class, rdma.service_level, rdma.gid_index),
            expected,
            "{variables:?}"
        );
    }
    assert!(read(&[("UCX_IB_SL", "16")]).unwrap_err().to_string().starts_with("UCX_IB_SL is `16`"));
}
