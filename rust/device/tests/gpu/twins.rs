//! Built-in kernels give the same bits as their host twins.

use std::fmt::Debug;
use std::sync::Arc;

use te_overlap_device::{
    Address, CopyColumns, DType, Device, DeviceKind, FoldMax, Kernel, Poison, Result,
    ScaleFromAmax, Sum,
};
use te_overlap_device::{Compare, Magnitudes, Rounding, Tolerance, Values};

use crate::common::Buffer;
use crate::on_gpu;

/// Runs a kernel on both devices, on memory that holds `before`, and returns what both leave there.
/// `kernel` gets the memory's address, and must stay within it.
fn compare<K: Kernel + Debug>(
    gpu: &Arc<dyn Device>,
    before: &[u8],
    kernel: impl Fn(Address) -> K,
) -> Result<Vec<u8>> {
    let run = |device: &Arc<dyn Device>| {
        let (memory, stream) = (Buffer::new(device, before), device.create_stream(0)?);
        // SAFETY: the kernel stays within the buffer, which waits for the device.
        unsafe { device.launch(&kernel(memory.address()), stream.stream()) }.map(|()| memory.read())
    };
    let host = te_overlap_device::open_device(Some(DeviceKind::Host), 0)?;
    let (actual, expected) = (run(gpu)?, run(&host)?);
    let difference = (0..before.len()).find(|&index| actual[index] != expected[index]);
    assert_eq!(
        difference,
        None,
        "the first byte that differs, in {:?}",
        kernel(0)
    );
    Ok(actual)
}

/// Seeded values of either sign from 2^-20 to 2^4, some of which FP8 and fp16 round to subnormals
/// and to zero.
fn elements(dtype: DType, count: usize) -> Vec<u8> {
    let mut state = 1_u32;
    let mut next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let exponent = 107 + (state >> 16) % 24;
        f32::from_bits(state & 0x807f_ffff | exponent << 23)
    };
    let values: Vec<_> = (0..count).map(|_| next()).collect();
    let mut bytes = vec![0; count * dtype.size()];
    dtype.encode(&values, &mut bytes);
    bytes
}

/// A sum's memory is a row of cells of this many bytes: the scales, the output, the own part and
/// then all parts.
const CELL: usize = 16 << 10;

#[derive(Clone, Copy)]
struct SumCase {
    parts: usize,
    count: usize,
    /// In elements, from the start of each cell. Other than 0, it keeps the kernel from vectors.
    offset: usize,
    invert_scales: bool,
    /// Where the types allow it.
    in_place: bool,
}

const SUM_CASES: [SumCase; 5] = {
    let plain = SumCase {
        parts: 4,
        count: 4000,
        offset: 0,
        invert_scales: false,
        in_place: false,
    };
    [
        plain,
        SumCase {
            parts: 1,
            count: 1,
            ..plain
        },
        SumCase {
            parts: 2,
            count: 1037,
            in_place: true,
            ..plain
        },
        SumCase {
            parts: 3,
            count: 777,
            offset: 1,
            ..plain
        },
        SumCase {
            parts: 9,
            count: 3999,
            invert_scales: true,
            ..plain
        },
    ]
};

