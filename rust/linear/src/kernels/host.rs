//! The kernels on the host device, in fp32.
//!
//! Each function here needs its tensors to be valid host memory.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use te_overlap_device::host_memory::{read_f32, write_f32};
use te_overlap_device::{Address, Device, HostOnly, Result, Stream};
use te_overlap_gemm::{RawTensor, gelu};

use super::{Kernel, Kernels, NormTensors};
use crate::{Activation, Function, Norm};

/// For the streams of a host device.
pub struct HostKernels(pub Arc<dyn Device>);

impl Kernels for HostKernels {
    unsafe fn launch(&self, kernel: &Kernel, _: Range<Address>, stream: Stream) -> Result<()> {
        let kernel = *kernel;
        // SAFETY: the caller vouches for the tensors, and any other device refuses the launch.
        unsafe { self.0.launch(&HostOnly(move || run(kernel)), stream) }
    }
}

unsafe fn run(kernel: Kernel) {
    // SAFETY: all that follows stays within the kernel's tensors.
    unsafe {
        match kernel {
            Kernel::Norm {
                norm,
                tensors,
                beta,
                z,
            } => store(z, &normalize(norm, tensors, beta)),
            Kernel::NormBackward {
                norm,
                tensors,
                dz,
                dx,
                dgamma,
                dbeta,
            } => {
                let gradients = norm_gradients(norm, tensors, &dz.load());
                let wanted = zip([dx, dgamma, dbeta], gradients).take(3 - usize::from(norm.is_rms));
                wanted.for_each(|(tensor, values)| tensor.store(&values));
            }
            Kernel::Activate { activation, x, z } => {
                let values = x.load();
                let of_pair = |(a, gate): (f32, f32)| activation.function.at(a).0 * gate;
                let rows = values.chunks(x.cols).flat_map(|row| activation.pairs(row));
                store(z, &Vec::from_iter(rows.map(of_pair)));
            }
            Kernel::ActivateBackward {
                activation,
                x,
                dz,
                dx,
            } => {
                let (values, incoming) = (x.load(), dz.load());
                let rows = zip(values.chunks(x.cols), incoming.chunks(dz.cols));
                dx.store(&Vec::from_iter(
                    rows.flat_map(|(x, dz)| activation.gradients(x, dz)),
                ));
            }
            Kernel::Amax { x, z } => write_f32(z.amax, amax(&x.load())),
            Kernel::Cast { x, z } => store(z, &x.load()),
            Kernel::CastAndSum { x, z, sums } => {
                store(z, &x.load());
                sums.store(&column_sums(&x.load(), x.cols));
            }
            Kernel::Transpose { x, z } => z.store(&transpose(&x.load(), x.cols)),
        }
    }
}

/// Stores a result as [`Kernel`] says.
unsafe fn store(z: RawTensor, values: &[f32]) {
    // SAFETY: these are the tensor's own addresses.
    unsafe {
        if z.amax != 0 {
            write_f32(z.amax, read_f32(z.amax).max(amax(values)));
        }
        if !z.dtype.is_fp8() {
            return z.store(values);
        }
        let scale = read_f32(z.scale);
        write_f32(z.rowwise.scale_inv, scale.recip());
        let scaled = Vec::from_iter(values.iter().map(|value| value * scale));
        z.store(&scaled);
        if z.columnwise.data != 0 {
            RawTensor::new(z.columnwise.data, z.cols, z.rows, z.dtype)
                .store(&transpose(&scaled, z.cols));
        }
    }
}

fn amax(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |most, value| value.abs().max(most))
}

fn transpose(values: &[f32], cols: usize) -> Vec<f32> {
    let column = |col| values[col..].iter().step_by(cols).copied();
    (0..cols).flat_map(column).collect()
}

fn column_sums(values: &[f32], cols: usize) -> Vec<f32> {
    let sum = |col| values[col..].iter().step_by(cols).sum();
    (0..cols).map(sum).collect()
}

fn mean_of(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f32;
    values.sum::<f32>() / count
}

