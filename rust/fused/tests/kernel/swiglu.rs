//! SwiGLU by itself against a reference in f64, and in the fused GEMM against itself.

use std::iter::zip;
use std::sync::Arc;

use te_overlap_device::DType::{Bf16, E4M3, E5M2, F16};
use te_overlap_device::{DType, Device, Result, Stream, open_host};
use te_overlap_fused::Form::{KMajor, MnMajor, SplitAccumulation};
use te_overlap_fused::{Generation, Pass, Swiglu};
use te_overlap_gemm::RawTensor;
use te_overlap_plan::Operation;

use crate::buffer::Buffer;
use crate::case::{Case, Ending, GUARD, SCALES, Variant};
use crate::gpu::on_gpu;
use crate::numbers::{decode, encode, numbers};
use crate::streams::{Call, Peers, Streams};

/// Of a result in FP8. The largest gradients then saturate E4M3.
const SCALE: f32 = 24.5;
/// What the results hold at first: a NaN in every type.
const UNWRITTEN: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Forward,
    Backward,
    /// Backward into this FP8 type, and whether also into the transpose.
    Cast(DType, bool),
}

#[derive(Clone, Copy, Debug)]
struct SwigluCase {
    gemm: Case,
    way: Way,
}

/// Each way at each width and form, on shapes that are ragged in every dimension.
fn cases(scale: usize) -> Vec<SwigluCase> {
    let mut cases = Vec::new();
    for (form, width, types, way) in [
        (KMajor, 256, [Bf16; 3], Way::Forward),
        (MnMajor, 256, [Bf16; 3], Way::Backward),
        (
            SplitAccumulation,
            192,
            [E5M2, E4M3, Bf16],
            Way::Cast(E5M2, true),
        ),
        (KMajor, 192, [F16; 3], Way::Forward),
        (KMajor, 256, [E4M3, E4M3, Bf16], Way::Forward),
        (SplitAccumulation, 128, [E4M3, E4M3, Bf16], Way::Forward),
        (SplitAccumulation, 192, [E4M3, E4M3, F16], Way::Forward),
        (MnMajor, 192, [F16; 3], Way::Backward),
        (MnMajor, 128, [Bf16; 3], Way::Backward),
        (SplitAccumulation, 192, [E5M2, E4M3, Bf16], Way::Backward),
        (
            SplitAccumulation,
            192,
            [E5M2, E4M3, F16],
            Way::Cast(E5M2, false),
        ),
        (
            SplitAccumulation,
            128,
            [E4M3, E4M3, Bf16],
            Way::Cast(E4M3, true),
        ),
        (KMajor, 128, [E4M3, E4M3, Bf16], Way::Cast(E4M3, true)),
        (KMajor, 256, [E5M2, E4M3, Bf16], Way::Cast(E5M2, true)),
    ] {
        let ending = Ending::Plain;
        let variant = Variant {
            form,
            width,
            types,
            ending,
        };
        // A cast needs rows in fours.
        let odd = usize::from(matches!(way, Way::Forward | Way::Backward));
        for (ranks, slot_rows, m, k) in [
            (2, 4 - 3 * odd, 16, 16),
            (3, 132 * scale + odd, width * scale + 48, 144),
            (8, 40 * scale, 2 * width * scale, 1168),
        ] {
            let (operation, rank, sums) = (Operation::GatherGemm, cases.len() % ranks, false);
            let gemm = Case {
                variant,
                operation,
                rank,
                ranks,
                slot_rows,
                m,
                k,
                sums,
            };
            cases.push(SwigluCase { gemm, way });
        }
    }
    cases
}

/// A SwiGLU's tensors. All that it writes has a guard behind it.
struct Tensors {
    product: Buffer,
    /// Of a backward pass.
    gate_up: Buffer,
    result: Buffer,
    transpose: Buffer,
    /// The scale, the `scale_inv` and the amax.
    words: Buffer,
}

impl Tensors {
    /// All that a SwiGLU may write.
    fn read(&self) -> [Vec<u8>; 3] {
        [&self.result, &self.transpose, &self.words].map(Buffer::read)
    }
}

fn guarded(device: &Arc<dyn Device>, bytes: &[u8]) -> Buffer {
    Buffer::new(device, &[bytes, &[UNWRITTEN; GUARD]].concat())
}

impl SwigluCase {
    /// The rows, the columns of gate, the 16-bit type and the result's.
    fn sizes(&self) -> (usize, usize, DType, DType) {
        let (gemm, dtype) = (&self.gemm, self.gemm.variant.types[2]);
        let rows = gemm.ranks * gemm.slot_rows;
        match self.way {
            Way::Forward => (rows, gemm.m / 2, dtype, dtype),
            Way::Backward => (rows, gemm.m, dtype, dtype),
            Way::Cast(fp8, _) => (rows, gemm.m, dtype, fp8),
        }
    }

