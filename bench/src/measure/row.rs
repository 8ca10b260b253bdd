//! Measures one row.
//!
//! A GPU that has just worked hard runs slower, so whoever goes first has an advantage. Everything
//! that is compared therefore takes turns of a few samples, in an order that changes each round.

use super::contender::{self, Contender, Role, Subject};
use super::team::Reply;
use super::{check, pace, search, tune};
use crate::args::Args;
use crate::case::{Case, Mode, Suite};
use crate::record::{Figures, Link, Timing, Trial};
use crate::stats::median;
use crate::te_options::{Method, TeOptions};

pub const SAMPLES_A_TURN: u32 = 3;
/// A process that has just woken can take several times as long over its first few calls. So CPU
/// time has one turn of its own, in which those cannot be the median.
const CPU_SAMPLES: u32 = 15;

/// The samples of one subject on one contender.
struct Series {
    contender: usize,
    subject: Subject,
    taken: Reply,
}

/// `contenders` has stock TE last, if it is there.
pub fn measure(
    contenders: &mut [Contender],
    case: &Case,
    link: Link,
    mode: Mode,
    args: &Args,
) -> Figures {
    let rounds = args.samples.div_ceil(SAMPLES_A_TURN);
    let mut figures = Figures {
        samples: rounds * SAMPLES_A_TURN,
        ..Figures::default()
    };
    contender::enter(contenders, case.suite, link);
    contender::ask_all(contenders, |_| case.shape_request());
    contender::ask_all(contenders, |contender| {
        contender.open_request(case, TeOptions::default_of(case.suite))
    });
    // The first call loads kernels, which takes long and need not be done in turn.
    contender::ask_all(contenders, |_| "time call 0 0".to_owned());
    if args.real {
        check::against_stock(contenders, &mut figures);
    }

    let mut median_of =
        |subject, count| median(&time_on_any(contenders, subject, count, 0.0)?.gpu_us);
    let rough_us = median_of(Subject::Gemm, 1).unwrap_or(0.0);
    figures.link_us = median_of(Subject::Link, figures.samples);
    let rest_us = rough_us * args.rest;

    let mut series = Vec::new();
    for (index, contender) in contenders.iter_mut().enumerate() {
        let mut candidates = vec![None];
        if contender.role == Role::Stock {
            let mut options = TeOptions::candidates(case);
            // The model paces only the ring, so no other method may stand in for it on such a row.
            if matches!(link, Link::Modelled { .. }) && figures.link_us > Some(rough_us) {
                let is_ring = |options: &TeOptions| options.method == Method::RingExchange;
                options.retain(|options| case.suite != Suite::Ring || is_ring(options));
            }
            figures.te_candidates = tune::screen(contender, case, &options, mode, rest_us);
            let finalists = tune::finalists(&figures.te_candidates, |trial| trial.measured_us);
            candidates.extend(finalists.into_iter().map(Some));
        } else if let Some(limit) = args.search {
            let tried = search::screen(contender, case, mode, limit, rest_us);
            candidates.extend(search::finalists(&tried).map(Some));
            figures.candidates.extend(tried);
        }
        series.extend(candidates.into_iter().map(|candidate| Series {
            contender: index,
            subject: Subject::Call { mode, candidate },
            taken: Reply::default(),
        }));
    }

    let mut gemm_us = Vec::new();
    let turns = series.len() + 1; // the last is the GEMM's
    for turn in (0..rounds as usize).flat_map(|round| order(round, turns)) {
        if let Some(one) = series.get_mut(turn) {
            one.take_turn(&mut contenders[one.contender], rest_us);
        } else {
            let reply = time_on_any(contenders, Subject::Gemm, SAMPLES_A_TURN, rest_us);
            gemm_us.extend(reply.into_iter().flat_map(|reply| reply.gpu_us));
        }
    }
    figures.gemm_us = median(&gemm_us);
    for one in series.iter_mut().filter(|one| one.candidate().is_none()) {
        let reply = contenders[one.contender].time(one.subject, CPU_SAMPLES, 0.0);
        one.taken.cpu_us = reply.map(|reply| reply.cpu_us).unwrap_or_default();
    }
    // A contender that failed part of the way has not been measured like the rest.
    series.retain(|one| contenders[one.contender].error().is_none());
    fill_in(&mut figures, &series, contenders, case);

    contender::ask_all(contenders, |_| "close".to_owned());
    let rates: Vec<f64> = contenders
        .iter()
        .filter_map(|contender| contender.copy_gbps)
        .collect();
    figures.copy_gbps = rates.first().copied();
    if let (Link::Modelled { link_gbps, .. }, Some(link_us)) = (link, figures.link_us) {
        figures
            .notes
            .extend(pace::note(case, link_gbps, link_us, &rates));
    }
    let errors = contenders.iter().filter_map(Contender::error);
    figures.errors.extend(errors);
    figures
}

