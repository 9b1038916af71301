use core::net::{IpAddr, Ipv4Addr};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn parse(bytes: impl AsRef<[u8]>) -> Result<PortFile, Diagnostic> {
    PortFile::parse(&decode(bytes.as_ref()))
}

fn line_for(file: &PortFile, src: &str, dst: &str) -> Option<u32> {
    file.lookup(src.parse().unwrap(), dst.parse().unwrap()).map(|rule| rule.line)
}

#[test]
fn saved_files_read_like_clean_ones() {
    let clean = "0.0.0.0,192.168.100.122=65515,65516\n192.168.100.2,fd00::3=61100\n";
    let mut variants = as_people_save(clean);
    variants.push(clean.replace(',', " ,\t").replace('=', " = ").into());
    variants.push(clean.replace(',', "\u{a0},\u{a0}").into());
    for variant in variants {
        let file = parse(&variant).unwrap();
        assert!(file.rules().map(|rule| rule.ports).eq([&[65515, 65516][..], &[61100]]));
        assert_eq!(line_for(&file, "10.0.0.1", "192.168.100.122"), Some(1));
        assert_eq!(line_for(&file, "192.168.100.2", "fd00::3"), Some(2));
    }
}

#[test]
fn addresses_compare_by_value_and_in_one_direction() {
    let file = parse("::FFFF:10.0.0.1,10.0.0.2=1\nFD00:0:0::0001,fd00::2=2\n").unwrap();
    assert_eq!(line_for(&file, "10.0.0.1", "::ffff:a00:2"), Some(1));
    assert_eq!(line_for(&file, "fd00::1", "fd00:0::2"), Some(2));
    assert_eq!(line_for(&file, "10.0.0.2", "10.0.0.1"), None);
    assert_eq!(line_for(&file, "::10.0.0.1", "10.0.0.2"), None);
}

#[test]
fn faults_name_line_column_and_cause() {
    for (text, fault) in [
        ("::1,::2", "1:8: no `=`"),
        ("::1=5", "1:1: two addresses"),
        (",::2=5", "1:1: an address is missing"),
        ("::1,::2,::3=5", "1:5: `::2,::3` is not an IPv4 or IPv6 address"),
        ("\n#\n  10.0.0.256,::2=5", "3:3: `10.0.0.256` is not"),
        ("010.0.0.1,::2=5", "1:1: `010.0.0.1` is not"),
        ("10.0.0.0/8,::2=5", "1:1: `10.0.0.0/8` is not"),
        ("::1,::2=", "1:9: a port is missing"),
        ("::1,::2=5,", "1:11: a port is missing"),
        ("::1,::2=5,,6", "1:11: a port is missing"),
        ("::1,::2=0", "1:9: `0` is not a port"),
        ("::1,::2=5, 65536", "1:12: `65536` is not a port"),
        ("::1,::2=65537,5", "1:9: `65537` is not a port"),
        ("::1,::2=00000,5", "1:9: `00000` is not a port"),
        ("::1,::2=6110:,5", "1:9: `6110:` is not a port"),
        ("::1,::2=4294967301", "1:9: `4294967301` is not a port"),
        ("::1,::2=+5", "1:9: `+5` is not a port"),
        ("::1,::2=0x10", "1:9: `0x10` is not a port"),
        ("::1,::2=5 6", "1:9: `5 6` is not a port"),
        ("::1,::2=5=6", "1:9: `5=6` is not a port"),
        ("::1,::2=5，6", "1:10: `，` (U+FF0C)"),
        (
            "::,::2=5\n::3,::4=5\n 0.0.0.0,::0:2=6",
            "3:2: duplicate pair 0.0.0.0,::2: on line 1 and line 3",
        ),
    ] {
        assert_fault(parse(text), fault);
    }
    assert_fault(parse(b"::1,::2=5\xa3\xac6"), "1:10: this is neither UTF-8 nor UTF-16");
    assert_fault(parse(b"\xff\xfe:\0:\0,\0:\0:\0=\x005\x006"), "1:8: this is neither");
}

#[test]
fn a_line_takes_32_ports_and_warns_above_8() {
    let line = |count: u16| {
        let ports: Vec<_> = (1..=count).map(|port| port.to_string()).collect();
        format!("::1,::{count}={}\n", ports.join(","))
    };
    assert_eq!(parse(line(8)).unwrap().warnings, []);
    let distinct = parse("::,::=61100,61356,65535,1,2,3,00007,8").unwrap();
    assert_eq!(distinct.warnings, []);
    assert_eq!(distinct.rules().next().unwrap().ports, [61100, 61356, 65535, 1, 2, 3, 7, 8]);
    assert_fault(parse(line(33)), "1:97: a line may list at most 32 ports");

    let file = parse([line(8), line(9), line(32), "::,::=7,8,7".into()].concat()).unwrap();
    let warnings: Vec<String> = file.warnings.iter().map(ToString::to_string).collect();
    assert_eq!(
        warnings,
        [
            "2:9: 9 ports: more than 8 lanes use much memory (1 later line is alike)",
            "4:11: port 7 is repeated, so its lanes share one path"
        ]
    );
    assert_eq!(file.rules().last().unwrap().ports, [7, 8, 7]);
}

#[test]
fn an_empty_file_is_valid_but_suspect() {
    for text in ["", "# nothing yet\n"] {
        assert!(parse(text).unwrap().warnings[0].cause.contains("no pair"));
    }
}

#[test]
fn a_file_takes_131072_pairs_beside_its_comments() {
    let address = |index: u32| IpAddr::from(Ipv4Addr::from_bits(0x0a00_0000 + index));
    let mut text: String = (0..131_072).map(|index| format!("{},::=1\n", address(index))).collect();
    text += "\n# the last\n";
    let last = parse(&text).unwrap().lookup(address(131_071), address(0)).map(|rule| rule.line);
    assert_eq!(last, Some(131_072));
    assert_fault(parse(text + "::,::=1"), "131075:1: a file may list at most 131072 pairs");
}

#[test]
fn a_port_list_is_one_line() {
    let parse = PortList::parse;
    assert_eq!(parse("# ports\n 5, 6\n").unwrap().ports, [5, 6]);
    assert_fault(parse("# none"), "1:1: a port is missing");
    assert_fault(parse("5\n6"), "2:1: the ports must be on one line");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Host 0 is the wildcard.
    #[test]
    fn lookup_agrees_with_a_scan_in_match_order(
        pairs in prop::collection::btree_set((0..4u8, 0..4u8), 0..10)
            .prop_map(Vec::from_iter)
            .prop_shuffle(),
        (src, dst) in (1..4u8, 1..4u8),
    ) {
        let text: String = pairs.iter().map(|(a, b)| format!("0.0.0.{a},::{b}=1\n")).collect();
        let expected = [(src, dst), (0, dst), (src, 0), (0, 0)]
            .iter()
            .find_map(|wanted| pairs.iter().position(|pair| pair == wanted));
        let found = line_for(&parse(text).unwrap(), &format!("0.0.0.{src}"), &format!("::{dst}"));
        prop_assert_eq!(found, expected.map(|index| index as u32 + 1));
    }
}
