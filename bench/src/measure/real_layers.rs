//! Times whole layers on real ranks, with real NCCL, and checks their results.
//!
//! Every row builds its layer anew, so a contender that has failed is back for the next.

use std::iter;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::layers::{
    self, DEFAULT, OURS, PLAIN, TUNED, buffers_request, default_options, figures_of,
};
use super::turns::{self, SAMPLES_A_TURN, Series, Turn, Way};
use super::{Sink, check, real_sizes, row};
use crate::args::Args;
use crate::case::{Dtype, Suite};
use crate::conditions::{Conditions, Link, Mode};
use crate::record::{Figures, Tuning};
use crate::rows::{self, Layer, group_by};
use crate::stats::median;
use crate::te_options::{OwnCfgs, TeOptions, UbCfgs};
use crate::workers::{self, Contender, Program, Programs};

/// Each member's way, in the order of a team.
const WAYS: [Way; 4] = [Way::Call(0), Way::Call(0), Way::Call(0), Way::Serial];

/// What the rows need to know of the machine and of the user's job.
pub struct Node {
    link: Link,
    own_cfgs: Option<OwnCfgs>,
}

/// Checks all that can be checked before the workers import Megatron, and selects the layers.
pub fn set_out(args: &Args) -> Result<(Programs, Node, Vec<Layer>)> {
    ensure!(
        !args.dtensor,
        "--dtensor runs only on a modelled link; leave it out to time Megatron's layer with --real"
    );
    if !args.ranks.is_empty() {
        // A mistake in the sizes shows on any machine.
        rows::layers::select(args, &args.ranks)?;
    }
    let (mut programs, file) = (Programs::find(args)?, args.tp_comm_overlap_cfg.as_deref());
    let machine = programs.examine_machine(file)?;
    let (gpus, sizes) = (machine.gpus, real_sizes(args, machine.gpus)?);
    let most = sizes.iter().copied().fold(0, u32::max);
    ensure!(
        most <= gpus || gpus == 1,
        "{most} ranks need {most} GPUs, and {gpus} are visible. To check results with ranks that \
         share a GPU, make only one visible with CUDA_VISIBLE_DEVICES"
    );
    ensure!(
        !machine.is_exclusive,
        "each contender needs a process on every GPU, which their compute mode forbids; ask for \
         the default compute mode"
    );
    let mut layers = rows::layers::select(args, &sizes)?;
    if machine.lacks_fp8 {
        layers.retain(|layer| layer.case.dtype != Dtype::Fp8);
        ensure!(
            !layers.is_empty() && !args.dtype.contains(&Dtype::Fp8),
            "FP8 needs compute capability 8.9 or later; use --dtype bf16"
        );
    }
    let read = |file| OwnCfgs::new(machine.ub_cfgs).context(format!("in {file}"));
    let own_cfgs = file.map(|file| file.display()).map(read).transpose()?;
    let link = if gpus == 1 {
        Link::SharedGpu
    } else {
        Link::Real
    };
    if link == Link::SharedGpu {
        eprintln!("te-overlap: one GPU is visible: {link}");
    }
    Ok((programs, Node { link, own_cfgs }, layers))
}

pub fn run(
    args: &Args,
    programs: &Programs,
    node: &Node,
    layers: &[Layer],
    sink: &mut Sink,
) -> Result<()> {
    let mut all = args.conditions();
    all.iter_mut().for_each(|it| it.link = node.link);
    for (ranks, layers) in group_by(&Vec::from_iter(layers), |layer| layer.case.ranks) {
        let share_gpu = node.link == Link::SharedGpu;
        let program = Program::RealLayers { ranks, share_gpu };
        for (connections, all) in group_by(&all, |it| it.connections) {
            let team = &mut layers::team_of(program, connections, programs);
            for layer in &layers {
                let mut searched = None;
                for &conditions in &all {
                    let left_out = enter(team, ranks, node.link);
                    let card = workers::card(team)?;
                    let mut figures = measure(team, layer, conditions, &mut searched, node, args);
                    figures.notes.extend(left_out.map(str::to_owned));
                    sink(row(layer.case.clone(), &card, conditions, figures))?;
                }
            }
            team.iter_mut().for_each(Contender::dismiss);
        }
    }
    Ok(())
}

/// Begins a row. If stock TE cannot overlap on these ranks, it is excused, and this says why.
fn enter(team: &mut [Contender; 4], ranks: u32, link: Link) -> Option<&'static str> {
    workers::enter(team, Suite::Layer, link);
    let is_isolated = |one: &Contender| one.about.as_ref().is_some_and(|it| it.lacks_peer_access);
    let no_peers = "stock TE overlaps only on distinct GPUs that reach each other's memory";
    let cause =
        TeOptions::lack_of_kernels(ranks).or(team.iter().any(is_isolated).then_some(no_peers))?;
    team[TUNED].excuse();
    team[DEFAULT].excuse();
    Some(cause)
}

