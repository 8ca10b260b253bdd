//! Times the six GEMMs of a transformer layer's backward pass that run whole, under sustained load:
//! cuBLASLt's first choice against [`WholeGemm`], with cuBLASLt for what that leaves to it.
//!
//! ```text
//! cargo run --release -p te-overlap-fused --example whole_gemms [ROUNDS]
//! ```
//!
//! In each round, of which there are two by default, each way has a turn of about a second.

use std::f32::consts::TAU;
use std::sync::Arc;
use std::time::{Duration, Instant};

use te_overlap_device::DType::{self, Bf16, E4M3, E5M2, F32};
use te_overlap_device::{Address, Device, DeviceKind, Error, Memory, Result, Stream, open_device};
use te_overlap_fused::WholeGemm;
use te_overlap_gemm::{
    Accumulation, CUBLASLT_FILES, CublasLtRunner, RawOperands, RawTensor, WORKSPACE_BYTES,
};

/// The power controller of an H100 swings with about this period.
const TURN: Duration = Duration::from_secs(1);
/// More than any matrix has.
const ELEMENTS: usize = 256 << 20;
/// So much of each result is compared.
const COMPARED_BYTES: usize = 4 << 20;

/// Its name, hidden width, FFN width and heads. Each has 8 key-value heads, and heads of 128.
type Model = (&'static str, usize, usize, usize);
const LLAMA_8B: Model = ("8B", 4096, 14336, 32);
const LLAMA_70B: Model = ("70B", 8192, 28672, 64);
const LLAMA_405B: Model = ("405B", 16384, 53248, 128);

/// A model, its ranks and its tokens.
type Layer = (Model, usize, usize);
const LAYERS: [(&str, &[Layer]); 2] = [
    (
        "large models",
        &[
            (LLAMA_70B, 4, 4096),
            (LLAMA_70B, 4, 8192),
            (LLAMA_70B, 8, 4096),
            (LLAMA_70B, 8, 8192),
            (LLAMA_405B, 8, 4096),
        ],
    ),
    ("other shapes", &[(LLAMA_8B, 2, 8192), (LLAMA_70B, 4, 5008)]),
];

/// Normally distributed values. They repeat, with a period that no row's length divides.
fn random(device: &dyn Device, dtype: DType, seed: u64) -> Result<Memory> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut uniform = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (f32::from((state >> 48) as u16) + 0.5) / 65536.0
    };
    let deviation = if dtype.is_fp8() { 64.0 } else { 1.0 };
    let normal = |_| deviation * (-2.0 * uniform().ln()).sqrt() * (TAU * uniform()).cos();
    let values = Vec::from_iter((0..1_000_003).map(normal));
    let mut bytes = vec![0; values.len() * dtype.size()];
    dtype.encode(&values, &mut bytes);
    let (all, mut filled) = (ELEMENTS * dtype.size(), bytes.len());
    let memory = device.allocate_unzeroed(all)?;
    // SAFETY: each range lies within the memory or the bytes, which outlive the wait.
    unsafe {
        let start = memory.address();
        device.copy(start, bytes.as_ptr() as Address, filled, Stream::NULL)?;
        while filled < all {
            device.copy(
                start + filled,
                start,
                filled.min(all - filled),
                Stream::NULL,
            )?;
            filled *= 2;
        }
    }
    device.finish_all()?;
    Ok(memory)
}

struct Bench {
    device: Arc<dyn Device>,
    library: CublasLtRunner,
    ours: WholeGemm,
    workspace: Memory,
    /// A and B, in bf16 and in FP8.
    inputs: [[(Memory, DType); 2]; 2],
    result: Memory,
    scale: Memory,
}

impl Bench {
    fn new() -> Result<Self> {
        let device = open_device(Some(DeviceKind::Cuda), 0)?;
        let input = |dtype, seed| random(&*device, dtype, seed).map(|memory| (memory, dtype));
        let (scale, value) = (device.allocate(size_of::<f32>())?, 0.015f32);
        // SAFETY: both hold an `f32`, and outlive the waits of what follows.
        unsafe {
            device.copy(
                scale.address(),
                &raw const value as Address,
                size_of::<f32>(),
                Stream::NULL,
            )?
        };
        Ok(Self {
            library: CublasLtRunner::new(&CUBLASLT_FILES)?,
            ours: WholeGemm::new(&device)?,
            workspace: device.allocate(WORKSPACE_BYTES)?,
            inputs: [
                [input(Bf16, 1)?, input(Bf16, 2)?],
                [input(E4M3, 3)?, input(E5M2, 4)?],
            ],
            result: device.allocate(ELEMENTS * F32.size())?,
            scale,
            device,
        })
    }

    /// The dgrads of qkv and fc1, and the wgrads of qkv, proj, fc1 and fc2, which add to a `gradient`.
    fn gemms(&self, layer: Layer, is_fp8: bool, gradient: DType) -> Vec<RawOperands> {
        let ((_, hidden, ffn, heads), ranks, tokens) = layer;
        let (qkv, proj, fc2) = ((heads + 16) * 128 / ranks, hidden / ranks, ffn / ranks);
        let dgrads = [qkv, 2 * fc2].map(|outputs| ([hidden, tokens, outputs], false));
        let weights = [
            (hidden, qkv),
            (proj, hidden),
            (hidden, 2 * fc2),
            (fc2, hidden),
        ];
        let wgrads = weights.map(|(inputs, outputs)| ([inputs, outputs, tokens], true));
        let input = |side: usize, outer, k, is_k_inner| {
            let (memory, dtype) = &self.inputs[usize::from(is_fp8)][side];
            let (rows, columns) = if is_k_inner { (outer, k) } else { (k, outer) };
            let mut tensor = RawTensor::new(memory.address(), rows, columns, *dtype);
            tensor.rowwise.scale_inv = self.scale.address();
            tensor
        };
        let gemm = |([m, n, k], is_wgrad): ([usize; 3], bool)| {
            let (transa, transb) = (is_fp8, is_wgrad && !is_fp8);
            let d = RawTensor::new(
                self.result.address(),
                n,
                m,
                if is_wgrad { gradient } else { Bf16 },
            );
            let mut gemm = RawOperands::new(input(0, m, k, transa), input(1, n, k, !transb), d);
            (gemm.transa, gemm.transb, gemm.accumulate) = (transa, transb, is_wgrad);
            gemm
        };
        dgrads.into_iter().chain(wgrads).map(gemm).collect()
    }

