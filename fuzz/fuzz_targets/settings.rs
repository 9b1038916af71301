//! Environment variables, given as lines of `NAME=VALUE`.

#![no_main]

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;

use outrigger_fabric::settings::Settings;
use outrigger_fuzz::{assert_one_line, directory};

/// These name files. The input gives such a file's content, and never chooses what is opened.
const PATHS: [&str; 3] =
    ["HCCL_RDMA_QP_PORT_CONFIG_PATH", "XCCL_TEAM_DPU_HOST_DPU_LIST", "OUTRIGGER_SECRET_FILE"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let directory = directory();
    let read = |variables: HashMap<&[u8], &[u8]>| {
        Settings::from_lookup(|name| {
            if name == "OUTRIGGER_ETC" {
                return Some(directory.path().into());
            }
            let value = variables.get(name.as_bytes())?;
            if !PATHS.contains(&name) {
                return Some(OsString::from_vec(value.to_vec()));
            }
            let path = directory.path().join(name);
            fs::write(&path, value).unwrap();
            Some(path.into())
        })
    };
    let assignments = input.split(|&byte| byte == b'\n').filter_map(|line| {
        let equals = line.iter().position(|&byte| byte == b'=')?;
        Some((&line[..equals], &line[equals + 1..]))
    });
    let Ok(settings) = read(assignments.collect()).inspect_err(assert_one_line) else { return };
    assert!((1..=32).contains(&settings.lanes.most_lanes()));
    let _ = settings.daemon(input.len() as u32).inspect_err(assert_one_line);

    let shown = settings.in_force();
    let again =
        read(shown.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect());
    assert_eq!(again.unwrap().in_force(), shown);
});
