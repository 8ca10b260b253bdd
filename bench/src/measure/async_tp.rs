//! Times PyTorch's fused async-TP ops, as they are and routed to te-overlap.
//!
//! Both get the same call from Python, and take turns as the contenders of any row do.

use super::contender::{self, Contender, Role, Subject, Workers};
use super::pace;
use super::programs::Programs;
use super::row::{SAMPLES_A_TURN, order, time_on_any};
use super::sweep::Sink;
use super::team::Reply;
use crate::args::Args;
use crate::case::{Case, Dtype, Mode, Op, Suite};
use crate::error::Error;
use crate::record::{AsyncTp, Conditions, Link, Record};
use crate::stats::median;

const ROLES: [Role; 3] = [Role::Ours, Role::OursWrapped, Role::Stock];
const THEIRS: usize = 2;
/// The candidate that stands for PyTorch's one kernel.
const NATIVE: u32 = 1;

/// A case, as one of the calls that PyTorch has for it.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    case: &'a Case,
    returns_a: bool,
}

/// The samples of one way to run the call.
struct Series {
    contender: usize,
    candidate: Option<u32>,
    gpu_us: Vec<f64>,
    cpu_us: Vec<f64>,
}

/// An all-gather counts with and without its gathered rows. In FP8 PyTorch always returns them.
pub fn calls(cases: &[Case]) -> impl Iterator<Item = Call<'_>> {
    cases.iter().flat_map(|case| {
        let choices: &[bool] = match (case.op, case.dtype) {
            (Op::Scatter, _) => &[false],
            (Op::Gather, Dtype::Fp8) => &[true],
            (Op::Gather, _) => &[false, true],
        };
        choices
            .iter()
            .map(move |&returns_a| Call { case, returns_a })
    })
}

pub fn run(
    args: &Args,
    programs: &Programs,
    cases: &[Case],
    connections: u32,
    sink: &mut Sink,
) -> Result<(), Error> {
    let mut contenders = ROLES.map(|role| {
        let contender = Contender::new(role, programs, connections, Workers::AsyncTp);
        match role {
            Role::Stock => contender.named("async-TP"),
            Role::Ours | Role::OursWrapped => contender,
        }
    });
    for link in args.modelled_links() {
        for call in calls(cases) {
            contender::enter(&mut contenders, Suite::Ring, link);
            let conditions = Conditions {
                card: contender::card(&contenders)?,
                link,
                connections,
                mode: Mode::Eager,
            };
            let row = measure(&mut contenders, call, conditions, args);
            sink(Record::AsyncTp(Box::new(row)))?;
        }
    }
    contenders.iter_mut().for_each(Contender::dismiss);
    Ok(())
}

/// Readies the workers, and returns a series for each way that they have.
fn open(contenders: &mut [Contender], call: Call, connections: u32) -> Vec<Series> {
    let Call { case, returns_a } = call;
    contender::ask_all(contenders, |_| case.shape_request());
    let request = |contender: &Contender| {
        format!(
            "open {} {}",
            contender.rank(case.ranks),
            u8::from(returns_a)
        )
    };
    // The first call loads kernels, which takes long and need not be done in turn.
    for contender in &mut *contenders {
        contender.send(request(contender));
    }
    let mut series = Vec::new();
    for (index, contender) in contenders.iter_mut().enumerate() {
        let ways = contender.await_loading().map_or(0, |it| it[0].candidates);
        // The one kernel waits for copies that are queued behind it, so it needs a second queue.
        let has_native = index == THEIRS && ways > NATIVE && connections > 1;
        let candidates = [None].into_iter().chain(has_native.then_some(Some(NATIVE)));
        series.extend(candidates.map(|candidate| Series {
            contender: index,
            candidate,
            gpu_us: Vec::new(),
            cpu_us: Vec::new(),
        }));
    }
    series
}

fn measure(
    contenders: &mut [Contender],
    call: Call,
    conditions: Conditions,
    args: &Args,
) -> AsyncTp {
    let (case, rounds) = (call.case, args.samples.div_ceil(SAMPLES_A_TURN));
    let samples = rounds * SAMPLES_A_TURN;
    let mut series = open(contenders, call, conditions.connections);
    let mut median_of =
        |subject, count| median(&time_on_any(contenders, subject, count, 0.0)?.gpu_us);
    let rest_us = median_of(Subject::Gemm, 1).unwrap_or(0.0) * args.rest;
    let link_us = median_of(Subject::Link, samples);

    let mut gemm_us = Vec::new();
    let turns = series.len() + 1; // the last is the GEMM's
    for turn in (0..rounds as usize).flat_map(|round| order(round, turns)) {
        if let Some(one) = series.get_mut(turn) {
            one.take_turn(&mut contenders[one.contender], case, rest_us);
        } else {
            let reply = time_on_any(contenders, Subject::Gemm, SAMPLES_A_TURN, rest_us);
            gemm_us.extend(reply.into_iter().flat_map(|reply| reply.gpu_us));
        }
    }
    // A contender that failed part of the way has not been measured like the rest.
    series.retain(|one| contenders[one.contender].error().is_none());
    contender::ask_all(contenders, |_| "close".to_owned());

    let find = |contender, candidate| {
        let mut all = series.iter();
        all.find(|one| (one.contender, one.candidate) == (contender, candidate))
    };
    let theirs = |candidate| median(&find(THEIRS, candidate)?.gpu_us);
    let slower_of_ours = |of: fn(&Series) -> &[f64]| {
        Some(median(of(find(0, None)?))?.max(median(of(find(1, None)?))?))
    };
    let rates = Vec::from_iter(contenders.iter().filter_map(|one| one.copy_gbps));
    let note = match (conditions.link, link_us) {
        (Link::Modelled { link_gbps, .. }, Some(us)) => pace::note(case, link_gbps, us, &rates),
        _ => None,
    };
    AsyncTp {
        name: case.name.clone(),
        op: case.op,
        returns_a: call.returns_a,
        layout: case.layout,
        ranks: case.ranks,
        dtype: case.dtype,
        tokens: case.tokens,
        m: case.m,
        k: case.k,
        conditions,
        gemm_us: median(&gemm_us),
        link_us,
        pipeline_us: theirs(None),
        native_us: theirs(Some(NATIVE)),
        ours_us: slower_of_ours(|one| &one.gpu_us),
        ours_cpu_us: slower_of_ours(|one| &one.cpu_us),
        samples,
        notes: Vec::from_iter(note),
        errors: contenders.iter().filter_map(Contender::error).collect(),
    }
}

impl Series {
    fn take_turn(&mut self, contender: &mut Contender, case: &Case, rest_us: f64) {
        let (mode, candidate) = (Mode::Eager, self.candidate);
        let subject = Subject::Call { mode, candidate };
        let Some(reply) = contender.time(subject, SAMPLES_A_TURN, rest_us) else {
            return;
        };
        let Reply { issued, paced, .. } = reply;
        if contender.role == Role::Stock && paced != issued * u64::from(case.ranks - 1) {
            return contender.fail("PyTorch's copies went past the modelled link");
        }
        self.gpu_us.extend(reply.gpu_us);
        self.cpu_us.extend(reply.cpu_us);
    }
}
