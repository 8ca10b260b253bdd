//! Times whole transformer layers, forward and backward.

use super::calls::{open_all, options_of};
use super::turns::{self, Series, Turn, Way};
use super::{Sink, row};
use crate::args::Args;
use crate::case::{Case, Suite};
use crate::conditions::{Conditions, Link, Load, Mode};
use crate::error::Error;
use crate::record::{Figures, Tuning};
use crate::rows::{Layer, distinct};
use crate::te_options::{TeOptions, UbCfgs};
use crate::workers::{self, Contender, Program, Programs, Role};

/// The number of connections is fixed for a process, so each has a team of these four.
const TEAM: [(Role, &str); 4] = [
    (Role::OursWrapped, "te-overlap"),
    (Role::Stock, "tuned TE"),
    (Role::Stock, "stock TE"),
    (Role::Stock, "no overlap"),
];
const OURS: usize = 0;
const TUNED: usize = 1;
const DEFAULT: usize = 2;
const PLAIN: usize = 3;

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

/// Stock TE's fastest options for a layer at a link's speed, or why the search has failed.
struct Tuned<'a> {
    layer: &'a Layer,
    gbps: f64,
    options: Result<UbCfgs, String>,
}

struct Run<'a> {
    args: &'a Args,
    /// The teams, one after another.
    contenders: Vec<Contender<'a>>,
    /// Each team's number of connections.
    connections: &'a [u32],
    conditions: Vec<Conditions>,
}

pub fn run(
    args: &Args,
    programs: &Programs,
    layers: &[Layer],
    sink: &mut Sink,
) -> Result<(), Error> {
    let all = args.conditions();
    let mut tuned = Vec::new();
    for connections in distinct(all.iter().map(|it| it.connections)).chunks(TEAMS_AT_ONCE) {
        let team = |&connections: &u32| {
            TEAM.map(|(role, name)| {
                Contender::new(role, Program::Layers, connections, programs).named(name)
            })
        };
        let conditions = all
            .iter()
            .filter(|it| connections.contains(&it.connections));
        let mut run = Run {
            args,
            contenders: connections.iter().flat_map(team).collect(),
            connections,
            conditions: conditions.copied().collect(),
        };
        // The search fits into the time that the teams take to import Megatron.
        workers::start(&mut run.contenders, Suite::Layer);
        if tuned.is_empty() {
            tuned = tune_all(programs, layers, &all);
        }
        let result = (layers.iter()).try_for_each(|layer| run.measure(layer, &tuned, sink));
        run.contenders.iter_mut().for_each(Contender::dismiss);
        result?;
    }
    Ok(())
}

impl<'a> Run<'a> {
    /// Each worker builds the layer once, for all conditions.
    fn measure(&mut self, layer: &Layer, tuned: &[Tuned], sink: &mut Sink) -> Result<(), Error> {
        let links = distinct(self.conditions.iter().map(|it| it.link));
        workers::enter(&mut self.contenders, Suite::Layer, links[0]);
        let card = workers::card(&self.contenders)?;
        workers::ask_all(&mut self.contenders, |index, one| {
            let overlap = index % TEAM.len() != PLAIN;
            layer.request(one.rank(layer.ranks), overlap, one.role == Role::Stock)
        });
        for link in links {
            let mut tuned = tuned.iter();
            let tuned = tuned.find(|it| (it.layer, Some(it.gbps)) == (layer, link.gbps()));
            let tuned = &tuned
                .expect("each layer has been tuned for each speed")
                .options;
            let on_link =
                Vec::from_iter(self.conditions.iter().copied().filter(|it| it.link == link));
            for team in self.teams_of(&on_link) {
                make_buffers(self.team(team), layer, link, tuned);
            }
            for mode in distinct(on_link.iter().map(|it| it.mode)) {
                let in_mode = Vec::from_iter(on_link.iter().copied().filter(|it| it.mode == mode));
                let teams = self.teams_of(&in_mode);
                let mut series = Vec::from_iter(teams.iter().flat_map(|&team| series_of(team)));
                turns::prepare(&mut self.contenders, &mut series, mode);
                for (&team, series) in teams.iter().zip(series.chunks_mut(SERIES.len())) {
                    let connections = self.connections[team];
                    for &conditions in in_mode.iter().filter(|it| it.connections == connections) {
                        let mut figures = self.compare(series, conditions, layer, tuned);
                        figures.errors.extend(workers::errors(self.team(team)));
                        sink(row(layer.case(), &card, conditions, figures))?;
                    }
                }
            }
        }
        workers::ask_all(&mut self.contenders, |_, _| "close".to_owned());
        Ok(())
    }

