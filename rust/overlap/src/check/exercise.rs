//! An operation on an object, with its operands and its reference.

use std::ops::Range;
use std::rc::Rc;

use super::batch::Call;
use super::layer::Layer;
use super::spec::{Object, Operation, Spec};
use super::values::{Key, sum_over_ranks, transposed_if, widened};
use crate::{Array, BufferShape, Gemm, Result, Stream, Tensor};

/// An operation that can be called again and again, always on the same tensors.
///
/// Several can share an object, also with different sizes.
pub struct Exercise {
    spec: Spec,
    object: Rc<Object>,
    rank: usize,
    ranks: usize,
    /// This rank's part in the collective: its slot, its whole buffer, or the input of the GEMM whose
    /// product is summed.
    source: Array,
    operands: Operands,
}

enum Operands {
    GatherGemm {
        layer: Layer,
        product: Array,
        copy: Option<Array>,
        /// A GEMM + reduce-scatter whose input is `product`.
        next: Option<Box<Exercise>>,
    },
    GemmScatter {
        layer: Layer,
        sum: Array,
    },
    Bulk {
        layer: Layer,
        input: Array,
        product: Array,
        /// Only an FP8 reduce-scatter has one. Others sum in place.
        sum: Option<Array>,
    },
    External,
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
        (spec.operation, second.operation) = (Operation::RingAg, Operation::RingRs);
        second.key = Key(!spec.key.0);
        Self::feeding(gather, spec, Some(Box::new(Self::new(scatter, second)?)))
    }

    fn feeding(object: &Rc<Object>, spec: Spec, next: Option<Box<Self>>) -> Result<Self> {
        let (rows, cols, width, dtype) = (spec.rows, spec.cols, spec.width, spec.dtype);
        let group = object.group();
        let (device, rank, ranks) = (group.device(), group.rank(), group.ranks());
        let (slot_rows, wide) = (rows / ranks, widened(dtype));
        let zeros = |rows, cols, dtype| Array::zeros(device, rows, cols, dtype);
        let gemm_input = |n, k| match spec.transb {
            true => zeros(k, n, dtype),
            false => zeros(n, k, dtype),
        };
        let layer = |product_type| Layer::new(device, rank, &spec, product_type);

        let source = match spec.operation {
            Operation::RingAg => gemm_input(slot_rows, cols),
            Operation::RingRs | Operation::PipelineRs => gemm_input(rows, width),
            Operation::BulkAg | Operation::ExternalAg => zeros(slot_rows, cols, dtype),
            Operation::BulkRs => zeros(rows, cols, dtype),
        }?;
        let operands = match spec.operation {
            Operation::RingAg => {
                let product_type = if next.is_some() { dtype } else { wide };
                Operands::GatherGemm {
                    layer: layer(product_type)?,
                    product: zeros(rows, width, product_type)?,
                    copy: spec.copy.then(|| zeros(rows, cols, dtype)).transpose()?,
                    next,
                }
            }
            Operation::RingRs | Operation::PipelineRs => Operands::GemmScatter {
                layer: layer(dtype)?,
                sum: zeros(slot_rows, cols, wide)?,
            },
            Operation::BulkAg | Operation::BulkRs => {
                let sums_fp8 = spec.operation == Operation::BulkRs && dtype.is_fp8();
                Operands::Bulk {
                    layer: layer(wide)?,
                    input: gemm_input(spec.bulk_rows, cols)?,
                    product: zeros(spec.bulk_rows, width, wide)?,
                    sum: sums_fp8.then(|| zeros(slot_rows, cols, wide)).transpose()?,
                }
            }
            Operation::ExternalAg => Operands::External,
        };
        Ok(Self {
            spec,
            object: object.clone(),
            rank,
            ranks,
            source,
            operands,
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
        match &self.operands {
            Operands::GatherGemm {
                layer,
                product,
                copy,
                next,
            } => {
                // This also gives the buffer the source's length.
                object.copy_into_buffer(source, true, true, stream)?;
                let input = if spec.transb { source } else { object.buffer() };
                let mut operands = layer.operands(input, product.tensor())?;
                operands.accumulate = spec.accumulate;
                let copy = copy.as_ref().map(Array::tensor);
                object
                    .point_to_point()
                    .all_gather_gemm(gemm, &operands, copy, stream)?;
                next.as_ref().map_or(Ok(()), |next| {
                    next.queue_from(product.tensor(), gemm, stream)
                })
            }
            Operands::GemmScatter { layer, sum } => {
                // D only describes the product.
                let operands = layer.operands(source, self.shaped_buffer()?)?;
                object.gemm_reduce_scatter(gemm, &operands, sum.tensor(), stream)
            }
            Operands::Bulk {
                layer,
                input,
                product,
                sum,
            } => {
                let (buffer, gathers) =
                    (self.shaped_buffer()?, spec.operation == Operation::BulkAg);
                object.copy_into_buffer(source, gathers, true, stream)?;
                let operands = &layer.operands(input.tensor(), product.tensor())?;
                let object = object.collective();
                match sum {
                    None if gathers => object.bulk_all_gather(gemm, operands, stream),
                    None => object.bulk_reduce_scatter(gemm, operands, stream),
                    Some(sum) => {
                        let parts = layer.scaled(buffer)?;
                        object.bulk_reduce_scatter_fp8(gemm, operands, parts, sum.tensor(), stream)
                    }
                }
            }
            Operands::External => {
                self.shaped_buffer()?;
                object.copy_into_buffer(source, true, true, stream)?;
                object.collective().all_gather(&[stream], stream)
            }
        }
    }

    /// Gives the object's buffer this exercise's shape.
    fn shaped_buffer(&self) -> Result<Tensor<'_>> {
        let shape = BufferShape::new(self.spec.rows, self.spec.cols, self.spec.dtype);
        self.object.set_shape(shape)?;
        Ok(self.object.buffer())
    }

    fn rows_of(&self, rank: usize) -> Range<usize> {
        let count = self.spec.rows / self.ranks;
        rank * count..(rank + 1) * count
    }

    /// The call with the data that `key` seeds, which all ranks must give.
    pub fn call<'a>(&'a self, key: Key, stream: Stream<'a>) -> Result<Call<'a>> {
        let (spec, rank, own) = (&self.spec, self.rank, self.rows_of(self.rank));
        let (rows, cols, width, transb) = (spec.rows, spec.cols, spec.width, spec.transb);
        let (source, buffer) = (self.source.tensor(), self.shaped_buffer()?);
        let mut call = Call::new(format!("{:?}", spec.operation), stream);

        // All-gathers take their slots from one matrix. For a sum each rank has a matrix of its own.
        let transposes_slots = transb && spec.operation == Operation::RingAg;
        let slot = move |rank| {
            let values = spec.values(key, self.rows_of(rank), cols);
            transposed_if(transposes_slots, values, cols)
        };
        let gathered = move || match transposes_slots {
            true => (0..self.ranks).flat_map(slot).collect(),
            false => spec.values(key, 0..rows, cols),
        };
        let part = move |rank, rows, cols| spec.values(key.and(rank), rows, cols);
        // For operands that are no part of the collective.
        let unrelated = move |rows, cols| part(self.ranks + rank, 0..rows, cols);

        match spec.operation {
            Operation::RingAg | Operation::BulkAg | Operation::ExternalAg => {
                call.input(source, move || slot(rank));
                call.output("the buffer", buffer, gathered);
            }
            Operation::RingRs | Operation::PipelineRs => {
                call.input(source, move || {
                    transposed_if(transb, part(rank, 0..rows, width), width)
                });
            }
            Operation::BulkRs => call.input(source, move || part(rank, 0..rows, cols)),
        }
        match &self.operands {
            Operands::GatherGemm {
                layer,
                product,
                copy,
                next,
            } => {
                if spec.accumulate {
                    call.input(product.tensor(), move || unrelated(rows, width));
                }
                call.output("the product", product.tensor(), move || {
                    let mut exact = layer.exact_product(rank, spec.values(key, 0..rows, cols));
                    if spec.accumulate {
                        let pairs = exact.iter_mut().zip(unrelated(rows, width));
                        pairs.for_each(|(value, before)| *value += before);
                    }
                    layer.stored(rank, exact)
                });
                if let Some(copy) = copy {
                    call.output("the buffer's copy", copy.tensor(), gathered);
                }
                if let Some(next) = next {
                    let hidden =
                        move |rank| layer.product(rank, spec.values(key, own.clone(), cols));
                    next.expect_sum_of_products(&mut call, hidden);
                }
            }
            Operands::GemmScatter { layer, .. } => {
                self.expect_sum_of_products(&mut call, move |rank| part(rank, own.clone(), width));
                if spec.dtype.is_fp8() {
                    call.input(layer.amax.tensor(), || vec![0.0]);
                    call.output("amax", layer.amax.tensor(), move || {
                        let exact = layer.exact_product(rank, part(rank, 0..rows, width));
                        vec![exact.iter().fold(0.0, |max, value| value.abs().max(max))]
                    });
                }
            }
            Operands::Bulk {
                layer,
                input,
                product,
                sum,
            } => {
                if spec.operation == Operation::BulkRs {
                    let sum = sum
                        .as_ref()
                        .map_or(buffer.slice(own.clone())?, Array::tensor);
                    call.output("the sum", sum, move || {
                        sum_over_ranks(self.ranks, spec.dtype, |rank| part(rank, own.clone(), cols))
                    });
                }
                let values = move || unrelated(spec.bulk_rows, cols);
                call.input(input.tensor(), move || {
                    transposed_if(transb, values(), cols)
                });
                call.output("the product", product.tensor(), move || {
                    layer.product(rank, values())
                });
            }
            Operands::External => {}
        }
        Ok(call)
    }

    /// For a GEMM + reduce-scatter. `input` gives each rank's input for the rows that this rank owns.
    fn expect_sum_of_products<'a>(
        &'a self,
        call: &mut Call<'a>,
        input: impl Fn(usize) -> Vec<f32> + 'a,
    ) {
        let Operands::GemmScatter { layer, sum } = &self.operands else {
            unreachable!("only a GEMM + reduce-scatter sums products");
        };
        call.output("the sum", sum.tensor(), move || {
            sum_over_ranks(self.ranks, self.spec.dtype, |rank| {
                layer.product(rank, input(rank))
            })
        });
    }
}