    /// A backward pass's gate and up, from -10 to 10 in all of the type's bits.
    fn gate_up(&self) -> Vec<f32> {
        let (rows, width, dtype, _) = self.sizes();
        let digits = numbers(7, 12 * rows * width);
        let value = |digits: &[f32]| digits.iter().fold(0.0, |sum, it| sum / 5.0 + 4.0 * it);
        decode(
            dtype,
            &encode(dtype, &Vec::from_iter(digits.chunks(6).map(value))),
        )
    }

    fn tensors(&self, device: &Arc<dyn Device>, product: &[u8]) -> Result<(Tensors, Swiglu)> {
        let (rows, width, dtype, result_type) = self.sizes();
        let columns = if self.way == Way::Forward {
            width
        } else {
            2 * width
        };
        let unwritten = || {
            guarded(
                device,
                &vec![UNWRITTEN; rows * columns * result_type.size()],
            )
        };
        let tensors = Tensors {
            product: guarded(device, product),
            gate_up: guarded(device, &encode(dtype, &self.gate_up())),
            result: unwritten(),
            transpose: unwritten(),
            words: Buffer::of_f32(device, &[SCALE, 0.0, 0.0]),
        };
        let matrix =
            |buffer: &Buffer, columns| RawTensor::new(buffer.address(), rows, columns, dtype);
        let (mut result, words) = (matrix(&tensors.result, columns), tensors.words.address());
        (result.dtype, result.scale) = (result_type, words);
        (result.rowwise.scale_inv, result.amax) = (words + 4, words + 8);
        if let Way::Cast(_, true) = self.way {
            result.columnwise.data = tensors.transpose.address();
        }
        let (product, gate_up) = (
            matrix(&tensors.product, self.gemm.m),
            matrix(&tensors.gate_up, 2 * width),
        );
        // SAFETY: the buffers have these sizes, and wait for the device.
        let swiglu = unsafe {
            match self.way {
                Way::Forward => Swiglu::forward(product, result)?,
                _ => Swiglu::backward(gate_up, product, result)?,
            }
        };
        Ok((tensors, swiglu))
    }

    /// The result before any rounding.
    fn reference(&self, product: &[f32]) -> Vec<f64> {
        let (_, width, ..) = self.sizes();
        let gate_up = if self.way == Way::Forward {
            product.to_vec()
        } else {
            self.gate_up()
        };
        let silu = |gate: f64| gate / (1.0 + (-gate).exp());
        let of_row = |(row, values): (usize, &[f32])| {
            let at = |column: usize| f64::from(values[column]);
            let incoming = |column: usize| f64::from(product[row * width + column]);
            let slope = |gate| (silu(gate + 1e-6) - silu(gate - 1e-6)) / 2e-6;
            let value = |column| match (self.way, column < width) {
                (Way::Forward, true) => Some(silu(at(column)) * at(width + column)),
                (Way::Forward, false) => None,
                (_, true) => Some(incoming(column) * slope(at(column)) * at(width + column)),
                (_, false) => Some(incoming(column - width) * silu(at(column - width))),
            };
            Vec::from_iter((0..2 * width).filter_map(value))
        };
        gate_up
            .chunks(2 * width)
            .enumerate()
            .flat_map(of_row)
            .collect()
    }

    /// Runs it by itself, checks what it writes, and returns that.
    fn check_alone(&self, device: &Arc<dyn Device>, product: &[f32]) -> Result<[Vec<u8>; 3]> {
        let (rows, _, dtype, result_type) = self.sizes();
        let (tensors, swiglu) = self.tensors(device, &encode(dtype, product))?;
        // A graph may be the first to need it, if it alone has library GEMMs.
        let stream = device.create_stream(0)?;
        // SAFETY: see `tensors`.
        let mut graph = unsafe {
            device.begin_capture(stream.stream())?;
            device.launch(&swiglu, stream.stream())?;
            device.end_capture(stream.stream())?
        };
        graph.replay(stream.stream())?;
        let written = tensors.read();
        let (values, guard) = written[0].split_at(written[0].len() - GUARD);
        assert_eq!(guard, [UNWRITTEN; GUARD], "{self:?}");
        let (mut wanted_transpose, mut wanted_words) =
            (vec![UNWRITTEN; written[1].len()], [SCALE, 0.0, 0.0]);
        if let Way::Cast(_, transposes) = self.way {
            let uncast = Self {
                way: Way::Backward,
                ..*self
            };
            let [in_16_bits, _, words] = uncast.check_alone(device, product)?;
            let in_16_bits = decode(dtype, &in_16_bits[..2 * values.len()]);
            let scaled = Vec::from_iter(in_16_bits.iter().map(|value| value * SCALE));
            assert!(
                values == encode(result_type, &scaled),
                "the cast of {self:?}"
            );
            wanted_words = [SCALE, SCALE.recip(), decode(DType::F32, &words)[2]];
            let columns = values.len() / rows;
            for (index, &byte) in values.iter().enumerate().filter(|_| transposes) {
                wanted_transpose[index % columns * rows + index / columns] = byte;
            }
        } else {
            // Half a unit in the last place, and fp32's own errors. The slope cancels near its zero.
            let rounding = 1.01 / if dtype == Bf16 { 256.0 } else { 2048.0 };
            for (found, wanted) in zip(decode(dtype, values), self.reference(product)) {
                let error = (f64::from(found) - wanted).abs();
                assert!(
                    error <= rounding * wanted.abs() + 3e-5,
                    "{found} for {wanted} in {self:?}"
                );
                wanted_words[2] = wanted_words[2].max(found.abs());
            }
        }
        assert!(written[1] == wanted_transpose, "the transpose of {self:?}");
        assert_eq!(tensors.words.read_f32(), wanted_words, "{self:?}");
        Ok(written)
    }

