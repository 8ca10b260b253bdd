//! GEMMs that run whole, against an fp32 product on the CPU.

use std::sync::Arc;

use te_overlap_device::DType::{self, Bf16, E4M3, E5M2, F16, F32};
use te_overlap_device::{Address, Device, Result, Stream, open_host};
use te_overlap_fused::{FusedCall, Generation, SM90, WholeGemm, WholeTiles};
use te_overlap_gemm::{Accumulation, RawOperands, RawTensor, Shape, swapped_if};

use crate::buffer::Buffer;
use crate::case::{GUARD, SCALES};
use crate::gpu::on_gpu;
use crate::numbers::{decode, encode, numbers};
use crate::streams::Work;

#[derive(Clone, Copy, Debug)]
pub struct WholeCase {
    /// TE's `transa` and `transb`.
    transposes: [bool; 2],
    /// Of A, B and D.
    types: [DType; 3],
    accumulate: bool,
    width: usize,
    shape: Shape,
    /// Of A.
    slices: usize,
}

const TN: [bool; 2] = [true, false];
const NN: [bool; 2] = [false, false];
const NT: [bool; 2] = [false, true];

const fn shape(m: usize, n: usize, k: usize) -> Shape {
    Shape { m, n, k }
}

/// Less than a tile; ragged, with fewer k blocks than a store has moves; ragged, with more.
const SHAPES: [Shape; 3] = [shape(8, 8, 16), shape(808, 328, 144), shape(296, 136, 1296)];

/// Each layout with each kind of result, at each width.
fn variants() -> Vec<WholeCase> {
    let mut cases = Vec::new();
    for (transposes, types, accumulate) in [
        (NT, [Bf16, Bf16, F32], true),
        (NT, [Bf16; 3], true),
        (NT, [F16, F16, F32], false),
        (NT, [F16; 3], true),
        (NN, [Bf16; 3], false),
        (NN, [Bf16; 3], true),
        (TN, [E4M3, E5M2, F32], true),
        (TN, [E4M3, E5M2, Bf16], true),
        (TN, [E4M3, E5M2, Bf16], false),
    ] {
        let (width, shape) = (0, SHAPES[0]);
        let case = WholeCase {
            transposes,
            types,
            accumulate,
            width,
            shape,
            slices: 1,
        };
        let widths = (SM90.whole_widths)(&case.call()).iter();
        cases.extend(widths.map(|&width| WholeCase { width, ..case }));
    }
    cases
}

impl WholeCase {
    /// It has more tiles than a GPU has SMs.
    pub fn of_many_tiles() -> Self {
        let shape = shape(2600, 2056, 80);
        Self {
            shape,
            ..variants()[0]
        }
    }

    fn operands(&self, [a, b, d, scales]: [Address; 4]) -> RawOperands {
        let (Shape { m, n, k }, [transa, transb]) = (self.shape, self.transposes);
        let tensor =
            |address, (rows, columns), dtype| RawTensor::new(address, rows, columns, dtype);
        let mut operands = RawOperands::new(
            tensor(a, swapped_if(!transa, (m, k)), self.types[0]),
            tensor(b, swapped_if(transb, (n, k)), self.types[1]),
            tensor(d, (n, m), self.types[2]),
        );
        (operands.transa, operands.transb, operands.accumulate) = (transa, transb, self.accumulate);
        operands.a.rowwise.scale_inv = scales;
        operands.b.rowwise.scale_inv = scales + size_of::<f32>();
        operands
    }

    fn call(&self) -> FusedCall {
        FusedCall::of(&SM90, &self.operands([256; 4]), Accumulation::Split).unwrap()
    }

    fn product(&self, a: &[f32], b: &[f32]) -> Vec<f32> {
        let (Shape { m, n, k }, [transa, transb]) = (self.shape, self.transposes);
        let scale = if self.types[0].is_fp8() {
            SCALES[0] * SCALES[1]
        } else {
            1.0
        };
        let [m_apart, n_apart, k_apart] = [m, n, k].map(usize::cast_signed);
        let (a_down, a_along) = if transa { (1, k_apart) } else { (m_apart, 1) };
        let (b_down, b_along) = if transb { (1, n_apart) } else { (k_apart, 1) };
        let mut product = vec![0.0; n * m];
        // SAFETY: the three have these sizes and strides.
        unsafe {
            let (a, b, d) = (a.as_ptr(), b.as_ptr(), product.as_mut_ptr());
            matrixmultiply::sgemm(
                n, k, m, scale, b, b_down, b_along, a, a_down, a_along, 0.0, d, m_apart, 1,
            );
        }
        product
    }

