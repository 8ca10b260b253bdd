//! Puts a stand-in for a library into the process.

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

/// Builds `tests/{directory}/nccl.rs`, and makes its functions visible to the whole process.
pub fn load_nccl(directory: &str) {
    const RTLD_NOW_AND_GLOBAL: c_int = 0x102;
    unsafe extern "C" {
        fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void;
    }
    // Test programs that run at the same time must not write the same file.
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = scratch.path().join("libnccl_stand_in.so");
    let built = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"))
        .args(["--edition=2024", "--crate-type=cdylib", "-o"])
        .arg(&library)
        .arg(format!(
            "{}/tests/{directory}/nccl.rs",
            env!("CARGO_MANIFEST_DIR")
        ))
        .status();
    assert!(built.unwrap().success());
    let library = CString::new(library.as_os_str().as_bytes()).unwrap();
    // SAFETY: the library has no initialisers of its own.
    assert!(!unsafe { dlopen(library.as_ptr(), RTLD_NOW_AND_GLOBAL) }.is_null());
}
