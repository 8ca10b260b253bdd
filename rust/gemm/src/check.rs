//! The check of a GEMM's shapes, types, formats and addresses.

use te_overlap_device::{DType, DeviceId, Error, Result, ensure};

use crate::{Form, Operands, RawOperands, RawTensor, Reading, swapped_if};

/// What the caller's interface calls the tensors, for errors.
pub struct Names {
    /// The weight.
    pub a: &'static str,
    /// The activation.
    pub b: &'static str,
    /// The result.
    pub d: &'static str,
    /// A copy of the activation, gathered from all ranks.
    pub gathered: &'static str,
    /// The factor of an FP8 input.
    pub scale_inv: &'static str,
}

impl Names {
    /// Transformer Engine's, which the Rust API has too.
    pub const TE: Self = Self {
        a: "A",
        b: "B",
        d: "D",
        gathered: "B_copy",
        scale_inv: "scale_inv",
    };
}

impl Operands<'_> {
    /// An error unless the operands make a GEMM on `device`.
    pub fn check(&self, device: DeviceId) -> Result<()> {
        self.raw_on(device, &Names::TE)?.check(&Names::TE)
    }
}

impl RawOperands {
    /// An error unless A and B have the same contracted width.
    pub fn check_contraction(&self, names: &Names) -> Result<()> {
        let (Names { a, b, .. }, k) = (names, self.shape().k);
        let (_, b_k) = swapped_if(self.transb, (self.b.rows, self.b.cols));
        ensure!(
            k == b_k,
            "{b} is {}, with a contracted width of {b_k}, and that of {a} is {k}, so they cannot be \
             multiplied",
            self.b
        );
        Ok(())
    }

    /// An error unless the operands make a GEMM.
    pub fn check(&self, names: &Names) -> Result<()> {
        self.check_contraction(names)?;
        check_input(names.a, &self.a, self.transa, names)?;
        check_input(names.b, &self.b, !self.transb, names)?;
        // Callers that have no elements to give often give no type either.
        if self.a.count() > 0 && self.b.count() > 0 {
            self.check_formats_match(names)?;
        }

        let shape = self.shape();
        check_plain(names.d, &self.d, (shape.n, shape.m))?;
        ensure!(
            !(self.accumulate && self.d.dtype.is_fp8()),
            "accumulate does not work on an FP8 D"
        );
        if let Some(gelu) = &self.gelu {
            check_plain("pre_gelu_out", gelu, (shape.n, shape.m))?;
        }
        if let Some(bias) = &self.bias {
            let sums_rows_of_b = self.grad && self.gelu.is_none();
            let length = if sums_rows_of_b { shape.n } else { shape.m };
            check_bias(bias, length)?;
        }
        Ok(())
    }

    fn check_formats_match(&self, Names { a, b, .. }: &Names) -> Result<()> {
        let (a_type, b_type) = (self.a.dtype, self.b.dtype);
        ensure!(
            a_type == b_type || (a_type.is_fp8() && b_type.is_fp8()),
            "{a} is {a_type} and {b} is {b_type}; they must have one type, or both be FP8"
        );
        let fault = match (self.a.block_scales(), self.b.block_scales()) {
            _ if self.a.is_opaque() || self.b.is_opaque() => return Ok(()),
            (None, None) => return Ok(()),
            (Some(of_a), Some(of_b)) if of_a.go_with(of_b) => return Ok(()),
            (Some(of_a), Some(of_b)) => {
                format!("{a} is {of_a} and {b} is {of_b}, which no GEMM takes together")
            }
            (Some(scales), None) | (None, Some(scales)) => {
                format!("only one of {a} and {b} is {scales}")
            }
        };
        Err(Error::Invalid(fault))
    }
}

/// Checks an input of a GEMM. `k_last` says that the contracted dimension is the tensor's last.
pub fn check_input(name: &str, tensor: &RawTensor, k_last: bool, names: &Names) -> Result<()> {
    let Reading { form, usage, .. } = Reading::of(tensor, k_last);
    if tensor.is_opaque() {
        return check_type(name, tensor);
    }
    check_elements(name, tensor, form)?;
    if tensor.count() == 0 {
        return Ok(());
    }
    if tensor.dtype.is_fp8() {
        let scale = names.scale_inv;
        ensure!(
            usage.scale_inv != 0,
            "{name} is FP8, and the {scale} of its {form} data is null"
        );
        ensure!(
            usage.scale_inv.is_multiple_of(tensor.scale_size()),
            "{name}'s {scale} is not aligned to its elements"
        );
    }
    if let Some(scales) = tensor.block_scales() {
        let (outers, k) = swapped_if(!k_last, (tensor.rows, tensor.cols));
        let needed = scales.count(outers, k);
        ensure!(
            tensor.dtype.is_fp8(),
            "{name} is {scales} with elements of {}",
            tensor.dtype
        );
        tensor.check_scale_order(name)?;
        ensure!(
            usage.scales >= needed,
            "{name} has {} {scales} scales, and {tensor} needs {needed}",
            usage.scales
        );
    }
    Ok(())
}

/// Checks a row-major tensor with at most one scale.
pub fn check_plain(name: &str, tensor: &RawTensor, (rows, cols): (usize, usize)) -> Result<()> {
    ensure!(
        (tensor.rows, tensor.cols) == (rows, cols),
        "{name} is {tensor}, and must be [{rows}, {cols}]"
    );
    tensor.check_cuttable(name)?;
    ensure!(
        tensor.has_one_scale(),
        "{name} is MXFP8 or block-scaled FP8, which a GEMM only reads"
    );
    check_elements(name, tensor, Form::Rowwise)
}

/// Checks a bias, or its gradient, of any shape.
pub fn check_bias(bias: &RawTensor, length: usize) -> Result<()> {
    ensure!(
        bias.count() == length,
        "bias is {bias}, and must have {length} elements"
    );
    check_plain("bias", bias, (bias.rows, bias.cols))
}

fn check_type(name: &str, tensor: &RawTensor) -> Result<()> {
    ensure!(
        tensor.dtype != DType::Byte,
        "{name} is {tensor}, which is no floating-point type"
    );
    Ok(())
}

/// An empty tensor needs no memory.
fn check_elements(name: &str, tensor: &RawTensor, form: Form) -> Result<()> {
    check_type(name, tensor)?;
    let data = match form {
        _ if tensor.count() == 0 => return Ok(()),
        Form::Rowwise => tensor.rowwise.data,
        Form::Columnwise => tensor.columnwise.data,
    };
    let size = tensor.dtype.size();
    let has_any_data = tensor.rowwise.data != 0 || tensor.columnwise.data != 0;
    ensure!(has_any_data, "{name} has elements, and its data is null");
    ensure!(data != 0, "{name} has no {form} data");
    ensure!(
        data.is_multiple_of(size),
        "the address of {name} must be a multiple of {size}"
    );
    Ok(())
}
