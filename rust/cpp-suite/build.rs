//! Finds out whether there is a Transformer Engine to test against. It builds nothing.

use std::env;
use std::path::PathBuf;

fn main() {
    let te = env::var_os("TE_OVERLAP_TE_DIR").map_or_else(
        || PathBuf::from("../../.deps/te-2.21.0/transformer_engine"),
        PathBuf::from,
    );
    println!("cargo::rerun-if-env-changed=TE_OVERLAP_TE_DIR");
    println!("cargo::rerun-if-changed={}", te.join("common").display());
    println!("cargo::rustc-check-cfg=cfg(te_fetched)");
    if te.is_dir() {
        println!("cargo::rustc-cfg=te_fetched");
    }
    println!("cargo::rustc-env=SUITE_TE_DIR={}", te.display());
    // The cmake crate expects to be in a build script, where cargo would tell it this.
    let target = env::var("TARGET").expect("cargo sets TARGET");
    println!("cargo::rustc-env=SUITE_TARGET={target}");
}
