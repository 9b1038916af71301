//! The files that `outrigger admin` stores, after any damage.

#![no_main]

use std::fs;

use outrigger_fabric::settings::{PolicyStore, StoredPolicy};
use outrigger_fuzz::{assert_one_line, directory};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let directory = directory();
    let store = PolicyStore::at(directory.path());
    for policy in [StoredPolicy::MultiQp, StoredPolicy::Nslb] {
        fs::write(store.path(policy), input).unwrap();
    }

    // What `show` prints, `set` takes back with the same meaning.
    if let Ok(list) = store.multi_qp().inspect_err(assert_one_line) {
        let list = list.unwrap();
        store.set_multi_qp(&list.to_string()).unwrap();
        assert_eq!(store.multi_qp().unwrap().unwrap().ports, list.ports);
    }
    if let Ok(plan) = store.nslb().inspect_err(assert_one_line) {
        let (plan, shown) = (plan.unwrap(), directory.path().join("shown"));
        fs::write(&shown, store.nslb_text().unwrap().unwrap()).unwrap();
        assert!(store.set_nslb(&shown).unwrap().rules().eq(plan.rules()));
        assert!(store.nslb().unwrap().unwrap().rules().eq(plan.rules()));
    }
});
