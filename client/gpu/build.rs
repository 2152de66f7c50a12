//! Compiles the kernels for the CPU, where the emulator runs them.

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    cc::Build::new()
        .cpp(true)
        // The kernels use nothing of the C++ library, so the wheel need not link it.
        .cpp_link_stdlib(None)
        .std("c++17")
        .flags(["-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off"])
        .flags(["-Wno-unknown-pragmas", "-include", "kernels/prelude.h"])
        .flags(["-include", "kernels/batch.h", "-include", "kernels/sampling.h"])
        .files(["kernels/sample.cpp", "kernels/estimate.cpp", "kernels/rows.cpp"])
        .compile("bpb_gpu_kernels");
}
