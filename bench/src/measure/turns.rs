//! Takes the samples that a row compares.
//!
//! A GPU that has just worked hard runs slower, so whoever goes first has an advantage. Everything
//! that is compared therefore takes turns, in an order that changes each round.

use std::collections::HashSet;
use std::{fmt, slice};

use crate::case::Suite;
use crate::conditions::{Conditions, Link, Load, Mode};
use crate::stats::{mean, median};
use crate::workers::{Contender, Program, Reply, Role};

pub const SAMPLES_A_TURN: u32 = 3;
/// Under load the card's power controller swings over about a second, so a turn covers that long.
const SUSTAINED_US: u32 = 850_000;
/// The time that it gets to follow a change of contender, and to take up a load after a pause.
const WARM_UP_US: u32 = 150_000;
const FIRST_WARM_UP_US: u32 = 700_000;
/// How many of the fastest that a search finds are measured afresh.
const FINALISTS: usize = 2;

/// A way to run a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Without any communication.
    Gemm,
    /// The transfers alone.
    Link,
    /// One after the other.
    Serial,
    /// Overlapped: by one of stock TE's objects, te-overlap's schedules or async-TP's two ways.
    /// 0 is the default.
    Call(u32),
}

impl Way {
    pub fn index(self) -> u32 {
        match self {
            Self::Call(index) => index,
            _ => 0,
        }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm => write!(f, "gemm 0"),
            Self::Link => write!(f, "link 0"),
            Self::Serial => write!(f, "serial 0"),
            Self::Call(index) => write!(f, "call {index}"),
        }
    }
}

/// What one turn is.
#[derive(Clone, Copy)]
pub enum Turn {
    /// So many samples, each queued beforehand and started after a rest of so many microseconds.
    Rested(u32, f64),
    Sustained,
}

impl Turn {
    pub fn rested(rest_us: f64) -> Self {
        Self::Rested(SAMPLES_A_TURN, rest_us)
    }

    /// A rested layer rests for `rest` times its `step_us`.
    pub fn of_layer(
        conditions: Conditions,
        rest: f64,
        step_us: impl FnOnce() -> Option<f64>,
    ) -> Self {
        match conditions.load {
            Some(Load::Sustained) => Self::Sustained,
            _ => Self::rested(rest * step_us().unwrap_or(0.0)),
        }
    }
}

/// The samples of one way on one contender.
pub struct Series {
    pub contender: usize,
    pub way: Way,
    /// It sits out every other round, to leave time for those that matter more.
    pub is_minor: bool,
    /// What the worker said of its untimed run.
    pub prepared: Reply,
    taken: Reply,
    is_sustained: bool,
}

impl Series {
    pub fn new(contender: usize, way: Way) -> Self {
        Self {
            contender,
            way,
            is_minor: false,
            prepared: Reply::default(),
            taken: Reply::default(),
            is_sustained: false,
        }
    }

    /// Sustained steps are all part of a job's time, the slow ones too.
    pub fn us(&self) -> Option<f64> {
        match self.is_sustained {
            true => mean(self.taken.gpu_us.iter().copied()),
            false => median(&self.taken.gpu_us),
        }
    }

    pub fn cpu_us(&self) -> Option<f64> {
        median(&self.taken.cpu_us)
    }

    pub fn linears_us(&self) -> Option<f64> {
        median(&self.taken.linears_us)
    }

    pub fn samples(&self) -> usize {
        self.taken.gpu_us.len()
    }

    /// Adds a turn's samples. Each is that of the slowest rank.
    fn take_turn(&mut self, contender: &mut Contender, turn: Turn, warm_up_us: u32) {
        self.is_sustained = matches!(turn, Turn::Sustained);
        let way = self.way;
        let (request, least) = match turn {
            Turn::Rested(count, rest_us) => (format!("rested {way} {count} {rest_us:.0}"), count),
            Turn::Sustained => (format!("sustained {way} {warm_up_us} {SUSTAINED_US}"), 1),
        };
        let Some(ranks) = &contender.ask(&request) else {
            return;
        };
        if ranks.iter().any(|rank| rank.gpu_us.len() < least as usize) {
            return contender.fail(&format!("`{request}`: samples are missing"));
        }
        self.taken.gpu_us.extend(slowest(ranks, |it| &it.gpu_us));
        self.taken.cpu_us.extend(slowest(ranks, |it| &it.cpu_us));
        self.taken.linears_us.extend(&ranks[0].linears_us);
    }

    /// Measures the CPU's time anew, in one long turn. A process that has just woken can take several
    /// times as long over its first few calls, which then cannot be the median.
    pub fn retime_cpu(&mut self, contenders: &mut [Contender]) {
        let again = once(contenders, self.contender, self.way, Turn::Rested(15, 0.0));
        self.taken.cpu_us = again.taken.cpu_us;
    }

    /// Why the untimed run was not what this way is meant to be.
    fn doubt(&self, contender: &Contender, reply: &Reply) -> Option<&'static str> {
        let (is_stock, is_modelled) = (contender.role == Role::Stock, contender.is_modelled());
        let is_pytorch = matches!(contender.program, Program::PyTorch(_));
        // Inductor fuses only some collectives, and `te_overlap.torch` leaves small ones to the group.
        let must_overlap = !matches!(contender.suite, Some(Suite::Dtensor | Suite::Torch));
        match self.way {
            Way::Serial if is_pytorch && reply.collectives == 0 => {
                Some("its collectives went past the modelled link")
            }
            Way::Call(_) if reply.collectives > 0 && must_overlap => {
                Some("it did not overlap all its collectives")
            }
            Way::Call(_) if !is_stock && reply.counted + reply.collectives == 0 => {
                Some("calls did not reach te-overlap")
            }
            Way::Call(_) if is_stock && is_modelled && reply.paced == 0 => Some(
                "its transfers went past the modelled link; is CUDA's runtime linked statically?",
            ),
            _ => None,
        }
    }
}

