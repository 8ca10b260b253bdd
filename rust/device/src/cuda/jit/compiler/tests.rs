//! The ignored tests need NVRTC on `LD_LIBRARY_PATH`, and no GPU.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;
use crate::kernels::BUILT_IN;

const ELF_MAGIC: &[u8] = b"\x7fELF";

const CLUSTER: Source = crate::source!("../../../../tests/gpu/cluster.cu");
static HOPPER: Program = Program {
    is_arch_specific: true,
    ..Program::portable(CLUSTER, &[c"swap_shared"])
};
static WRONGLY_PORTABLE: Program = Program::portable(CLUSTER, &[c"swap_shared"]);

fn salt(value: usize) -> [Define; 1] {
    [("SALT", value)]
}

fn assert_has_entries(image: &[u8], program: &Program) {
    for entry in program.entries {
        let name = entry.to_bytes();
        let found = image.windows(name.len()).any(|bytes| bytes == name);
        assert!(found, "{entry:?} is not in {}", program.source.name);
    }
}

#[test]
fn the_key_changes_with_all_that_the_code_depends_on() {
    const fn file(name: &'static str, text: &'static str) -> Source {
        Source { name, text }
    }
    let base = Input {
        source: file("a.cu", "source"),
        headers: vec![file("a.cuh", "header")],
        target: "sm_90".into(),
        options: vec!["--define-macro=A=1".into()],
    };
    let changes: [fn(&mut Input); 7] = [
        |_| (),
        |input| input.source.text = "sourcf",
        |input| input.headers = vec![file("a.cuh", "headfr")],
        |input| input.headers = vec![file("b.cuh", "header")],
        |input| input.target = "sm_90a".into(),
        |input| input.target = "compute_90".into(),
        |input| input.options[0].push('0'),
    ];
    let mut keys = std::collections::HashSet::from([cache_key("12.8", &base)]);
    for (index, change) in changes.iter().enumerate() {
        let mut input = base.clone();
        change(&mut input);
        assert!(keys.insert(cache_key("13.0", &input)), "change {index}");
    }
}

/// 8.0 takes the other branch of `decode`.
#[test]
#[ignore = "needs NVRTC"]
fn every_built_in_kernel_compiles_to_machine_code() {
    for capability in [80, 90, 100] {
        let compiler = Compiler::new(capability, None).unwrap();
        for program in BUILT_IN {
            let image = compiler.image(program.variant(&[])).unwrap();
            assert!(image.starts_with(ELF_MAGIC));
            assert_has_entries(&image, program);
        }
    }
}

#[test]
fn a_gpu_gets_its_own_machine_code_or_ptx_or_an_error_that_names_it() {
    let target = |gpu, program| target(gpu, &[75, 80, 90, 100, 120], program);
    assert_eq!(target(90, &HOPPER), Ok("sm_90a".into()));
    assert_eq!(target(90, BUILT_IN[0]), Ok("sm_90".into()));
    assert_eq!(target(103, BUILT_IN[0]), Ok("compute_100".into()));
    let error = target(70, BUILT_IN[0]).unwrap_err();
    assert!(matches!(error, Error::System(text) if text.contains("capability 7.0")));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_gpu_of_an_unknown_generation_gets_ptx() {
    let compiler = Compiler::new(990, None).unwrap();
    for program in BUILT_IN {
        let image = compiler.image(program.variant(&[])).unwrap();
        let text = std::ffi::CStr::from_bytes_with_nul(&image).unwrap();
        assert!(text.to_str().unwrap().contains(".target sm_"));
        assert_has_entries(&image, program);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn hoppers_own_instructions_compile_only_for_sm_90a() {
    let compiler = Compiler::new(90, None).unwrap();
    assert_has_entries(&compiler.image(HOPPER.variant(&salt(1))).unwrap(), &HOPPER);
    let error = compiler
        .image(WRONGLY_PORTABLE.variant(&salt(1)))
        .unwrap_err();
    assert!(error.to_string().contains("wgmma"), "{error}");
}

#[test]
#[ignore = "needs NVRTC"]
fn an_error_has_the_compilers_message() {
    let compiler = Compiler::new(90, None).unwrap();
    let error = compiler.image(HOPPER.variant(&[])).unwrap_err().to_string();
    assert!(
        error.contains("cluster.cu(") && error.contains("SALT"),
        "{error}"
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn each_variant_is_compiled_once_and_again_if_its_entry_is_damaged() {
    let directory = tempfile::tempdir().unwrap();
    let image = |value| {
        let compiler = Compiler::new(90, Some(Cache::new(directory.path()))).unwrap();
        compiler.image(HOPPER.variant(&salt(value))).unwrap()
    };
    let entries = || {
        fs::read_dir(&directory)
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let cold = image(1);
    let entry = entries().next().unwrap();
    // Compiling ends with a new file under the entry's name.
    let inode = || fs::metadata(&entry).unwrap().ino();
    let first = inode();
    assert_eq!((image(1), inode()), (cold.clone(), first));

    fs::write(&entry, "damaged").unwrap();
    assert_eq!(image(1), cold);
    assert_ne!(inode(), first);

    assert_ne!(image(2), cold);
    assert_eq!(entries().count(), 2);
}
