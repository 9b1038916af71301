//! `outrigger dpus resolve`.

use std::process::Command;

use crate::support::{Finish, Sandbox};

const VARIABLE: &str = "XCCL_TEAM_DPU_HOST_DPU_LIST";
const LIST: &str = "host1 dpu1\n\
                    host2.example dpu2 mlx5_0:1 [fd00::1]:14000 mlx5_1:1,\n\
                    twin.a dpu3\n\
                    twin.b dpu4\n";

fn resolve(sandbox: &Sandbox, options: &str) -> Command {
    let mut command = sandbox.outrigger(&format!("dpus resolve {options}"));
    command.env(VARIABLE, "hosts.list");
    command
}

#[test]
fn resolve_prints_a_hosts_dpus() {
    let sandbox = Sandbox::new();
    sandbox.write("hosts.list", LIST);
    assert_eq!(
        resolve(&sandbox, "--host HOST1.example --json").succeeds(),
        "{\"dpus\":[{\"host\":\"dpu1\",\"port\":13337}]}\n"
    );
    assert_eq!(
        resolve(&sandbox, "--host host2").env("XCCL_TEAM_DPU_SERVER_PORT", "15000").succeeds(),
        "dpu2:15000 through mlx5_0:1\n[fd00::1]:14000 through mlx5_1:1\n"
    );
}

#[test]
fn resolve_looks_up_this_host_by_default() {
    let sandbox = Sandbox::new();
    let name = sandbox.command("uname").arg("-n").succeeds();
    sandbox.write("hosts.list", format!("{LIST}{} mine\n", name.trim()));
    assert_eq!(resolve(&sandbox, "").succeeds(), "mine:13337\n");
}

#[test]
fn resolve_says_why_a_host_has_no_dpu() {
    let sandbox = Sandbox::new();
    sandbox.outrigger("dpus resolve").fails_with(&[VARIABLE]);
    resolve(&sandbox, "").fails_with(&[VARIABLE, "hosts.list", "No such file"]);
    sandbox.write("hosts.list", LIST);
    resolve(&sandbox, "--host host3").fails_with(&["hosts.list", "`host3` is missing"]);
    resolve(&sandbox, "--host twin").fails_with(&["hosts.list:4:1", "line 3", "line 4"]);
    sandbox.write("hosts.list", "host1 dpu1\nhost2\n");
    resolve(&sandbox, "--host host2").fails_with(&["hosts.list:2:6", "`host2` has no DPU"]);
}
