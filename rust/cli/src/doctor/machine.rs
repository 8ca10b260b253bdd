//! Checks that need no ranks: the GPUs and the installed software.

use std::path::PathBuf;

use te_overlap::comm_gemm::cublasmp_version;
use te_overlap_device::Gpu;
use te_overlap_userbuffers::Nccl;

use super::check::{Check, Status};
use crate::run::library::{self, NoLibrary};
use crate::run::{named_library, search};

pub fn gpus(gpus: &[Gpu]) -> Vec<Check> {
    let (mut checks, mut gaps) = (Vec::new(), Vec::new());
    for (index, gpu) in gpus.iter().enumerate() {
        let text = format!(
            "{}, compute capability {}, {} SMs, {} MiB",
            gpu.name, gpu.compute_capability, gpu.sms, gpu.memory_mib
        );
        let exclusive =
            format!("{text}; its compute mode admits one process and one context at most");
        let verdict = gpu.shareable.then_some(text).ok_or(exclusive);
        let remedy = "Give each rank a GPU of its own, or ask for the default compute mode. \
                      Without that, a group that spans hosts aborts on a failure, even in `nan` or \
                      `restart` mode.";
        let name = format!("GPU {index}");
        checks.push(Check::new(&name, verdict, Status::Absent, remedy));
        let others = (0..gpus.len()).filter(|it| *it != index && !gpu.peers.contains(it));
        let others = Vec::from_iter(others);
        gaps.extend((!others.is_empty()).then(|| format!("{name} cannot reach {others:?}")));
    }
    let verdict = match gpus.len() {
        0 => return checks,
        1 => Ok("one GPU is visible, so the ranks below share it".into()),
        count if gaps.is_empty() => Ok(format!("all {count} GPUs reach each other")),
        _ => Err(gaps.join("\n")),
    };
    let remedy = "Keep each tensor-parallel group to GPUs that reach each other (`nvidia-smi topo \
                  -m`). Other groups go through NCCL.";
    checks.push(Check::new("peer access", verdict, Status::Absent, remedy));
    checks
}

pub fn libraries() -> [Check; 2] {
    // Where a library is missing, its error says what to install.
    let check = |name, version: te_overlap::Result<i32>, remedy| {
        let dotted = |it| format!("{}.{}.{}", it / 10_000, it / 100 % 100, it % 100);
        let verdict = version.map(dotted).map_err(|error| error.to_string());
        Check::new(name, verdict, Status::Absent, remedy)
    };
    let nccl = Nccl::load().and_then(|nccl| nccl.version());
    let for_nccl = "Only for ranks that cannot map each other's memory. A job uses its \
                    framework's NCCL, which this command does not see.";
    let for_cublasmp = "Only for TE_OVERLAP_BACKEND=cublasmp, with nvidia-cublasmp-cu13 or -cu12.";
    [
        check("NCCL library", nccl, for_nccl),
        check("cuBLASMp", cublasmp_version(), for_cublasmp),
    ]
}

pub fn transformer_engine(named: Option<PathBuf>) -> Vec<Check> {
    let directory = named.or_else(|| search::installed_te(None));
    let found = directory.as_ref().map(|it| it.display().to_string());
    let found = found.ok_or("python3 does not find transformer_engine".into());
    let remedy = "Activate the environment that has Transformer Engine, or pass --te DIR.";
    let mut checks = vec![Check::new("TE", found, Status::Absent, remedy)];
    if let Some(directory) = directory {
        let (verdict, remedy) = match library::choose(Some(&directory), named_library()) {
            Ok(Some(library)) => (Ok(format!("{} fits", library.display())), None),
            Ok(None) => (Ok("te-overlap is built into this TE".into()), None),
            Err(NoLibrary(cause, remedy)) => (Err(cause), remedy),
        };
        let remedy = &remedy.unwrap_or("Check --te and TE_OVERLAP_LIBRARY.".into());
        let check = Check::new("library for TE", verdict, Status::Problem, remedy);
        checks.push(check);
    }
    checks
}
