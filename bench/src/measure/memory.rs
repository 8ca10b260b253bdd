//! The GPU memory of the twelve objects that Megatron has TE construct.

use super::contender::{self, Contender, Role};
use crate::case::{Case, Dtype, Layout, Op, Suite};
use crate::record::{Link, Memory};
use crate::te_options::TeOptions;

/// The buffers are `[SIDE, SIDE]` bf16.
const SIDE: u32 = 8192;

/// Objects that are constructed alike.
struct Objects {
    suite: Suite,
    op: Op,
    count: u32,
}

/// The two objects for external all-gathers are constructed like those for bulk ones.
#[rustfmt::skip]
const OBJECTS: [Objects; 4] = [
    Objects { suite: Suite::Ring, op: Op::Gather, count: 4 },
    Objects { suite: Suite::Pipeline, op: Op::Scatter, count: 2 },
    Objects { suite: Suite::Bulk, op: Op::Gather, count: 4 },
    Objects { suite: Suite::Bulk, op: Op::Scatter, count: 2 },
];

/// The driver counts the whole GPU's memory, so contenders go one at a time.
pub fn measure(contenders: &mut [Contender], ranks: u32, link: Link) -> Memory {
    let tokens = SIDE.next_multiple_of(ranks);
    contender::enter(contenders, Suite::Ring, link);
    let mut bytes_of = |role| {
        let contender = contenders
            .iter_mut()
            .find(|contender| contender.role == role)?;
        growth(contender, ranks, tokens)
    };
    Memory {
        ranks,
        tokens,
        hidden: SIDE,
        te_bytes: bytes_of(Role::Stock),
        ours_bytes: bytes_of(Role::Ours),
        errors: contenders.iter().filter_map(Contender::error).collect(),
    }
}

fn growth(contender: &mut Contender, ranks: u32, tokens: u32) -> Option<u64> {
    let used = |contender: &mut Contender| Some(contender.ask("memory")?[0].used_bytes);
    let mut before = None;
    for Objects { suite, op, count } in OBJECTS {
        let case = Case {
            suite,
            set: None,
            layout: Layout::TN,
            name: String::new(),
            op,
            ranks,
            dtype: Dtype::Bf16,
            tokens,
            m: SIDE,
            k: SIDE,
        };
        // The first shape allocates the operands, and the others fit in them.
        contender.ask(&case.shape_request())?;
        before = before.or_else(|| used(contender));
        for _ in 0..count {
            contender.ask(&TeOptions::default_of(suite).open_request(0))?;
        }
    }
    let after = used(contender)?;
    contender.ask("close")?;
    after.checked_sub(before?)
}
