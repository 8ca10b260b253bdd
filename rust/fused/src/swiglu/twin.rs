//! SwiGLU on the CPU. A GPU's exponential is approximate, so the two may round to neighbouring values.

use std::iter::zip;
use std::ops::Range;

use te_overlap_device::host_memory::{read_f32, write_f32};

use super::Swiglu;
use crate::common::{Matrix, round};

impl Swiglu {
    /// Takes a rectangle of gate, for which a backward pass has the rounded `incoming` gradient.
    ///
    /// # Safety
    /// The rectangle must lie within gate, and the tensors in the host device's memory.
    pub(crate) unsafe fn run_on_host(
        &self,
        rows: &Range<usize>,
        columns: &Range<usize>,
        incoming: Option<&[f32]>,
    ) {
        let up_columns = &self.up_columns(columns);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let [gate, up] = [columns, up_columns].map(|half| self.gate_up.read(rows, half));
            let inputs = zip(gate, up).map(|(gate, up)| (gate, up, (1.0 + (-gate).exp()).recip()));
            let Some(incoming) = incoming else {
                let values = inputs.map(|(gate, up, sigmoid)| gate * sigmoid * up);
                return self.store(rows, columns, values.collect());
            };
            let gradients = zip(inputs, incoming).map(|((gate, up, sigmoid), incoming)| {
                let slope = gate.mul_add(1.0 - sigmoid, 1.0);
                (incoming * sigmoid * slope * up, incoming * (gate * sigmoid))
            });
            let (of_gate, of_up) = gradients.unzip();
            self.store(rows, columns, of_gate);
            self.store(rows, up_columns, of_up);
        }
    }

    /// Where the partners of some of gate's columns lie.
    pub(crate) fn up_columns(&self, columns: &Range<usize>) -> Range<usize> {
        let width = self.gate_up.columns / 2;
        width + columns.start..width + columns.end
    }

    /// # Safety
    /// As [`run_on_host`](Self::run_on_host), for a rectangle of the result.
    unsafe fn store(&self, rows: &Range<usize>, columns: &Range<usize>, mut values: Vec<f32>) {
        let result = self.result;
        round(self.gate_up.dtype, &mut values);
        // SAFETY: these are the result's own addresses.
        unsafe {
            if result.amax != 0 {
                let raise = |amax: f32, value: &f32| amax.max(value.abs());
                write_f32(
                    result.amax,
                    values.iter().fold(read_f32(result.amax), raise),
                );
            }
            if result.dtype.is_fp8() {
                let scale = read_f32(result.scale);
                write_f32(result.rowwise.scale_inv, scale.recip());
                values.iter_mut().for_each(|value| *value *= scale);
            }
            Matrix::from(result).write(rows, columns, &values);
            if result.dtype.is_fp8() && result.columnwise.data != 0 {
                let transpose = Matrix {
                    address: result.columnwise.data,
                    ..result.with_shape(result.cols, result.rows).into()
                };
                let column = |index| values[index..].iter().step_by(columns.len()).copied();
                let by_columns = Vec::from_iter((0..columns.len()).flat_map(column));
                transpose.write(columns, rows, &by_columns);
            }
        }
    }
}
