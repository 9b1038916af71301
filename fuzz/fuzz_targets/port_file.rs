//! The port file, which is also the load balancer's plan.

#![no_main]

use outrigger_core::config::{PortFile, PortList, decode, split_lines};
use outrigger_fuzz::{assert_one_line, parse_and_check};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(file) = parse_and_check(input, PortFile::parse) else { return };
    file.warnings.iter().for_each(assert_one_line);

    // Each line is found by its own pair, with the ports that a naive reading gives it.
    let text = decode(input);
    let lines = Vec::from_iter(split_lines(&text));
    for rule in file.rules() {
        let line = lines[rule.line as usize - 1].split('#').next().unwrap();
        let (pair, ports) = line.split_once('=').unwrap();
        let (src, dst) = pair.split_once(',').unwrap();
        let [src, dst] = [src, dst].map(|address| address.trim().parse().unwrap());
        assert_eq!(file.lookup(src, dst), Some(rule));
        let ports: Vec<u16> = ports.split(',').map(|port| port.trim().parse().unwrap()).collect();
        assert!(ports == rule.ports && ports.len() <= PortList::MAX_PORTS && !ports.contains(&0));
    }
});
