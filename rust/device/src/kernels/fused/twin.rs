//! The fused GEMM on the CPU: one tile at a time, with the kernel's order, waits and counts.
//!
//! Tensor cores add in an order of their own, so this gives their bits only where sums are exact.
//!
//! # Safety
//! Every function needs the launch's ranges to be valid host memory.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use te_overlap_plan::{FusedForm, K_BLOCK_BYTES, MAX_FLAGS, TILE_ROWS};

use super::{COUNTS_IN_TILE, FusedLaunch, FusedPass};
use crate::dtype::DType;
use crate::host::futex;
use crate::host_memory;
use crate::memory::Address;

const POLL: Duration = Duration::from_micros(50);

/// A row-major matrix in device memory.
#[derive(Clone, Copy)]
struct Matrix {
    address: Address,
    columns: usize,
    dtype: DType,
}

impl Matrix {
    fn at(self, row: usize, column: usize) -> Address {
        self.address + (row * self.columns + column) * self.dtype.size()
    }

    unsafe fn read(self, row: usize, column: usize, values: &mut [f32]) {
        let mut bytes = vec![0; values.len() * self.dtype.size()];
        // SAFETY: the caller's.
        unsafe { host_memory::read(self.at(row, column), &mut bytes) };
        self.dtype.decode(&bytes, values);
    }

    unsafe fn read_all(self, rows: Range<usize>, columns: Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; rows.len() * columns.len()];
        for (row, values) in rows.zip(values.chunks_mut(columns.len())) {
            // SAFETY: the caller's.
            unsafe { self.read(row, columns.start, values) };
        }
        values
    }

    unsafe fn write_all(self, rows: Range<usize>, columns: Range<usize>, values: &[f32]) {
        let mut bytes = vec![0; columns.len() * self.dtype.size()];
        for (row, values) in rows.zip(values.chunks(columns.len())) {
            self.dtype.encode(values, &mut bytes);
            // SAFETY: the caller's.
            unsafe { host_memory::write(self.at(row, columns.start), &bytes) };
        }
    }
}

struct Twin<'a> {
    launch: &'a FusedLaunch,
    /// False once a wait has given up, and in the second launch.
    waits: bool,
}

unsafe fn word<'a>(address: Address) -> &'a AtomicU32 {
    // SAFETY: the words are aligned, and all access them atomically.
    unsafe { AtomicU32::from_ptr(address as _) }
}

pub(super) unsafe fn run(launch: &FusedLaunch) {
    let (progress, gemm, waits) = (
        launch.progress,
        &launch.gemm,
        launch.pass == FusedPass::First,
    );
    let (mut twin, counted) = (
        Twin { launch, waits },
        gemm.counted_tile_groups(&launch.problem),
    );
    // SAFETY: the words are within `progress`, and the plan's checks keep each tile in the matrices.
    unsafe {
        if launch.pass == FusedPass::Retry {
            for index in 0..MAX_FLAGS {
                word(progress.arrived(index)).store(0, SeqCst);
                word(progress.stored(index)).store(0, SeqCst);
            }
            let running = word(progress.give_ups_running());
            if word(progress.gave_up()).swap(0, SeqCst) == 0 {
                return running.store(0, SeqCst);
            }
            if running.fetch_add(1, SeqCst).wrapping_add(1) == launch.most_give_ups {
                word(launch.starved).store(1, SeqCst);
            }
        }
        for (index, tile_group) in gemm
            .tile_groups
            .iter()
            .enumerate()
            .skip(launch.first_tile_group())
        {
            for number in 0..tile_group.pairs() {
                let (blocks, column) = tile_group.pair(index, number);
                blocks.for_each(|block| twin.make_tile(block, column));
                if index < counted {
                    let count = word(progress.stored(index));
                    futex::store(count, count.load(SeqCst) + 2 * COUNTS_IN_TILE);
                }
            }
        }
    }
}