unsafe fn factors(norm: Norm, gamma: RawTensor) -> Vec<f32> {
    let offset = f32::from(norm.zero_centered_gamma);
    // SAFETY: the tensor is valid.
    (unsafe { gamma.load() }.iter())
        .map(|gamma| gamma + offset)
        .collect()
}

unsafe fn normalize(norm: Norm, tensors: NormTensors, beta: RawTensor) -> Vec<f32> {
    let cols = tensors.x.cols;
    // SAFETY: the tensors are valid. Only LayerNorm has a beta.
    let (x, factors, beta) = unsafe {
        let beta = if norm.is_rms {
            vec![0.0; cols]
        } else {
            beta.load()
        };
        (tensors.x.load(), factors(norm, tensors.gamma), beta)
    };
    let (mut z, mut means, mut rsigmas) = (Vec::new(), Vec::new(), Vec::new());
    for row in x.chunks(cols) {
        let mean = if norm.is_rms {
            0.0
        } else {
            mean_of(row.iter().copied())
        };
        let variance = mean_of(row.iter().map(|x| (x - mean).powi(2)));
        let rsigma = (variance + norm.epsilon).sqrt().recip();
        z.extend((0..cols).map(|col| (row[col] - mean) * rsigma * factors[col] + beta[col]));
        means.push(mean);
        rsigmas.push(rsigma);
    }
    // SAFETY: both have a value for each row.
    unsafe {
        tensors.mean.store(&means);
        tensors.rsigma.store(&rsigmas);
    }
    z
}

/// Those of x, gamma and beta.
unsafe fn norm_gradients(norm: Norm, tensors: NormTensors, dz: &[f32]) -> [Vec<f32>; 3] {
    let NormTensors {
        x,
        gamma,
        mean,
        rsigma,
    } = tensors;
    // SAFETY: the tensors are valid.
    let [values, factors, means, rsigmas] =
        unsafe { [x.load(), factors(norm, gamma), mean.load(), rsigma.load()] };
    let (mut dx, mut products) = (Vec::new(), Vec::new());
    for (row, (values, dz)) in zip(values.chunks(x.cols), dz.chunks(x.cols)).enumerate() {
        let normed = Vec::from_iter(values.iter().map(|x| (x - means[row]) * rsigmas[row]));
        let scaled = Vec::from_iter(zip(dz, &factors).map(|(dz, factor)| dz * factor));
        let shift = if norm.is_rms {
            0.0
        } else {
            mean_of(scaled.iter().copied())
        };
        let slope = mean_of(zip(&scaled, &normed).map(|(a, b)| a * b));
        dx.extend(zip(&scaled, &normed).map(|(a, b)| (a - shift - slope * b) * rsigmas[row]));
        products.extend(zip(dz, &normed).map(|(a, b)| a * b));
    }
    [dx, column_sums(&products, x.cols), column_sums(dz, x.cols)]
}

impl Activation {
    /// Each argument of the function in a row, with its gate or else 1.
    fn pairs(self, row: &[f32]) -> impl Iterator<Item = (f32, f32)> {
        let (arguments, gates) = row.split_at(row.len() >> usize::from(self.is_gated));
        zip(arguments, gates.iter().chain(std::iter::repeat(&1.0))).map(|(a, gate)| (*a, *gate))
    }

    /// Of one row.
    fn gradients(self, row: &[f32], dz: &[f32]) -> Vec<f32> {
        let both = |((a, gate), dz): ((f32, f32), &f32)| {
            let (value, derivative) = self.function.at(a);
            (dz * gate * derivative, dz * value)
        };
        let (mut dx, dgates): (Vec<_>, Vec<_>) = zip(self.pairs(row), dz).map(both).unzip();
        dx.extend(dgates.into_iter().filter(|_| self.is_gated));
        dx
    }
}

impl Function {
    /// Its value and its derivative.
    fn at(self, x: f32) -> (f32, f32) {
        match self {
            Self::Gelu => gelu(x),
            Self::Relu => (x.max(0.0), f32::from(x > 0.0)),
            Self::Silu => {
                let sigmoid = (1.0 + (-x).exp()).recip();
                (x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid)))
            }
        }
    }
}
