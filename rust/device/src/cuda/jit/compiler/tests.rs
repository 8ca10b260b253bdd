//! The ignored tests need NVRTC on `LD_LIBRARY_PATH`, and no GPU.

use std::fs;
use std::os::unix::fs::MetadataExt;

use te_overlap_plan::FusedForm;

use super::*;
use crate::dtype::DType;
use crate::kernel::{InstructionSet, Program};
use crate::kernels::{BUILT_IN, FusedVariant, fused};

const ELF_MAGIC: &[u8] = b"\x7fELF";

const CLUSTER: Program = Program {
    source: Source {
        name: "cluster.cu",
        text: include_str!("../../../../tests/gpu/cluster.cu"),
    },
    headers: &[],
    entries: &[c"cluster_from_launch", c"cluster_from_source"],
    instructions: InstructionSet::Sm90a,
    max_shared_bytes: None,
};
static HOPPER: Program = CLUSTER;
static WRONGLY_PORTABLE: Program = Program {
    instructions: InstructionSet::Portable,
    ..CLUSTER
};

fn salt(value: i64) -> [Define; 1] {
    let name = "SALT";
    [Define { name, value }]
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
        headers: const { &[file("a.cuh", "header")] },
        target: Target::Cubin(90),
        options: vec!["--define-macro=A=1".into()],
    };
    let changes: [fn(&mut Input); 7] = [
        |_| (),
        |input| input.source.text = "sourcf",
        |input| input.headers = const { &[file("a.cuh", "headfr")] },
        |input| input.headers = const { &[file("b.cuh", "header")] },
        |input| input.target = Target::CubinSm90a,
        |input| input.target = Target::Ptx(90),
        |input| input.options[0].push('0'),
    ];
    let mut keys = std::collections::HashSet::from([cache_key("12.8", &base)]);
    for (index, change) in changes.iter().enumerate() {
        let mut input = base.clone();
        change(&mut input);
        assert!(keys.insert(cache_key("13.0", &input)), "change {index}");
    }
}

/// 8.0 takes the other branch of `decode`, and NVRTC 12.8 does not know 10.3.
#[test]
#[ignore = "needs NVRTC"]
fn every_built_in_kernel_compiles_to_machine_code() {
    for capability in [80, 90, 103] {
        let compiler = Compiler::new(capability, None).unwrap();
        for program in BUILT_IN {
            let image = compiler.image(program.variant(&[])).unwrap();
            assert!(image.starts_with(ELF_MAGIC));
            assert_has_entries(&image, program);
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn each_form_of_the_fused_gemm_compiles() {
    use DType::{Bf16, E4M3, E5M2, F16};
    let compiler = Compiler::new(90, None).unwrap();
    for (form, [x_type, w_type, d_type], has_bias) in [
        (FusedForm::KMajor, [Bf16; 3], false),
        (FusedForm::MnMajor, [F16; 3], true),
        (FusedForm::SplitAccumulation, [E5M2, E4M3, Bf16], true),
    ] {
        let width = form.widths()[0];
        let variant = FusedVariant {
            form,
            width,
            x_type,
            w_type,
            d_type,
            has_bias,
        };
        let defines = variant.defines().unwrap();
        let image = compiler.image(fused::PROGRAM.variant(&defines)).unwrap();
        assert_has_entries(&image, &fused::PROGRAM);
    }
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
