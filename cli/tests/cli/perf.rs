//! `outrigger perf`.

use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Finish, OUTRIGGER, Sandbox};

const COLLECTIVES: &str = "allreduce reduce broadcast barrier allgather allgatherv reduce_scatter \
    reduce_scatterv alltoall alltoallv gather gatherv scatter scatterv sendrecv";

/// The rows of a run, after checking that there are some and that none was wrong.
#[track_caller]
fn rows_of(command: &mut Command) -> Vec<Value> {
    let output = command.args(["--json", "--iters", "1"]).succeeds();
    let rows =
        Vec::from_iter(output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(!rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0), "{command:?}: {output}");
    rows
}

#[track_caller]
fn rows(arguments: &str) -> Vec<Value> {
    rows_of(&mut Sandbox::new().outrigger(&format!("perf {arguments}")))
}

fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn allreduce_on_every_job_size(flag: &str) {
    for ranks in [1, 2, 3, 5, 8, 32] {
        let rows = rows(&format!("allreduce -n {ranks} --sizes 8,300K {flag}"));
        assert_eq!(column(&rows, "ranks"), json!([ranks, ranks]));
        assert_eq!(column(&rows, "offloaded"), json!([!flag.is_empty(), !flag.is_empty()]));
    }
}

#[test]
fn a_job_on_loopback_needs_no_other_librarys_interface() {
    let mut perf = Sandbox::new().outrigger("perf barrier -n 2 --iters 1");
    perf.current_dir("/").env("NCCL_SOCKET_IFNAME", "absent").succeeds();
}

#[test]
fn allreduce_runs_on_1_to_32_ranks() {
    allreduce_on_every_job_size("");
}

#[test]
fn allreduce_is_offloaded_on_1_to_32_ranks() {
    allreduce_on_every_job_size("--dpu");
}

fn every_collective(flags: &str) {
    let can_run = |&name: &&str| name != "sendrecv" || flags != "-n 1";
    let names = Vec::from_iter(COLLECTIVES.split_whitespace().filter(can_run));
    let rows = rows(&format!("{} --sizes 0,8,300K {flags}", names.join(",")));
    let mut seen = Vec::from_iter(rows.iter().map(|row| row["collective"].as_str().unwrap()));
    seen.dedup();
    assert_eq!(seen, names);
    for row in &rows {
        assert_eq!(row["offloaded"], flags.contains("--dpu"), "{row}");
    }
}

#[test]
fn every_collective_runs_on_the_host() {
    every_collective("-n 1");
    every_collective("-n 3");
}

#[test]
fn every_collective_is_offloaded() {
    every_collective("-n 3 --dpu");
}

#[test]
fn every_collective_runs_on_private_memory_over_tcp() {
    every_collective("-n 4 --memory private --transport tcp");
}

/// On most machines these are stored past the cache.
#[test]
fn large_results_of_reductions_are_right() {
    for flags in ["--memory pool", "--memory private --op avg"] {
        let rows = rows(&format!("reduce_scatter,reduce -n 2 --sizes 40M {flags}"));
        assert_eq!(column(&rows, "wrong"), json!([0, 0]), "{flags}");
    }
}

#[test]
fn every_type_and_operator_is_checked() {
    let integers = "i8 i16 i32 i64 u8 u16 u32 u64 i8 u16 i64".split(' ');
    let on_integers = "sum prod min max avg band bor bxor land lor lxor".split(' ');
    let floats = "f16 bf16 f32 f64 bf16".split(' ').zip("prod avg avg min sum".split(' '));
    for (dtype, op) in integers.zip(on_integers).chain(floats) {
        let rows = rows(&format!("allreduce -n 3 --sizes 20K --dtype {dtype} --op {op}"));
        assert_eq!((&rows[0]["dtype"], &rows[0]["op"]), (&json!(dtype), &json!(op)));
    }
}

#[test]
fn json_has_the_promised_fields() {
    let row = &rows("allgather -n 3 --sizes 1K --transport tcp")[0];
    let mut promised = Vec::from_iter(
        "collective bytes ranks dtype op transport offloaded lanes time_us algbw_gb_s busbw_gb_s \
         host_cpu_us step_us wrong"
            .split(' '),
    );
    promised.sort_unstable();
    assert_eq!(Vec::from_iter(row.as_object().unwrap().keys()), promised);
    assert_eq!(
        [&row["bytes"], &row["transport"], &row["lanes"]],
        [&json!(1020), &json!("tcp"), &json!(1)]
    );
    let algbw = number(&row["algbw_gb_s"]);
    assert!((algbw * number(&row["time_us"]) - 1.02).abs() < 1e-9, "{row}");
    assert!((number(&row["busbw_gb_s"]) / algbw - 2.0 / 3.0).abs() < 1e-9, "{row}");
    assert!(number(&row["host_cpu_us"]) > 0.0, "{row}");
    assert!(number(&row["step_us"]) > number(&row["time_us"]), "{row}");
}

