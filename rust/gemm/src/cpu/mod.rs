//! The host device's GEMM.

mod matrix;

use std::iter::zip;
use std::sync::Arc;

use te_overlap_device::host_memory::{read_f32, write_f32};
use te_overlap_device::{Device, DeviceKind, HostOnly, Result, Stream, ensure};

use crate::{Accumulation, Gemm, Names, Operands, RawOperands, RawTensor, Shape};
use matrix::Input;

/// Multiplies on the CPU in fp32, with the types, scaling and epilogues of TE's GEMM.
pub struct CpuGemm(Arc<dyn Device>);

impl CpuGemm {
    /// A GEMM for the streams of `device`, which must be the host device.
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        ensure!(
            device.info().kind == DeviceKind::Host,
            "the CPU GEMM needs the host device"
        );
        Ok(Self(device.clone()))
    }
}

impl Gemm for CpuGemm {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(Accumulation::Split)
    }

    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        operands.check(self.0.info().id)?;
        // SAFETY: they have just been checked.
        unsafe { self.run_checked(operands, sms, stream) }
    }

    unsafe fn run_checked(&self, operands: &Operands, _sms: usize, stream: Stream) -> Result<()> {
        let operands = operands.raw_on(self.0.info().id, &Names::TE)?;
        operands.a.check_cuttable("A")?;
        operands.b.check_cuttable("B")?;
        let Shape { m, n, k } = operands.shape();
        ensure!(k > 0 || m * n == 0, "the contracted width is 0");
        // SAFETY: the operands have been checked, and tensors last until their work has run.
        unsafe {
            self.0
                .launch(&HostOnly(move || operands.run_on_cpu()), stream)
        }
    }
}

impl RawOperands {
    /// # Safety
    /// The tensors must be valid host memory.
    unsafe fn run_on_cpu(&self) {
        let Shape { m, n, k } = self.shape();
        if m * n == 0 {
            return;
        }
        // SAFETY: all that follows stays within the tensors, whose shapes agree with m, n and k.
        unsafe {
            let [a, b] = [(self.a, self.transa), (self.b, !self.transb)]
                .map(|(tensor, k_last)| Input::load(&tensor, k_last));
            let mut d = if self.accumulate {
                self.d.load()
            } else {
                vec![0.0; n * m]
            };
            matrixmultiply::sgemm(
                n,
                k,
                m,
                a.factor * b.factor,
                b.values.as_ptr(),
                b.outer_stride.cast_signed(),
                b.k_stride.cast_signed(),
                a.values.as_ptr(),
                a.k_stride.cast_signed(),
                a.outer_stride.cast_signed(),
                1.0,
                d.as_mut_ptr(),
                m.cast_signed(),
                1,
            );
            self.epilogue(&mut d, &b);
            if self.d.dtype.is_fp8() {
                let scale = match self.d.scale {
                    0 => 1.0,
                    address => read_f32(address),
                };
                if self.d.amax != 0 {
                    let amax = d.iter().fold(0.0, |most, value| value.abs().max(most));
                    write_f32(self.d.amax, amax);
                }
                if self.d.rowwise.scale_inv != 0 {
                    write_f32(self.d.rowwise.scale_inv, scale.recip());
                }
                d.iter_mut().for_each(|it| *it *= scale);
            }
            self.d.store(&d);
        }
    }

    /// # Safety
    /// As `run_on_cpu`.
    unsafe fn epilogue(&self, d: &mut [f32], b: &Input) {
        let Shape { m, n, k } = self.shape();
        // SAFETY: the tensors are the GEMM's own.
        let read = |tensor: &RawTensor| unsafe { tensor.load() };
        // SAFETY: as for `read`.
        let write = |tensor: &RawTensor, values: &[f32]| unsafe { tensor.store(values) };
        if !self.grad {
            let bias = self.bias.as_ref().map_or(Vec::new(), read);
            zip(&mut *d, bias.iter().cycle()).for_each(|(it, bias)| *it += bias);
            if let Some(input) = &self.gelu {
                write(input, d);
                d.iter_mut().for_each(|it| *it = gelu(*it).0);
            }
            return;
        }
        if let Some(input) = &self.gelu {
            zip(&mut *d, read(input)).for_each(|(it, x)| *it *= gelu(x).1);
        }
        if let Some(bias) = &self.bias {
            let sum_of_b = |row| (0..k).map(|it| b.at(row, it)).sum();
            let sums: Vec<f32> = match self.gelu {
                Some(_) => (0..m).map(|col| d[col..].iter().step_by(m).sum()).collect(),
                None => (0..n).map(sum_of_b).collect(),
            };
            write(bias, &sums);
        }
    }
}

/// GELU in its tanh form, and its derivative.
pub fn gelu(x: f32) -> (f32, f32) {
    const CUBIC: f32 = 0.044_715;
    let slope = std::f32::consts::FRAC_2_PI.sqrt();
    let tanh = (slope * (x + CUBIC * x * x * x)).tanh();
    let inner_derivative = slope * (1.0 + 3.0 * CUBIC * x * x);
    (
        0.5 * x * (1.0 + tanh),
        0.5 * (1.0 + tanh + x * (1.0 - tanh * tanh) * inner_derivative),
    )
}
