//! The `bpb` executable.

fn main() -> std::process::ExitCode {
    bpb_tools::cli::main(&Vec::from_iter(std::env::args_os())).into()
}
