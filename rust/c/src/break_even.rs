//! Which calls of `te_overlap.torch` are too small to gain by overlap.

use te_overlap::engine::{Engine, MAX_SIZE};
use te_overlap::{Error, Result};
use te_overlap_device::ensure;
use te_overlap_plan::{Operation, Problem, TailBasis};

/// A kind of call, in terms that all ranks have in common. `_groups.py` gives these words in this order.
#[repr(C)]
pub struct CallKind {
    /// 0 is an all-gather, 1 a reduce-scatter and 2 an all-reduce.
    collective: usize,
    /// The elements of a row that travels, and the bytes of each.
    width: usize,
    element_bytes: usize,
    /// The weight's other size on a rank. With 0 no rank knows its peers' weights, and all assume a
    /// square one that they share out, as in attention's projections. Most others are wider.
    share: usize,
    /// The bytes of an element of the GEMM's inputs.
    operand_bytes: usize,
}

impl CallKind {
    /// The fewest rows, of all ranks together, with which it gains on `engine`.
    pub fn break_even_rows(&self, engine: &Engine) -> Result<usize> {
        let (group, width) = (engine.group(), self.width);
        if group.settings().finest_cuts {
            return Ok(0);
        }
        let share = match self.share {
            0 => width.div_ceil(group.ranks()),
            share => share,
        };
        let sizes = [width, share, self.element_bytes, self.operand_bytes];
        ensure!(
            sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)),
            "a weight cannot have the sizes {width} and {share}"
        );
        let (operation, m, k) = match self.collective {
            0 => (Operation::GatherGemm, share, width),
            1 => (Operation::GemmScatter, width, share),
            2 => (Operation::GemmAllReduce, width, share),
            _ => return Err(Error::Invalid("the collective is unknown".into())),
        };
        let mut problem = Problem::bf16(operation, 0, group.ranks(), 1, m, k);
        problem.transport = engine.path().transport;
        problem.row_bytes = width * self.element_bytes;
        problem.operand_bytes = self.operand_bytes;
        problem.local.fill_slot = operation.gathers();
        if self.share == 0 {
            problem.tail_basis = TailBasis::AssumeLinkBound;
        }
        Ok(problem.break_even_rows(engine.hardware()))
    }
}