fn compare_sum(gpu: &Arc<dyn Device>, input: DType, output: DType, case: SumCase) -> Result<()> {
    let before = [
        elements(DType::F32, 2 * CELL / DType::F32.size()),
        elements(input, (1 + case.parts) * CELL / input.size()),
    ]
    .concat();
    let after = compare(gpu, &before, |start| {
        let cell = |index: usize, dtype: DType| start + index * CELL + case.offset * dtype.size();
        Sum {
            ranks: case.parts,
            rank: case.parts / 2,
            own: cell(2, input),
            others: cell(3, input),
            stride: CELL,
            count: case.count,
            input_type: input,
            scales: if input.is_fp8() { start } else { 0 },
            invert_scales: case.invert_scales,
            output: cell(
                if case.in_place && input == output {
                    2
                } else {
                    1
                },
                output,
            ),
            output_type: output,
        }
    })?;
    assert!(after != before);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn sums_of_all_types() {
    on_gpu(|gpu| {
        let outputs = [DType::F32, DType::F16, DType::Bf16];
        for input in outputs.into_iter().chain([DType::E4M3, DType::E5M2]) {
            for output in outputs {
                for case in SUM_CASES {
                    compare_sum(gpu, input, output, case)?;
                }
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn poison_with_and_without_an_alarm() {
    on_gpu(|gpu| {
        for (alarm, poisoned) in [(0, 0), (1, 4999)] {
            let mut before = vec![0; 6000];
            before[0] = alarm;
            let after = compare(gpu, &before, |start| Poison {
                alarm: start,
                at: start + 7,
                bytes: 4999,
            })?;
            assert_eq!(
                after.iter().filter(|&&byte| byte == u8::MAX).count(),
                poisoned
            );
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn fold_max_either_way() {
    on_gpu(|gpu| {
        let bytes = |values: [f32; 2]| values.map(f32::to_ne_bytes).concat();
        for values in [[1.5, 2.5], [2.5, 1.5], [2.5, f32::NAN]] {
            let after = compare(gpu, &bytes(values), |start| FoldMax {
                into: start,
                from: start + 4,
            })?;
            assert_eq!(after, bytes([2.5, 0.0]));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn scales_from_amaxes() {
    on_gpu(|gpu| {
        let bytes = |values: [f32; 3]| values.map(f32::to_ne_bytes).concat();
        for ([first, second], epsilon, is_power_of_two, scale) in [
            ([3.0, 7.0], 0.0, false, 64.0),
            ([3.0, 1.0], 0.0, true, 128.0),
            ([0.0, 0.0], 0.0, false, 1.0),
            ([0.0, 0.0], 0.5, false, 896.0),
            ([f32::INFINITY, 1.0], 0.0, false, 1.0),
            ([1e-40, 0.0], 0.0, false, f32::MAX),
        ] {
            let after = compare(gpu, &bytes([first, second, 0.0]), |start| ScaleFromAmax {
                amaxes: start,
                count: 2,
                epsilon,
                largest: 448.0,
                is_power_of_two,
                scale: start + 8,
            })?;
            assert_eq!(after, bytes([first, second, scale]));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn columns_from_several_blocks() {
    on_gpu(|gpu| {
        // Three blocks of 2 x 8 words, and then room for 2 x 16.
        let before = Vec::from_iter((0..80_u32).flat_map(u32::to_ne_bytes));
        let after = compare(gpu, &before, |start| CopyColumns {
            to: start + 4 * 48,
            to_pitch: 16,
            from: start,
            block_columns: 8,
            first: 5,
            rows: 2,
            columns: 13,
        })?;
        let second_row = Vec::from_iter(after[4 * 64..].iter().step_by(4).copied());
        assert_eq!(
            second_row,
            [
                13, 14, 15, 24, 25, 26, 27, 28, 29, 30, 31, 40, 41, 77, 78, 79
            ]
        );
        Ok(())
    });
}

const EVERY_FLOAT: [DType; 5] = [
    DType::F32,
    DType::F16,
    DType::Bf16,
    DType::E4M3,
    DType::E5M2,
];

#[test]
#[ignore = "needs a GPU"]
fn magnitudes_and_tolerances() {
    const COUNT: usize = 1000;
    on_gpu(|gpu| {
        for dtype in EVERY_FLOAT {
            // A scale, the bounds and the values, of which the first is NaN.
            let mut before = elements(DType::F32, 1 + COUNT);
            let first_value = before.len();
            before.extend(elements(dtype, COUNT));
            before[first_value..][..dtype.size()].fill(0xff);
            let values = |start: Address| Values {
                scale: start,
                ..Values::new(start + first_value, COUNT, dtype)
            };
            let unsigned = compare(gpu, &before, |start| Magnitudes {
                from: values(start),
                to: start + first_value,
            })?;
            assert_ne!(unsigned, before);
            let rounding = Rounding {
                growth: 0.3,
                relative: 0.01,
                absolute: 1e-4,
                smallest: 1e-3,
                largest: 8.0,
            };
            let after = compare(gpu, &before, |start| Tolerance {
                values: values(start),
                bounds: start + 4,
                rounding,
            })?;
            assert_eq!(after[4..8], f32::INFINITY.to_ne_bytes());
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn comparisons_find_the_first_wrong_element() {
    const COUNT: usize = 1000;
    // The finding, the scratch word, an alarm that has sounded, and then the bounds.
    const BOUNDS: usize = 64;
    on_gpu(|gpu| {
        for (dtype, is_bounded) in EVERY_FLOAT
            .into_iter()
            .flat_map(|it| [(it, true), (it, false)])
        {
            let mut actual = [1.0; COUNT];
            (actual[100], actual[700], actual[900]) = (1.25, f32::NAN, 2.0);
            let mut before = vec![0; BOUNDS];
            before[56] = 1;
            before.extend([0.3_f32.to_ne_bytes(); COUNT].concat());
            let (first_value, bytes) = (before.len(), COUNT * dtype.size());
            before.resize(first_value + 2 * bytes, 0);
            dtype.encode(&[actual, [1.0; COUNT]].concat(), &mut before[first_value..]);
            if is_bounded {
                // The bits of a NaN that has been divided differ between the devices.
                before[BOUNDS + 4 * 700..][..4].copy_from_slice(&f32::INFINITY.to_ne_bytes());
            }
            let after = compare(gpu, &before, |start| Compare {
                actual: Values::new(start + first_value, COUNT, dtype),
                expected: start + first_value + bytes,
                bounds: if is_bounded { start + BOUNDS } else { 0 },
                scratch: start + 48,
                finding: start,
                tag: 5,
                call: 6,
                alarm: start + 56,
                holds_for_ever: false,
            })?;
            let index: u64 = if is_bounded { 900 } else { 100 };
            assert_eq!(after[..24], [5, 6, index].map(u64::to_ne_bytes).concat());
        }
        Ok(())
    });
}
