//! A whole run: every row under all conditions.

use indicatif::{ProgressBar, ProgressStyle};

use super::contender::{self, Contender, Role, Workers};
use super::programs::Programs;
use super::select::{self, pairs};
use super::team::Failure;
use super::{async_tp, for_fit, memory, row, whole_layer};
use crate::args::Args;
use crate::case::{Case, Mode, Suite};
use crate::error::Error;
use crate::models::{self, Share};
use crate::record::{Conditions, Link, LinkModel, Record, Row};

/// The ranks behind `--memory` if the link is modelled.
const MEGATRON_RANKS: u32 = 8;

pub type Sink<'a> = dyn FnMut(Record) -> Result<(), Error> + 'a;

pub struct Sweep<'a> {
    args: &'a Args,
    programs: Programs,
    groups: Vec<Group>,
    layers: Vec<Share>,
}

/// Rows that the same workers can serve.
struct Group {
    real_ranks: Option<u32>,
    links: Vec<Link>,
    cases: Vec<Case>,
}

impl<'a> Sweep<'a> {
    /// Checks the options and finds the programs.
    pub fn new(args: &'a Args) -> Result<Self, Error> {
        if args.link_model.contains(&LinkModel::Harsh) && args.mode.contains(&Mode::Graph) {
            let problem = "a graph cannot hold the harsh link's copies; use --mode eager";
            return Err(Error::Options(problem.to_owned()));
        }
        let (mut cases, mut layers) = (Vec::new(), Vec::new());
        if args.whole_layers {
            layers = models::select(args)?;
        } else if !args.fit {
            cases = select::cases(args, &args.ranks)?;
        }
        let programs = Programs::find(args)?;
        let groups = if args.real {
            real_groups(args, &programs)?
        } else {
            Vec::from_iter((!cases.is_empty()).then(|| Group {
                real_ranks: None,
                links: args.modelled_links(),
                cases,
            }))
        };
        Ok(Self {
            args,
            programs,
            groups,
            layers,
        })
    }

    pub fn run(&self, sink: &mut Sink) -> Result<(), Error> {
        let Args {
            connections, mode, ..
        } = self.args;
        let rows = self.groups.iter().map(|group| match self.args.async_tp {
            true => group.links.len() * async_tp::calls(&group.cases).count(),
            false => group.links.len() * group.cases.len(),
        });
        let rows = rows.sum::<usize>() * connections.len() * mode.len();
        let rows = rows + self.layers.len() * self.args.modelled_links().len();
        // It draws only on a terminal.
        let progress = ProgressBar::new(rows as u64).with_style(
            ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}")
                .expect("the template is valid"),
        );
        let mut sink = |record: Record| {
            progress.inc(u64::from(matches!(
                record,
                Record::Row(_) | Record::Layer(_) | Record::AsyncTp(_)
            )));
            progress.suspend(|| sink(record))
        };
        let result = pairs(&self.groups, connections).try_for_each(|(group, &connections)| {
            progress.set_message("starting workers");
            if self.args.async_tp {
                return async_tp::run(
                    self.args,
                    &self.programs,
                    &group.cases,
                    connections,
                    &mut sink,
                );
            }
            let roles: &[Role] = match group.real_ranks {
                Some(_) => &[Role::Ours, Role::Stock],
                None => &[Role::Ours, Role::OursWrapped, Role::Stock],
            };
            let workers = group.real_ranks.map_or(Workers::Modelled, Workers::Real);
            let new = |&role| Contender::new(role, &self.programs, connections, workers);
            let mut contenders: Vec<Contender> = roles.iter().map(new).collect();
            let result = self.run_group(group, connections, &mut contenders, &progress, &mut sink);
            contenders.iter_mut().for_each(Contender::dismiss);
            result
        });
        let result = result.and_then(|()| {
            if self.args.whole_layers {
                progress.set_message("whole layers");
                whole_layer::run(self.args, &self.programs, &self.layers, &mut sink)
            } else if self.args.fit {
                progress.set_message("timings for the fit");
                let timings = for_fit::measure(&self.programs, self.args.link_gbps[0])?;
                sink(Record::Fit(timings))
            } else {
                Ok(())
            }
        });
        progress.finish_and_clear();
        result
    }

    fn run_group(
        &self,
        group: &Group,
        connections: u32,
        contenders: &mut [Contender],
        progress: &ProgressBar,
        sink: &mut Sink,
    ) -> Result<(), Error> {
        let args = self.args;
        contender::enter(contenders, group.cases[0].suite, group.links[0]);
        let card = contender::card(contenders)?;
        // First, while the workers have kept nothing from earlier objects.
        if args.memory && connections == args.connections[0] {
            let ranks = group.real_ranks.unwrap_or(MEGATRON_RANKS);
            let memory = memory::measure(contenders, ranks, group.links[0]);
            sink(Record::Memory(memory))?;
        }
        for (&link, &mode) in pairs(&group.links, &args.mode) {
            for case in &group.cases {
                let conditions = Conditions {
                    card: card.clone(),
                    link,
                    connections,
                    mode,
                };
                progress.set_message(format!("{} {case}; {}", case.suite, conditions.launch()));
                let note = beyond_stock(case, link);
                // Stock TE is the last contender.
                let playing = contenders.len() - usize::from(note.is_some());
                let mut figures = row::measure(&mut contenders[..playing], case, link, mode, args);
                figures.notes.extend(note.map(str::to_owned));
                sink(Record::Row(Box::new(Row {
                    case: case.clone(),
                    conditions,
                    figures,
                })))?;
            }
        }
        Ok(())
    }
}

/// A group for each number of real ranks, with every layer shared out among that many.
fn real_groups(args: &Args, programs: &Programs) -> Result<Vec<Group>, Error> {
    let gpus = programs
        .count_gpus()
        .map_err(|Failure(cause)| Error::Start(cause))?;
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
        let shared = ranks > gpus;
        if shared && args.memory {
            let problem = format!("--memory needs a GPU for each of the {ranks} ranks");
            return Err(Error::Options(problem));
        }
        Ok(Group {
            real_ranks: Some(ranks),
            links: vec![if shared { Link::SharedGpu } else { Link::Real }],
            cases: select::cases(args, &[ranks])?,
        })
    };
    sizes.iter().map(group).collect()
}

/// Why stock TE cannot run this row, if it cannot.
fn beyond_stock(case: &Case, link: Link) -> Option<&'static str> {
    if matches!(link, Link::Modelled { .. }) && case.ranks > 8 {
        Some("stock TE takes at most 8 ranks without multicast")
    } else if case.suite != Suite::Ring && ![2, 4, 8, 16, 32].contains(&case.ranks) {
        Some("stock TE has pipeline and bulk kernels for 2, 4, 8, 16 and 32 ranks only")
    } else if case.suite == Suite::Pipeline && !case.m.is_multiple_of(32) {
        Some("stock TE's four splits need an m that is a multiple of 32")
    } else {
        None
    }
}