    fn team(&mut self, team: usize) -> &mut [Contender<'a>] {
        &mut self.contenders[team * TEAM.len()..][..TEAM.len()]
    }

    fn teams_of(&self, conditions: &[Conditions]) -> Vec<usize> {
        let plays = |&team: &usize| {
            conditions
                .iter()
                .any(|it| it.connections == self.connections[team])
        };
        (0..self.connections.len()).filter(plays).collect()
    }

    fn compare(
        &mut self,
        series: &mut [Series],
        conditions: Conditions,
        layer: &Layer,
        searched: &Result<UbCfgs, String>,
    ) -> Figures {
        let contenders = &mut self.contenders[..];
        let (steps, transfers) = series.split_at_mut(SERIES.len() - 1);
        let turn = match conditions.load {
            Some(Load::Sustained) => Turn::Sustained,
            _ => {
                let step_us = turns::rough_us(contenders, transfers[0].contender, Way::Gemm);
                Turn::rested(self.args.rest * step_us.unwrap_or(0.0))
            }
        };
        // A turn is long and steady, so few do.
        turns::take_turns(contenders, steps, turn, self.args.samples.div_ceil(8));
        turns::take_turns(contenders, transfers, Turn::rested(0.0), 1);

        let [ours, tuned, default, serial, floor, transfers] = &*series else {
            unreachable!("a team has six series");
        };
        // The options that are fastest for each call alone may cost a layer more CPU time.
        let best = tuned.us().and(turns::fastest([tuned, default]));
        let best_options = match best.map(|best| best.contender == tuned.contender) {
            Some(true) => searched.clone().ok(),
            Some(false) => Some(default_options(layer)),
            None => None,
        };
        let bytes = |one: &Series| one.us().map(|_| one.prepared.used_bytes);
        let team = &contenders[ours.contender..][..TEAM.len()];
        Figures {
            link_us: transfers.us(),
            floor_us: floor.us(),
            no_overlap_us: serial.us(),
            te_us: default.us(),
            te_best_us: best.and_then(Series::us),
            ours_us: ours.us(),
            floor_cpu_us: floor.cpu_us(),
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
            amax_reductions: default.us().map(|_| default.prepared.amax_reductions),
            samples: ours.samples(),
            copy_gbps: team[OURS].copy_gbps,
            te_best_options: best_options.map(Tuning::Layer),
            notes: Vec::from_iter(turns::link_note(team, conditions.link, transfers)),
            ..Figures::default()
        }
    }
}

fn series_of(team: usize) -> [Series; SERIES.len()] {
    SERIES.map(|(member, way)| {
        let mut series = Series::new(team * TEAM.len() + member, way);
        series.is_minor = member > TUNED;
        series
    })
}

fn default_options(layer: &Layer) -> UbCfgs {
    let default = |call: Case| (call.name, TeOptions::default_of(call.suite));
    layer.calls().into_iter().map(default).collect()
}

/// Plans and options depend on the link. The workers go one at a time, as each measures the memory.
fn make_buffers(team: &mut [Contender], layer: &Layer, link: Link, tuned: &Result<UbCfgs, String>) {
    let request = |options: &UbCfgs| format!("buffers {}", serde_json::json!(options));
    workers::use_link(team, link);
    team[OURS].ask(&request(&UbCfgs::new()));
    team[DEFAULT].ask(&request(&default_options(layer)));
    match tuned {
        Ok(options) => drop(team[TUNED].ask(&request(options))),
        Err(cause) => team[TUNED].fail(cause),
    }
}

fn tune_all<'a>(programs: &Programs, layers: &'a [Layer], all: &[Conditions]) -> Vec<Tuned<'a>> {
    let stock = Contender::new(Role::Stock, Program::Calls, all[0].connections, programs);
    let stock = &mut [stock.named("the search for its options")];
    let mut tuned = Vec::new();
    for gbps in distinct(all.iter().filter_map(|it| it.link.gbps())) {
        for layer in layers {
            workers::enter(stock, Suite::Layer, Link::plain(gbps));
            let best = |call: Case| Some((call.name.clone(), tune(stock, &call)?));
            let options: Option<UbCfgs> = layer.calls().into_iter().map(best).collect();
            tuned.push(Tuned {
                layer,
                gbps,
                options: options.ok_or_else(|| workers::errors(stock).concat()),
            });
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