#[test]
fn the_table_names_the_pages_and_verbose_adds_the_lanes() {
    let table = Sandbox::new().outrigger("perf allreduce -n 2 --sizes 1K --iters 1 -v").succeeds();
    for part in
        ["2 ranks, 1 lane on shm", " pages, ", "pinned", "doorbells", "lane 0: 1024 bytes sent"]
    {
        assert!(table.contains(part), "no {part:?} in {table}");
    }
}

#[test]
fn lanes_share_the_bytes_of_a_call() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.outrigger("perf broadcast -n 2 --sizes 4M --transport tcp -v");
    let row = &rows_of(command.env("HCCL_RDMA_QPS_PER_CONNECTION", "2"))[0];
    let lanes = row["links"][0]["lanes"].as_array().unwrap();
    let sent =
        Vec::from_iter(lanes.iter().map(|lane| number(&lane["sent_bytes"]) / f64::from(4 << 20)));
    assert_eq!(row["lanes"], 2);
    assert!(sent.iter().all(|&share| share > 0.0), "{row}");
    assert!((1.0..1.01).contains(&sent.iter().sum::<f64>()), "{row}");
}

#[test]
fn a_threshold_is_honoured_only_without_the_dpu_flag() {
    let sandbox = Sandbox::new();
    let offloaded = |flags: &str, threshold: Option<&str>| {
        let mut command = sandbox.outrigger("run -n 2 --dpu --");
        command
            .args([OUTRIGGER, "perf", "allreduce", "--sizes=8,4K"])
            .args(flags.split_whitespace());
        command.envs(threshold.map(|bytes| ("OUTRIGGER_OFFLOAD_THRESHOLD", bytes)));
        column(&rows_of(&mut command), "offloaded")
    };
    assert_eq!(offloaded("", None), json!([true, true]));
    assert_eq!(offloaded("", Some("1K")), json!([false, true]));
    assert_eq!(offloaded("--dpu", Some("1K")), json!([true, true]));
}

#[test]
fn overlap_has_a_sleeping_and_a_busy_form() {
    let row = &rows("allreduce -n 2 --dpu --sizes 1M --overlap")[0];
    for form in ["sleeping", "busy"] {
        assert!(number(&row[format!("{form}_us")]) >= number(&row["pure_us"]), "{row}");
        assert!((0.0..=100.0).contains(&number(&row[format!("{form}_overlap_percent")])), "{row}");
    }
}

#[test]
fn a_bad_argument_gets_one_line() {
    for (arguments, cause) in [
        ("allsum -n 2", "allsum"),
        ("allreduce -n 0", "-n"),
        ("sendrecv -n 1", "itself"),
        ("allreduce -n 2 --sizes 8,1Q", "1Q"),
        ("allreduce -n 2 --sizes 9999999G", "do not fit"),
        ("allreduce -n 2 --dtype f8", "f8"),
        ("allreduce -n 2 --op bxor", "bxor is not defined on --dtype f32"),
        ("allreduce -n 2 --iters 0", "--iters"),
        ("allreduce -n 2 --transport udp", "udp"),
    ] {
        Sandbox::new().outrigger(&format!("perf {arguments}")).fails_with(&[cause]);
    }
}

#[test]
fn an_unreachable_daemon_gets_one_line() {
    // A connected socket holds its port without listening on it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let address = holder.local_addr().unwrap();
    Sandbox::new()
        .outrigger("perf allreduce -n 3")
        .env("XCCL_TEAM_DPU_ENABLE", "1")
        .env("XCCL_TEAM_DPU_SERVER_HOSTNAME", address.ip().to_string())
        .env("XCCL_TEAM_DPU_SERVER_PORT", address.port().to_string())
        .env("OUTRIGGER_CONNECT_TIMEOUT", "10")
        .fails_with(&[&address.to_string()]);
}

#[test]
fn a_missing_rdma_device_gets_one_line() {
    for flag in ["", "--dpu"] {
        Sandbox::new()
            .outrigger(&format!("perf allreduce -n 3 --transport verbs {flag}"))
            .env("OUTRIGGER_DEVICES", "absent_0:1")
            .fails_with(&["verbs"]);
    }
}
