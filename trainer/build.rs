//! Compiles the C++ bridge and the kernels, and makes binaries find libtorch with no variable set.

use std::path::PathBuf;

fn main() {
    let library = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys says where libtorch is");
    let library: PathBuf =
        std::fs::canonicalize(library).expect("libtorch is missing: run `make libtorch`");

    let compile = |build: &mut cc::Build, name: &str, sources: &[&str]| {
        for source in sources.iter() {
            println!("cargo::rerun-if-changed={source}");
        }
        build.cpp(true).std("c++17").warnings(false).files(sources).compile(name);
    };
    compile(
        cc::Build::new().opt_level(0).include(library.with_file_name("include")),
        "bpb_bridge",
        &["src/torch/bridge.cpp", "src/torch/device.cpp"],
    );
    let headers =
        ["../client/gpu/kernels/prelude.h", "../client/gpu/kernels/batch.h", "kernels/step.h"];
    let mut kernels = cc::Build::new();
    for header in headers {
        println!("cargo::rerun-if-changed={header}");
        kernels.flags(["-include", header]);
    }
    compile(
        kernels.flags(["-fno-strict-aliasing", "-ffp-contract=off"]),
        "bpb_kernels",
        &[
            "kernels/activation.cpp",
            "kernels/adam.cpp",
            "kernels/aggregate.cpp",
            "kernels/edges.cpp",
            "kernels/gate.cpp",
            "kernels/loss.cpp",
            "kernels/sum.cpp",
        ],
    );

    // NVRTC is loaded by name when it is needed, from where PyPI's torch keeps it.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}/../../nvidia/cu13/lib", library.display());
    // The CUDA half registers itself when it is loaded. No symbol of it is named, so the linker
    // would drop it and no GPU would ever be found.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", library.display());
    println!("cargo::rustc-link-arg=-Wl,--no-as-needed");
    println!("cargo::rustc-check-cfg=cfg(has_cuda_backend)");
    if library.join("libtorch_cuda.so").exists() {
        println!("cargo::rustc-cfg=has_cuda_backend");
        println!("cargo::rustc-link-arg=-ltorch_cuda");
    }
    println!("cargo::rustc-link-arg=-ltorch");
    println!("cargo::rustc-link-arg=-Wl,--as-needed");
}
