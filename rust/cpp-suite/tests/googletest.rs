//! Builds `tests/cpp` and runs it with ctest.

use std::path::{Path, absolute};
use std::process::Command;

#[test]
#[cfg_attr(
    not(te_fetched),
    ignore = "Transformer Engine has not been fetched: run cpp/fetch-te"
)]
fn the_googletest_suite_passes() {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let target_dir = scratch.parent().expect("it is inside the target directory");
    let tree = cmake::Config::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cpp"))
        .out_dir(scratch.join("cpp-suite"))
        .host(env!("SUITE_TARGET"))
        .target(env!("SUITE_TARGET"))
        .profile("Debug")
        .no_default_flags(true)
        .define("CMAKE_CXX_FLAGS_DEBUG", "-O0")
        .define("TE_OVERLAP_TE_DIR", absolute(env!("SUITE_TE_DIR")).unwrap())
        .define("TE_OVERLAP_CARGO", env!("CARGO"))
        .define("TE_OVERLAP_CARGO_TARGET_DIR", target_dir)
        .build_arg("-j2")
        .no_build_target(true)
        .build();

    let status = Command::new("ctest")
        .args(["--output-on-failure", "--no-tests=error", "--parallel", "2"])
        .current_dir(tree.join("build"))
        .status()
        .expect("ctest comes with CMake");
    assert!(status.success(), "ctest: {status}");
}