/// Each sample of the rank that was slowest in it.
pub fn slowest(ranks: &[Reply], of: impl Fn(&Reply) -> &[f64]) -> Vec<f64> {
    let at = |index| {
        let samples = ranks.iter().filter_map(|rank| of(rank).get(index));
        samples.fold(0.0, |a, b: &f64| b.max(a))
    };
    (0..of(&ranks[0]).len()).map(at).collect()
}

/// Has each series run once, which loads its kernels, and captured if `mode` says so. Contenders
/// work side by side.
pub fn prepare(contenders: &mut [Contender], series: &mut [Series], mode: Mode) {
    let mut waiting = Vec::from_iter(series);
    while !waiting.is_empty() {
        let mut busy = HashSet::new();
        let is_idle = |one: &mut &mut Series| busy.insert(one.contender);
        let asked = Vec::from_iter(waiting.extract_if(.., is_idle));
        for Series { contender, way, .. } in &asked {
            let mode = if *way == Way::Link { Mode::Eager } else { mode };
            contenders[*contender].send(format!("prepare {way} {mode}"));
        }
        for one in asked {
            let contender = &mut contenders[one.contender];
            for reply in contender.receive().into_iter().flatten() {
                if let Some(doubt) = one.doubt(contender, &reply) {
                    contender.fail(doubt);
                }
                one.prepared = reply;
            }
        }
    }
}

/// Gives prepared series new samples. Those of a contender that fails are left with none.
pub fn take_turns(contenders: &mut [Contender], series: &mut [Series], turn: Turn, rounds: u32) {
    for one in &mut *series {
        one.taken = Reply::default();
    }
    let mut warm_up_us = FIRST_WARM_UP_US;
    for round in 0..rounds as usize {
        for index in order(round, series.len()) {
            let one = &mut series[index];
            if !one.is_minor || round.is_multiple_of(2) {
                one.take_turn(&mut contenders[one.contender], turn, warm_up_us);
                warm_up_us = WARM_UP_US;
            }
        }
    }
    drop_failed(contenders, series);
}

/// A contender that has failed part of the way has not been measured like the rest.
pub fn drop_failed(contenders: &[Contender], series: &mut [Series]) {
    for one in series {
        if contenders[one.contender].has_failed() {
            one.taken = Reply::default();
        }
    }
}

/// The order of `count` turns: each round starts one further on, and every other one runs backwards.
fn order(round: usize, count: usize) -> impl Iterator<Item = usize> {
    let step = [1, count.saturating_sub(1)][round % 2];
    (0..count).map(move |turn| (round + turn * step) % count)
}

/// One turn of one prepared way.
fn once(contenders: &mut [Contender], contender: usize, way: Way, turn: Turn) -> Series {
    let mut series = Series::new(contender, way);
    take_turns(contenders, slice::from_mut(&mut series), turn, 1);
    series
}

/// The time of such a turn with no rest.
pub fn rough_us(contenders: &mut [Contender], contender: usize, way: Way) -> Option<f64> {
    once(contenders, contender, way, Turn::rested(0.0)).us()
}

/// Gives each of a contender's first `count` kinds of call one turn. The fastest of many noisy figures
/// is too good to be true, so the finalists must be measured afresh.
///
/// Returns the finalists, of which the first is the default, and then the others.
pub fn search(
    contenders: &mut [Contender],
    contender: usize,
    count: u32,
    mode: Mode,
    rest_us: f64,
) -> (Vec<Series>, Vec<Series>) {
    let mut all = Vec::from_iter((0..count).map(|index| Series::new(contender, Way::Call(index))));
    prepare(contenders, &mut all, mode);
    take_turns(contenders, &mut all, Turn::rested(rest_us), 1);
    let us = |one: &Series| one.us().unwrap_or(f64::MAX);
    all[1..].sort_by(|a, b| us(a).total_cmp(&us(b)));
    let others = all.split_off(all.len().min(1 + FINALISTS));
    (all, others)
}

pub fn fastest<'a>(series: impl IntoIterator<Item = &'a Series>) -> Option<&'a Series> {
    let timed = series.into_iter().filter_map(|one| Some((one.us()?, one)));
    Some(timed.min_by(|a, b| a.0.total_cmp(&b.0))?.1)
}

/// Says when the modelled link has not kept its speed, which other users of the host can upset.
pub fn link_note(contenders: &[Contender], link: Link, transfers: &Series) -> Option<String> {
    const TOLERANCE: f64 = 0.05;
    /// What starting a copy may add.
    const START_US: f64 = 3.5;

    let (gbps, sent) = (link.gbps()?, &transfers.prepared);
    let due_us = sent.sent_bytes / (1e3 * gbps);
    let allowed = due_us * (1.0 - TOLERANCE)..=due_us * (1.0 + TOLERANCE) + sent.copies * START_US;
    let rates = Vec::from_iter(contenders.iter().filter_map(|one| one.copy_gbps));
    let alike = |rate: &f64| (rate / rates[0] - 1.0).abs() <= TOLERANCE;
    (!allowed.contains(&transfers.us()?) || !rates.iter().all(alike)).then(|| {
        format!(
            "on some rows the modelled link did not keep to {gbps} GB/s for every contender, as \
             the speed of copies to the host varied; run it again"
        )
    })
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
