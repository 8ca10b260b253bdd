//! The fused GEMM on the CPU. It takes one row block of a tile group at a time, and waits, gives up
//! and tells the streams as the kernel does.
//!
//! Tensor cores add in an order of their own, so this gives their bits only where sums are exact.
//!
//! # Safety
//! Every function needs the launch's matrices and words to be valid host memory.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use te_overlap_device::{Address, futex, host_memory};

use super::flags::GAVE_UP;
use super::{FusedLaunch, MAX_FLAGS, Matrix, round};
use crate::{Swiglu, Tile};

const POLL: Duration = Duration::from_micros(50);

struct Twin<'a> {
    launch: &'a FusedLaunch,
    is_retry: bool,
    /// As `Progress::accepted`.
    accepted: u64,
}

unsafe fn word<'a>(address: Address) -> &'a AtomicU32 {
    // SAFETY: the words are aligned, and all access them atomically.
    unsafe { AtomicU32::from_ptr(address as _) }
}

pub(super) unsafe fn run(launch: &FusedLaunch, is_retry: bool) {
    let (progress, gemm) = (launch.progress, &launch.gemm);
    // SAFETY: the words are within `progress`, and the plan's checks keep each tile in the matrices.
    unsafe {
        // A whole GEMM has no flags.
        let accepted_word = match launch.is_whole() {
            true => &AtomicU64::new(0),
            false => AtomicU64::from_ptr(progress.accepted() as _),
        };
        let accepted = accepted_word.swap(0, SeqCst);
        if is_retry && !end_call(launch, accepted & GAVE_UP != 0) {
            return;
        }
        let mut twin = Twin {
            launch,
            is_retry,
            accepted,
        };
        let counted = gemm.counted_tile_groups();
        let groups = gemm.tile_groups.iter().enumerate();
        for (index, group) in groups.skip(if is_retry { counted } else { 0 }) {
            let column = |tile: usize| launch.call.shape().m.min(tile * gemm.tiling.width);
            let columns = column(group.columns.start)..column(group.columns.end);
            for block in group.blocks.clone() {
                twin.make_tiles(block, &columns);
            }
            if index < counted {
                futex::store(word(progress.stored(index)), 1);
            }
        }
        if !is_retry {
            accepted_word.store(twin.accepted, SeqCst);
        }
    }
}

/// Clears the flags and counts a call that `gave_up`. Returns whether any tiles are left to make.
unsafe fn end_call(launch: &FusedLaunch, gave_up: bool) -> bool {
    // SAFETY: the caller's.
    unsafe {
        for index in 0..MAX_FLAGS {
            word(launch.progress.ready(index)).store(0, SeqCst);
            word(launch.progress.stored(index)).store(0, SeqCst);
        }
        let running = word(launch.progress.give_ups_running());
        if !gave_up {
            running.store(0, SeqCst);
        } else if running.fetch_add(1, SeqCst).wrapping_add(1) == launch.max_give_ups {
            word(launch.starved).store(1, SeqCst);
        }
    }
    gave_up
}

