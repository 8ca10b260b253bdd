//! An operation on an object, with its operands and its reference.

use std::ops::Range;
use std::rc::Rc;

use te_overlap_gemm::swapped_if;

use super::batch::Call;
use super::layer::Layer;
use super::spec::Operation::{BulkAg, BulkRs, ExternalAg, PipelineRs, RingAg, RingRs};
use super::spec::{Object, Spec};
use super::values::{Key, add, sum_over_ranks, transposed_if, widened};
use crate::{Array, BufferShape, Gemm, Result, Stream, Tensor};

/// An operation that can be called again and again, always on the same tensors.
///
/// Several can share an object, also with different sizes.
pub struct Exercise {
    spec: Spec,
    object: Rc<Object>,
    /// An external all-gather has no GEMM.
    layer: Option<Layer>,
    /// This rank's part in the collective: its slot, its whole buffer, or the input of the GEMM whose
    /// product is summed.
    source: Array,
    /// The input of a bulk call's unrelated GEMM.
    side_input: Option<Array>,
    /// The GEMM's product, unless that is summed.
    product: Option<Array>,
    /// A copy of the gathered rows, or a sum that is not left in the buffer.
    output: Option<Array>,
    /// A GEMM + reduce-scatter whose input is `product`.
    next: Option<Box<Exercise>>,
}

fn tensor(array: &Option<Array>) -> Tensor<'_> {
    array.as_ref().expect("the operation has it").tensor()
}

impl Exercise {
    /// Allocates the operands. It involves no other rank.
    pub fn new(object: &Rc<Object>, spec: Spec) -> Result<Self> {
        Self::feeding(object, spec, None)
    }

    /// A sequence-parallel MLP with no activation: a ring all-gather + GEMM, and then a GEMM + ring
    /// reduce-scatter on its product.
    pub fn mlp(gather: &Rc<Object>, scatter: &Rc<Object>, mut spec: Spec) -> Result<Self> {
        let mut second = spec;
        (spec.operation, second.operation) = (RingAg, RingRs);
        second.key = Key(!spec.key.0);
        Self::feeding(gather, spec, Some(Box::new(Self::new(scatter, second)?)))
    }

    fn feeding(object: &Rc<Object>, spec: Spec, next: Option<Box<Self>>) -> Result<Self> {
        let (rows, cols, width, dtype) = (spec.rows, spec.cols, spec.width, spec.dtype);
        let (group, operation, wide) = (object.group(), spec.operation, widened(dtype));
        let (device, slot_rows) = (group.device(), rows / group.ranks());
        let zeros = |(rows, cols), dtype| Array::zeros(device, rows, cols, dtype);
        let optional = |shape: Option<_>, dtype| shape.map(|it| zeros(it, dtype)).transpose();
        let gemm_input = |n, k| swapped_if(spec.transb, (n, k));

        let (slot, whole) = ((slot_rows, cols), (rows, cols));
        let side_product = Some((spec.bulk_rows, width));
        let (source, product, output) = match operation {
            RingAg => (
                gemm_input(slot_rows, cols),
                Some((rows, width)),
                spec.copy.then_some(whole),
            ),
            RingRs | PipelineRs => (gemm_input(rows, width), None, Some(slot)),
            BulkAg => (slot, side_product, None),
            BulkRs => (whole, side_product, dtype.is_fp8().then_some(slot)),
            ExternalAg => (slot, None, None),
        };
        let is_bulk = matches!(operation, BulkAg | BulkRs);
        let is_final = product.is_some() && next.is_none();
        let product_type = if is_final { wide } else { dtype };
        let layer = || Layer::new(device, group.rank(), &spec, product_type);
        Ok(Self {
            spec,
            object: object.clone(),
            layer: (operation != ExternalAg).then(layer).transpose()?,
            source: zeros(source, dtype)?,
            side_input: optional(is_bulk.then(|| gemm_input(spec.bulk_rows, cols)), dtype)?,
            product: optional(product, product_type)?,
            output: optional(output, if operation == RingAg { dtype } else { wide })?,
            next,
        })
    }

    /// The object that it calls; for an MLP, the first.
    pub fn object(&self) -> &Object {
        &self.object
    }

    /// Queues the operation on whatever its tensors hold. It can be captured.
    pub fn queue(&self, gemm: &dyn Gemm, stream: Stream) -> Result<()> {
        self.queue_from(self.source.tensor(), gemm, stream)
    }

    fn queue_from(&self, source: Tensor, gemm: &dyn Gemm, stream: Stream) -> Result<()> {
        let (object, spec) = (&*self.object, &self.spec);
        let output = self.output.as_ref().map(Array::tensor);
        if spec.operation == RingAg {
            // This also gives the buffer the source's length.
            object.copy_into_buffer(source, true, true, stream)?;
            let input = if spec.transb { source } else { object.buffer() };
            let (ring, product) = (object.point_to_point(), tensor(&self.product));
            let mut operands = self.layer().operands(input, product)?;
            operands.accumulate = spec.accumulate;
            ring.all_gather_gemm(gemm, &operands, output, stream)?;
            return (self.next.iter()).try_for_each(|next| next.queue_from(product, gemm, stream));
        }
        let buffer = self.shaped_buffer()?;
        if let RingRs | PipelineRs = spec.operation {
            // D only describes the product.
            let operands = self.layer().operands(source, buffer)?;
            return object.gemm_reduce_scatter(gemm, &operands, tensor(&self.output), stream);
        }
        let (object, gathers) = (object.collective(), spec.operation != BulkRs);
        object.copy_into_buffer(source, gathers, true, stream)?;
        let Some(input) = &self.side_input else {
            return object.all_gather(&[stream], stream);
        };
        let product = tensor(&self.product);
        let operands = &self.layer().operands(input.tensor(), product)?;
        match output {
            None if gathers => object.bulk_all_gather(gemm, operands, stream),
            None => object.bulk_reduce_scatter(gemm, operands, stream),
            Some(sum) => {
                let parts = self.layer().scaled(buffer)?;
                object.bulk_reduce_scatter_fp8(gemm, operands, parts, sum, stream)
            }
        }
    }

