//! The time and the GPU memory that it takes to construct Megatron's twelve objects.

use crate::case::{Case, Dtype, Op, Suite};
use crate::conditions::Link;
use crate::record::Figures;
use crate::te_options::TeOptions;
use crate::workers::{self, Contender, Role};

/// The buffers are `[SIDE, SIDE]` bf16.
const SIDE: u32 = 8192;

/// How many there are of each kind. The two for external all-gathers are constructed like bulk ones.
const OBJECTS: [(Suite, Op, u32); 4] = [
    (Suite::Ring, Op::Gather, 4),
    (Suite::Pipeline, Op::Scatter, 2),
    (Suite::Bulk, Op::Gather, 4),
    (Suite::Bulk, Op::Scatter, 2),
];

/// Modelled peers need no set-up, so only real ranks give a time. The driver counts a whole GPU's
/// memory, so contenders go one at a time, and ranks that share a GPU give none.
pub fn measure(contenders: &mut [Contender], ranks: u32, link: Link) -> (Case, Figures) {
    let tokens = SIDE.next_multiple_of(ranks);
    workers::enter(contenders, Suite::Memory, link);
    let mut of = |role| {
        let contender = contenders.iter_mut().find(|one| one.role == role);
        let cost = contender.and_then(|one| construct(one, ranks, tokens));
        let us = cost.filter(|_| link.gbps().is_none()).map(|it| it.0);
        (us, cost.filter(|_| link != Link::SharedGpu).map(|it| it.1))
    };
    let mut figures = Figures::default();
    (figures.te_us, figures.te_bytes) = of(Role::Stock);
    (figures.ours_us, figures.ours_bytes) = of(Role::Ours);
    figures.errors = workers::errors(contenders);
    let case = Case {
        suite: Suite::Memory,
        name: format!("[{tokens}, {SIDE}]"),
        ranks,
        tokens,
        hidden: Some(SIDE),
        ..Case::default()
    };
    (case, figures)
}

/// The slowest rank's microseconds, and the growth of the memory in use.
fn construct(contender: &mut Contender, ranks: u32, tokens: u32) -> Option<(f64, u64)> {
    let used = |contender: &mut Contender| Some(contender.ask("memory")?[0].used_bytes);
    let (mut us, mut before) = (0.0, None);
    for (suite, op, count) in OBJECTS {
        // The first shape allocates the operands, and the others fit in them.
        let case = Case::call(suite, op, ranks, Dtype::Bf16, tokens, [SIDE; 2]);
        contender.ask(&case.shape_request())?;
        before = before.or_else(|| used(contender));
        for _ in 0..count {
            let replies = contender.ask(&TeOptions::default_of(suite).open_request(0))?;
            let times = replies.into_iter().flat_map(|rank| rank.cpu_us);
            us += times.fold(0.0, f64::max);
        }
    }
    let after = used(contender)?;
    contender.ask("close")?;
    Some((us, after.saturating_sub(before?)))
}
