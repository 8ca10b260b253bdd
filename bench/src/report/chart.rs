//! The results as an SVG chart: each row's times as multiples of its floor, a panel for each set of
//! conditions. Whole layers, TE's classes and the other interfaces each have a section, with its own axis.
//! So do real layers, which have no floor.

use super::{Figure, OURS, Svg, mean_ratio, ratios, rows};
use crate::case::Suite;
use crate::record::{Record, Row};
use crate::rows::group_by;
use crate::stats::ratio;

const MARGIN: f64 = 16.0;
/// The width of the rows' labels, of a panel, and of the room between two panels.
const LABELS: f64 = 310.0;
const PANEL: f64 = 250.0;
const GAP: f64 = 26.0;
const PANELS_ABREAST: usize = 3;
/// The height of a line.
const LINE: f64 = 16.0;

const GRID: &str = "#e6e9ec";
const BOLD: &str = r#"font-weight="bold""#;
const TITLE: &str = r#"font-weight="bold" font-size="14""#;
const CENTRED: &str = r#"text-anchor="middle""#;
const FAINT: &str = r##"fill="#6e7781""##;
const VERDICT: &str = r##"font-weight="bold" fill="#0b69c7""##;

/// A contender's name, its time, and the end of the `<path>` that draws its symbol around a point.
/// Later ones are drawn over earlier ones.
#[rustfmt::skip]
const MARKS: [(&str, Figure, &str); 5] = [
    ("no overlap", Row::no_overlap_us, r##"m0-7.5v15" stroke="#6e7781" stroke-width="2""##),
    ("default TE", Row::te_us, r##"m-6 0l6-6 6 6-6 6z" fill="#d9730d""##),
    ("async-TP", Row::async_tp_us, r##"m-6 5l6-11 6 11z" fill="#2f8a4c""##),
    ("tuned TE", Row::te_best_us, r##"m-5-5h10v10h-10z" fill="none" stroke="#8b1a3a" stroke-width="2""##),
    ("te-overlap", OURS, r##"m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0" fill="#0b69c7""##),
];

/// A horizontal axis, in multiples of the floor.
#[derive(Clone, Copy)]
struct Axis {
    left: f64,
    least: f64,
    most: f64,
}

impl Axis {
    fn x(self, value: f64) -> f64 {
        self.left + PANEL * (value - self.least) / (self.most - self.least)
    }

    /// From 1 on, at most seven, a round step apart.
    fn ticks(self) -> impl Iterator<Item = f64> {
        let mut steps = [0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0].into_iter();
        let step = steps.find(|step| 1.0 + 7.0 * step > self.most);
        let step = step.unwrap_or((self.most / 7.0).ceil());
        let ticks =
            (0..7).map(move |index| (100.0 * (1.0 + f64::from(index) * step)).round() / 100.0);
        ticks.filter(move |&tick| tick <= self.most)
    }
}

/// What a row's times are divided by: its floor, or for a real layer the fastest of them.
fn base_us(row: &Row) -> Option<f64> {
    match is_real_layer(row) {
        true => MARKS.iter().filter_map(|it| it.1(row)).reduce(f64::min),
        false => row.floor_us(),
    }
}

fn is_real_layer(row: &Row) -> bool {
    let is_real = row.conditions.is_some_and(|it| it.link.gbps().is_none());
    is_real && row.case.suite == Suite::Layer
}

pub fn render(records: &[Record]) -> String {
    let mut rows = rows(records);
    rows.retain(|row| base_us(row).is_some());
    // The drawing, and how far it reaches.
    let (mut svg, mut abreast, mut bottom) = (Svg::default(), 1, 0.0);
    let title_of = |row: &Row| match row.case.suite {
        _ if is_real_layer(row) => "A whole layer's time over the fastest; lower is better",
        Suite::Layer => "A whole layer's time over its time with no communication; lower is better",
        _ => "A call's time over its floor, the longer of GEMM and link; lower is better",
    };
    let section_of = |row: &Row| (title_of(row), row.case.suite.is_of_classes());
    for ((title, _), rows) in group_by(&rows, section_of) {
        svg.text(MARGIN, bottom + 20.0, TITLE, title);
        bottom += 44.0;
        legend(&mut svg, bottom, &rows);
        let panels = group_by(&rows, |row| (&row.card, row.conditions));
        let panels = Vec::from_iter(panels.into_iter().map(|(_, rows)| rows));
        for panels in panels.chunks(PANELS_ABREAST) {
            bottom = band(&mut svg, bottom, panels, &rows);
            abreast = abreast.max(panels.len());
        }
    }
    svg.finish(left_of(abreast - 1) + PANEL + MARGIN, bottom + MARGIN)
}

fn left_of(panel: usize) -> f64 {
    MARGIN + LABELS + panel as f64 * (PANEL + GAP)
}

fn legend(svg: &mut Svg, y: f64, rows: &[&Row]) {
    let mut x = MARGIN + 6.0;
    for (name, time, symbol) in MARKS.into_iter().rev() {
        if rows.iter().any(|row| time(row).is_some()) {
            svg.path(x, y, symbol);
            svg.text(x + 10.0, y, "", name);
            x += 96.0;
        }
    }
}

/// Draws panels side by side, which share their labels, and returns where they end. Their axes cover
/// the whole `section`.
fn band(svg: &mut Svg, top: f64, panels: &[Vec<&Row>], section: &[&Row]) -> f64 {
    let values = || (MARKS.iter()).flat_map(|it| ratios(section, it.1, base_us));
    let (least, most) = (values().fold(1.0, f64::min), values().fold(1.1, f64::max));
    let axes = (0..).map(|index| Axis {
        left: left_of(index),
        least: least - 0.04 * (most - least),
        most: most + 0.04 * (most - least),
    });
    let (all, panels) = (panels.concat(), panels.iter().zip(axes));
    let mut y = top + 1.5 * LINE;
    for (rows, axis) in panels.clone() {
        if let (Some(card), Some(conditions)) = (&rows[0].card, rows[0].conditions) {
            svg.text(axis.left, y, BOLD, conditions.launch());
            svg.text(axis.left, y + LINE, FAINT, card);
            svg.text(axis.left, y + 2.0 * LINE, FAINT, conditions.link);
        }
    }
    y += 2.0 * LINE;
    for (group, members) in group_by(&all, |row| row.case.group()) {
        y += 1.25 * LINE;
        svg.text(MARGIN, y, BOLD, &group);
        for (rows, axis) in panels.clone() {
            let own = rows.iter().copied().filter(|row| row.case.group() == group);
            if let Some(verdict) = verdict(&Vec::from_iter(own)) {
                svg.text(axis.left, y, VERDICT, verdict);
            }
        }
        for (case, _) in group_by(&members, |row| &row.case) {
            y += LINE;
            svg.text(MARGIN, y, "", case);
            for (rows, axis) in panels.clone() {
                line(svg, axis, y, rows.iter().find(|row| row.case == *case));
            }
        }
    }
    y += 1.25 * LINE;
    for (_, axis) in panels {
        for tick in axis.ticks() {
            svg.text(axis.x(tick), y, CENTRED, format!("{tick}\u{d7}"));
        }
    }
    y
}

/// The mean against the strongest contender that the rows have.
fn verdict(rows: &[&Row]) -> Option<String> {
    MARKS.into_iter().rev().skip(1).find_map(|(name, time, _)| {
        let mean = mean_ratio(rows, time, OURS)?;
        Some(format!("{mean:.2}\u{d7} {name}'s speed (geometric mean)"))
    })
}

/// A row's part of the grid, in which the floor is darker, and its symbols.
fn line(svg: &mut Svg, axis: Axis, y: f64, row: Option<&&Row>) {
    for (index, tick) in axis.ticks().enumerate() {
        let colour = if index == 0 { Svg::INK } else { GRID };
        let stroke = format!("v{LINE}\" stroke=\"{colour}\"");
        svg.path(axis.x(tick), y - LINE / 2.0, &stroke);
    }
    for (_, time, symbol) in MARKS {
        if let Some(value) = row.and_then(|row| ratio(time(row), base_us(row))) {
            svg.path(axis.x(value), y, symbol);
        }
    }
}
