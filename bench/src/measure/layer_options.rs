//! Three settings of TE's options for a whole layer: its defaults, NeMo's recipe, and the fastest
//! that a search finds for each call.

use super::contender::{self, Contender, Subject};
use super::{row, tune};
use crate::case::{Case, Mode, Suite};
use crate::models::{Call, Share};
use crate::record::{Link, Setting, SettingName, Trial};
use crate::stats::median;
use crate::te_options::TeOptions;

const FINAL_ROUNDS: usize = 3;

/// What a search has found for one call.
struct Searched {
    trials: Vec<Trial>,
    best: TeOptions,
    gemm_us: f64,
    link_us: f64,
}

/// The settings, not yet timed. `stock` is a worker for single calls. Once it has failed, the rest of the
/// search is left out, and the settings are good only to build layers with.
pub fn settings(stock: &mut Contender, share: &Share, link: Link) -> [Setting; 3] {
    let mut settings = SettingName::ALL.map(Setting::new);
    contender::enter(std::slice::from_mut(stock), Suite::Ring, link);
    for Call { case, recipe } in share.calls() {
        let searched = search(stock, &case);
        let default = TeOptions::default_of(case.suite);
        for setting in &mut settings {
            let options = match setting.name {
                SettingName::Default => default,
                SettingName::Recipe => recipe,
                SettingName::Searched => searched.as_ref().map_or(default, |found| found.best),
            };
            for found in searched.iter() {
                let trials = found.trials.iter().filter(|trial| trial.options == options);
                let unpaced = trials.map(|trial| found.paced_us(trial) - trial.measured_us);
                setting.unpaced_us += unpaced.sum::<f64>();
            }
            setting.options.insert(case.name.clone(), options);
        }
    }
    settings
}

impl Searched {
    /// A trial's time, or as long as the link would hold it up.
    fn paced_us(&self, trial: &Trial) -> f64 {
        let least_us = trial.options.least_us(self.gemm_us, self.link_us);
        trial.measured_us.max(least_us)
    }
}

/// There is no rest between samples, as there is none in a layer.
fn search(stock: &mut Contender, case: &Case) -> Option<Searched> {
    let candidates = TeOptions::candidates(case);
    stock.ask(&case.shape_request());
    stock.open(case, candidates[0]);
    let mut median_of = |subject| median(&stock.time(subject, tune::SAMPLES, 0.0)?.gpu_us);
    let mut searched = Searched {
        link_us: median_of(Subject::Link)?,
        gemm_us: median_of(Subject::Gemm)?,
        trials: tune::screen(stock, case, &candidates, Mode::Eager, 0.0),
        best: candidates[0],
    };

    let mut finalists = tune::finalists(&searched.trials, |trial| searched.paced_us(trial));
    finalists.push(0);
    let mut samples = vec![Vec::new(); finalists.len()];
    for turn in (0..FINAL_ROUNDS).flat_map(|round| row::order(round, finalists.len())) {
        let subject = Subject::Call {
            mode: Mode::Eager,
            candidate: Some(finalists[turn]),
        };
        samples[turn].extend(stock.time(subject, tune::SAMPLES, 0.0)?.gpu_us);
    }
    for (&index, samples) in finalists.iter().zip(&samples) {
        searched.trials[index as usize].measured_us = median(samples)?;
    }
    let finalists = finalists.iter().map(|&at| &searched.trials[at as usize]);
    let best = finalists.min_by(|a, b| {
        let paced = searched.paced_us(a).total_cmp(&searched.paced_us(b));
        paced.then(a.by_time(b))
    });
    searched.best = best?.options;
    stock.close()?;
    Some(searched)
}
