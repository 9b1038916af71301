//! The DPU list.

#![no_main]

use outrigger_core::config::{DpuList, HostError};
use outrigger_fuzz::{assert_one_line, parse_and_check};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(list) = parse_and_check(input, DpuList::parse) else { return };
    for (host, dpus) in list.entries().take(16) {
        assert!((1..=DpuList::MAX_DPUS).contains(&dpus.len()));
        assert_eq!(list.dpus_of(&host.to_uppercase()), Ok(dpus));
        if let Err(HostError::Ambiguous(fault)) = list.dpus_of(host.split('.').next().unwrap()) {
            assert_one_line(&fault);
        }
    }
});