    /// Tells whether our kernel has taken it.
    fn queue(&self, gemm: &RawOperands, may_be_ours: bool) -> Result<bool> {
        let (split, stream) = (Accumulation::Split, Stream::NULL);
        let workspace = self.workspace.address()..self.workspace.address() + WORKSPACE_BYTES;
        // SAFETY: the memory has room for every matrix, and all work is on one stream.
        unsafe {
            let is_ours = may_be_ours && self.ours.queue(gemm, 1, split, 0, stream)?;
            if !is_ours {
                self.library.queue(gemm, split, 0, workspace, stream)?;
            }
            Ok(is_ours)
        }
    }

    /// `o` if our kernel runs it and gives the library's bits, `x` if other bits, and `.` for the library.
    fn compare(&self, gemm: &RawOperands) -> Result<char> {
        let (result, old) = (self.result.address(), self.inputs[0][0].0.address());
        let run = |may_be_ours| -> Result<_> {
            let mut bytes = vec![0u8; COMPARED_BYTES];
            // SAFETY: all three have that size, and outlive the wait.
            let copy =
                |to, from| unsafe { self.device.copy(to, from, COMPARED_BYTES, Stream::NULL) };
            copy(result, old)?;
            let is_ours = self.queue(gemm, may_be_ours)?;
            copy(bytes.as_mut_ptr() as Address, result)?;
            self.device.finish_all()?;
            Ok((is_ours, bytes))
        };
        Ok(match (run(true)?, run(false)?) {
            ((false, _), _) => '.',
            ((_, ours), (_, theirs)) if ours == theirs => 'o',
            _ => 'x',
        })
    }

    /// The microseconds that all `gemms` take together, over one turn.
    fn turn(&self, gemms: &[RawOperands], may_be_ours: bool) -> Result<f64> {
        let (start, mut repeats) = (Instant::now(), 0);
        while start.elapsed() < TURN {
            for _ in 0..8 {
                gemms
                    .iter()
                    .try_for_each(|gemm| self.queue(gemm, may_be_ours).map(drop))?;
                repeats += 1;
            }
            self.device.finish_all()?;
        }
        Ok(1e6 * start.elapsed().as_secs_f64() / f64::from(repeats))
    }
}

fn main() -> Result<()> {
    let rounds = std::env::args().nth(1).map_or(Ok(2), |text| {
        text.parse::<std::num::NonZeroU32>().map(u32::from)
    });
    let rounds = rounds.map_err(|cause| Error::Invalid(format!("ROUNDS: {cause}")))?;
    let bench = Bench::new()?;
    println!(
        "{}; o: ours, with cuBLASLt's bits, x: ours, with others, .: cuBLASLt",
        bench.device.info().name
    );
    let precisions = [(false, Bf16), (false, F32), (true, Bf16), (true, F32)];
    // The first calls compile and load, which would let the card rest.
    for (is_fp8, gradient) in precisions {
        for &layer in LAYERS.iter().flat_map(|(_, layers)| *layers) {
            let gemms = bench.gemms(layer, is_fp8, gradient);
            gemms.iter().try_for_each(|gemm| {
                bench
                    .queue(gemm, true)
                    .and(bench.queue(gemm, false))
                    .map(drop)
            })?;
        }
    }
    for _ in 0..3 {
        bench.turn(&bench.gemms(LAYERS[0].1[0], false, Bf16), false)?;
    }
    let (mut order, mut verdicts) = ([false, true], Vec::new());
    for (is_fp8, gradient) in precisions {
        let precision = format!("{} into {gradient}", if is_fp8 { "FP8" } else { "bf16" });
        for (group, layers) in LAYERS {
            let mut logarithms = 0.0;
            for &layer @ ((model, ..), ranks, tokens) in layers {
                let (gemms, mut times) = (bench.gemms(layer, is_fp8, gradient), [0.0; 2]);
                for _ in 0..rounds {
                    for may_be_ours in order {
                        times[usize::from(may_be_ours)] +=
                            bench.turn(&gemms, may_be_ours)? / f64::from(rounds);
                    }
                    order.reverse();
                }
                let (name, [library, ours]) =
                    (format!("{precision}, {model:>4} P{ranks} {tokens}"), times);
                println!(
                    "{name}: cuBLASLt {library:5.0} us, ours {ours:5.0} us, {:.3}",
                    library / ours
                );
                logarithms += (library / ours).ln();
                verdicts.push((name, gemms));
            }
            println!(
                "{precision}, {group}: geometric mean {:.3}",
                (logarithms / layers.len() as f64).exp()
            );
        }
    }
    for (name, gemms) in verdicts {
        let marks: Result<String> = gemms.iter().map(|gemm| bench.compare(gemm)).collect();
        println!("{name}: {}", marks?);
    }
    Ok(())
}
