//! Lets the wheel reuse the crates that `make build` has compiled.
//!
//! Cargo compiles a crate again if its features differ, and it unifies features only among the
//! packages of one command. The trainer and the wheel both depend on this empty crate, which
//! enables every feature that only one of them would. `make lint` fails if one is missing.
