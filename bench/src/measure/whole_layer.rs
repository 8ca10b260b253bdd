//! Times whole transformer layers in TE's PyTorch modules, forward and backward.
//!
//! Each variant has a process of its own. They take turns with no rest, so the GPU stays at its power
//! limit, and a turn's time includes whatever the GPU waits for the CPU.

use serde_json::json;

use super::contender::{self, Contender, Role, Workers};
use super::programs::Programs;
use super::sweep::Sink;
use super::team::Reply;
use super::{layer_options, row};
use crate::args::Args;
use crate::case::{Dtype, Mode, Suite};
use crate::error::Error;
use crate::models::Share;
use crate::record::{Conditions, Link, Record, Setting, SettingName, WholeLayer};
use crate::stats::median;

/// Megatron demands it before Blackwell.
const CONNECTIONS: u32 = 1;
/// The steps of a turn: first some that fill the GPU's queue, then those of one sample.
const WARM_STEPS: u64 = 2;
const TIMED_STEPS: u64 = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Variant {
    /// Its collectives take no time.
    Floor,
    NoOverlap,
    Stock(SettingName),
    Ours,
}

const VARIANTS: [Variant; 6] = [
    Variant::Floor,
    Variant::NoOverlap,
    Variant::Stock(SettingName::Default),
    Variant::Stock(SettingName::Recipe),
    Variant::Stock(SettingName::Searched),
    Variant::Ours,
];

/// The medians of a variant's turns.
#[derive(Clone, Copy)]
struct Times {
    step_us: f64,
    cpu_us: f64,
}

pub fn run(
    args: &Args,
    programs: &Programs,
    shares: &[Share],
    sink: &mut Sink,
) -> Result<(), Error> {
    let mut searcher = Contender::new(Role::Stock, programs, CONNECTIONS, Workers::Modelled);
    let mut contenders = VARIANTS.map(|variant| {
        let role = match variant {
            Variant::Ours => Role::OursWrapped,
            _ => Role::Stock,
        };
        Contender::new(role, programs, CONNECTIONS, Workers::PyTorch).named(variant.name())
    });
    let links = args.modelled_links();
    // Plans and options depend on the link's speed, and not on the rest of its model.
    for links in links.chunks(args.link_model.len()) {
        for share in shares {
            contender::enter(&mut contenders, Suite::Ring, links[0]);
            let card = contender::card(&contenders)?;
            let settings = layer_options::settings(&mut searcher, share, links[0]);
            build(&mut contenders, share, &settings);
            for &link in links {
                let conditions = Conditions {
                    card: card.clone(),
                    link,
                    connections: CONNECTIONS,
                    mode: Mode::Eager,
                };
                let mut layer = measure(&mut contenders, share, conditions, &settings, args);
                if let Some(cause) = searcher.error() {
                    // Without the search there is neither a tuned TE nor a bracket.
                    (layer.te_best_us, layer.te_best_options) = (None, None);
                    layer.te_settings.clear();
                    layer.errors.push(cause);
                }
                sink(Record::Layer(Box::new(layer)))?;
            }
        }
    }
    contenders.iter_mut().for_each(Contender::dismiss);
    Ok(())
}

fn build(contenders: &mut [Contender], share: &Share, settings: &[Setting]) {
    let options = |name| {
        let mut settings = settings.iter();
        let setting = settings.find(|setting| setting.name == name);
        setting.map(|setting| &setting.options)
    };
    for (contender, variant) in contenders.iter_mut().zip(VARIANTS) {
        let model = share.model;
        let request = json!({
            "hidden": model.hidden, "ffn": model.ffn, "heads": model.heads,
            "kv_heads": model.kv_heads, "tokens": share.tokens, "fp8": share.dtype == Dtype::Fp8,
            "rank": contender.rank(share.ranks), "ranks": share.ranks,
            "paced": variant != Variant::Floor,
            "overlap": match variant {
                Variant::Floor | Variant::NoOverlap => None,
                Variant::Stock(name) => options(name),
                Variant::Ours => options(SettingName::Default),
            },
        });
        contender.send(format!("layer {request}"));
    }
    for contender in contenders {
        contender.await_loading();
    }
}

