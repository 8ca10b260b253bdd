//! Compiles cxx's glue, which needs neither TE nor CUDA, and hands its headers to CMake.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    cxx_build::bridge("src/ffi.rs")
        .include("../../cpp")
        .std("c++17")
        .compile("te_overlap_glue");
    println!("cargo::rerun-if-changed=src/ffi.rs");
    println!("cargo::rerun-if-changed=../../cpp/shim/callbacks.h");
    println!("cargo::rerun-if-env-changed=TE_OVERLAP_BRIDGE_INCLUDE");

    if let Some(target) = env::var_os("TE_OVERLAP_BRIDGE_INCLUDE").map(PathBuf::from) {
        let made =
            PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("cxxbridge/include");
        fs::create_dir_all(target.join("rust"))?;
        fs::copy(made.join("rust/cxx.h"), target.join("rust/cxx.h"))?;
        fs::copy(
            made.join("te-overlap-bridge/src/ffi.rs.h"),
            target.join("te_overlap_bridge.h"),
        )?;
    }
    Ok(())
}