    fn compile(&self, device: &Arc<dyn Device>) -> Result<()> {
        let (tensors, swiglu) = self.tensors(device, &[])?;
        let fused = (self.gemm).call(&**device, [0, 0, tensors.product.address(), 0], [0; 2]);
        let fused = fused.then(swiglu, self.gemm.slot_rows).unwrap();
        fused.variant(self.gemm.variant.width).compile(&**device)
    }

    fn check(&self, device: &Arc<dyn Device>, calls: &[Call]) -> Result<()> {
        let (gemm, (rows, ..), [x_type, w_type, d_type]) =
            (&self.gemm, self.sizes(), self.gemm.variant.types);
        // The products are exact, and most lie where the sigmoid bends.
        let x = Vec::from_iter(numbers(1, rows * gemm.k).iter().map(|it| it / 16.0));
        let w = numbers(2, gemm.m * gemm.k);
        let product = gemm.product(&x, &w, vec![0.0; rows * gemm.m]);
        let wanted = self.check_alone(device, &product)?;

        let plan = gemm.plan(Generation::of(device.info()).unwrap());
        let streams = Streams::new(device, &plan, &encode(x_type, &x))?;
        let (w, scales) = (
            Buffer::new(device, &encode(w_type, &w)),
            Buffer::of_f32(device, &SCALES),
        );
        let (unwritten, starved) = (
            vec![UNWRITTEN; 2 * product.len()],
            Buffer::new(device, &[0; 4]),
        );
        for call in calls {
            let x = Buffer::new(device, &encode(x_type, &gemm.at_first(&x, true)));
            let (tensors, swiglu) = self.tensors(device, &unwritten)?;
            let addresses = [x.address(), w.address(), tensors.product.address(), 0];
            let fused = gemm.call(&**device, addresses, [0, 4].map(|at| scales.address() + at));
            let mut launch = streams.launch(fused.then(swiglu, gemm.slot_rows).unwrap(), call);
            launch.starved = starved.address();
            // SAFETY: every range has the problem's size, and the buffers wait for the device.
            unsafe {
                streams.run_first(&launch, call)?;
                assert!(
                    call.peers.are_late() || tensors.read() == wanted,
                    "{self:?}"
                );
                launch.queue(Pass::Retry, &**device, Stream::NULL)?;
            }
            assert!(tensors.read() == wanted, "{self:?}, {:?}", call.peers);
            let stored = if self.way == Way::Forward {
                &encode(d_type, &product)
            } else {
                &unwritten
            };
            let same = |found, wanted| {
                decode(d_type, found)
                    .iter()
                    .zip(decode(d_type, wanted))
                    .all(|(a, b)| *a == b || (a.is_nan() && b.is_nan()))
            };
            assert!(
                same(
                    &tensors.product.read(),
                    &[stored, &[UNWRITTEN; GUARD][..]].concat()
                ),
                "the product of {self:?}"
            );
        }
        Ok(())
    }
}

#[test]
fn the_twin_is_right_and_has_the_same_bits_in_the_fused_gemm() {
    let calls = [Peers::Prompt, Peers::PartlyLate].map(|peers| Call::alone(1, peers));
    for case in &cases(1)[..9] {
        case.check(&open_host(1), &calls).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn the_kernel_is_right_and_has_the_same_bits_in_the_fused_gemm() {
    on_gpu(|gpu| {
        // Compiling takes seconds for each variant.
        std::thread::scope(|scope| {
            for case in cases(1).into_iter().step_by(3) {
                scope.spawn(move || case.compile(gpu).unwrap());
            }
        });
        // With one cluster, many tiles go through the storers. 100 do not fit at once.
        for (scale, clusters) in [(1, [1, 2, 3]), (3, [100, 1, 100])] {
            let calls = zip(clusters, [Peers::Prompt, Peers::Late, Peers::PartlyLate]);
            let calls = Vec::from_iter(calls.map(|(clusters, peers)| Call::alone(clusters, peers)));
            cases(scale)
                .iter()
                .try_for_each(|case| case.check(gpu, &calls))?;
        }
        Ok(())
    });
}
