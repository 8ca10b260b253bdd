//! A kernel that is not built in, and uses what only Hopper has.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use te_overlap_device::{Address, Argument, Grid, HostTwin, Kernel};
use te_overlap_device::{Launcher, Program, Result, source};

use crate::common::Buffer;
use crate::on_gpu;

const BLOCKS: u32 = 8;
const SHARED_BYTES: u32 = 200 << 10;
const WORDS: u32 = SHARED_BYTES / 4;

static PROGRAM: Program = Program {
    source: source!("cluster.cu"),
    headers: &[],
    entries: &[c"swap_shared"],
    is_arch_specific: true,
    max_shared_bytes: SHARED_BYTES,
};

struct SwapShared {
    salt: u32,
    output: Address,
}

impl Kernel for SwapShared {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let grid = Grid {
            shared_bytes: SHARED_BYTES,
            ..Grid::new(BLOCKS, 128)
        };
        let arguments = [Argument::of(&self.output), Argument::of(&WORDS)];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the output.
        unsafe {
            gpu.launch(
                PROGRAM.variant(&[("SALT", self.salt as usize)]),
                0,
                grid,
                &arguments,
            )
        }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        unreachable!("the test runs it only on a GPU")
    }
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn blocks_of_a_cluster_read_each_others_shared_memory() {
    on_gpu(|gpu| {
        let stream = gpu.create_stream(0)?;
        for salt in [7, 1000] {
            let output = Buffer::new(gpu, &vec![0; (BLOCKS * SHARED_BYTES) as usize]);
            let kernel = SwapShared {
                salt,
                output: output.address(),
            };
            // SAFETY: the output has room for all blocks, and waits for the device.
            unsafe { gpu.launch(&kernel, stream.stream())? };
            let others = |block: u32| (0..WORDS).map(move |word| (block ^ 1) * WORDS + word + salt);
            let expected = (0..BLOCKS).flat_map(others).flat_map(u32::to_ne_bytes);
            assert!(output.read().into_iter().eq(expected), "{salt}");
        }
        Ok(())
    });
}

/// Runs the test above in processes of its own, which share a cache.
#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn kernels_run_cold_from_the_cache_and_after_damage_to_it() {
    const TEST: &str = "jit::blocks_of_a_cluster_read_each_others_shared_memory";
    let cache = tempfile::tempdir().unwrap();
    // Returns each entry's inode, which changes when it is compiled again.
    let run = || {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--ignored", "--exact", TEST]);
        let output = child
            .env("TE_OVERLAP_CACHE_DIR", cache.path())
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
        let entries = fs::read_dir(&cache).unwrap().map(Result::unwrap);
        BTreeMap::from_iter(entries.map(|entry| (entry.path(), entry.metadata().unwrap().ino())))
    };
    let cold = run();
    assert!(
        cold.len() > 2,
        "two variants and the built-in kernels: {cold:?}"
    );
    assert_eq!(run(), cold);
    for path in cold.keys() {
        fs::write(path, "damaged").unwrap();
    }
    let mended = run();
    assert!(cold.iter().all(|(path, &inode)| mended[path] != inode));
}
