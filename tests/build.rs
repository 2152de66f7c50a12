//! Sets `cfg(has_test_data)` if the directory of public graphs exists. Without it, the test runner
//! reports the tests that read those graphs as ignored.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rustc-check-cfg=cfg(has_test_data)");
    println!("cargo::rerun-if-env-changed=BPB_TEST_DATA");
    println!("cargo::rerun-if-env-changed=BPB_REQUIRE_TEST_DATA");
    let configured = env::var_os("BPB_TEST_DATA").unwrap_or_else(|| "../../shared/data".into());
    let data_directory = env::current_dir()?.join(configured);
    println!("cargo::rustc-env=BPB_TEST_DATA_DIRECTORY={}", data_directory.display());
    if data_directory.is_dir() {
        println!("cargo::rustc-cfg=has_test_data");
        println!("cargo::rerun-if-changed={}", data_directory.display());
    } else if env::var_os("BPB_REQUIRE_TEST_DATA").is_some_and(|value| value == "1") {
        println!(
            "cargo::error=BPB_REQUIRE_TEST_DATA=1, but {} is not a directory; set BPB_TEST_DATA",
            data_directory.display()
        );
    } else {
        rerun_when_created(&data_directory)?;
    }
    Ok(())
}

/// Makes Cargo rerun this script once `path` exists.
///
/// Watching a missing path would rebuild every test on every run. This watches a directory that
/// contains a symbolic link to `path`, which Cargo skips while it dangles.
fn rerun_when_created(path: &Path) -> io::Result<()> {
    let watched =
        PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR")).join("watched");
    if watched.exists() {
        fs::remove_dir_all(&watched)?;
    }
    fs::create_dir(&watched)?;
    std::os::unix::fs::symlink(path, watched.join("data"))?;
    // A modification time later than this script's start would count as a change.
    fs::File::open(&watched)?.set_modified(SystemTime::UNIX_EPOCH)?;
    println!("cargo::rerun-if-changed={}", watched.display());
    Ok(())
}
