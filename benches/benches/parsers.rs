//! Times the configuration parsers on the largest files that they accept.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use criterion::{Criterion, SamplingMode, Throughput};
use outrigger_core::config::{DpuList, PortFile, PortList, decode};

fn v4(index: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0000 + index).into()
}

fn v6(index: u32) -> IpAddr {
    Ipv6Addr::from_bits(0x2001_0db8_1111_2222_3333_4444_5555_0000 + u128::from(index)).into()
}

/// As many lines as a file may have, not in order.
fn port_file(address: fn(u32) -> IpAddr, ports: usize) -> String {
    let lines = PortFile::MAX_RULES as u32;
    let line = |index: u32| {
        let pair = index.wrapping_mul(2_654_435_761) % lines;
        let first = 49_152 + index as usize % 16_000;
        let ports: Vec<_> = (first..first + ports).map(|port| port.to_string()).collect();
        format!("{},{}={}\n", address(pair / 512), address(pair % 512), ports.join(","))
    };
    (0..lines).map(line).collect()
}

fn parse(bytes: &[u8]) -> PortFile {
    PortFile::parse(&decode(bytes)).unwrap()
}

fn main() {
    let typical = port_file(v4, 4);
    let from_windows = format!("\u{feff}{}", typical.replace('\n', "\r\n"));
    let files = [
        ("ipv4/4-ports", typical.clone().into_bytes()),
        ("ipv4/4-ports/utf-16", from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("ipv4/32-ports", port_file(v4, PortList::MAX_PORTS).into_bytes()),
        ("ipv6/32-ports", port_file(v6, PortList::MAX_PORTS).into_bytes()),
    ];
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for (name, bytes) in files {
        criterion
            .benchmark_group("port-file")
            .sampling_mode(SamplingMode::Flat)
            .throughput(Throughput::Bytes(bytes.len() as u64))
            .bench_function(name, |bencher| bencher.iter(|| parse(&bytes)));
    }

    let file = parse(typical.as_bytes());
    let hosts: String = (0..16_384).map(|n| format!("node{n}.site dpu{n} mlx5_0:1,\n")).collect();
    criterion
        .bench_function("port-file/lookup-miss", |bencher| {
            bencher.iter(|| file.lookup(black_box(v4(100)), black_box(v4(600))));
        })
        .bench_function("dpu-list/parse-and-find", |bencher| {
            bencher.iter(|| {
                let list = DpuList::parse(&hosts).unwrap();
                list.dpus_of("node16383").unwrap().len()
            });
        })
        .final_summary();
}
