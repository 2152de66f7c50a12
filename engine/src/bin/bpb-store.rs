//! The entry point of the `bpb-store` daemon.

fn main() -> std::process::ExitCode {
    bpb_engine::server::main(&Vec::from_iter(std::env::args_os())).into()
}
