//! A layer with random tensors and its own three buffers, on one rank.

use te_overlap::{Array, Bootstrap, DType, Result};
use te_overlap_linear::{Call, Linear, Neighbours, Parallelism, Prologue, Scaling, Tensors};

use crate::rank::{Counted, Rank};
use crate::reference::Values;

/// What `dweight` holds at first.
pub const EARLIER_GRADIENT: f32 = 1.0;
/// Delayed scaling's scale, and the weight's.
pub const SCALE: f32 = 4.0;

/// Odd multiples of 1/8 in (-2, 2), which every type but E5M2 holds exactly. None is at ReLU's kink.
pub fn draw(seed: usize, count: usize) -> Vec<f64> {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(seed as u64 + 1);
    let next = || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        ((state >> 60) as f64 - 7.5) / 4.0
    };
    std::iter::repeat_with(next).take(count).collect()
}

fn rows(linear: &Linear) -> [usize; 2] {
    let (own, all) = (linear.tokens / linear.ranks, linear.tokens);
    if linear.parallelism == Parallelism::Column {
        [own, all]
    } else {
        [all, own]
    }
}

/// A rank's tensors and its output's gradient. Later ranks have larger values, and so other amaxes.
pub fn values(linear: &Linear, rank: usize) -> (Values, Vec<f64>) {
    let (mut norm, mut gates) = (None, 1);
    match linear.prologue {
        Some(Prologue::Norm(it)) => norm = Some(it),
        Some(Prologue::Activation(it)) => gates += usize::from(it.is_gated),
        None => {}
    }
    let tensor = |index: usize, count: usize| draw(linear.outputs + 8 * rank + index, count);
    let larger =
        |values: Vec<f64>| Vec::from_iter(values.iter().map(|it| it * f64::from(1 << (rank % 2))));
    let (
        [x_rows, y_rows],
        Linear {
            inputs, outputs, ..
        },
    ) = (rows(linear), *linear);
    let values = Values {
        x: larger(tensor(0, x_rows * inputs * gates)),
        gamma: tensor(1, usize::from(norm.is_some()) * inputs),
        beta: tensor(
            2,
            usize::from(norm.is_some_and(|norm| !norm.is_rms)) * inputs,
        ),
        weight: tensor(3, outputs * inputs),
        bias: tensor(
            4,
            usize::from(linear.parallelism == Parallelism::Column) * outputs,
        ),
    };
    (values, larger(tensor(5, y_rows * outputs)))
}

pub struct Layer {
    pub linear: Linear,
    pub forward: Tensors,
    pub backward: Tensors,
    /// TE's `_fprop`, `_dgrad` and `_wgrad`.
    pub buffers: [Counted; 3],
    arrays: Vec<Array>,
}

impl Layer {
    pub fn new(linear: Linear, rank: &Rank, bootstrap: &mut dyn Bootstrap) -> Self {
        linear.check().unwrap();
        let ((values, dy), sizes, mut arrays) = (
            values(&linear, rank.group.rank()),
            linear.sizes(),
            Vec::new(),
        );
        let mut array = |values: &[f64], dtype| {
            if values.is_empty() {
                return 0;
            }
            #[allow(clippy::cast_possible_truncation, reason = "they are exact in fp32")]
            let values = Vec::from_iter(values.iter().map(|&it| it as f32));
            arrays.push(Array::new(rank.device(), 1, values.len(), dtype, &values).unwrap());
            arrays[arrays.len() - 1].tensor().rowwise.data
        };
        let (dtype, zeros) = (linear.dtype, |count| vec![0.0; count]);
        let (mut weight, mut for_dgrad) = (values.weight.clone(), values.weight.clone());
        if linear.fp8.is_some() {
            weight.iter_mut().for_each(|it| *it *= f64::from(SCALE));
            let column = |at| weight[at..].iter().step_by(linear.inputs).copied();
            for_dgrad = (0..linear.inputs).flat_map(column).collect();
        }
        let weight_type = linear.fp8.map_or(dtype, |fp8| fp8.weight);
        let forward = Tensors {
            x: array(&values.x, dtype),
            weight: array(&weight, weight_type),
            weight_scale_inv: array(&[SCALE.recip().into()], DType::F32),
            bias: array(&values.bias, dtype),
            gamma: array(&values.gamma, dtype),
            beta: array(&values.beta, dtype),
            scale: array(&[SCALE.into()], DType::F32),
            amax: array(&[0.0], DType::F32),
            y: array(&zeros(dy.len()), dtype),
            saved: array(&zeros(sizes.saved), DType::Byte),
            ..Tensors::default()
        };
        let is_current = linear
            .fp8
            .is_some_and(|fp8| matches!(fp8.gradient.scaling, Scaling::Current { .. }));
        let dbias = zeros(values.bias.len() * usize::from(linear.is_trained && !is_current));
        let backward = Tensors {
            weight: array(&for_dgrad, weight_type),
            amax: array(&[0.0], DType::F32),
            y: array(&dy, dtype),
            dx: array(&zeros(values.x.len()), dtype),
            dweight: array(&vec![EARLIER_GRADIENT.into(); weight.len()], DType::F32),
            dweight_is_fp32: 1,
            accumulates: 1,
            dbias: array(
                &dbias,
                if linear.fp8.is_some() {
                    dtype
                } else {
                    DType::F32
                },
            ),
            dgamma: array(&zeros(values.gamma.len()), dtype),
            dbeta: array(&zeros(values.beta.len()), dtype),
            recast: array(&zeros(sizes.recast), DType::Byte),
            ..forward
        };
        let hidden = if linear.parallelism == Parallelism::Column {
            linear.inputs
        } else {
            linear.outputs
        };
        // They have room to spare, so a pass cannot go by their own shape.
        let buffers = [(); 3].map(|()| rank.buffer(bootstrap, 2 * linear.tokens, hidden));
        Self {
            linear,
            forward,
            backward,
            buffers,
            arrays,
        }
    }

    /// The tensor at one of the layer's addresses, or nothing for 0.
    pub fn read(&self, address: usize) -> Vec<f32> {
        let array = self
            .arrays
            .iter()
            .find(|it| it.tensor().rowwise.data == address);
        array.map_or(Vec::new(), |array| array.read().unwrap())
    }

    pub fn backward_call(&self) -> Call<'_> {
        let [_, gather, sum] = &self.buffers;
        Call {
            linear: &self.linear,
            tensors: &self.backward,
            siblings: &[],
            gather: Some(gather),
            sum: Some(sum),
        }
    }

    pub fn overwrite_gather_buffer(&self, rank: &Rank) {
        let whole = self.buffers[1].object.buffer();
        whole
            .write(&**rank.device(), &vec![1.0; whole.count()])
            .unwrap();
    }

    pub fn run_forward(&self, rank: &Rank) -> Result<()> {
        let (linear, buffer) = (&self.linear, &self.buffers[0]);
        let call = Call {
            linear,
            tensors: &self.forward,
            siblings: &[],
            gather: Some(buffer),
            sum: Some(buffer),
        };
        // SAFETY: the arrays have the layer's sizes, and wait for the device when they are dropped.
        unsafe { rank.queue().forward(&call) }
    }

    pub fn run_backward(&self, rank: &Rank, neighbours: Neighbours) -> Result<bool> {
        // SAFETY: as for the forward pass.
        unsafe { rank.queue().backward(&self.backward_call(), neighbours) }
    }
}
