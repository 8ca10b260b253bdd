//! Times whole transformer layers, forward and backward, on a modelled link. `real_layers` has the
//! same contenders and figures.

use anyhow::Result;
use serde::Serialize;

use super::calls::{open_all, options_of};
use super::turns::{self, Series, Turn, Way};
use super::{Sink, row};
use crate::args::Args;
use crate::case::{Case, Suite};
use crate::conditions::{Conditions, Link, LinkModel, Mode};
use crate::record::{Figures, Tuning};
use crate::rows::{Layer, distinct, group_by};
use crate::te_options::{TeOptions, UbCfgs};
use crate::workers::{self, Contender, Program, Programs, Role};

/// The number of connections is fixed for a process, so each has a team of these four.
const TEAM: [(Role, &str); 4] = [
    (Role::OursWrapped, "te-overlap"),
    (Role::Stock, "tuned TE"),
    (Role::Stock, "stock TE"),
    (Role::Stock, "no overlap"),
];
pub const OURS: usize = 0;
pub const TUNED: usize = 1;
pub const DEFAULT: usize = 2;
pub const PLAIN: usize = 3;

/// A team's series. The first two, which the headline compares, get twice the others' turns.
const SERIES: [(usize, Way); 6] = [
    (OURS, Way::Call(0)),
    (TUNED, Way::Call(0)),
    (DEFAULT, Way::Call(0)),
    (PLAIN, Way::Serial),
    (PLAIN, Way::Gemm),
    (PLAIN, Way::Link),
];

/// So many teams build their layers side by side. More might not fit into an H100's memory.
const TEAMS_AT_ONCE: usize = 2;

/// Stock TE's fastest options for a layer, or why the search has failed.
type Searched = Result<UbCfgs, String>;
/// Those for each speed of the link.
type Tuned = Vec<(f64, Searched)>;

pub fn run(args: &Args, programs: &Programs, layers: &[Layer], sink: &mut Sink) -> Result<()> {
    let all = args.conditions();
    let mut tuned = None;
    for connections in distinct(all.iter().map(|it| it.connections)).chunks(TEAMS_AT_ONCE) {
        let mut teams = Vec::new();
        for &connections in connections {
            teams.extend(team_of(Program::LAYERS, connections, programs));
        }
        teams.iter_mut().for_each(|one| one.begin(Suite::Layer));
        // The search fits into the time that the teams take to import Megatron.
        let tuned = tuned.get_or_insert_with(|| tune_all(programs, layers, &all));
        let mut own = all.clone();
        own.retain(|it| connections.contains(&it.connections));
        for (layer, tuned) in layers.iter().zip(tuned) {
            measure(&mut teams, layer, tuned, &own, args, sink)?;
        }
        teams.iter_mut().for_each(Contender::dismiss);
    }
    Ok(())
}

pub fn team_of(program: Program, connections: u32, programs: &Programs) -> [Contender<'_>; 4] {
    TEAM.map(|(role, name)| {
        let mut contender = Contender::new(role, program, connections, programs);
        contender.name = name;
        contender
    })
}

/// Has all of `teams` build the layer. With `scatter_with_dgrad` the user's options ask for that.
pub fn build(teams: &mut [Contender], layer: &Layer, scatter_with_dgrad: bool) {
    workers::ask_all(teams, |index, one| {
        let member = index % TEAM.len();
        // With no wgrad, stock TE's bulk overlap would leave the dgrad unsummed.
        let must_scatter = layer.is_frozen() && [TUNED, DEFAULT].contains(&member);
        let scatters = must_scatter || (scatter_with_dgrad && [OURS, DEFAULT].contains(&member));
        layer.request(one.rank(layer.case.ranks), member != PLAIN, scatters)
    });
}

pub fn buffers_request(options: &impl Serialize) -> String {
    format!("buffers {}", serde_json::json!(options))
}

/// Each worker builds the layer once, for `all` conditions. `teams` has one team after another.
fn measure(
    teams: &mut [Contender],
    layer: &Layer,
    tuned: &Tuned,
    all: &[Conditions],
    args: &Args,
    sink: &mut Sink,
) -> Result<()> {
    workers::enter(teams, Suite::Layer, all[0].link);
    let card = workers::card(teams)?;
    build(teams, layer, false);
    for (link, on_link) in group_by(all, |it| it.link) {
        let tuned = tuned.iter().find(|(gbps, _)| Some(*gbps) == link.gbps());
        let (_, searched) = tuned.expect("each layer has been tuned for each speed");
        for first in playing(teams, &on_link) {
            make_buffers(&mut teams[first..][..TEAM.len()], layer, link, searched);
        }
        for (mode, in_mode) in group_by(&on_link, |it| it.mode) {
            let firsts = playing(teams, &in_mode).into_iter();
            let mut series = Vec::from_iter(firsts.flat_map(series_of));
            turns::prepare(teams, &mut series, mode);
            for series in series.chunks_mut(SERIES.len()) {
                let connections = teams[series[0].contender].connections;
                for &conditions in in_mode.iter().filter(|it| it.connections == connections) {
                    let figures = compare(teams, series, conditions, layer, searched, args);
                    sink(row(layer.case.clone(), &card, conditions, figures))?;
                }
            }
        }
    }
    workers::ask_all(teams, |_, _| "close".to_owned());
    Ok(())
}