    fn in_slices(&self, a: &[f32]) -> Vec<f32> {
        let parts = || a.chunks(self.shape.k / self.slices);
        let slice = |index| parts().skip(index).step_by(self.slices).flatten();
        (0..self.slices).flat_map(slice).copied().collect()
    }

    /// In FP8, the same with three slices of two k blocks.
    fn sliced(self) -> Option<Self> {
        let (shape, slices) = (shape(328, 264, 768), 3);
        (self.types[0].is_fp8()).then_some(Self {
            shape,
            slices,
            ..self
        })
    }

    /// Runs the GEMM eagerly, within `around`, and then twice from a graph. Checks every byte of D, and
    /// those behind it.
    pub fn check(
        &self,
        device: &Arc<dyn Device>,
        clusters: usize,
        around: &dyn Fn(Work) -> Result<()>,
    ) -> Result<()> {
        let (Shape { m, n, k }, [a_type, b_type, d_type]) = (self.shape, self.types);
        // With a mean of 1, the sums have more bits than a 16-bit result keeps.
        let input = |seed, count| Vec::from_iter(numbers(seed, count).iter().map(|it| it + 1.0));
        let (a, b) = (input(1, m * k), input(2, n * k));
        let rounded = |values: &[f32]| decode(d_type, &encode(d_type, values));
        let product = rounded(&self.product(&a, &b));
        let mut wanted = numbers(3, n * m + GUARD);
        let upload = |dtype, values: &[f32]| Buffer::new(device, &encode(dtype, values));
        let (a, b, d) = (
            upload(a_type, &self.in_slices(&a)),
            upload(b_type, &b),
            upload(d_type, &wanted),
        );
        let scales = Buffer::of_f32(device, &SCALES);
        let operands = self.operands([&a, &b, &d, &scales].map(Buffer::address));
        let mut check_after = |runs: usize| {
            for _ in 0..runs {
                let kept = f32::from(self.accumulate);
                (wanted.iter_mut().zip(&product)).for_each(|(d, product)| *d = *d * kept + product);
                wanted = rounded(&wanted);
            }
            let found = decode(d_type, &d.read());
            let wrong = found.iter().zip(&wanted).position(|(a, b)| a != b);
            let place = wrong.map(|index| (index / m, index % m, found[index], wanted[index]));
            assert_eq!(place, None, "{self:?}, {clusters} clusters");
        };

        let (gemm, owned) = (WholeGemm::new(device)?, device.create_stream(0)?);
        let (stream, width, swizzle) = (owned.stream(), self.width, 3);
        let tiles = WholeTiles {
            width,
            clusters,
            swizzle,
        };
        // SAFETY: the buffers have the operands' sizes and outlive the graphs, and there is one stream.
        let queue =
            || unsafe { gemm.queue_as(&operands, self.slices, Accumulation::Split, tiles, stream) };
        let capture = || -> Result<_> {
            // SAFETY: the same.
            unsafe { device.begin_capture(stream)? };
            Ok((queue()?, device.end_capture(stream)?))
        };
        assert!(!capture()?.0, "a variant is not compiled under capture");
        around(&|| {
            assert!(queue()?);
            device.finish_stream(stream)
        })?;
        check_after(1);
        let (is_queued, mut graph) = capture()?;
        assert!(is_queued);
        graph.replay(stream)?;
        graph.replay(stream)?;
        check_after(2);
        Ok(())
    }
}

