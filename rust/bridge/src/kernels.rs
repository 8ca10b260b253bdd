//! TE's norms, activations and casts, as the kernels of a linear layer.

use std::ops::Range;

use te_overlap::{RawTensor, Result, Stream};
use te_overlap_device::Address;
use te_overlap_linear::{Activation, Function, Kernel, Kernels, Norm, NormTensors};

use crate::ffi::{KernelArguments, KernelCallback, Matrix, Signature, callback_result};

/// TE's C API, reached through the shim, which catches its exceptions.
pub(crate) struct TeKernels<'a> {
    pub callback: &'a KernelCallback,
    /// The GPU's.
    pub sms: usize,
}

/// A tensor, and whether TE wants it with one dimension.
type Argument = (RawTensor, bool);

fn matrix(tensor: RawTensor) -> Argument {
    (tensor, false)
}

fn vector(tensor: RawTensor) -> Argument {
    (tensor, true)
}

/// TE's functions for both passes.
fn functions(activation: Activation) -> [&'static str; 2] {
    match (activation.function, activation.is_gated) {
        (Function::Gelu, false) => ["nvte_gelu", "nvte_dgelu"],
        (Function::Gelu, true) => ["nvte_geglu", "nvte_dgeglu"],
        (Function::Relu, false) => ["nvte_relu", "nvte_drelu"],
        (Function::Relu, true) => ["nvte_reglu", "nvte_dreglu"],
        (Function::Silu, false) => ["nvte_silu", "nvte_dsilu"],
        (Function::Silu, true) => ["nvte_swiglu", "nvte_dswiglu"],
    }
}

impl Kernels for TeKernels<'_> {
    unsafe fn launch(
        &self,
        kernel: &Kernel,
        workspace: Range<Address>,
        stream: Stream,
    ) -> Result<()> {
        let call = |function, signature, norm: Option<(Norm, usize)>, all: &[Argument]| {
            let tensors = Vec::from_iter(all.iter().map(|&(tensor, _)| Matrix::from(tensor)));
            let arguments = KernelArguments {
                function,
                signature,
                tensors: &tensors,
                vectors: all
                    .iter()
                    .rfold(0, |bits, &(_, is_vector)| bits << 1 | u32::from(is_vector)),
                epsilon: norm.map_or(0.0, |(norm, _)| norm.epsilon),
                sms: norm.map_or(0, |(norm, pass)| {
                    self.sms.saturating_sub(norm.sm_margins[pass])
                }),
                zero_centered_gamma: norm.is_some_and(|(norm, _)| norm.zero_centered_gamma),
                workspace: workspace.start,
                workspace_bytes: workspace.len(),
            };
            callback_result(self.callback.launch(&arguments, stream.raw()))
        };
        let plain = |function, all: &[RawTensor]| {
            call(
                function,
                Signature::Plain,
                None,
                &Vec::from_iter(all.iter().copied().map(matrix)),
            )
        };
        let parts =
            |NormTensors {
                 x,
                 gamma,
                 mean,
                 rsigma,
             }| { (matrix(x), vector(gamma), vector(mean), vector(rsigma)) };
        match *kernel {
            Kernel::Norm {
                norm,
                tensors,
                beta,
                z,
            } => {
                let ((x, gamma, mean, rsigma), z, pass) =
                    (parts(tensors), matrix(z), Some((norm, 0)));
                if norm.is_rms {
                    return call(
                        "nvte_rmsnorm_fwd",
                        Signature::RmsNorm,
                        pass,
                        &[x, gamma, z, rsigma],
                    );
                }
                let all = [x, gamma, vector(beta), z, mean, rsigma];
                call("nvte_layernorm_fwd", Signature::LayerNorm, pass, &all)
            }
            Kernel::NormBackward {
                norm,
                tensors,
                dz,
                dx,
                dgamma,
                dbeta,
            } => {
                let ((x, gamma, mean, rsigma), pass) = (parts(tensors), Some((norm, 1)));
                let (dz, dx, dgamma) = (matrix(dz), matrix(dx), vector(dgamma));
                if norm.is_rms {
                    let all = [dz, x, rsigma, gamma, dx, dgamma];
                    return call("nvte_rmsnorm_bwd", Signature::RmsNormBackward, pass, &all);
                }
                let all = [dz, x, mean, rsigma, gamma, dx, dgamma, vector(dbeta)];
                call(
                    "nvte_layernorm_bwd",
                    Signature::LayerNormBackward,
                    pass,
                    &all,
                )
            }
            Kernel::Activate { activation, x, z } => plain(functions(activation)[0], &[x, z]),
            Kernel::ActivateBackward {
                activation,
                x,
                dz,
                dx,
            } => plain(functions(activation)[1], &[dz, x, dx]),
            Kernel::Amax { x, z } => plain("nvte_compute_amax", &[x, z]),
            Kernel::Cast { x, z } => plain("nvte_quantize", &[x, z]),
            Kernel::Transpose { x, z } => plain("nvte_transpose", &[x, z]),
            Kernel::CastAndSum { x, z, sums } => {
                let all = [matrix(x), matrix(z), vector(sums)];
                call("nvte_quantize_dbias", Signature::WithWorkspace, None, &all)
            }
        }
    }
}
