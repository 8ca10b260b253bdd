//! Decides what the workers measure and in which order, and turns their samples into records.
//!
//! `calls`, `layers`, `real_layers`, `blocks`, `set_up` and `fit` each make one kind of row. All timing
//! goes through `turns`.

mod blocks;
mod calls;
mod check;
mod fit;
mod layers;
mod real_layers;
mod set_up;
mod turns;

use anyhow::{Result, ensure};
use itertools::iproduct;

use crate::args::Args;
use crate::case::{Case, Suite};
use crate::conditions::{Conditions, Link, LinkModel, Mode};
use crate::record::{Figures, Record, Row};
use crate::rows::{self, Layer, distinct, group_by, or_own};
use crate::workers::{self, Contender, Program, Programs, Role};

/// The ranks behind `--memory` if the link is modelled.
const MEGATRON_RANKS: u32 = 8;

pub type Sink<'a> = dyn FnMut(Record) -> Result<()> + 'a;

/// One part of a run, with checked options.
pub struct Sweep<'a> {
    args: &'a Args,
    programs: Programs,
    layers: Vec<Layer>,
    groups: Vec<Group>,
    /// The machine of real layers.
    node: Option<real_layers::Node>,
}

/// Single calls that the same workers can serve.
struct Group {
    program: Program,
    roles: &'static [Role],
    /// The link of real ranks.
    link: Option<Link>,
    cases: Vec<Case>,
    /// The ranks with which it times set-up first.
    set_up: Option<u32>,
}

fn row(case: Case, card: &str, conditions: Conditions, figures: Figures) -> Record {
    Record::Row(Box::new(Row {
        case,
        card: Some(card.to_owned()),
        conditions: Some(conditions),
        figures,
    }))
}

impl<'a> Sweep<'a> {
    /// Checks the options and finds the programs.
    pub fn new(args: &'a Args) -> Result<Self> {
        ensure!(
            !args.link_model.contains(&LinkModel::Harsh) || !args.mode.contains(&Mode::Graph),
            "a graph cannot hold the harsh link's copies; use --mode eager"
        );
        let all_of_classes = args.suite.iter().all(|suite| suite.is_of_classes());
        ensure!(
            all_of_classes || !(args.real || args.search.is_some() || args.memory),
            "--real, --search and --memory take only the ring, pipeline and bulk suites"
        );
        if args.has_real_layers() {
            let (programs, node, layers) = real_layers::set_out(args)?;
            return Ok(Self {
                args,
                programs,
                layers,
                groups: Vec::new(),
                node: Some(node),
            });
        }
        let (mut cases, mut layers) = (Vec::new(), Vec::new());
        if args.dtensor {
            layers = rows::layers::select_blocks(args)?;
        } else if args.whole_layers {
            layers = rows::layers::select(args, &args.ranks)?;
        } else if !args.fit {
            cases = rows::calls::select(args, &args.ranks)?;
        }
        let programs = Programs::find(args)?;
        let mut groups = match args.real {
            true => real_groups(args, programs.count_gpus()?)?,
            false => modelled_groups(args, &cases),
        };
        if args.interfaces {
            let gpus = programs.count_gpus()?;
            let ranks = gpus.clamp(2, MEGATRON_RANKS);
            groups.push(Group::real(ranks, gpus, Vec::new(), true));
        }
        Ok(Self {
            args,
            programs,
            layers,
            groups,
            node: None,
        })
    }

    /// How many rows of calls and layers it will give.
    pub fn rows(&self) -> usize {
        let cases: usize = self.groups.iter().map(|group| group.cases.len()).sum();
        (cases + self.layers.len()) * self.args.conditions().len()
    }

    pub fn run(&self, sink: &mut Sink) -> Result<()> {
        let args = self.args;
        if let Some(node) = &self.node {
            return real_layers::run(args, &self.programs, node, &self.layers, sink);
        }
        if args.dtensor {
            return blocks::run(args, &self.programs, &self.layers, sink);
        }
        if args.whole_layers {
            return layers::run(args, &self.programs, &self.layers, sink);
        }
        if args.fit {
            let timings = fit::measure(&self.programs, args.link_gbps[0])?;
            return sink(Record::Fit(timings));
        }
        for group in &self.groups {
            for connections in distinct(args.connections.iter().copied()) {
                self.run_group(group, connections, sink)?;
            }
        }
        Ok(())
    }

    fn run_group(&self, group: &Group, connections: u32, sink: &mut Sink) -> Result<()> {
        let new = |&role| Contender::new(role, group.program, connections, &self.programs);
        let contenders = &mut Vec::from_iter(group.roles.iter().map(new));
        let mut all = self.args.conditions();
        all.retain(|it| it.connections == connections);
        for conditions in &mut all {
            conditions.link = group.link.unwrap_or(conditions.link);
        }
        workers::enter(contenders, Suite::Memory, all[0].link);
        let card = workers::card(contenders)?;
        // First, while the workers have kept nothing from earlier objects.
        let is_first = connections == self.args.connections[0];
        if let Some(ranks) = group.set_up.filter(|_| is_first) {
            let (case, figures) = set_up::measure(contenders, ranks, all[0].link);
            sink(row(case, &card, all[0], figures))?;
        }
        for (conditions, case) in iproduct!(all, &group.cases) {
            let figures = calls::measure(contenders, case, conditions, self.args);
            sink(row(case.clone(), &card, conditions, figures))?;
        }
        contenders.iter_mut().for_each(Contender::dismiss);
        Ok(())
    }
}

impl Group {
    fn real(ranks: u32, gpus: u32, cases: Vec<Case>, with_set_up: bool) -> Self {
        let shared = (ranks > gpus).then_some(Link::SharedGpu);
        Self {
            program: Program::RealCalls(ranks),
            roles: &[Role::Ours, Role::Stock],
            link: shared.or(Some(Link::Real)),
            cases,
            set_up: with_set_up.then_some(ranks),
        }
    }
}

fn modelled_groups(args: &Args, cases: &[Case]) -> Vec<Group> {
    const ROLES: &[Role] = &[Role::Ours, Role::OursWrapped, Role::Stock];
    let kinds = group_by(&Vec::from_iter(cases), |case| match case.suite {
        Suite::AsyncTp => (Program::PRODUCTS, ROLES),
        Suite::Torch => (Program::PRODUCTS, &ROLES[..2]),
        Suite::CommGemm | Suite::C => (Program::Calls, &ROLES[..2]),
        _ => (Program::Calls, ROLES),
    });
    let group = |((program, roles), cases): (_, Vec<&Case>)| Group {
        program,
        roles,
        link: None,
        cases: cases.into_iter().cloned().collect(),
        set_up: args.memory.then_some(MEGATRON_RANKS),
    };
    kinds.into_iter().map(group).collect()
}

/// The numbers of real ranks to run.
fn real_sizes(args: &Args, gpus: u32) -> Result<Vec<u32>> {
    ensure!(
        gpus >= 2 || !args.ranks.is_empty(),
        "--real needs two GPUs or more; leave it out to use a modelled link, or add --ranks 2 to \
         check results with ranks that share the GPU"
    );
    Ok(or_own(&args.ranks, gpus))
}

/// A group for each number of real ranks, with every layer shared out among that many.
fn real_groups(args: &Args, gpus: u32) -> Result<Vec<Group>> {
    let group = |ranks| {
        let cases = rows::calls::select(args, &[ranks])?;
        Ok(Group::real(ranks, gpus, cases, args.memory))
    };
    real_sizes(args, gpus)?.into_iter().map(group).collect()
}
