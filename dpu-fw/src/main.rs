//! The `dpu_server` program.

fn main() -> std::process::ExitCode {
    outrigger_dpu_fw::main(std::env::args_os())
}
