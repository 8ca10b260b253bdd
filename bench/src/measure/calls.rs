//! Measures one row of single calls, through any interface.

use super::check;
use super::turns::{self, SAMPLES_A_TURN, Series, Turn, Way};
use crate::args::Args;
use crate::case::{Case, Suite};
use crate::conditions::{Conditions, Link};
use crate::record::{Figures, Timing, Trial, Tuning};
use crate::rows::group_by;
use crate::te_options::TeOptions;
use crate::workers::{self, Contender, Role};

/// `contenders` has te-overlap's first, and then stock TE or async-TP if the suite has one.
pub fn measure(
    contenders: &mut [Contender],
    case: &Case,
    conditions: Conditions,
    args: &Args,
) -> Figures {
    let Conditions { link, mode, .. } = conditions;
    let left_out = beyond_stock(case, link).map(str::to_owned);
    let playing = contenders.len() - usize::from(left_out.is_some());
    let contenders = &mut contenders[..playing];

    workers::enter(contenders, case.suite, link);
    let options = TeOptions::candidates(case);
    workers::ask_all(contenders, |_, _| case.shape_request());
    let opened = workers::ask_all(contenders, |_, one| {
        options[0].open_request(one.rank(case.ranks))
    });
    let mut figures = Figures::default();
    if args.real {
        check::against_stock(contenders, &mut figures);
    }

    let mut series = Vec::from_iter((0..playing).map(|index| Series::new(index, Way::Call(0))));
    // Async-TP's one kernel waits for copies that are queued behind it, so it needs a second queue.
    let has_kernel = opened.iter().flatten().any(|reply| reply.ways > 1);
    if has_kernel && conditions.connections > 1 {
        series.push(Series::new(playing - 1, Way::Call(1)));
    }
    turns::prepare(contenders, &mut series, mode);
    // These are the same on any worker.
    let any = contenders.iter().position(|one| !one.has_failed());
    let any = any.unwrap_or(0);
    let mut plain = [Way::Gemm, Way::Link, Way::Serial].map(|way| Series::new(any, way));
    turns::prepare(contenders, &mut plain, mode);
    let rest_us = args.rest * turns::rough_us(contenders, any, Way::Gemm).unwrap_or(0.0);

    let mut also_rans = Vec::new();
    for index in 0..playing {
        let count = match (contenders[index].role, &series[index].prepared.plan) {
            (Role::Stock, _) if case.suite.is_of_classes() => {
                open_all(&mut contenders[index], &options[1..]) + 1
            }
            (_, Some(plan)) => plan.candidates.min(args.search.unwrap_or(0)),
            _ => 0,
        };
        if count > 0 {
            let (finalists, others) = turns::search(contenders, index, count, mode, rest_us);
            series.extend(finalists.into_iter().skip(1));
            also_rans.extend(others);
        }
    }

    series.extend(plain);
    let rounds = args.samples.div_ceil(SAMPLES_A_TURN);
    turns::take_turns(contenders, &mut series, Turn::rested(rest_us), rounds);
    for one in &mut series {
        if matches!(one.way, Way::Serial | Way::Call(0)) {
            one.retime_cpu(contenders);
        }
    }
    turns::drop_failed(contenders, &mut series);
    turns::drop_failed(contenders, &mut also_rans);
    workers::ask_all(contenders, |_, _| "close".to_owned());

    let (calls, [gemm, transfers, serial]) = series.split_last_chunk().expect("they were added");
    (figures.gemm_us, figures.link_us) = (gemm.us(), transfers.us());
    (figures.no_overlap_us, figures.no_overlap_cpu_us) = (serial.us(), serial.cpu_us());
    let is_stock = |one: &&Series| contenders[one.contender].role == Role::Stock;
    let (stock, ours): (Vec<_>, Vec<_>) = calls.iter().partition(is_stock);
    let (stock_also_rans, our_also_rans): (Vec<_>, Vec<_>) = also_rans.iter().partition(is_stock);
    match (case.suite, &stock[..]) {
        (_, []) => {}
        (Suite::AsyncTp, [pipeline, kernel @ ..]) => {
            figures.pipeline_us = pipeline.us();
            figures.native_us = kernel.first().and_then(|kernel| kernel.us());
        }
        _ => fill_in_te(&mut figures, &stock, &stock_also_rans, &options),
    }
    let timing = |one: &Series| timing_of(one, contenders[one.contender].rank(case.ranks));
    fill_in_ours(&mut figures, &ours, timing, args.search.is_some());
    if args.search.is_some() {
        let tried = ours.iter().chain(&our_also_rans);
        figures.candidates = tried.filter_map(|one| timing(one)).collect();
        figures.candidates.sort_by_key(|it| (it.rank, it.index));
    }
    figures.samples = (rounds * SAMPLES_A_TURN) as usize;
    figures.copy_gbps = contenders.iter().find_map(|one| one.copy_gbps);
    let note = turns::link_note(contenders, link, transfers);
    figures.notes = left_out.into_iter().chain(note).collect();
    figures.errors.extend(workers::errors(contenders));
    figures
}

