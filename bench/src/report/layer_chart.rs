//! The chart's part for whole layers: a panel for each link, on an axis of their own.

use super::layers::{LayerMeans, range};
use super::summary::group_by;
use super::svg::{Axis, FAINT, GAP, LABELS, LINE, MARGIN, OURS, PANEL, Svg, TE, TUNED};
use crate::record::{Bracket, WholeLayer};
use crate::stats::ratio;

const HEADER: f64 = 146.0;

/// The size of what has been drawn.
pub struct Extent {
    pub width: f64,
    pub height: f64,
}

pub fn draw(svg: &mut Svg, layers: &[&WholeLayer]) -> Extent {
    let title = "A whole layer, forward and backward, as a multiple of its time with no \
                 communication; lower is better";
    svg.text(MARGIN, 20.0, "font-size=\"14\" font-weight=\"bold\"", title);
    super::chart::legend(svg, super::chart::TUNED_LEGEND);
    let faint = format!("fill=\"{FAINT}\"");
    let note = "A bar leads on to TE's time if none of its unpaced calls beat the link.";
    svg.text(MARGIN, 62.0, &faint, note);

    let labels = group_by(layers, ToString::to_string);
    let y_of = |index: usize| HEADER + index as f64 * LINE;
    for (index, (label, _)) in labels.iter().enumerate() {
        svg.text(MARGIN, y_of(index), "", label);
    }
    let values = || layers.iter().flat_map(|layer| extremes(layer)).flatten();
    let mut axis = Axis {
        left: MARGIN + LABELS,
        width: PANEL,
        least: values().fold(1.0, f64::min) - 0.02,
        most: values().fold(1.1, f64::max) + 0.02,
    };
    let ticks = axis.ticks(0.05);
    for (conditions, layers) in group_by(layers, |layer| &layer.conditions) {
        svg.conditions(axis.left, 82.0, conditions);
        if let Some(speed_up) = LayerMeans::of(&layers).tuned_te {
            let text = format!(
                "{}\u{d7} tuned TE's speed (geometric mean)",
                range(speed_up, 2)
            );
            let style = format!("font-weight=\"bold\" fill=\"{OURS}\"");
            svg.text(axis.left, HEADER - LINE, &style, &text);
        }
        for (index, (label, _)) in labels.iter().enumerate() {
            svg.grid(axis, &ticks, y_of(index));
            if let Some(layer) = layers.iter().find(|layer| layer.to_string() == *label) {
                draw_layer(svg, axis, y_of(index), layer);
            }
        }
        svg.tick_labels(axis, &ticks, y_of(labels.len()) + 2.0);
        axis.left += PANEL + GAP;
    }
    Extent {
        width: (axis.left - GAP + MARGIN).max(760.0),
        height: y_of(labels.len()) + 2.0 * LINE,
    }
}

/// The marks that may lie furthest out, over the floor.
fn extremes(layer: &WholeLayer) -> [Option<f64>; 4] {
    let slowest_te = layer.default_te().map(|us| us.paced);
    [
        layer.no_overlap_us,
        slowest_te,
        layer.te_best_us,
        layer.ours_us,
    ]
    .map(|us| ratio(us, layer.floor_us))
}

fn draw_layer(svg: &mut Svg, axis: Axis, y: f64, layer: &WholeLayer) {
    let x_of = |us| ratio(us, layer.floor_us).map(|value| axis.x(value));
    let mut bar = |us: Option<Bracket>, colour| {
        let (from, to) = (x_of(Some(us?.measured))?, x_of(Some(us?.paced))?);
        svg.line((from, y), (to, y), colour, 2.0);
        Some(from)
    };
    let (te, tuned) = (bar(layer.default_te(), TE), bar(layer.tuned_te(), TUNED));
    x_of(layer.no_overlap_us)
        .into_iter()
        .for_each(|x| svg.no_overlap(x, y));
    te.into_iter().for_each(|x| svg.te(x, y));
    tuned.into_iter().for_each(|x| svg.tuned_te(x, y));
    x_of(layer.ours_us).into_iter().for_each(|x| svg.ours(x, y));
}
