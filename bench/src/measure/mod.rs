//! Decides what the workers measure and in which order, and turns their samples into records.
//!
//! `calls`, `layers`, `set_up` and `fit` each make one kind of row. All timing goes through `turns`.

mod calls;
mod check;
mod fit;
mod layers;
mod set_up;
mod turns;

use crate::args::Args;
use crate::case::{Case, Suite};
use crate::conditions::{Conditions, Link, LinkModel, Mode};
use crate::error::Error;
use crate::record::{Figures, Record, Row};
use crate::rows::{self, Layer, distinct};
use crate::workers::{self, Contender, Program, Programs, Role};

/// The ranks behind `--memory` if the link is modelled.
const MEGATRON_RANKS: u32 = 8;

pub type Sink<'a> = dyn FnMut(Record) -> Result<(), Error> + 'a;

/// One part of a run, with checked options.
pub struct Sweep<'a> {
    args: &'a Args,
    programs: Programs,
    layers: Vec<Layer>,
    groups: Vec<Group>,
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
    pub fn new(args: &'a Args) -> Result<Self, Error> {
        let refuse = |problem: &str| Err(Error::Options(problem.to_owned()));
        if args.link_model.contains(&LinkModel::Harsh) && args.mode.contains(&Mode::Graph) {
            return refuse("a graph cannot hold the harsh link's copies; use --mode eager");
        }
        let all_of_classes = args.suite.iter().all(|suite| suite.is_of_classes());
        if !all_of_classes && (args.real || args.search.is_some() || args.memory) {
            return refuse(
                "--real, --search and --memory take only the ring, pipeline and bulk suites",
            );
        }
        let (mut cases, mut layers) = (Vec::new(), Vec::new());
        if args.whole_layers {
            layers = rows::layers::select(args)?;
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
            groups.push(Group::real(
                gpus.clamp(2, MEGATRON_RANKS),
                gpus,
                Vec::new(),
                true,
            ));
        }
        Ok(Self {
            args,
            programs,
            layers,
            groups,
        })
    }

    /// How many rows of calls and layers it will give.
    pub fn rows(&self) -> usize {
        let cases: usize = self.groups.iter().map(|group| group.cases.len()).sum();
        (cases + self.layers.len()) * self.args.conditions().len()
    }

    pub fn run(&self, sink: &mut Sink) -> Result<(), Error> {
        let args = self.args;
        if args.whole_layers {
            return layers::run(args, &self.programs, &self.layers, sink);
        }
        if args.fit {
            return sink(Record::Fit(fit::measure(
                &self.programs,
                args.link_gbps[0],
            )?));
        }
        for group in &self.groups {
            for connections in distinct(args.connections.iter().copied()) {
                let new = |&role| Contender::new(role, group.program, connections, &self.programs);
                let mut contenders = Vec::from_iter(group.roles.iter().map(new));
                let result = self.run_group(group, connections, &mut contenders, sink);
                contenders.iter_mut().for_each(Contender::dismiss);
                result?;
            }
        }
        Ok(())
    }

    fn run_group(
        &self,
        group: &Group,
        connections: u32,
        contenders: &mut [Contender],
        sink: &mut Sink,
    ) -> Result<(), Error> {
        let mut all = self.args.conditions();
        all.retain(|it| it.connections == connections);
        all.iter_mut()
            .for_each(|it| it.link = group.link.unwrap_or(it.link));
        workers::enter(contenders, Suite::Memory, all[0].link);
        let card = workers::card(contenders)?;
        // First, while the workers have kept nothing from earlier objects.
        if let Some(ranks) = group
            .set_up
            .filter(|_| connections == self.args.connections[0])
        {
            let (case, figures) = set_up::measure(contenders, ranks, all[0].link);
            sink(row(case, &card, all[0], figures))?;
        }
        for conditions in all {
            for case in &group.cases {
                let figures = calls::measure(contenders, case, conditions, self.args);
                sink(row(case.clone(), &card, conditions, figures))?;
            }
        }
        Ok(())
    }
}

impl Group {
    fn real(ranks: u32, gpus: u32, cases: Vec<Case>, with_set_up: bool) -> Self {
        Self {
            program: Program::RealCalls(ranks),
            roles: &[Role::Ours, Role::Stock],
            link: Some(if ranks > gpus {
                Link::SharedGpu
            } else {
                Link::Real
            }),
            cases,
            set_up: with_set_up.then_some(ranks),
        }
    }
}

fn modelled_groups(args: &Args, cases: &[Case]) -> Vec<Group> {
    const ROLES: &[Role] = &[Role::Ours, Role::OursWrapped, Role::Stock];
    let workers_of = |case: &Case| match case.suite {
        Suite::AsyncTp => (Program::Products, ROLES),
        Suite::Torch => (Program::Products, &ROLES[..2]),
        Suite::CommGemm | Suite::C => (Program::Calls, &ROLES[..2]),
        _ => (Program::Calls, ROLES),
    };
    let group = |(program, roles)| {
        let own = cases
            .iter()
            .filter(|case| workers_of(case) == (program, roles));
        let has_classes = (program, roles) == (Program::Calls, ROLES);
        Group {
            program,
            roles,
            link: None,
            cases: own.cloned().collect(),
            set_up: (args.memory && has_classes).then_some(MEGATRON_RANKS),
        }
    };
    let kinds = distinct(cases.iter().map(workers_of));
    kinds.into_iter().map(group).collect()
}

/// A group for each number of real ranks, with every layer shared out among that many.
fn real_groups(args: &Args, gpus: u32) -> Result<Vec<Group>, Error> {
    let sizes = match &args.ranks[..] {
        [] if gpus < 2 => {
            return Err(Error::Options(
                "--real needs two GPUs or more; leave it out to use a modelled link, or add \
                 --ranks 2 to check results with ranks that share the GPU"
                    .to_owned(),
            ));
        }
        [] => &[gpus],
        asked => asked,
    };
    let group = |&ranks: &u32| {
        let cases = rows::calls::select(args, &[ranks])?;
        Ok(Group::real(ranks, gpus, cases, args.memory))
    };
    sizes.iter().map(group).collect()
}
