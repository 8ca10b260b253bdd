//! The chart's pen: text, lines, each contender's symbol, and an axis.

use super::escape;
use crate::record::Conditions;

pub const MARGIN: f64 = 16.0;
/// The width of the rows' labels.
pub const LABELS: f64 = 280.0;
/// The height of a row.
pub const LINE: f64 = 16.0;
/// The width of a panel.
pub const PANEL: f64 = 300.0;
/// The room between two panels.
pub const GAP: f64 = 28.0;

pub const INK: &str = "#24292f";
pub const FAINT: &str = "#6e7781";
pub const GRID: &str = "#e6e9ec";
pub const TE: &str = "#d9730d";
pub const TUNED: &str = "#8b1a3a";
pub const OURS: &str = "#0b69c7";

/// A horizontal axis, in multiples of the floor.
#[derive(Clone, Copy)]
pub struct Axis {
    pub left: f64,
    pub width: f64,
    pub least: f64,
    pub most: f64,
}

impl Axis {
    pub fn x(self, value: f64) -> f64 {
        self.left + self.width * (value - self.least) / (self.most - self.least)
    }

    /// From 1 on, at most eight, `finest` or a power of two times that apart.
    pub fn ticks(self, finest: f64) -> Vec<f64> {
        let step = finest
            * ((self.most - 1.0) / 7.0 / finest)
                .max(1.0)
                .log2()
                .ceil()
                .exp2();
        let ticks = (0..8).map(|index| (100.0 * (1.0 + f64::from(index) * step)).round() / 100.0);
        ticks.filter(|&tick| tick <= self.most).collect()
    }
}

#[derive(Default)]
pub struct Svg(pub String);

impl Svg {
    pub fn text(&mut self, x: f64, y: f64, style: &str, text: &str) {
        let text = escape::for_xml(text);
        let y = y + 4.0;
        self.0 += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {style}>{text}</text>\n");
    }

    /// Three lines, from `y` down, that say what a panel was measured on.
    pub fn conditions(&mut self, x: f64, y: f64, conditions: &Conditions) {
        let faint = format!("fill=\"{FAINT}\"");
        self.text(x, y, "font-weight=\"bold\"", &conditions.launch());
        self.text(x, y + 15.0, &faint, &conditions.card);
        self.text(x, y + 29.0, &faint, &conditions.link.to_string());
    }

    pub fn line(&mut self, (x1, y1): (f64, f64), (x2, y2): (f64, f64), colour: &str, width: f64) {
        self.0 += &format!(
            "<path d=\"M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}\" stroke=\"{colour}\" \
             stroke-width=\"{width}\"/>\n"
        );
    }

    pub fn ours(&mut self, x: f64, y: f64) {
        self.0 += &format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"4.5\" fill=\"{OURS}\"/>\n");
    }

    pub fn te(&mut self, x: f64, y: f64) {
        self.0 += &format!("<path d=\"M{x:.1} {y:.1}m-6 0l6-6 6 6-6 6z\" fill=\"{TE}\"/>\n");
    }

    /// It is hollow, so that it hides no other symbol.
    pub fn tuned_te(&mut self, x: f64, y: f64) {
        self.0 += &format!(
            "<path d=\"M{x:.1} {y:.1}m-5-5h10v10h-10z\" fill=\"none\" stroke=\"{TUNED}\" \
             stroke-width=\"2\"/>\n"
        );
    }

    pub fn no_overlap(&mut self, x: f64, y: f64) {
        self.line((x, y - 5.5), (x, y + 5.5), FAINT, 2.0);
    }

    /// A row's part of the grid, in which the floor is darker.
    pub fn grid(&mut self, axis: Axis, ticks: &[f64], y: f64) {
        for (index, &tick) in ticks.iter().enumerate() {
            let (x, colour) = (axis.x(tick), if index == 0 { INK } else { GRID });
            self.line((x, y - LINE / 2.0), (x, y + LINE / 2.0), colour, 1.0);
        }
    }

    pub fn tick_labels(&mut self, axis: Axis, ticks: &[f64], y: f64) {
        for &tick in ticks {
            let label = format!("{tick}\u{d7}");
            self.text(axis.x(tick), y, "text-anchor=\"middle\"", &label);
        }
    }
}