/// The first member of each team that has the connections of one of `conditions`.
fn playing(teams: &[Contender], conditions: &[Conditions]) -> Vec<usize> {
    let asked = Vec::from_iter(conditions.iter().map(|it| it.connections));
    let plays = |&first: &usize| asked.contains(&teams[first].connections);
    (0..teams.len()).step_by(TEAM.len()).filter(plays).collect()
}

fn compare(
    contenders: &mut [Contender],
    series: &mut [Series],
    conditions: Conditions,
    layer: &Layer,
    searched: &Searched,
    args: &Args,
) -> Figures {
    let (steps, transfers) = series.split_at_mut(SERIES.len() - 1);
    let turn = Turn::of_layer(conditions, args.rest, || {
        turns::rough_us(contenders, transfers[0].contender, Way::Gemm)
    });
    // A turn is long and steady, so few do.
    turns::take_turns(contenders, steps, turn, args.samples.div_ceil(8));
    turns::take_turns(contenders, transfers, Turn::rested(0.0), 1);

    let Some((steps, [floor, transfers])) = series.split_first_chunk() else {
        unreachable!("a team has six series");
    };
    let team = &contenders[steps[OURS].contender..][..TEAM.len()];
    let default = &steps[DEFAULT];
    Figures {
        link_us: transfers.us(),
        floor_us: floor.us(),
        floor_cpu_us: floor.cpu_us(),
        amax_reductions: default.us().map(|_| default.prepared.amax_reductions),
        copy_gbps: team[OURS].copy_gbps,
        notes: Vec::from_iter(turns::link_note(team, conditions.link, transfers)),
        errors: workers::errors(team),
        ..figures_of(
            steps,
            searched.as_ref().ok(),
            Tuning::Layer(default_options(layer)),
        )
    }
}

/// The figures of each member of a team. Default TE has run with `default_options`.
pub fn figures_of(
    steps: &[Series; 4],
    searched: Option<&UbCfgs>,
    default_options: Tuning,
) -> Figures {
    let [ours, tuned, default, serial] = steps;
    // The options that are fastest for each call alone may cost a layer more CPU time.
    let best = tuned.us().and(turns::fastest([tuned, default]));
    let te_best_options = match best.map(|best| best.contender == tuned.contender) {
        Some(true) => searched.cloned().map(Tuning::Layer),
        Some(false) => Some(default_options),
        None => None,
    };
    let bytes = |one: &Series| one.us().map(|_| one.prepared.used_bytes);
    Figures {
        no_overlap_us: serial.us(),
        te_us: default.us(),
        te_best_us: best.and_then(Series::us),
        ours_us: ours.us(),
        no_overlap_cpu_us: serial.cpu_us(),
        te_cpu_us: default.cpu_us(),
        te_best_cpu_us: best.and_then(Series::cpu_us),
        ours_cpu_us: ours.cpu_us(),
        te_best_linears_cpu_us: best.and_then(Series::linears_us),
        ours_linears_cpu_us: ours.linears_us(),
        no_overlap_bytes: bytes(serial),
        te_bytes: bytes(default),
        te_best_bytes: best.and_then(bytes),
        ours_bytes: bytes(ours),
        samples: ours.samples(),
        te_best_options,
        ..Figures::default()
    }
}

fn series_of(first: usize) -> [Series; SERIES.len()] {
    SERIES.map(|(member, way)| {
        let mut series = Series::new(first + member, way);
        series.is_minor = member > TUNED;
        series
    })
}

pub fn default_options(layer: &Layer) -> UbCfgs {
    let default = |call: Case| (call.name, TeOptions::default_of(call.suite));
    layer.calls().into_iter().map(default).collect()
}

/// Plans and options depend on the link. The workers go one at a time, as each measures the memory.
fn make_buffers(team: &mut [Contender], layer: &Layer, link: Link, tuned: &Searched) {
    workers::use_link(team, link);
    team[OURS].ask(&buffers_request(&UbCfgs::new()));
    team[DEFAULT].ask(&buffers_request(&default_options(layer)));
    match tuned {
        Ok(options) => drop(team[TUNED].ask(&buffers_request(options))),
        Err(cause) => team[TUNED].fail(cause),
    }
}

fn tune_all(programs: &Programs, layers: &[Layer], all: &[Conditions]) -> Vec<Tuned> {
    let stock = Contender::new(Role::Stock, Program::Calls, all[0].connections, programs);
    let stock = &mut [stock];
    stock[0].name = "the search for its options";
    let mut tuned = vec![Tuned::new(); layers.len()];
    for gbps in distinct(all.iter().filter_map(|it| it.link.gbps())) {
        for (layer, tuned) in layers.iter().zip(&mut tuned) {
            let model = LinkModel::Plain;
            workers::enter(stock, Suite::Layer, Link::Modelled { gbps, model });
            let best = |call: Case| Some((call.name.clone(), tune(stock, &call)?));
            let options: Option<UbCfgs> = layer.calls().into_iter().map(best).collect();
            tuned.push((gbps, options.ok_or_else(|| workers::errors(stock).concat())));
        }
    }
    tuned
}

/// The fastest options for one call alone. There is no rest between samples, as a layer has none.
fn tune(stock: &mut [Contender], call: &Case) -> Option<TeOptions> {
    let options = TeOptions::candidates(call);
    stock[0].ask(&call.shape_request());
    let count = open_all(&mut stock[0], &options);
    let (mut finalists, _) = turns::search(stock, 0, count, Mode::Eager, 0.0);
    turns::take_turns(stock, &mut finalists, Turn::rested(0.0), 2);
    stock[0].ask("close")?;
    Some(options_of(turns::fastest(&finalists)?, &options))
}