/// `searched` keeps tuned TE's options from the layer's first row for its others.
fn measure(
    team: &mut [Contender; 4],
    layer: &Layer,
    conditions: Conditions,
    searched: &mut Option<UbCfgs>,
    node: &Node,
    args: &Args,
) -> Figures {
    let own = node.own_cfgs.as_ref();
    let defaults = default_options(layer);
    let usual = own.map_or(Tuning::Layer(defaults.clone()), |it| {
        Tuning::Own(it.clone())
    });
    layers::build(team, layer, own.is_some_and(OwnCfgs::scatter_with_dgrad));
    // One at a time, as each measures the memory, and stock TE's sockets have fixed names.
    team[OURS].ask(&own.map_or(buffers_request(&UbCfgs::new()), buffers_request));
    team[DEFAULT].ask(&buffers_request(&usual));
    let mut series = [OURS, TUNED, DEFAULT, PLAIN].map(|it| Series::new(it, WAYS[it]));
    if searched.is_none() {
        // All compile Megatron's kernels side by side, and then leave the GPUs to the search.
        team[TUNED].ask(&buffers_request(&defaults));
        turns::prepare(team, &mut series, Mode::Eager);
        *searched = search(&mut team[TUNED], layer);
    }
    if let Some(options) = searched {
        team[TUNED].ask(&buffers_request(options));
    }
    turns::prepare(team, &mut series, conditions.mode);

    let turn = Turn::of_layer(conditions, args.rest, || {
        (series.iter().rev()).find_map(|one| turns::rough_us(team, one.contender, one.way))
    });
    turns::take_turns(team, &mut series, turn, args.samples.div_ceil(8));
    let verdict = compare_results(team, layer.case.dtype);
    turns::drop_failed(team, &mut series);
    workers::ask_all(team, |_, _| "close".to_owned());
    let mut figures = Figures {
        agrees: verdict.agrees,
        difference: verdict.difference,
        te_options: own.cloned(),
        notes: verdict.notes,
        errors: [verdict.errors, workers::errors(team)].concat(),
        ..figures_of(&series, searched.as_ref(), usual)
    };
    let with_own = "TE and te-overlap ran with the options of --tp-comm-overlap-cfg";
    figures.notes.extend(own.map(|_| with_own.to_owned()));
    if node.link == Link::SharedGpu {
        // Each rank has counted its peers' buffers too.
        (figures.te_bytes, figures.te_best_bytes, figures.ours_bytes) = (None, None, None);
    }
    figures
}

/// Stock TE's fastest options for each of the layer's calls, which are timed inside its steps. All
/// calls try their next candidate at once.
fn search(stock: &mut Contender, layer: &Layer) -> Option<UbCfgs> {
    let calls = layer.calls();
    let candidates = calls.iter().map(TeOptions::candidates).collect_vec();
    let mut samples = (candidates.iter())
        .map(|all| vec![Vec::new(); all.len()])
        .collect_vec();
    for round in 0..candidates.iter().map(Vec::len).max()? {
        let tried = iter::zip(&calls, &candidates);
        let tried = tried.map(|(call, all)| (call.name.clone(), all[round % all.len()]));
        stock.ask(&buffers_request(&UbCfgs::from_iter(tried)))?;
        let ranks = stock.ask(&format!("calls {SAMPLES_A_TURN}"))?;
        for (call, samples) in iter::zip(&calls, &mut samples) {
            let name = &call.name;
            let taken = turns::slowest(&ranks, |it| it.calls_us.get(name).map_or(&[], |us| us));
            if taken.is_empty() {
                stock.fail(&format!("it did not overlap {name}"));
                return None;
            }
            let index = round % samples.len();
            samples[index].extend(taken);
        }
    }
    let fastest = |samples: &[Vec<f64>]| {
        let times = samples.iter().map(|it| median(it).unwrap_or(f64::MAX));
        times.position_min_by(f64::total_cmp)
    };
    let each = calls.into_iter().zip(candidates).zip(samples);
    each.map(|((call, all), samples)| Some((call.name, all[fastest(&samples)?])))
        .collect()
}

/// Compares each overlapped contender's results with those of no overlap, after all the timed steps
/// and in the way that was timed. A difference is an error of te-overlap's, and a note on stock TE.
fn compare_results(team: &mut [Contender; 4], dtype: Dtype) -> Figures {
    let results =
        [OURS, TUNED, DEFAULT, PLAIN].map(|it| team[it].ask(&format!("result {}", WAYS[it])));
    let mut figures = Figures::default();
    for member in [OURS, TUNED, DEFAULT] {
        let (Some(ranks), Some(plain)) = (&results[member], &results[PLAIN]) else {
            continue;
        };
        let Some(worst) = check::worst_difference(ranks, plain, dtype) else {
            team[PLAIN].fail("`result`: it has sent none");
            break;
        };
        let remark = (!worst.is_rounding()).then(|| format!("{}: {worst}", team[member].name));
        if member == OURS {
            figures.agrees = Some(worst.is_rounding());
            figures.difference = Some(worst.size).filter(|size| size.is_finite());
            figures.errors.extend(remark);
        } else {
            figures.notes.extend(remark);
        }
    }
    figures
}
