//! A whole run: every row under every setting.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::cases::{self, Case, pairs};
use crate::contender::{self, Contender, Programs, Role, START_PATIENCE};
use crate::record::{Link, Record, Row, Setting};
use crate::team::{Failure, Team};
use crate::{Args, Error, memory, row};

const WORKER: &str = "te-overlap-bench-worker";
const MIRROR_LIBRARY: &str = "libte_overlap_mirror.so";
const REAL_LIBRARY: &str = "libte_overlap.so";

/// The ranks behind `--memory` if the link is modelled.
const MEGATRON_RANKS: u32 = 8;

type Sink<'a> = dyn FnMut(Record) -> Result<(), Error> + 'a;

pub struct Sweep<'a> {
    args: &'a Args,
    programs: Programs,
    groups: Vec<Group>,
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
        let cases = cases::select(args, &args.ranks)?;
        let library = if args.real {
            REAL_LIBRARY
        } else {
            MIRROR_LIBRARY
        };
        let programs = Programs {
            worker: find(WORKER, args)?,
            library: find(library, args)?,
            patience: Duration::from_secs_f64(args.timeout),
            verbose: args.verbose,
        };
        let groups = if args.real {
            real_groups(args, &programs)?
        } else {
            let modelled = |&link_gbps| Link::Modelled { link_gbps };
            vec![Group {
                real_ranks: None,
                links: args.link_gbps.iter().map(modelled).collect(),
                cases,
            }]
        };
        Ok(Self {
            args,
            programs,
            groups,
        })
    }

    pub fn run(&self, sink: &mut Sink) -> Result<(), Error> {
        let Args {
            connections, mode, ..
        } = self.args;
        let rows = self.groups.iter().map(|g| g.links.len() * g.cases.len());
        let rows = rows.sum::<usize>() * connections.len() * mode.len();
        // It draws only on a terminal.
        let progress = ProgressBar::new(rows as u64).with_style(
            ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}")
                .expect("the template is valid"),
        );
        let mut sink = |record: Record| {
            progress.inc(u64::from(matches!(record, Record::Row(_))));
            progress.suspend(|| sink(record))
        };
        let result = pairs(&self.groups, connections).try_for_each(|(group, &connections)| {
            progress.set_message("starting workers");
            let roles: &[Role] = match group.real_ranks {
                Some(_) => &[Role::Ours, Role::Stock],
                None => &[Role::Ours, Role::OursWrapped, Role::Stock],
            };
            let new = |&role| Contender::new(role, &self.programs, connections, group.real_ranks);
            let mut contenders: Vec<Contender> = roles.iter().map(new).collect();
            let result = self.run_group(group, connections, &mut contenders, &progress, &mut sink);
            contenders.iter_mut().for_each(Contender::dismiss);
            result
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
        let Some(card) = contenders.iter().find_map(|c| c.card.clone()) else {
            let causes: Vec<String> = contenders.iter().filter_map(Contender::error).collect();
            return Err(Error::Start(causes.join("; ")));
        };
        // First, while the workers have kept nothing from earlier objects.
        if args.memory && connections == args.connections[0] {
            let ranks = group.real_ranks.unwrap_or(MEGATRON_RANKS);
            let memory = memory::measure(contenders, ranks, group.links[0]);
            sink(Record::Memory(memory))?;
        }
        for (&link, &mode) in pairs(&group.links, &args.mode) {
            for case in &group.cases {
                let setting = Setting {
                    card: card.clone(),
                    link,
                    connections,
                    mode,
                };
                progress.set_message(format!("{} {case}; {}", case.suite, setting.launch()));
                let note = case.beyond_stock(args.real);
                let playing = contenders.len() - usize::from(note.is_some());
                let mut figures = row::measure(&mut contenders[..playing], case, link, mode, args);
                figures.notes.extend(note.map(str::to_owned));
                sink(Record::Row(Box::new(Row {
                    case: case.clone(),
                    setting,
                    figures,
                })))?;
            }
        }
        Ok(())
    }
}

/// A group for each number of real ranks, with every layer shared out among that many.
fn real_groups(args: &Args, programs: &Programs) -> Result<Vec<Group>, Error> {
    let gpus = count_gpus(programs).map_err(|Failure(cause)| Error::Start(cause))?;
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
            cases: cases::select(args, &[ranks])?,
        })
    };
    sizes.iter().map(group).collect()
}

fn count_gpus(programs: &Programs) -> Result<u32, Failure> {
    let mut team = Team::spawn(&mut Command::new(&programs.worker), 1, programs.verbose)?;
    team.send(|_| "start 0 1".to_owned());
    Ok(team.replies(programs.patience * START_PATIENCE)?[0].gpus)
}

fn find(name: &'static str, args: &Args) -> Result<PathBuf, Error> {
    let places: Vec<PathBuf> = match &args.build_dir {
        Some(directory) => vec![directory.clone()],
        None => {
            let program = env::current_exe().ok();
            let beside = program.as_deref().and_then(Path::parent);
            let places = beside.into_iter().chain([Path::new("build")]);
            places.map(Path::to_owned).collect()
        }
    };
    let mut paths = places.iter().map(|place| place.join(name));
    paths.find(|path| path.is_file()).ok_or_else(|| {
        let places: Vec<_> = places.iter().map(|p| p.display().to_string()).collect();
        Error::NotBuilt {
            name,
            places: places.join(" or "),
        }
    })
}
