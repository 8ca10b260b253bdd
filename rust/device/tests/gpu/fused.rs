//! The fused GEMM's kernel.

use std::sync::Arc;

use te_overlap_device::Device;

use crate::common::fused::{Call, Peers, cases, variants};
use crate::on_gpu;

/// Compiling takes seconds for each variant.
fn load_all(gpu: &Arc<dyn Device>) {
    std::thread::scope(|scope| {
        for variant in variants() {
            scope.spawn(move || variant.load(&**gpu).unwrap());
        }
    });
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn tiles_wait_for_their_rows_or_give_up_and_are_made_again() {
    let calls = |clusters: [usize; 3]| {
        let peers = [Peers::Prompt, Peers::Late, Peers::Prompt];
        [0, 1, 2].map(|index| Call {
            clusters: clusters[index],
            peers: peers[index],
        })
    };
    on_gpu(|gpu| {
        load_all(gpu);
        for variant in variants() {
            // With one cluster, many tiles go through each ring of barriers. 100 do not fit at once.
            for (scale, clusters) in [(1, [1, 2, 3]), (3, [100, 100, 1])] {
                for case in cases(variant, scale) {
                    case.check(gpu, &calls(clusters))?;
                }
            }
        }
        Ok(())
    });
}
