//! Checks an all-gather that feeds a GEMM.

use te_overlap_device::{Error, Result, ensure};
use te_overlap_gemm::{RawOperands, RawTensor, Shape, Usage, check_input, scalar_extent};
use te_overlap_plan::{Grain, Operation, Scales};

use super::context::{Context, UNPLACED, check_element_size, check_sizes};
use super::{Call, GatherGemm, Needs, Pieces, PrivateBytes};
use crate::capacity::BufferShape;

impl<'a> Context<'_, 'a> {
    pub(super) fn gather_gemm(&self, work: &GatherGemm) -> Result<Option<Call<'a>>> {
        let (names, given) = (self.names, work.operands.raw_on(self.device, self.names)?);
        given.a.format().check_cuttable(names.a)?;
        given.b.format().check_cuttable(names.b)?;
        given.check_contraction(names)?;
        let travels = match work.is_in_buffer {
            true => self.check_b_describes_buffer(&given)?,
            false => self.check_b_holds_own_rows(&given)?,
        };
        let (format, [_, reading]) = (given.b.format(), given.readings());
        let gathers_scales = travels.scale_bytes > 0;
        // Each slot is then a matrix of its own, with its own transpose or its own rows of scales.
        let is_cut_by_slots =
            self.ranks > 1 && (!reading.k_inner || (gathers_scales && format.interleaves_scales()));
        ensure!(
            !(is_cut_by_slots && given.has_bias_gradient()),
            "a bias gradient needs B's rows to lie along memory, and no gathered 1D scales"
        );
        if is_cut_by_slots || gathers_scales {
            self.check_slots_are_cuts(&given.b, &travels)?;
        }

        // The GEMM on all rows, with B and any gathered scales at the given addresses.
        let gemm_on = |data, scales| {
            let mut usage = Usage {
                data,
                ..reading.usage
            };
            if gathers_scales {
                (usage.scale_inv, usage.scales) = (
                    scales,
                    self.ranks * travels.scale_bytes / format.scale_size(),
                );
            }
            let (mut all, (rows, cols)) = (
                given,
                stored_shape(travels.rows, travels.cols, given.transb),
            );
            all.b = given.b.only(reading.form, usage).with_shape(rows, cols);
            all
        };
        let unplaced = gemm_on(UNPLACED, UNPLACED);
        let has_gemm = unplaced.d.cols > 0 || unplaced.shape().m > 0;
        if has_gemm {
            unplaced.check(names)?;
            self.check_gemm_outside(&unplaced, &travels)?;
        }
        let gathered = work
            .gathered
            .map(|tensor| tensor.raw_on(self.device, names.gathered))
            .transpose()?;
        if let Some(gathered) = &gathered {
            self.check_gathered(gathered, &travels)?;
        }
        if travels.rows == 0 {
            return Ok(None);
        }

        let operation = Operation::GatherGemm;
        let buffers = (self.reserve)(&Needs {
            operation,
            travels,
            private: PrivateBytes::default(),
        })?;
        let all = gemm_on(buffers.own(), buffers.room_for_scales().start);
        let pieces = match gathers_scales {
            true => Pieces::in_place(all),
            false => Pieces::new(all, buffers.room_for_scales()),
        };
        let mut call = self.call(operation, travels, buffers, (all.shape(), all.b.dtype));
        (call.dtype, call.reading) = (all.b.dtype, (!reading.k_inner, format.block_scales()));
        if format.dtype.is_fp8() && format.has_one_scale() {
            call.problem.scales = Scales::Equal;
            call.memory.scale = scalar_extent(reading.usage.scale_inv);
        }
        if !work.is_in_buffer {
            call.problem.local.fill_slot = true;
            call.memory.input = given.b.extent(reading.usage);
            call.memory.scale = given.b.scales_extent(reading.usage);
        }
        if let Some(gathered) = gathered {
            (call.problem.local.keep_copy, call.memory.copy) = (true, gathered.addresses());
            call.results.push(gathered.addresses());
        }
        // A rank with no columns of D has nothing to multiply, but its peers need its rows.
        if has_gemm {
            call.problem.grain = match is_cut_by_slots {
                true => Grain::Slots,
                false if gathers_scales && format.interleaves_scales() => Grain::Whole,
                false => pieces.grain(call.problem.slots().block()),
            };
            call.gemm = Some(pieces);
            // The GEMM reads the peers' rows, so all that it writes depends on them.
            call.results.push(all.d.addresses());
            call.results
                .extend(all.epilogue_output().map(|(_, tensor)| tensor.addresses()));
            call.results
                .extend(all.d.dtype.is_fp8().then(|| scalar_extent(all.d.amax)));
        }
        Ok(Some(call))
    }

    /// Returns the shape of what travels, which is the buffer's.
    fn check_b_describes_buffer(&self, given: &RawOperands) -> Result<BufferShape> {
        let (buffer, Shape { m, n, k }, b) = (self.present_shape()?, given.shape(), given.b);
        ensure!(
            k == buffer.cols && [buffer.rows, buffer.rows / self.ranks].contains(&n),
            "B is {b} with transb={}, and must match the buffer, which is {buffer}, or one slot of it",
            given.transb
        );
        check_element_size("B", &b, &buffer)?;
        ensure!(m > 0, "A is {}, which is empty", given.a);
        ensure!(
            given.d.rows == buffer.rows,
            "D is {}, and must have the rows of the buffer, which is {buffer} at present",
            given.d
        );
        let bytes = buffer.scale_bytes;
        if bytes == 0 {
            return Ok(buffer);
        }

        let layout = b.format().block_scales().ok_or_else(|| {
            Error::Invalid(format!(
                "the buffer's shape has {bytes} bytes of block scales for each rank, and B has none"
            ))
        })?;
        self.check_slots_are_cuts(&b, &buffer)?;
        let needed = layout.bytes(buffer.rows / self.ranks, buffer.cols);
        ensure!(
            bytes == needed,
            "the buffer's shape has {bytes} bytes of scales for each rank, and a slot of {buffer} in \
             {layout} has {needed}"
        );
        // Scales that lie elsewhere may have been rearranged, and the gathered ones have not.
        let (start, [_, reading]) = (self.own.0.room_for_scales().start, given.readings());
        ensure!(
            [start, start + self.rank * bytes].contains(&reading.usage.scale_inv),
            "the buffer's shape has scales, so B's scale_inv must be those that are gathered, or \
             this rank's among them"
        );
        Ok(buffer)
    }

    /// Returns the shape of what travels: as many rows as D has, and any block scales with them.
    fn check_b_holds_own_rows(&self, given: &RawOperands) -> Result<BufferShape> {
        let (Shape { m, k, .. }, n, b) = (given.shape(), given.d.rows, &given.b);
        check_sizes(Shape { m, n, k })?;
        ensure!(
            k > 0 || n == 0,
            "the GEMM has k=0, so the rows to gather are empty"
        );
        self.check_share(
            self.names.b,
            b,
            stored_shape(self.own_slot(n).len(), k, given.transb),
        )?;
        check_input(self.names.b, b, !given.transb, self.names)?;
        let layout = b.format().block_scales();
        Ok(BufferShape {
            scale_bytes: layout.map_or(0, |layout| layout.bytes(n.div_ceil(self.ranks), k)),
            ..BufferShape::new(n, k, b.dtype)
        })
    }

    fn check_gathered(&self, gathered: &RawTensor, travels: &BufferShape) -> Result<()> {
        let (name, BufferShape { rows, cols, .. }) = (self.names.gathered, *travels);
        ensure!(
            gathered.count() == rows * cols,
            "{name} is {gathered}, and must be [{rows}, {cols}]"
        );
        ensure!(
            gathered.rowwise.data != 0 || rows == 0,
            "{name} has no row-wise data"
        );
        check_element_size(name, gathered, travels)?;
        self.check_outside(name, gathered, travels)
    }

    fn check_slots_are_cuts(&self, b: &RawTensor, travels: &BufferShape) -> Result<()> {
        let (ranks, multiple) = (self.ranks, b.format().cut_multiple());
        match b.format().block_scales() {
            Some(layout) if ranks > 1 && !travels.rows.is_multiple_of(ranks * multiple) => {
                Err(Error::Invalid(format!(
                    "{layout} is cut only on multiples of {multiple}, so each of the {ranks} ranks needs \
                     the same multiple of {multiple} rows, and they have {} together",
                    travels.rows
                )))
            }
            _ => Ok(()),
        }
    }
}

/// The rows and columns of a B that has `n` rows of width `k` in the product.
fn stored_shape(n: usize, k: usize, transb: bool) -> (usize, usize) {
    if transb { (k, n) } else { (n, k) }
}