fn measure(
    contenders: &mut [Contender],
    share: &Share,
    conditions: Conditions,
    settings: &[Setting],
    args: &Args,
) -> WholeLayer {
    let link: Link = conditions.link;
    contenders.iter_mut().for_each(|one| one.use_link(link));
    let calls = share.calls().len() as u64 * (WARM_STEPS + TIMED_STEPS);
    // A turn is many steps, so half as many do.
    let rounds = args.samples.div_ceil(2) as usize;
    let mut turns: [Vec<Reply>; VARIANTS.len()] = Default::default();
    // The first round brings the GPU to its power limit, and is left out.
    for round in 0..=rounds {
        for turn in row::order(round, VARIANTS.len()) {
            let contender = &mut contenders[turn];
            let replies = contender.ask(&format!("steps {WARM_STEPS} {TIMED_STEPS}"));
            for reply in replies.into_iter().flatten() {
                match VARIANTS[turn].doubt(&reply, calls) {
                    Some(doubt) => contender.fail(doubt),
                    None => turns[turn].extend((round > 0).then_some(reply)),
                }
            }
        }
    }

    let times = |variant| {
        let index = VARIANTS.iter().position(|&other| other == variant)?;
        let turns = Some(&turns[index]).filter(|turns| turns.len() == rounds)?;
        let median_of = |of: fn(&Reply) -> f64| median(&Vec::from_iter(turns.iter().map(of)));
        Some(Times {
            step_us: median_of(|reply| reply.gpu_us[0])?,
            cpu_us: median_of(|reply| reply.cpu_us[0])?,
        })
    };
    let step_us = |variant| Some(times(variant)?.step_us);
    let cpu_us = |variant| Some(times(variant)?.cpu_us);
    let timed = |setting: &Setting| Setting {
        measured_us: step_us(Variant::Stock(setting.name)),
        ..setting.clone()
    };
    let settings: Vec<Setting> = settings.iter().map(timed).collect();
    let best = Setting::fastest(&settings);
    WholeLayer {
        name: share.model.name.to_owned(),
        ranks: share.ranks,
        dtype: share.dtype,
        tokens: share.tokens,
        conditions,
        floor_us: step_us(Variant::Floor),
        no_overlap_us: step_us(Variant::NoOverlap),
        te_us: step_us(Variant::Stock(SettingName::Default)),
        te_best_us: best.and_then(|best| best.measured_us),
        te_best_options: best.map(|best| best.options.clone()),
        ours_us: step_us(Variant::Ours),
        te_cpu_us: cpu_us(Variant::Stock(SettingName::Default)),
        ours_cpu_us: cpu_us(Variant::Ours),
        samples: rounds,
        errors: contenders.iter().filter_map(Contender::error).collect(),
        te_settings: settings,
    }
}

impl Variant {
    fn name(self) -> &'static str {
        match self {
            Self::Floor => "the floor",
            Self::NoOverlap => "no overlap",
            Self::Stock(SettingName::Default) => "stock TE",
            Self::Stock(SettingName::Recipe) => "TE with NeMo's recipe",
            Self::Stock(SettingName::Searched) => "TE with searched options",
            Self::Ours => "te-overlap",
        }
    }

    /// Why a turn that should have communicated `calls` times does not show what it is meant to.
    fn doubt(self, reply: &Reply, calls: u64) -> Option<&'static str> {
        if reply.gpu_us.len() != 1 || reply.cpu_us.len() != 1 {
            return Some("samples are missing");
        }
        match self {
            Self::Floor | Self::NoOverlap if reply.collectives != calls => {
                Some("TE's collectives went past the modelled link")
            }
            Self::Stock(_) | Self::Ours if reply.collectives > 0 => {
                Some("TE did not overlap all of its collectives")
            }
            Self::Stock(_) if reply.paced == 0 => Some("TE's copies went past the modelled link"),
            Self::Ours if reply.counted != calls => Some("calls did not reach te-overlap"),
            _ => None,
        }
    }
}
