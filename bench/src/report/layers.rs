//! The tables of whole layers.

use super::summary::{self, group_by};
use super::table::{Style, Table};
use crate::record::{Bracket, Record, WholeLayer};
use crate::stats::{geometric_mean, ratio};

const BRACKETS: &str = "The model does not pace TE's pipeline and bulk kernels. Each of TE's figures \
    runs from what was measured to what it would be if none of those calls beat the link.\n";

pub fn blocks(records: &[Record], style: Style) -> Vec<String> {
    let mut blocks = Vec::new();
    let layers = summary::layers(records);
    for (conditions, layers) in group_by(&layers, |layer| &layer.conditions) {
        let (card, link) = (style.literal(&conditions.card), conditions.link);
        blocks.push(style.heading(&format!("whole layers, {}", conditions.launch())));
        blocks.push(format!(
            "Milliseconds, forward and backward. {card}; {link}.\n"
        ));
        blocks.push(times(&layers, style));
        blocks.push(means(&[LayerMeans::of(&layers)], style));
        blocks.push(BRACKETS.to_owned());
    }
    blocks
}

/// Both ends, or one if they look the same.
pub fn range(bracket: Bracket, decimals: usize) -> String {
    let [measured, paced] =
        [bracket.measured, bracket.paced].map(|end| format!("{end:.decimals$}"));
    match measured == paced {
        true => measured,
        false => format!("{measured} to {paced}"),
    }
}

fn times(layers: &[&WholeLayer], style: Style) -> String {
    let ms = |us: Option<f64>| Some(us? / 1e3);
    let ms_range = |us: Option<Bracket>| Some(range(us?.over(Some(1e3))?, 2));
    Table::of(layers)
        .left("layer", |layer| Some(style.literal(&layer.name)))
        .number("P", 0, |layer| Some(layer.ranks.into()))
        .left("type", |layer| Some(layer.dtype.to_string()))
        .number("tokens", 0, |layer| Some(layer.tokens.into()))
        .number("floor", 2, |layer| ms(layer.floor_us))
        .number("no overlap", 2, |layer| ms(layer.no_overlap_us))
        .right("TE", |layer| ms_range(layer.default_te()))
        .right("tuned TE", |layer| ms_range(layer.tuned_te()))
        .number("ours", 2, |layer| ms(layer.ours_us))
        .right("tuned TE / ours", |layer| {
            Some(range(layer.tuned_te()?.over(layer.ours_us)?, 2))
        })
        .number("ours / floor", 2, |layer| {
            ratio(layer.ours_us, layer.floor_us)
        })
        .render(style)
}

/// Geometric means of times over te-overlap's, and of its own over the floor.
pub struct LayerMeans {
    pub no_overlap: Option<f64>,
    pub default_te: Option<Bracket>,
    pub tuned_te: Option<Bracket>,
    pub ours_over_floor: Option<f64>,
}

impl LayerMeans {
    pub fn of(layers: &[&WholeLayer]) -> Self {
        let mean = |of: fn(&WholeLayer) -> Option<f64>| {
            geometric_mean(layers.iter().filter_map(|layer| of(layer)))
        };
        let bracket = |of: fn(&WholeLayer) -> Option<Bracket>| {
            let each = || layers.iter().filter_map(|it| of(it)?.over(it.ours_us));
            Some(Bracket {
                measured: geometric_mean(each().map(|bracket| bracket.measured))?,
                paced: geometric_mean(each().map(|bracket| bracket.paced))?,
            })
        };
        Self {
            no_overlap: mean(|layer| ratio(layer.no_overlap_us, layer.ours_us)),
            default_te: bracket(WholeLayer::default_te),
            tuned_te: bracket(WholeLayer::tuned_te),
            ours_over_floor: mean(|layer| ratio(layer.ours_us, layer.floor_us)),
        }
    }
}

fn means(means: &[LayerMeans], style: Style) -> String {
    Table::of(means)
        .left("", |_| Some("geometric mean".to_owned()))
        .number("no overlap / ours", 3, |means| means.no_overlap)
        .right("TE / ours", |means| Some(range(means.default_te?, 3)))
        .right("tuned TE / ours", |means| Some(range(means.tuned_te?, 3)))
        .number("ours / floor", 3, |means| means.ours_over_floor)
        .render(style)
}
