//! The fused GEMM's kernel.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use te_overlap_device::{Address, Argument, Device, Grid, HostTwin, Kernel};
use te_overlap_device::{DeviceKind, Launcher, Program, Result, open_device, source};

use crate::case::{cases, variants};
use crate::streams::{Call, Peers, Work};
use crate::whole::WholeCase;

/// Runs one test at a time, since each wants all SMs.
pub fn on_gpu(test: impl FnOnce(&Arc<dyn Device>) -> Result<()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    test(&open_device(Some(DeviceKind::Cuda), 0).unwrap()).unwrap();
}

/// Compiling takes seconds for each variant.
fn compile_all(gpu: &Arc<dyn Device>) {
    std::thread::scope(|scope| {
        for variant in variants(&**gpu) {
            scope.spawn(move || cases(variant, 1)[0].compile(&**gpu).unwrap());
        }
    });
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn tiles_wait_or_give_up_and_each_is_stored_once() {
    let calls = |clusters: [usize; 3]| {
        let peers = [Peers::Prompt, Peers::Late, Peers::PartlyLate, Peers::Prompt];
        [0, 1, 2, 3].map(|index| Call::alone(clusters[index % 3], peers[index]))
    };
    on_gpu(|gpu| {
        compile_all(gpu);
        for variant in variants(&**gpu) {
            // With one cluster, many tiles go through each array of barriers. 100 do not fit at once.
            for (scale, clusters) in [(1, [1, 2, 3]), (3, [100, 100, 1])] {
                for case in cases(variant, scale) {
                    case.check(gpu, &calls(clusters))?;
                }
            }
        }
        Ok(())
    });
}

/// Flags come at about the time at which waits give up, so that SMs see them in different orders.
#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn each_tile_is_stored_once_when_flags_race_with_giving_up() {
    let call = |index: u64| Call::alone(60, Peers::Racing(2 + 3 * index));
    on_gpu(|gpu| {
        // This variant accumulates.
        for case in cases(variants(&**gpu)[2], 3) {
            case.check(gpu, &Vec::from_iter((0..24).map(call)))?;
        }
        Ok(())
    });
}

/// More than half of an SM's, so that no two blocks share one.
const RIVAL_SHARED_BYTES: u32 = 128 << 10;

static RIVAL: Program = Program {
    source: source!("rival.cu"),
    headers: &[],
    entries: &[c"hold_sms"],
    is_arch_specific: false,
    max_shared_bytes: RIVAL_SHARED_BYTES,
};

struct HoldSms {
    sms: u32,
    words: Address,
}

impl Kernel for HoldSms {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let grid = Grid {
            shared_bytes: RIVAL_SHARED_BYTES,
            ..Grid::new(self.sms, 1)
        };
        // SAFETY: it is the kernel's parameter, and the caller vouches for the words.
        unsafe { RIVAL.launch(gpu, grid, &[Argument::of(&self.words)]) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        unreachable!("the test runs it only on a GPU")
    }
}

/// The rival ends only after the GEMM has. That may not give up a wait, unless its rows wait for
/// clusters that cannot start.
#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn it_finishes_on_the_sms_that_another_kernel_leaves() {
    on_gpu(|gpu| {
        // A first launch would wait for the rival.
        let summing = Vec::from_iter(
            cases(variants(&**gpu)[0], 4)
                .into_iter()
                .filter(|case| case.sums),
        );
        let all_clusters = gpu.info().sms / 2;
        let whole = WholeCase::of_many_tiles();
        whole.check(gpu, all_clusters, &|work| work())?;
        for case in &summing {
            case.check(
                gpu,
                &[Call::alone(
                    all_clusters,
                    Peers::BehindStart { lacks_sms: false },
                )],
            )?;
        }
        let (all, stream) = (
            u32::try_from(gpu.info().sms).unwrap(),
            gpu.create_stream(0)?,
        );
        for sms in [all / 4 * 2, all - 2] {
            let (mapping, memory) = gpu.allocate_host(4096)?;
            let word = |index: u32| mapping.word::<AtomicU32>(4 * index as usize);
            let holding = || (1..=sms).all(|block| word(block).load(SeqCst) == 1);
            let around = |work: Work| {
                let (words, start) = (memory.address(), Instant::now());
                word(0).store(0, SeqCst);
                // SAFETY: there is a word for each block, and they outlive the wait.
                unsafe { gpu.launch(&HoldSms { sms, words }, stream.stream())? };
                while !holding() {
                    assert!(
                        start.elapsed() < Duration::from_secs(5),
                        "the rival has not started"
                    );
                }
                let (outcome, has_held) = (work(), holding());
                word(0).store(1, SeqCst);
                assert!(has_held, "the GEMM ended only after the rival had given up");
                outcome.and(gpu.finish_stream(stream.stream()))
            };
            let call = Call {
                around: &around,
                ..Call::alone(all_clusters, Peers::Prompt)
            };
            for case in cases(variants(&**gpu)[0], 4)
                .into_iter()
                .filter(|case| case.slot_rows > 1)
            {
                case.check(gpu, &[call])?;
            }
            whole.check(gpu, all_clusters, &around)?;
            let peers = Peers::BehindStart { lacks_sms: true };
            for case in &summing {
                case.check(gpu, &[Call { peers, ..call }])?;
            }
        }
        Ok(())
    });
}
