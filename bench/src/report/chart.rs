//! The results as an SVG chart: each row's times as multiples of its floor, a panel for each set of conditions.

use super::layer_chart::{self, Extent};
use super::summary::{self, Summary, group_by};
use super::svg::{Axis, GAP, INK, LABELS, LINE, MARGIN, OURS, PANEL, Svg};
use crate::case::Case;
use crate::record::{Record, Row};
use crate::stats::ratio;

const HEADER: f64 = 112.0;

/// What a line of the chart shows.
enum Line<'a> {
    Blank,
    Suite(&'a Case),
    Case(&'a Case),
}

/// A contender's symbol, how far along the legend it stands, and its name.
pub struct Key(fn(&mut Svg, f64, f64), f64, &'static str);

const LEGEND: &[Key] = &[
    Key(Svg::ours, 6.0, "te-overlap"),
    Key(Svg::te, 106.0, "stock TE"),
    Key(Svg::no_overlap, 196.0, "no overlap"),
];
pub const TUNED_LEGEND: &[Key] = &[
    Key(Svg::ours, 6.0, "te-overlap"),
    Key(Svg::tuned_te, 96.0, "tuned TE"),
    Key(Svg::te, 181.0, "TE with default options"),
    Key(Svg::no_overlap, 341.0, "no overlap"),
];

pub fn legend(svg: &mut Svg, keys: &[Key]) {
    for Key(mark, x, name) in keys {
        mark(svg, MARGIN + x, 44.0);
        svg.text(MARGIN + x + 10.0, 44.0, "", name);
    }
}

/// No overlap, TE, tuned TE and te-overlap, over the floor.
fn marks(row: &Row) -> [Option<f64>; 4] {
    [
        row.no_overlap_us(),
        row.fair_te_us(),
        row.fair_te_best_us(),
        row.figures.ours_us,
    ]
    .map(|us| ratio(us, row.floor_us()))
}

pub fn render(records: &[Record]) -> String {
    let (layers, rows) = (summary::layers(records), summary::rows(records));
    let mut svg = Svg::default();
    let Extent { width, height } = if layers.is_empty() {
        draw_calls(&mut svg, &rows)
    } else if rows.is_empty() {
        layer_chart::draw(&mut svg, &layers)
    } else {
        let above = layer_chart::draw(&mut svg, &layers);
        svg.0 += &format!("<g transform=\"translate(0 {})\">\n", above.height);
        let below = draw_calls(&mut svg, &rows);
        svg.0 += "</g>\n";
        Extent {
            width: above.width.max(below.width),
            height: above.height + below.height,
        }
    };
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"Helvetica, Arial, sans-serif\" \
         font-size=\"11\" fill=\"{INK}\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
        svg.0
    )
}

fn draw_calls(svg: &mut Svg, rows: &[&Row]) -> Extent {
    let mut lines = Vec::new();
    for (_, rows) in group_by(rows, |row| row.case.group()) {
        lines.extend((!lines.is_empty()).then_some(Line::Blank));
        lines.push(Line::Suite(&rows[0].case));
        let cases = group_by(&rows, |row| &row.case);
        lines.extend(cases.into_iter().map(|(case, _)| Line::Case(case)));
    }

    let title = "Time as a multiple of the floor (the longer of GEMM and link); lower is better";
    svg.text(MARGIN, 20.0, "font-size=\"14\" font-weight=\"bold\"", title);
    let is_tuned = rows.iter().any(|row| row.figures.te_best_us.is_some());
    legend(svg, if is_tuned { TUNED_LEGEND } else { LEGEND });
    for (y, line) in placed(&lines) {
        match line {
            Line::Blank => {}
            Line::Suite(case) => svg.text(MARGIN, y, "font-weight=\"bold\"", &case.group()),
            Line::Case(case) => svg.text(MARGIN, y, "", &case.to_string()),
        }
    }

    let values = || rows.iter().flat_map(|row| marks(row)).flatten();
    let mut axis = Axis {
        // The names of the backward rows are longer.
        left: MARGIN
            + LABELS
            + if rows.iter().all(|row| row.case.layout.is_forward()) {
                0.0
            } else {
                30.0
            },
        width: PANEL,
        least: values().fold(1.0, f64::min) - 0.05,
        most: values().fold(1.25, f64::max) + 0.05,
    };
    let bottom = placed(&lines).last().map_or(HEADER, |(y, _)| y) + LINE / 2.0;
    for (conditions, rows) in group_by(rows, |row| &row.conditions) {
        svg.conditions(axis.left, 62.0, conditions);
        panel(svg, axis, bottom, &lines, &rows);
        axis.left += PANEL + GAP;
    }

    Extent {
        width: (axis.left - GAP + MARGIN).max(680.0),
        height: bottom + 2.0 * LINE,
    }
}

/// Each line with its height on the page.
fn placed<'a>(lines: &'a [Line]) -> impl Iterator<Item = (f64, &'a Line<'a>)> {
    let heights = (0_u32..).map(|index| HEADER + f64::from(index) * LINE);
    heights.zip(lines)
}

fn panel(svg: &mut Svg, axis: Axis, bottom: f64, lines: &[Line], rows: &[&Row]) {
    let ticks = axis.ticks(0.25);
    svg.tick_labels(axis, &ticks, bottom + 10.0);
    for (y, line) in placed(lines) {
        match line {
            Line::Blank => {}
            Line::Suite(case) => {
                let mut suite = rows.to_vec();
                suite.retain(|row| row.case.group() == case.group());
                let summary = Summary::of(&suite);
                let tuned = summary.tuned_speed_up.map(|mean| (mean, "tuned TE"));
                if let Some((speed_up, peer)) = tuned.or(summary.speed_up.map(|mean| (mean, "TE")))
                {
                    let text = format!("{speed_up:.2}\u{d7} {peer}'s speed (geometric mean)");
                    let style = format!("font-weight=\"bold\" fill=\"{OURS}\"");
                    svg.text(axis.left, y, &style, &text);
                }
            }
            Line::Case(case) => {
                svg.grid(axis, &ticks, y);
                if let Some(row) = rows.iter().find(|row| row.case == **case) {
                    draw_row(svg, axis, y, row);
                }
            }
        }
    }
}

fn draw_row(svg: &mut Svg, axis: Axis, y: f64, row: &Row) {
    let [no_overlap, te, tuned, ours] = marks(row).map(|mark| mark.map(|value| axis.x(value)));
    if let (Some(te), Some(ours)) = (tuned.or(te), ours) {
        svg.line((ours, y), (te, y), "#b6bec7", 2.0);
    }
    no_overlap.into_iter().for_each(|x| svg.no_overlap(x, y));
    te.into_iter().for_each(|x| svg.te(x, y));
    tuned.into_iter().for_each(|x| svg.tuned_te(x, y));
    ours.into_iter().for_each(|x| svg.ours(x, y));
}