#[test]
fn the_twin_stores_or_adds_the_product() {
    for variant in variants().into_iter().filter(|it| it.width == 192) {
        let cases = [SHAPES[0], SHAPES[2]].map(|shape| WholeCase { shape, ..variant });
        for case in cases.into_iter().chain(variant.sliced()) {
            case.check(&open_host(1), 2, &|work| work()).unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn the_kernel_stores_or_adds_the_product() {
    on_gpu(|gpu| {
        assert!(Generation::of(gpu.info()).is_some());
        std::thread::scope(|scope| {
            for case in variants() {
                scope.spawn(move || {
                    case.call()
                        .whole_variant(case.width)
                        .compile(&**gpu)
                        .unwrap()
                });
            }
        });
        for variant in variants() {
            // With one cluster, many tiles go through each array of barriers. 100 do not fit at once.
            let cases = SHAPES.map(|shape| WholeCase { shape, ..variant });
            let cases = cases.into_iter().chain(variant.sliced());
            for (case, clusters) in cases.flat_map(|it| [(it, 1), (it, 100)]) {
                case.check(gpu, clusters, &|work| work())?;
            }
        }
        Ok(())
    });
}

#[test]
fn what_the_kernel_lacks_is_left_to_the_library() {
    let (device, case) = (open_host(1), variants()[0]);
    let (gemm, memory) = (
        WholeGemm::new(&device).unwrap(),
        Buffer::new(&device, &[0; 4096]),
    );
    let queue = |width, change: &dyn Fn(&mut RawOperands)| {
        let mut operands = case.operands([0, 1024, 2048, 3072].map(|it| memory.address() + it));
        change(&mut operands);
        let tiles = WholeTiles {
            width,
            clusters: 1,
            swizzle: 1,
        };
        // SAFETY: the memory holds all operands, and waits for the device.
        unsafe { gemm.queue_as(&operands, 1, Accumulation::Split, tiles, Stream::NULL) }
    };
    assert_eq!(queue(256, &|_| ()), Ok(true));
    assert!(queue(160, &|_| ()).is_err());
    let changes: [&dyn Fn(&mut RawOperands); 6] = [
        &|it| it.d.rowwise.data += 4,
        &|it| it.a.dtype = F16,
        &|it| it.gelu = Some(it.d),
        &|it| (it.bias, it.grad) = (Some(it.d.with_shape(1, 8)), true),
        &|it| (it.a, it.transa) = (it.a.with_shape(8, 16), true),
        &|it| (it.a.rows, it.b.rows) = (0, 0),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        assert_eq!(queue(256, change), Ok(false), "change {index}");
    }
}

/// The twin draws no tickets, so only a GPU shows whether streams share them.
#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn gemms_on_two_streams_and_in_a_graph_run_at_once() {
    const RUNS: usize = 20;
    on_gpu(|gpu| {
        let (case, gemm) = (WholeCase::of_many_tiles(), WholeGemm::new(gpu)?);
        let Shape { m, n, k } = case.shape;
        let ones = Buffer::new(gpu, &encode(case.types[0], &vec![1.0; m.max(n) * k]));
        let results = [(); 3].map(|()| Buffer::of_f32(gpu, &vec![0.0; m * n]));
        let streams = [
            gpu.create_stream(0)?,
            gpu.create_stream(0)?,
            gpu.create_stream(0)?,
        ];
        let tiles = WholeTiles {
            width: case.width,
            clusters: 8,
            swizzle: 2,
        };
        let queue = |result: usize, stream: usize| {
            let operands =
                case.operands([&ones, &ones, &results[result], &ones].map(Buffer::address));
            // SAFETY: the buffers have the operands' sizes, and wait for the device.
            unsafe {
                gemm.queue_as(
                    &operands,
                    1,
                    Accumulation::Split,
                    tiles,
                    streams[stream].stream(),
                )
            }
        };
        assert!(queue(0, 0)?);
        // SAFETY: the graph is dropped first.
        unsafe { gpu.begin_capture(streams[0].stream())? };
        assert!(queue(2, 0)?);
        let mut graph = gpu.end_capture(streams[0].stream())?;
        for _ in 0..RUNS {
            assert!(queue(0, 0)? && queue(1, 1)?);
            graph.replay(streams[2].stream())?;
        }
        for (result, runs) in results.iter().zip([RUNS + 1, RUNS, RUNS]) {
            assert!(result.read_f32().iter().all(|&it| it == (runs * k) as f32));
        }
        Ok(())
    });
}