impl Twin<'_> {
    /// Returns whether the first launch has accepted the flag. The retry launch does not wait.
    unsafe fn await_flag(&mut self, flag: usize) -> bool {
        // SAFETY: the caller's.
        let ready = unsafe { word(self.launch.progress.ready(flag)) };
        let start = Instant::now();
        while self.accepted & (GAVE_UP | 1 << flag) == 0 {
            match ready.load(SeqCst) {
                0 if start.elapsed() > self.launch.patience => self.accepted |= GAVE_UP,
                0 => std::thread::sleep(POLL),
                _ => self.accepted |= 1 << flag,
            }
        }
        self.accepted & 1 << flag != 0
    }

    unsafe fn make_tiles(&mut self, block: usize, columns: &Range<usize>) {
        let (FusedLaunch { call, gemm, .. }, tiling) = (self.launch, &self.launch.gemm.tiling);
        let is_summed = gemm.sums && block >= tiling.own_blocks().start;
        for slot in tiling.rows_of(&(block..block + 1)) {
            // SAFETY: the rows and columns have been cut to the matrices.
            unsafe {
                let (x, has_rows) = self.load_rows(block, &slot.rows);
                let is_on_time = has_rows && (!is_summed || self.await_flag(0));
                // The first launch makes the tiles that are on time, and the retry launch the others.
                if is_on_time == self.is_retry {
                    return;
                }
                if let Some(swiglu) = &call.swiglu {
                    self.store_through(swiglu, &x, &slot.rows, columns);
                    continue;
                }
                let mut tile = Tile {
                    rows: slot.rows,
                    columns: columns.clone(),
                    values: self.multiply(&x, columns),
                };
                (call.epilogue.kind.twin)(&call.epilogue, &mut tile);
                if call.epilogue.adds_to_result {
                    round(call.epilogue.result.dtype, &mut tile.values);
                    let old = call.epilogue.result.read(&tile.rows, &tile.columns);
                    (tile.values.iter_mut().zip(old)).for_each(|(value, old)| *value += old);
                }
                match is_summed {
                    true => self.sum(tile),
                    false => (call.epilogue.result).write(&tile.rows, &tile.columns, &tile.values),
                }
            }
        }
    }

    unsafe fn store_through(
        &self,
        swiglu: &Swiglu,
        x: &[f32],
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) {
        let product = swiglu.product();
        // SAFETY: the caller's.
        unsafe {
            if swiglu.is_forward() {
                // A tile has the same columns of gate and of up.
                let gate = columns.start / 2..columns.end / 2;
                for half in [&gate, &swiglu.up_columns(&gate)] {
                    product.write(rows, half, &self.multiply(x, half));
                }
                return swiglu.run_on_host(rows, &gate, None);
            }
            let mut incoming = self.multiply(x, columns);
            round(product.dtype, &mut incoming);
            swiglu.run_on_host(rows, columns, Some(&incoming));
        }
    }

    /// Reads each part of the contracted width straight after the wait for it, so that a flag that is
    /// set too early shows. Also returns whether all of those flags were accepted.
    unsafe fn load_rows(&mut self, block: usize, rows: &Range<usize>) -> (Vec<f32>, bool) {
        let (x, gemm) = (self.launch.call.x, &self.launch.gemm);
        if let [true, _] = self.launch.call.form.is_mn_major() {
            // SAFETY: the caller's. Such an X is never gathered.
            return (unsafe { x.read(&(0..x.rows), rows) }, true);
        }
        let k_block = gemm.tiling.kernel.k_block_bytes / x.dtype.size();
        let chunks = gemm.input_chunks.iter().enumerate();
        let needed = chunks.filter(|(_, chunk)| chunk.blocks.contains(&block));
        let stops =
            needed.map(|(flag, chunk)| (x.columns.min(chunk.k_blocks.start * k_block), Some(flag)));
        let (mut values, mut start, mut is_on_time) = (vec![0.0; rows.len() * x.columns], 0, true);
        for (end, flag) in stops.chain([(x.columns, None)]) {
            // SAFETY: the caller's.
            unsafe {
                for (row, values) in rows.clone().zip(values.chunks_mut(x.columns)) {
                    values[start..end].copy_from_slice(&x.read(&(row..row + 1), &(start..end)));
                }
                is_on_time &= flag.is_none_or(|flag| self.await_flag(flag));
            }
            start = end;
        }
        (values, is_on_time)
    }

    /// Some rows of W, each joined from its slices.
    unsafe fn load_k_major_w(&self, rows: &Range<usize>) -> Vec<f32> {
        let (call, w) = (&self.launch.call, self.launch.call.w_in_memory());
        let parts = (rows.clone()).flat_map(|row| (row..w.rows).step_by(call.w.rows));
        // SAFETY: the caller's.
        Vec::from_iter(parts.flat_map(|row| unsafe { w.read(&(row..row + 1), &(0..w.columns)) }))
    }

    /// The scaled product of some rows of X, laid out as X is, with `columns` of W.
    unsafe fn multiply(&self, x: &[f32], columns: &Range<usize>) -> Vec<f32> {
        let (call, width) = (&self.launch.call, columns.len());
        let (k, [is_x_mn_major, is_w_mn_major]) = (call.shape().k, call.form.is_mn_major());
        let rows = x.len() / k;
        let (k_stride, width_stride) = (k.cast_signed(), width.cast_signed());
        let mut product = vec![0.0; rows * width];
        // SAFETY: the caller's, and the three slices have the sizes and strides that `sgemm` is told.
        unsafe {
            let (w, down, across) = match is_w_mn_major {
                true => (call.w.read(&(0..k), columns), width_stride, 1),
                false => (self.load_k_major_w(columns), 1, k_stride),
            };
            let (x_down, x_across) = match is_x_mn_major {
                true => (1, rows.cast_signed()),
                false => (k_stride, 1),
            };
            let scales = call
                .scales
                .iter()
                .filter(|&&at| call.x.dtype.is_fp8() && at != 0);
            let scale = scales.map(|&at| host_memory::read_f32(at)).product();
            let (x, w, d) = (x.as_ptr(), w.as_ptr(), product.as_mut_ptr());
            matrixmultiply::sgemm(
                rows,
                k,
                width,
                scale,
                x,
                x_down,
                x_across,
                w,
                down,
                across,
                1.0,
                d,
                width_stride,
                1,
            );
        }
        product
    }

    /// Rounds a tile of the rank's own slot as the peers have rounded theirs, and adds all in rank order.
    unsafe fn sum(&self, mut own: Tile) {
        let (tiling, result) = (&self.launch.gemm.tiling, self.launch.call.epilogue.result);
        let [parts, total] =
            [self.launch.parts, self.launch.total].map(|address| Matrix { address, ..result });
        let first_row = own.rows.start % tiling.slot_rows;
        let rows_in = |slot: usize| {
            let start = slot * tiling.slot_rows + first_row;
            start..start + own.rows.len()
        };
        round(result.dtype, &mut own.values);
        // Adding to -0 changes nothing.
        let mut totals = vec![-0.0; own.values.len()];
        // SAFETY: the caller's.
        unsafe {
            for rank in 0..tiling.peers.ranks {
                let part = match rank == tiling.peers.rank {
                    true => std::mem::take(&mut own.values),
                    false => parts.read(&rows_in(rank), &own.columns),
                };
                (totals.iter_mut().zip(part)).for_each(|(total, value)| *total += value);
            }
            total.write(&rows_in(0), &own.columns, &totals);
        }
    }
}
