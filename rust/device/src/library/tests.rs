//! Finding libraries, among small ones that the C compiler builds for each test.

use std::process::Command;

use super::*;

/// A directory of libraries that lasts for one test.
pub(crate) struct Shelf(tempfile::TempDir);

impl Shelf {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Builds the library `name`, linked against those at the paths `needed`. Returns its path.
    pub fn build(&self, name: &str, source: &str, needed: &[&str]) -> String {
        let (c_file, library) = (self.0.path().join("source.c"), self.0.path().join(name));
        std::fs::write(&c_file, source).unwrap();
        let status = Command::new("cc")
            .args(["-shared", "-fPIC", "-nostdlib", "-Wl,--no-as-needed"])
            .args([format!("-Wl,-soname,{name}"), "-Wl,-rpath,$ORIGIN".into()])
            .arg("-o")
            .args([&library, &c_file])
            .args(needed)
            .status();
        assert!(status.unwrap().success());
        library.to_str().unwrap().into()
    }
}

#[test]
fn a_file_that_does_not_load_is_named_also_behind_one_that_is_absent() {
    let no_library = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    let found = Library::find("it", "no_such_symbol", &["libabsent.so", no_library], "it");
    assert!(found.err().unwrap().to_string().contains(no_library));
}

#[test]
fn of_two_versions_in_the_process_the_users_own_is_taken() {
    let shelf = Shelf::new();
    let [first, users] = [12, 13].map(|major| {
        let source = format!("int blas_major(void) {{ return {major}; }}");
        shelf.build(&format!("libblas.so.{major}"), &source, &[])
    });
    let user = shelf.build("libuser.so", "int user;", &[&users]);
    // SAFETY: that is the function's type.
    let major = |library: Library| unsafe {
        library.get::<extern "C" fn() -> i32>("blas_major").unwrap()()
    };
    let of_user = || Library::linked_by("libuser.so", "BLAS", "blas_major").map(major);

    // SAFETY: the library has no initialiser.
    let _first = unsafe { Handle::open(Some(&first), libc::RTLD_NOW | libc::RTLD_GLOBAL) }.unwrap();
    assert_eq!(of_user(), None);
    let _user = open(&user).unwrap();
    assert_eq!(
        Library::find("BLAS", "blas_major", &[], "it").map(major),
        Ok(12)
    );
    assert_eq!(of_user(), Some(13));
}
