//! Compares the bandwidth of the sum over ranks with that of a plain copy on the same device.

use std::time::Instant;

use te_overlap_device::{DType, Result, Sum, open_device};

/// All parts of one sum together, which is far more than a GPU's cache holds.
const BYTES: usize = 512 << 20;
const REPEATS: u32 = 50;

fn main() -> Result<()> {
    let device = open_device(None, 0)?;
    let owned = device.create_stream(0)?;
    let stream = owned.stream();
    let (parts, output) = (device.allocate(BYTES)?, device.allocate(BYTES)?);
    let gbps = |bytes: usize, queue: &dyn Fn() -> Result<()>| -> Result<f64> {
        queue()?;
        device.finish_stream(stream)?;
        let start = Instant::now();
        (0..REPEATS).try_for_each(|_| queue())?;
        device.finish_stream(stream)?;
        Ok(bytes as f64 * f64::from(REPEATS) / start.elapsed().as_secs_f64() / 1e9)
    };

    // SAFETY: both allocations have this size, and outlive the wait.
    let copy = || unsafe { device.copy(output.address(), parts.address(), BYTES, stream) };
    let copy_gbps = gbps(2 * BYTES, &copy)?;
    println!(
        "{}: a copy reads and writes {copy_gbps:.0} GB/s",
        device.info().name
    );
    for input_type in [
        DType::Bf16,
        DType::F16,
        DType::F32,
        DType::E4M3,
        DType::E5M2,
    ] {
        for ranks in [2, 4, 8] {
            let output_type = if input_type.is_fp8() {
                DType::Bf16
            } else {
                input_type
            };
            let sum = Sum {
                ranks,
                rank: 0,
                own: parts.address(),
                others: parts.address(),
                stride: BYTES / ranks,
                count: BYTES / ranks / input_type.size(),
                input_type,
                scales: if input_type.is_fp8() {
                    parts.address()
                } else {
                    0
                },
                invert_scales: false,
                output: output.address(),
                output_type,
            };
            // SAFETY: the parts fill one allocation, and the sum fits the other.
            let queue = || unsafe { device.launch(&sum, stream) };
            let rate = gbps(BYTES + sum.count * output_type.size(), &queue)?;
            println!(
                "{input_type} over {ranks} ranks: {rate:.0} GB/s, {:.0}%",
                100.0 * rate / copy_gbps
            );
        }
    }
    Ok(())
}
