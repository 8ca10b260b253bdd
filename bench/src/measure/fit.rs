//! Takes the timings to which the cost model is fitted.

use anyhow::Result;

use super::turns::{self, Series, Turn, Way};
use crate::case::{Case, Suite};
use crate::conditions::{Link, LinkModel, Mode};
use crate::fit::{CallTiming, GemmTiming, Timings, shapes};
use crate::te_options::TeOptions;
use crate::workers::{self, Contender, Program, Programs, Role};

const SAMPLES: u32 = 5;
/// How many of a call's candidate schedules are timed, spread over all of them.
const SCHEDULES: u32 = 6;

pub fn measure(programs: &Programs, link_gbps: f64) -> Result<Timings> {
    let ours = &mut [Contender::new(Role::Ours, Program::Calls, 1, programs)];
    ours[0].library_gemms = true;
    let (gbps, model) = (link_gbps, LinkModel::Plain);
    workers::enter(ours, Suite::Ring, Link::Modelled { gbps, model });
    let card = workers::card(ours)?;
    let gemms = shapes::gemms().into_iter();
    let gemms = gemms.map_while(|case| time_gemm(ours, &case)).collect();
    let calls = shapes::calls().into_iter();
    let calls = calls.map_while(|case| time_calls(ours, &case));
    Ok(Timings {
        card,
        link_gbps,
        gemms,
        calls: calls.flatten().collect(),
        sms: ours[0].about.as_ref().map_or(0, |about| about.sms),
        errors: workers::errors(ours),
    })
}

/// Makes the operands. As in a row, the GPU will rest for as long as it works.
fn begin(ours: &mut [Contender], case: &Case) -> Option<Turn> {
    ours[0].ask(&case.shape_request())?;
    turns::prepare(ours, &mut [Series::new(0, Way::Gemm)], Mode::Eager);
    Some(Turn::Rested(SAMPLES, turns::rough_us(ours, 0, Way::Gemm)?))
}

fn time(ours: &mut [Contender], way: Way, turn: Turn) -> Series {
    let mut series = [Series::new(0, way)];
    turns::prepare(ours, &mut series, Mode::Eager);
    turns::take_turns(ours, &mut series, turn, 1);
    let [series] = series;
    series
}

fn time_gemm(ours: &mut [Contender], case: &Case) -> Option<GemmTiming> {
    let turn = begin(ours, case)?;
    Some(GemmTiming {
        rows: case.tokens as usize,
        m: case.m? as usize,
        k: case.k? as usize,
        dtype: case.dtype,
        us: time(ours, Way::Gemm, turn).us()?,
    })
}

fn time_calls(ours: &mut [Contender], case: &Case) -> Option<Vec<CallTiming>> {
    let turn = begin(ours, case)?;
    ours[0].ask(&TeOptions::default_of(Suite::Ring).open_request(0))?;
    let candidates = time(ours, Way::Call(0), turn).prepared.plan?.candidates;
    let mut timings = Vec::new();
    for index in (0..candidates).step_by(candidates.div_ceil(SCHEDULES).max(1) as usize) {
        let series = time(ours, Way::Call(index), turn);
        timings.push(CallTiming {
            op: case.op?,
            rank: 0,
            ranks: case.ranks as usize,
            rows: case.tokens as usize,
            m: case.m? as usize,
            k: case.k? as usize,
            us: series.us()?,
            schedule: serde_json::from_value(series.prepared.plan?.cuts).ok()?,
        });
    }
    ours[0].ask("close")?;
    Some(timings)
}