/// The order of `count` turns: each round starts one further on, and every other one runs backwards.
pub fn order(round: usize, count: usize) -> impl Iterator<Item = usize> {
    let step = if round.is_multiple_of(2) {
        1
    } else {
        count - 1
    };
    (0..count).map(move |turn| (round + turn * step) % count)
}

/// Times something that is the same for all on the first contender that still can.
pub fn time_on_any(
    contenders: &mut [Contender],
    subject: Subject,
    count: u32,
    rest_us: f64,
) -> Option<Reply> {
    let mut contenders = contenders.iter_mut();
    contenders.find_map(|contender| contender.time(subject, count, rest_us))
}

impl Series {
    fn take_turn(&mut self, contender: &mut Contender, rest_us: f64) {
        if let Some(mut reply) = contender.time(self.subject, SAMPLES_A_TURN, rest_us) {
            reply.gpu_us.append(&mut self.taken.gpu_us);
            self.taken = reply;
        }
    }

    fn candidate(&self) -> Option<u32> {
        match self.subject {
            Subject::Call { candidate, .. } => candidate,
            Subject::Gemm | Subject::Link => None,
        }
    }
}

/// Reduces each contender's series to the row's figures.
fn fill_in(figures: &mut Figures, series: &[Series], contenders: &[Contender], case: &Case) {
    let mut cpu_us = Vec::new();
    let mut fastest = Vec::new();
    let mut ours = 0;
    for (index, contender) in contenders.iter().enumerate() {
        let mut own = series.iter().filter(|one| one.contender == index);
        let timing =
            |one: &Series| Timing::of(&one.taken, contender.rank(case.ranks), one.candidate());
        let planned = own.next();
        let cpu = planned.and_then(|one| median(&one.taken.cpu_us));
        let planned = planned.and_then(timing);
        if contender.role == Role::Stock {
            (figures.te_us, figures.te_cpu_us) = (planned.map(|timing| timing.measured_us), cpu);
            let all = series.iter().filter(|one| one.contender == index);
            fill_in_tuned(figures, all);
            continue;
        }
        ours += 1;
        cpu_us.extend(cpu);
        let finalists: Vec<Timing> = own.filter_map(timing).collect();
        search::replace(&mut figures.candidates, &finalists);
        let all = planned.iter().chain(&finalists);
        fastest.extend(all.min_by(|a, b| a.by_time(b)).cloned());
        figures.by_rank.extend(planned);
    }
    // The slower rank counts, so one alone is no result.
    if figures.by_rank.len() < ours {
        return;
    }
    if let Some(slower) = figures.by_rank.iter().max_by(|a, b| a.by_time(b)) {
        figures.ours_us = Some(slower.measured_us);
        figures.schedule.clone_from(&slower.schedule);
        figures.predicted_us = slower.predicted_us;
    }
    figures.ours_cpu_us = cpu_us.into_iter().reduce(f64::max);
    let best = fastest.into_iter().max_by(Timing::by_time);
    if let Some(best) = best.filter(|_| !figures.candidates.is_empty()) {
        (figures.best_us, figures.best_schedule) = (Some(best.measured_us), best.schedule);
    }
}

/// Takes the fastest of stock TE's series, whose figures replace the brief ones of the search.
fn fill_in_tuned<'a>(figures: &mut Figures, series: impl Iterator<Item = &'a Series>) {
    let remeasured = series.filter_map(|one| {
        let index = one.candidate().unwrap_or(0) as usize;
        let trial = figures.te_candidates.get_mut(index)?;
        (trial.measured_us, trial.samples) = (median(&one.taken.gpu_us)?, one.taken.gpu_us.len());
        Some(*trial)
    });
    let best = remeasured.min_by(Trial::by_time);
    figures.te_best_us = best.map(|best| best.measured_us);
    figures.te_best_options = best.map(|best| best.options);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everyone_has_a_turn_each_round_and_goes_first_in_one() {
        for count in 1..=8 {
            let everyone: Vec<usize> = (0..count).collect();
            let mut first = Vec::new();
            for round in 0..count {
                let mut turns: Vec<usize> = order(round, count).collect();
                first.push(turns[0]);
                turns.sort_unstable();
                assert_eq!(turns, everyone);
            }
            assert_eq!(first, everyone);
        }
    }

    #[test]
    fn neighbours_swap_places() {
        assert_eq!(order(0, 4).collect::<Vec<_>>(), [0, 1, 2, 3]);
        assert_eq!(order(1, 4).collect::<Vec<_>>(), [1, 0, 3, 2]);
    }
}
