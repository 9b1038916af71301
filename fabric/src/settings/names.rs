//! The names of the variables, and the check that the environment holds no misspelt one.

use outrigger_core::config::Quoted;

use super::file::config_error;
use crate::Result;

const PREFIX: &str = "OUTRIGGER_";

/// The variables that [`Settings`](super::Settings) is read from.
pub(super) const NAMES: &[&str] = &[
    "GLOO_SOCKET_IFNAME",
    "HCCL_HOST_SOCKET_PORT_RANGE",
    "HCCL_MULTI_QP_THRESHOLD",
    "HCCL_RDMA_QPS_PER_CONNECTION",
    "HCCL_RDMA_QP_PORT_CONFIG_PATH",
    "HCCL_RDMA_RETRY_CNT",
    "HCCL_RDMA_SL",
    "HCCL_RDMA_TC",
    "HCCL_RDMA_TIMEOUT",
    "HCCL_SOCKET_IFNAME",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "NCCL_IB_SL",
    "NCCL_IB_TC",
    "NCCL_SOCKET_IFNAME",
    "OUTRIGGER_ADDR",
    "OUTRIGGER_ALGO",
    "OUTRIGGER_CONNECT_TIMEOUT",
    "OUTRIGGER_DEVICES",
    "OUTRIGGER_ETC",
    "OUTRIGGER_GID_INDEX",
    "OUTRIGGER_HOST_TIMEOUT",
    "OUTRIGGER_IO_URING",
    "OUTRIGGER_LANES",
    "OUTRIGGER_OFFLOAD_FALLBACK",
    "OUTRIGGER_OFFLOAD_THRESHOLD",
    "OUTRIGGER_PKEY",
    "OUTRIGGER_PORT_RANGE",
    "OUTRIGGER_REPRODUCIBLE",
    "OUTRIGGER_SECRET_FILE",
    "OUTRIGGER_SEGMENT_SIZE",
    "OUTRIGGER_TIMEOUT",
    "OUTRIGGER_TRANSPORT",
    "TORCH_UCC_TLS",
    "UCX_IB_GID_INDEX",
    "UCX_IB_PKEY",
    "UCX_IB_SL",
    "UCX_IB_TRAFFIC_CLASS",
    "UCX_NET_DEVICES",
    "XCCL_TEAM_DPU_ENABLE",
    "XCCL_TEAM_DPU_HOST_DPU_LIST",
    "XCCL_TEAM_DPU_SERVER_HOSTNAME",
    "XCCL_TEAM_DPU_SERVER_PORT",
];

/// Outrigger's other variables: those of the build, the launch, the log and the MPI library.
const OTHER_NAMES: [&str; 6] = [
    "OUTRIGGER_BUILD_VERBS",
    "OUTRIGGER_JOB_ID",
    "OUTRIGGER_LOG",
    "OUTRIGGER_MPI_REPORT",
    "OUTRIGGER_MPI_THRESHOLD",
    "OUTRIGGER_ROOT",
];

/// Fails if this process has an `OUTRIGGER_` variable that nothing reads.
pub fn check_environment() -> Result<()> {
    let mut faults = Vec::new();
    for (name, value) in std::env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        if let Some(nearest) = nearest_name(&name)
            && !value.trim().is_empty()
            && !is_service_link(&name, &value)
        {
            faults.push(format!("{} is not a setting; did you mean {nearest}?", Quoted(&name)));
        }
    }
    faults.sort();
    if faults.is_empty() { Ok(()) } else { Err(config_error(faults.join(" "))) }
}

/// The name that was probably meant, if `name` begins with `OUTRIGGER_` and is not a known one.
pub fn nearest_name(name: &str) -> Option<&'static str> {
    let known = || NAMES.iter().copied().chain(OTHER_NAMES);
    let written = name.strip_prefix(PREFIX).filter(|_| known().all(|known| known != name))?;
    // Cut short, since the comparison takes time in proportion to the length.
    let written = String::from_iter(written.chars().take(64)).to_ascii_uppercase();
    let likeness = |known: &str| {
        // Another library's variable may have been given this one's prefix.
        let rest = known.split_once('_').map_or(known, |(_, rest)| rest);
        strsim::jaro_winkler(&written, rest)
    };
    known().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Whether Kubernetes gives this variable to every pod, for a service called `outrigger` or
/// `outrigger-something`.
fn is_service_link(name: &str, value: &str) -> bool {
    let words: Vec<_> = name.split('_').collect();
    let is_link = |words: &[&str]| match words {
        ["SERVICE", "HOST"] | ["SERVICE", "PORT", ..] => true,
        ["PORT"] => value.contains("://"),
        ["PORT", port, "TCP" | "UDP" | "SCTP", ..] => port.parse::<u16>().is_ok(),
        _ => false,
    };
    (1..words.len()).any(|start| is_link(&words[start..]))
}
