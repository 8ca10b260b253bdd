//! Checks an all-gather that feeds a GEMM.

use te_overlap_device::{Address, Error, Result, ensure};
use te_overlap_gemm::{BlockScales, RawOperands, RawTensor, Scaling, Shape};
use te_overlap_gemm::{check_input, scalar_extent, swapped_if};
use te_overlap_plan::{Grain, Operation, Scales};

use super::context::{Context, UNPLACED, check_element_size, check_sizes};
use super::{Call, GatherGemm, Pieces, PrivateBytes};
use crate::capacity::BufferShape;

impl<'a> Context<'_, 'a> {
    pub(super) fn gather_gemm(&self, work: &GatherGemm) -> Result<Option<Call<'a>>> {
        let (names, given) = (self.names, work.operands.raw_on(self.device, self.names)?);
        given.a.check_cuttable(names.a)?;
        given.b.check_cuttable(names.b)?;
        given.check_contraction(names)?;
        let travels = match work.is_in_buffer {
            true => self.check_b_describes_buffer(&given)?,
            false => self.check_b_holds_own_rows(&given)?,
        };
        let slot_grain = self.check_slots(&given, &travels)?;
        // A rank with no columns of D has nothing to multiply, but its peers need its rows.
        let has_gemm = given.d.cols > 0 || given.shape().m > 0;
        if has_gemm {
            let gemm = self.on_all_rows(&given, &travels, [UNPLACED; 2]);
            gemm.check(names)?;
            self.check_gemm_outside(&gemm, &travels)?;
        }
        ensure!(
            (work.swiglu).is_none_or(|swiglu| swiglu.product() == given.d.into()),
            "the SwiGLU does not start from D"
        );
        let gathered = self.check_gathered(work, &travels)?;
        if travels.rows == 0 {
            return Ok(None);
        }

        let operation = Operation::GatherGemm;
        let buffers = (self.reserve)(operation, &travels, PrivateBytes::default())?;
        let room_for_scales = buffers.room_for_scales();
        let gemm = self.on_all_rows(&given, &travels, [buffers.own(), room_for_scales.start]);
        let mut call = self.call(operation, travels, buffers, Some(&gemm));
        call.read_rows_of(&given, work);
        if let Some(gathered) = gathered {
            (call.problem.local.keep_copy, call.memory.copy) = (true, gathered.addresses());
            call.results.push(gathered.addresses());
            if gathered.scaling == Scaling::PerRow {
                let scales = gathered.scales_extent(gathered.rowwise);
                (call.problem.local.keep_scales, call.memory.scales_copy) = (true, scales.clone());
                call.results.push(scales);
            }
        }
        if has_gemm {
            let slot_rows = call.problem.slots().block();
            let pieces = match call.problem.gathers_scales() {
                true => Pieces::new(gemm, slot_rows, call.buffers.room_for_packed_scales()),
                false => Pieces::new(gemm, travels.rows, room_for_scales),
            };
            call.problem.grain = slot_grain.unwrap_or_else(|| pieces.grain(slot_rows));
            call.gemm = Some(pieces);
            // The GEMM reads the peers' rows, so all that it writes depends on them.
            let epilogue = gemm.epilogue_output().map(|(_, output)| output.addresses());
            let amax = gemm.d.dtype.is_fp8().then(|| scalar_extent(gemm.d.amax));
            let written = [Some(gemm.d.addresses()), epilogue, amax];
            call.results.extend(written.into_iter().flatten());
            (call.results).extend(work.swiglu.map(|swiglu| swiglu.result().addresses()));
            call.swiglu = work.swiglu;
        }
        Ok(Some(call))
    }

    /// The GEMM on the rows of all ranks, which lie at `data`, with any gathered scales at `scales`.
    fn on_all_rows(
        &self,
        given: &RawOperands,
        travels: &BufferShape,
        [data, scales]: [Address; 2],
    ) -> RawOperands {
        let (mut gemm, [_, reading]) = (*given, given.readings());
        let (form, mut usage) = (reading.form, reading.usage);
        usage.data = data;
        if travels.scale_bytes > 0 {
            usage.scale_inv = scales;
            usage.scales = self.ranks * travels.scale_bytes / given.b.scale_size();
        }
        let (rows, cols) = swapped_if(given.transb, (travels.rows, travels.cols));
        gemm.b = given.b.only(form, usage).with_shape(rows, cols);
        gemm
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

        let layout = b.block_scales().ok_or_else(|| {
            Error::Invalid(format!(
                "the buffer's shape has {bytes} bytes of block scales for each rank, and B has none"
            ))
        })?;
        self.check_slots(given, &buffer)?;
        let needed = layout.bytes(buffer.rows / self.ranks, buffer.cols);
        ensure!(
            bytes == needed,
            "the buffer's shape has {bytes} bytes of scales for each rank, and a slot of {buffer} in \
             {layout} has {needed}"
        );
        // Scales that lie elsewhere may have been rearranged, and the gathered ones have not.
        let (start, [_, reading]) = (self.buffers.room_for_scales().start, given.readings());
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
        let own_shape = swapped_if(given.transb, (self.own_slot(n).len(), k));
        self.check_share(self.names.b, b, own_shape)?;
        check_input(self.names.b, b, !given.transb, self.names)?;
        let layout = b.block_scales();
        Ok(BufferShape {
            scale_bytes: layout.map_or(0, |layout| layout.bytes(n.div_ceil(self.ranks), k)),
            ..BufferShape::new(n, k, b.dtype)
        })
    }

    fn check_gathered(
        &self,
        work: &GatherGemm,
        travels: &BufferShape,
    ) -> Result<Option<RawTensor>> {
        let (name, Some(gathered)) = (self.names.gathered, work.gathered) else {
            return Ok(None);
        };
        let (gathered, BufferShape { rows, cols, .. }) =
            (gathered.raw_on(self.device, name)?, *travels);
        // TE's callers give it any shape that has the buffer's elements.
        if !work.is_in_buffer || gathered.count() != rows * cols {
            self.check_share(name, &gathered, (rows, cols))?;
        }
        let (data, size) = (gathered.rowwise.data, gathered.dtype.size());
        ensure!(data != 0 || rows == 0, "{name} has no row-wise data");
        ensure!(
            data.is_multiple_of(size),
            "the address of {name} must be a multiple of {size}"
        );
        check_element_size(name, &gathered, travels)?;
        if gathered.scaling == Scaling::PerRow {
            check_input(name, &gathered, true, self.names)?;
        }
        self.check_outside(name, &gathered, travels)?;
        Ok(Some(gathered))
    }

    /// Returns the only cuts that the GEMM allows if each slot holds its own transpose, or `None` if
    /// the slots' rows make one matrix.
    fn check_slots(&self, given: &RawOperands, travels: &BufferShape) -> Result<Option<Grain>> {
        let (b, [_, reading], ranks) = (&given.b, given.readings(), self.ranks);
        let gathers_scales = travels.scale_bytes > 0;
        let is_one_matrix = reading.k_inner && !(gathers_scales && b.interleaves_scales());
        if ranks == 1 {
            return Ok((!reading.k_inner).then_some(Grain::Whole));
        }
        ensure!(
            is_one_matrix || !given.has_bias_gradient(),
            "a bias gradient needs B's rows to lie along memory, and no gathered 1D scales"
        );
        if let Some(layout) = b.block_scales()
            && (gathers_scales || !is_one_matrix)
        {
            let (multiple, rows) = (b.cut_multiple(), travels.rows);
            if layout == BlockScales::Rows && is_one_matrix {
                // Equal slots' scales make one vector, wherever the slots end.
                ensure!(
                    rows.is_multiple_of(ranks),
                    "in {layout} each of the {ranks} ranks needs the same number of rows, and they \
                     have {rows} together"
                );
                return Ok(None);
            }
            ensure!(
                rows.is_multiple_of(ranks * multiple),
                "{layout} is cut only on multiples of {multiple}, so each of the {ranks} ranks needs \
                 the same multiple of {multiple} rows, and they have {rows} together"
            );
        }
        Ok((!reading.k_inner).then_some(Grain::Slots))
    }
}

impl Call<'_> {
    /// Declares the format of the gathered rows, and where this rank's rows and scales come from.
    fn read_rows_of(&mut self, given: &RawOperands, work: &GatherGemm) {
        let (b, [_, reading]) = (&given.b, given.readings());
        (self.dtype, self.reading) = (b.dtype, (!reading.k_inner, b.block_scales()));
        if b.dtype.is_fp8() && b.has_one_scale() && !work.has_common_scale {
            self.problem.scales = Scales::Equal;
            self.memory.scale = scalar_extent(reading.usage.scale_inv);
        }
        if !work.is_in_buffer {
            self.problem.local.fill_slot = true;
            self.memory.input = b.extent(reading.usage);
            self.memory.scale = b.scales_extent(reading.usage);
        }
    }
}
