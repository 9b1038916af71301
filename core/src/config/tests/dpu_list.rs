use super::*;

fn parse(bytes: impl AsRef<[u8]>) -> Result<DpuList, Diagnostic> {
    DpuList::parse(&decode(bytes.as_ref()))
}

/// What was read, as a clean list.
fn meaning(bytes: impl AsRef<[u8]>) -> String {
    let word = |dpu: &Dpu| match &dpu.device {
        Some(device) => format!(" {} {device}", dpu.endpoint),
        None => format!(" {}", dpu.endpoint),
    };
    let line = |(host, dpus): (&str, &[Dpu])| {
        format!("{host}{}\n", String::from_iter(dpus.iter().map(word)))
    };
    parse(bytes).unwrap().entries().map(line).collect()
}

#[test]
fn saved_lists_read_like_clean_ones() {
    let clean = "host1 dpu1 dpu2:14000\nhost2 dpu3 mlx5_0:1\n";
    let mut variants = as_people_save(clean);
    variants.push(clean.replace(' ', " \t ").into());
    variants.push(clean.replace(' ', "\u{a0}").into());
    variants.push(clean.replace('\n', ",\n").into());
    variants.push(clean.replace('\n', " , # end\n").into());
    for variant in variants {
        assert_eq!(meaning(&variant), clean);
    }
}

#[test]
fn ports_are_told_from_devices() {
    let line =
        "h a mlx5_0:1 b_2:14000 rxe0:2 10.0.0.1:1 fd00::1 mlx5_bond_0 [fd00::2]:7 fe80::1%tm0";
    let list = parse(line).unwrap();
    let dpus = list.dpus_of("h").unwrap().iter().map(|Dpu { endpoint, device }| {
        let device = device.as_ref().map(|device| (device.name.as_str(), device.port));
        (endpoint.host.as_str(), endpoint.port, device)
    });
    assert_eq!(
        Vec::from_iter(dpus),
        [
            ("a", None, Some(("mlx5_0", 1))),
            ("b_2", Some(14000), Some(("rxe0", 2))),
            ("10.0.0.1", Some(1), None),
            ("fd00::1", None, Some(("mlx5_bond_0", 1))),
            ("fd00::2", Some(7), None),
            ("fe80::1%tm0", None, None),
        ]
    );
}

#[test]
fn predictable_device_names_need_no_port() {
    let names = "ibp3s0 ibP2p1s0f1 ibs2 rocep65s0f0 rocep1s0f0v3 roceo1 roce0 hns_0 hns_bond_0 \
                 bnxt_re0 bnxt_re_bond0 irdma1 rdmap16s27 rxe0";
    for name in names.split_whitespace() {
        let list = meaning(format!("n1 d1 {name} d2 {name},"));
        assert_eq!(list, format!("n1 d1 {name}:1 d2 {name}:1\n"));
    }
}

#[test]
fn a_word_that_could_be_either_is_settled_by_its_place_or_its_port() {
    for clean in [
        "n1 roce1\n",
        "n1 roce-a mlx5_0:1 roce-b\n",
        "n1 d1 roce-b:13337 roce2.site ibm1 iwan rocky\n",
        "n1 d1 roce-b:1\n",
    ] {
        assert_eq!(meaning(clean), clean);
    }
    let fault = "1:7: `roce-b` is ambiguous: it could be a DPU or an RDMA device; add its port, \
                 as in `roce-b:13337` for a DPU or `roce-b:1` for a device";
    assert_fault(parse("n1 d1 roce-b"), fault);
    assert_fault(parse("n1 roce1 roce2"), "1:10: `roce2` is ambiguous");
    assert_fault(parse("n1 ibp3s0"), "1:4: the RDMA device `ibp3s0` has no DPU");
}

#[test]
fn a_host_is_found_by_any_fair_spelling_and_exactly_first() {
    let list = "n1.site a\nN1 b\nn2.Site.org c\nn3 d\nn4.x e\nn4.y f\nn10 g\n10.0.0.1 h\n";
    let list = parse(list).unwrap();
    let find = |host| list.dpus_of(host).map(|dpus| dpus[0].endpoint.host.as_str());
    for (host, dpu) in [
        ("n1", "b"),
        ("N1.SITE", "a"),
        ("n1.other", "b"),
        ("n2", "c"),
        ("n2.site", "c"),
        ("n2.site.org.", "c"),
        ("n3.site.org", "d"),
        ("n4.y", "f"),
        ("10.0.0.1", "h"),
    ] {
        assert_eq!(find(host), Ok(dpu), "{host}");
    }
    for host in ["n", "n2.elsewhere", "n30", "10", ""] {
        assert_eq!(find(host), Err(HostError::Missing), "{host}");
    }
    let Err(HostError::Ambiguous(fault)) = find("n4") else { panic!("n4 is ambiguous") };
    assert_eq!(
        fault.to_string(),
        "6:1: host `n4` is ambiguous: it could be `n4.x` on line 5 or `n4.y` on line 6"
    );
}

#[test]
fn faults_name_line_column_and_cause() {
    for (text, fault) in [
        ("a b\nhost # dpu", "2:5: host `host` has no DPU"),
        ("a b\n\n A. c", "3:2: host `A.` is ambiguous: it is on line 1 and line 3"),
        (",", "1:1: a host is missing"),
        ("a,b", "1:2: a comma may only end a line"),
        ("a b mlx5_0:1, c d mlx5_0:1,", "1:13: a comma may only end a line"),
        ("a:22 b", "1:1: a host takes no port"),
        ("a mlx5_0:1", "1:3: the RDMA device `mlx5_0:1` has no DPU"),
        ("a b mlx5_0:1 mlx5_1:1", "1:14: the RDMA device `mlx5_1:1` has no DPU"),
        ("a b mlx5_0:0", "1:5: `mlx5_0:0` is not an RDMA device"),
        ("a b:0", "1:3: `0` is not a port"),
        ("a b:", "1:3: a port is missing"),
        ("a [::1]:65536", "1:3: `65536` is not a port"),
        ("a [::1", "1:3: `[::1` is not a host name or an address"),
        ("a fd00::1:14000", "1:3: `fd00::1:14000` is not"),
        ("a b 14000", "1:5: `14000` is not"),
        ("a 10.0.0.256", "1:3: `10.0.0.256` is not"),
        ("a\u{a0}\u{3000}b:0", "1:4: `0` is not a port"),
        ("a b\u{feff}c d", "1:4: `\\u{feff}` (U+FEFF)"),
        ("a slots=4", "1:3: `slots=4` is not"),
    ] {
        assert_fault(parse(text), fault);
    }
    assert!(parse(format!("h{}", " d".repeat(64))).is_ok());
    assert_fault(parse(format!("h{}", " d".repeat(65))), "1:131: a host may have at most 64 DPUs");
}