impl Twin<'_> {
    unsafe fn await_input_chunk(&mut self, input_chunk: usize) {
        let (progress, start) = (self.launch.progress, Instant::now());
        // SAFETY: the words are within `progress`.
        let [arrived, gave_up] =
            unsafe { [progress.arrived(input_chunk), progress.gave_up()].map(|at| word(at)) };
        while self.waits && arrived.load(SeqCst) == 0 {
            if start.elapsed() > self.launch.patience {
                gave_up.store(1, SeqCst);
                self.waits = false;
            }
            std::thread::sleep(POLL);
        }
    }

    /// Like D, at `address`.
    fn result(&self, address: Address) -> Matrix {
        let (columns, dtype) = (self.launch.problem.m, self.launch.variant.d_type);
        Matrix {
            address,
            columns,
            dtype,
        }
    }

    unsafe fn make_tile(&mut self, block: usize, column: usize) {
        let (launch, problem) = (self.launch, &self.launch.problem);
        let (each, width) = (problem.slot_blocks(), launch.gemm.width);
        let slot = problem
            .slots()
            .of((problem.first_slot() + block / each) % problem.ranks);
        let first_row = slot.start + block % each * TILE_ROWS;
        let rows = first_row..slot.end.min(first_row + TILE_ROWS);
        let columns = column * width..problem.m.min((column + 1) * width);
        // SAFETY: the rows and columns have been cut to the matrices.
        unsafe {
            let x = self.load_rows(block, rows.clone());
            let tile = self.multiply(&x, &columns);
            match launch
                .first_summed_block()
                .is_some_and(|first| block >= first)
            {
                true => self.sum(&tile, problem.slots().within(problem.rank, &rows), columns),
                false => self.result(launch.d).write_all(rows, columns, &tile),
            }
        }
    }

    /// Reads each part of the contracted width straight after the wait for it.
    unsafe fn load_rows(&mut self, block: usize, rows: Range<usize>) -> Vec<f32> {
        let (launch, k, dtype) = (
            self.launch,
            self.launch.problem.k,
            self.launch.variant.x_type,
        );
        let x = Matrix {
            address: launch.x,
            columns: k,
            dtype,
        };
        let input_chunks = launch.gemm.input_chunks.iter().enumerate();
        let needed = input_chunks.filter(|(_, input_chunk)| input_chunk.blocks.contains(&block));
        let stops = needed.map(|(index, input_chunk)| {
            (
                k.min(input_chunk.k_blocks.start * K_BLOCK_BYTES / dtype.size()),
                Some(index),
            )
        });
        let (mut values, mut start) = (vec![0.0; rows.len() * k], 0);
        for (end, input_chunk) in stops.chain([(k, None)]) {
            // SAFETY: the caller's.
            unsafe {
                for (row, values) in rows.clone().zip(values.chunks_mut(k)) {
                    x.read(row, start, &mut values[start..end]);
                }
                input_chunk.inspect(|&input_chunk| self.await_input_chunk(input_chunk));
            }
            start = end;
        }
        values
    }

    unsafe fn multiply(&self, x: &[f32], columns: &Range<usize>) -> Vec<f32> {
        let (launch, variant, width) = (self.launch, self.launch.variant, columns.len());
        let (m, k) = (launch.problem.m, launch.problem.k);
        let w = |columns| Matrix {
            address: launch.w,
            columns,
            dtype: variant.w_type,
        };
        let mut tile = vec![0.0; x.len() / k * width];
        // SAFETY: the caller's, and the three slices have the sizes and strides that `sgemm` is told.
        unsafe {
            let (w, k_stride, column_stride) = match variant.form == FusedForm::MnMajor {
                true => (w(m).read_all(0..k, columns.clone()), width, 1),
                false => (w(k).read_all(columns.clone(), 0..k), 1, k),
            };
            let scales = launch.scales.iter().filter(|_| variant.x_type.is_fp8());
            let scale = scales.map(|&at| host_memory::read_f32(at)).product();
            let [k_stride, column_stride] = [k_stride, column_stride].map(usize::cast_signed);
            matrixmultiply::sgemm(
                x.len() / k,
                k,
                width,
                scale,
                x.as_ptr(),
                k.cast_signed(),
                1,
                w.as_ptr(),
                k_stride,
                column_stride,
                1.0,
                tile.as_mut_ptr(),
                width.cast_signed(),
                1,
            );
            if variant.has_bias {
                let bias = self.result(launch.bias).read_all(0..1, columns.clone());
                (tile.iter_mut().zip(bias.iter().cycle())).for_each(|(sum, bias)| *sum += bias);
            }
        }
        tile
    }

    /// `rows` are counted within the slot.
    unsafe fn sum(&mut self, tile: &[f32], rows: Range<usize>, columns: Range<usize>) {
        let (launch, problem, dtype) = (
            self.launch,
            &self.launch.problem,
            self.launch.variant.d_type,
        );
        let (mut bytes, mut own) = (vec![0; tile.len() * dtype.size()], tile.to_vec());
        dtype.encode(tile, &mut bytes);
        dtype.decode(&bytes, &mut own);
        // Adding to -0 changes nothing.
        let mut totals = vec![-0.0; tile.len()];
        // SAFETY: the caller's.
        unsafe {
            self.await_input_chunk(0);
            for rank in 0..problem.ranks {
                let part = match rank == problem.rank {
                    true => std::mem::take(&mut own),
                    false => (self.result(launch.parts))
                        .read_all(problem.slots().in_block(rank, &rows), columns.clone()),
                };
                (totals.iter_mut().zip(part)).for_each(|(total, value)| *total += value);
            }
            self.result(launch.total).write_all(rows, columns, &totals);
        }
    }
}