/// Has stock TE construct an object for each of `options`, and returns their number. All come before
/// any is timed, so that the GPU is as warm for one as for another.
pub fn open_all(stock: &mut Contender, options: &[TeOptions]) -> u32 {
    options.iter().fold(0, |count, options| {
        stock.ask(&options.open_request(0));
        count + 1
    })
}

/// The entry of `options` with which the object of a series of stock TE's was constructed.
pub fn options_of(series: &Series, options: &[TeOptions]) -> TeOptions {
    options[series.way.index() as usize]
}

/// Why stock TE cannot run this row of its classes, if it cannot.
fn beyond_stock(case: &Case, link: Link) -> Option<&'static str> {
    if !case.suite.is_of_classes() {
        None
    } else if link.gbps().is_some() && case.ranks > 8 {
        Some("stock TE takes at most 8 ranks without multicast")
    } else if case.suite != Suite::Ring
        && let Some(lack) = TeOptions::lack_of_kernels(case.ranks)
    {
        Some(lack)
    } else if case.suite == Suite::Pipeline && !case.m?.is_multiple_of(32) {
        Some("stock TE's four splits need an m that is a multiple of 32")
    } else {
        None
    }
}

/// The first of `finalists` has the default options.
fn fill_in_te(figures: &mut Figures, finalists: &[&Series], others: &[&Series], all: &[TeOptions]) {
    (figures.te_us, figures.te_cpu_us) = (finalists[0].us(), finalists[0].cpu_us());
    let best = turns::fastest(finalists.iter().copied());
    figures.te_best_us = best.and_then(Series::us);
    figures.te_best_options = best.map(|best| Tuning::Call(options_of(best, all)));
    let mut tried = [finalists, others].concat();
    tried.sort_by_key(|one| one.way.index());
    let trial = |one: &Series| {
        Some(Trial {
            options: options_of(one, all),
            measured_us: one.us()?,
            samples: one.samples(),
        })
    };
    figures.te_candidates = tried.into_iter().filter_map(trial).collect();
}

fn timing_of(series: &Series, rank: u32) -> Option<Timing> {
    let plan = series.prepared.plan.as_ref();
    Some(Timing {
        rank,
        index: Some(series.way.index()).filter(|&index| index > 0),
        of: plan.map_or(0, |plan| plan.candidates),
        schedule: plan.map(|plan| plan.schedule.clone()),
        predicted_us: plan.map(|plan| plan.predicted_us).filter(|&us| us > 0.0),
        measured_us: series.us()?,
        samples: series.samples(),
    })
}

/// The slower rank counts, so one alone is no result.
fn fill_in_ours(
    figures: &mut Figures,
    finalists: &[&Series],
    timing: impl Fn(&Series) -> Option<Timing>,
    has_searched: bool,
) {
    let planned = Vec::from_iter(finalists.iter().filter(|one| one.way == Way::Call(0)));
    figures.by_rank = planned.iter().filter_map(|one| timing(one)).collect();
    if figures.by_rank.len() < planned.len() {
        return;
    }
    let by_time = |a: &Timing, b: &Timing| a.measured_us.total_cmp(&b.measured_us);
    if let Some(slower) = figures.by_rank.iter().cloned().max_by(by_time) {
        figures.ours_us = Some(slower.measured_us);
        (figures.schedule, figures.predicted_us) = (slower.schedule, slower.predicted_us);
    }
    let cpu_times = planned.iter().filter_map(|one| one.cpu_us());
    figures.ours_cpu_us = cpu_times.reduce(f64::max);
    let ranks = group_by(finalists, |one| one.contender).into_iter();
    let fastest = ranks.filter_map(|(_, own)| timing(turns::fastest(own)?));
    if let Some(best) = fastest.max_by(by_time).filter(|_| has_searched) {
        (figures.best_us, figures.best_schedule) = (Some(best.measured_us), best.schedule);
    }
}
