//! Times a Llama block under `parallelize_module`, forward and backward.

use anyhow::Result;

use super::turns::{self, Series, Turn, Way};
use super::{Sink, row};
use crate::args::Args;
use crate::case::Suite;
use crate::conditions::Conditions;
use crate::record::Figures;
use crate::rows::{Layer, distinct};
use crate::workers::{self, Contender, Program, Programs, Role};

/// Each block has a team of these. Inductor's options hold for a whole process.
const TEAM: [(Role, &str); 3] = [
    (Role::OursWrapped, "te-overlap"),
    (Role::Stock, "PyTorch"),
    (Role::Stock, "async-TP with reordering"),
];

/// A team's series; `bench/python/block.py` has the ways. The compiled ones come first, so that they
/// all compile side by side.
const SERIES: [(usize, Way); 6] = [
    (0, Way::Call(1)),
    (1, Way::Call(0)),
    (2, Way::Call(1)),
    (0, Way::Call(0)),
    (1, Way::Serial),
    (1, Way::Link),
];

/// So many teams compile side by side. More might not fit into an H100's memory.
const TEAMS_AT_ONCE: usize = 4;

pub fn run(args: &Args, programs: &Programs, blocks: &[Layer], sink: &mut Sink) -> Result<()> {
    let all = args.conditions();
    for connections in distinct(all.iter().map(|it| it.connections)) {
        let mut own = all.clone();
        own.retain(|it| it.connections == connections);
        // A group plans for the link that it was set up with.
        for link in distinct(own.iter().map(|it| it.link)) {
            let on_link = Vec::from_iter(own.iter().copied().filter(|it| it.link == link));
            for blocks in blocks.chunks(TEAMS_AT_ONCE) {
                measure(programs, blocks, &on_link, args, sink)?;
            }
        }
    }
    Ok(())
}

/// `all` conditions have one link and one number of connections.
fn measure(
    programs: &Programs,
    blocks: &[Layer],
    all: &[Conditions],
    args: &Args,
    sink: &mut Sink,
) -> Result<()> {
    let (mut teams, mut series) = (Vec::new(), Vec::new());
    for _ in blocks {
        series.extend(SERIES.map(|(member, way)| Series::new(teams.len() + member, way)));
        teams.extend(TEAM.map(|(role, name)| {
            let mut contender = Contender::new(role, Program::BLOCKS, all[0].connections, programs);
            contender.name = name;
            contender
        }));
    }
    workers::enter(&mut teams, Suite::Dtensor, all[0].link);
    let card = workers::card(&teams)?;
    workers::ask_all(&mut teams, |index, one| {
        let block = &blocks[index / TEAM.len()];
        block.request_as_dtensor(one.rank(block.case.ranks))
    });
    turns::prepare(&mut teams, &mut series, all[0].mode);
    for &conditions in all {
        for (block, series) in blocks.iter().zip(series.chunks_mut(SERIES.len())) {
            let figures = compare(&mut teams, series, conditions, args);
            sink(row(block.case.clone(), &card, conditions, figures))?;
        }
    }
    teams.iter_mut().for_each(Contender::dismiss);
    Ok(())
}

fn compare(
    teams: &mut [Contender],
    series: &mut [Series],
    conditions: Conditions,
    args: &Args,
) -> Figures {
    let (steps, transfers) = series.split_at_mut(SERIES.len() - 1);
    let turn = Turn::of_layer(conditions, args.rest, || {
        turns::rough_us(teams, transfers[0].contender, Way::Serial)
    });
    turns::take_turns(teams, steps, turn, args.samples.div_ceil(8));
    turns::take_turns(teams, transfers, Turn::rested(0.0), 1);
    let [compiled, pipeline, reordered, eager, serial, transfers] = &*series else {
        unreachable!("a team has six series");
    };
    let team = &teams[compiled.contender..][..TEAM.len()];
    Figures {
        link_us: transfers.us(),
        no_overlap_us: serial.us(),
        pipeline_us: pipeline.us(),
        reordered_us: reordered.us(),
        ours_us: eager.us(),
        ours_compiled_us: compiled.us(),
        no_overlap_cpu_us: serial.cpu_us(),
        ours_cpu_us: eager.cpu_us(),
        async_tp_cpu_us: turns::fastest([pipeline, reordered]).and_then(Series::cpu_us),
        ours_compiled_cpu_us: compiled.cpu_us(),
        samples: eager.samples(),
        copy_gbps: team[0].copy_gbps,
        notes: Vec::from_iter(turns::link_note(team, conditions.link, transfers)),
        errors: workers::errors(team),
        ..Figures::default()
    }
}
