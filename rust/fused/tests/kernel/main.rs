//! One rank's fused GEMM: the host twin here, and the kernel in `gpu`, which needs a GPU of compute
//! capability 9.0 and NVRTC:
//!
//! ```text
//! cargo test -p te-overlap-fused --test kernel -- --ignored
//! ```

#[path = "../../../device/tests/common/buffer.rs"]
#[allow(dead_code, reason = "the device's tests use the rest")]
mod buffer;
mod case;
mod gpu;
mod numbers;
mod streams;
mod swiglu;
mod whole;

use case::{cases, variants};
use streams::{Call, Peers};
use te_overlap_device::open_host;

#[test]
fn the_twins_tiles_wait_or_give_up_and_each_is_stored_once() {
    let peers = [Peers::Prompt, Peers::Late, Peers::PartlyLate, Peers::Prompt];
    for variant in variants(&*open_host(1)).into_iter().step_by(2) {
        for case in cases(variant, 1) {
            let calls = peers.map(|peers| Call::alone(1, peers));
            case.check(&open_host(1), &calls).unwrap();
        }
    }
}
