//! `dpu_server`: its sessions and workers.