    /// Gives the object's buffer this exercise's shape.
    fn shaped_buffer(&self) -> Result<Tensor<'_>> {
        let shape = BufferShape::new(self.spec.rows, self.spec.cols, self.spec.dtype);
        self.object.set_shape(shape)?;
        Ok(self.object.buffer())
    }

    fn layer(&self) -> &Layer {
        self.layer.as_ref().expect("the operation has a GEMM")
    }

    fn rows_of(&self, rank: usize) -> Range<usize> {
        let count = self.spec.rows / self.object.group().ranks();
        rank * count..(rank + 1) * count
    }

    /// The call with the data that `key` seeds, which all ranks must give.
    pub fn call<'a>(&'a self, key: Key, stream: Stream<'a>) -> Result<Call<'a>> {
        let (rank, ranks) = (self.object.group().rank(), self.object.group().ranks());
        let (spec, own) = (&self.spec, move || self.rows_of(rank));
        let (rows, cols, width, transb) = (spec.rows, spec.cols, spec.width, spec.transb);
        let (source, buffer) = (self.source.tensor(), self.shaped_buffer()?);
        let mut call = Call::new(format!("{:?}", spec.operation), stream);

        // All-gathers take their slots from one matrix. For a sum each rank has a matrix of its own.
        let transposes_slots = transb && spec.operation == RingAg;
        let slot = move |rank| {
            let values = spec.values(key, self.rows_of(rank), cols);
            transposed_if(transposes_slots, values, cols)
        };
        let gathered = move || match transposes_slots {
            true => (0..ranks).flat_map(slot).collect(),
            false => spec.values(key, 0..rows, cols),
        };
        let part = move |rank, rows, cols| spec.values(key.and(rank), rows, cols);
        // For operands that are no part of the collective.
        let unrelated = move |rows, cols| part(ranks + rank, 0..rows, cols);

        match spec.operation {
            RingAg | BulkAg | ExternalAg => {
                call.input(source, move || slot(rank));
                call.output("the buffer", buffer, gathered);
            }
            RingRs | PipelineRs => {
                let input = move || part(rank, 0..rows, width);
                call.input(source, move || transposed_if(transb, input(), width));
                self.expect_sum_of_products(&mut call, move |rank| part(rank, own(), width));
                if spec.dtype.is_fp8() {
                    let amax = self.layer().amax.tensor();
                    call.input(amax, || vec![0.0]);
                    call.output("amax", amax, move || {
                        let exact = self.layer().exact_product(rank, input());
                        vec![exact.iter().fold(0.0, |max, value| value.abs().max(max))]
                    });
                }
            }
            BulkRs => {
                call.input(source, move || part(rank, 0..rows, cols));
                let sum = (self.output.as_ref()).map_or(buffer.slice(own())?, Array::tensor);
                call.output("the sum", sum, move || {
                    sum_over_ranks(ranks, spec.dtype, |rank| part(rank, own(), cols))
                });
            }
        }
        if let Some(input) = self.side_input.as_ref().map(Array::tensor) {
            let values = move || unrelated(spec.bulk_rows, cols);
            let product = move || self.layer().product(rank, values());
            call.input(input, move || transposed_if(transb, values(), cols));
            call.output("the product", tensor(&self.product), product);
        }
        if spec.operation == RingAg {
            if spec.accumulate {
                call.input(tensor(&self.product), move || unrelated(rows, width));
            }
            call.output("the product", tensor(&self.product), move || {
                let input = spec.values(key, 0..rows, cols);
                let mut exact = self.layer().exact_product(rank, input);
                if spec.accumulate {
                    add(&mut exact, unrelated(rows, width));
                }
                self.layer().stored(rank, exact)
            });
            if let Some(copy) = &self.output {
                call.output("the buffer's copy", copy.tensor(), gathered);
            }
        }
        if let Some(next) = &self.next {
            let hidden = move |rank| self.layer().product(rank, spec.values(key, own(), cols));
            next.expect_sum_of_products(&mut call, hidden);
        }
        Ok(call)
    }

    /// For a GEMM + reduce-scatter. `input` gives each rank's input for the rows that this rank owns.
    fn expect_sum_of_products<'a>(
        &'a self,
        call: &mut Call<'a>,
        input: impl Fn(usize) -> Vec<f32> + 'a,
    ) {
        call.output("the sum", tensor(&self.output), move || {
            let product = |rank| self.layer().product(rank, input(rank));
            sum_over_ranks(self.object.group().ranks(), self.spec.dtype, product)
        });
    }
}
