//! Takes the timings to which the cost model is fitted.

use super::contender::{self, Contender, Role, Subject, Workers};
use super::programs::Programs;
use crate::case::{Case, Mode, Suite};
use crate::error::Error;
use crate::fit::{CallTiming, GemmTiming, Timings, shapes};
use crate::record::{Link, LinkModel};
use crate::stats::median;
use crate::te_options::TeOptions;

const SAMPLES: u32 = 5;
/// How many of a call's candidate schedules are timed, spread over all of them.
const SCHEDULES: u32 = 6;

pub fn measure(programs: &Programs, link_gbps: f64) -> Result<Timings, Error> {
    let ours = Contender::new(Role::Ours, programs, 1, Workers::Modelled);
    let mut contenders = [ours.with_library_gemms()];
    let link = Link::Modelled {
        link_gbps,
        link_model: LinkModel::Plain,
    };
    contender::enter(&mut contenders, Suite::Ring, link);
    let card = contender::card(&contenders)?;
    let [ours] = &mut contenders;
    let gemms = shapes::gemms().into_iter();
    let gemms = gemms.map_while(|case| time_gemm(ours, &case)).collect();
    let calls = shapes::calls().into_iter();
    let calls = calls.map_while(|case| time_calls(ours, &case));
    Ok(Timings {
        card,
        link_gbps,
        gemms,
        calls: calls.flatten().collect(),
        sms: ours.sms,
        errors: ours.error().into_iter().collect(),
    })
}

/// As in a row, the GPU rests for as long as it works.
fn rest_us(ours: &mut Contender, case: &Case) -> Option<f64> {
    ours.ask(&case.shape_request())?;
    median(&ours.time(Subject::Gemm, 1, 0.0)?.gpu_us)
}

fn time_gemm(ours: &mut Contender, case: &Case) -> Option<GemmTiming> {
    let rest_us = rest_us(ours, case)?;
    Some(GemmTiming {
        rows: case.tokens as usize,
        m: case.m as usize,
        k: case.k as usize,
        dtype: case.dtype,
        us: median(&ours.time(Subject::Gemm, SAMPLES, rest_us)?.gpu_us)?,
    })
}

fn time_calls(ours: &mut Contender, case: &Case) -> Option<Vec<CallTiming>> {
    let rest_us = rest_us(ours, case)?;
    ours.open(case, TeOptions::RING);
    let mut time = |candidate, count| {
        let mode = Mode::Eager;
        ours.time(Subject::Call { mode, candidate }, count, rest_us)
    };
    let candidates = time(None, 0)?.candidates;
    let mut timings = Vec::new();
    for index in (0..candidates).step_by(candidates.div_ceil(SCHEDULES).max(1) as usize) {
        let reply = time(Some(index), SAMPLES)?;
        timings.push(CallTiming {
            op: case.op,
            rank: 0,
            ranks: case.ranks as usize,
            rows: case.tokens as usize,
            m: case.m as usize,
            k: case.k as usize,
            schedule: serde_json::from_str(&reply.cuts).ok()?,
            us: median(&reply.gpu_us)?,
        });
    }
    ours.close()?;
    Some(timings)
}
