//! Writes SVG, for the benchmark's chart and for the timeline of `te-overlap plan`.

use super::escape;

/// What has been drawn so far. Text is escaped; styles and paths are trusted.
#[derive(Default)]
pub struct Svg(String);

impl Svg {
    /// The colour of text that has no other.
    pub const INK: &str = "#24292f";

    /// A line of text whose middle is at height `y`, with the attributes in `style`.
    pub fn text(&mut self, x: f64, y: f64, style: &str, text: impl ToString) {
        let (y, text) = (y + 4.0, escape::for_xml(&text.to_string()));
        self.0 += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {style}>{text}</text>\n");
    }

    /// A path from (`x`, `y`). `rest` has its other commands, the closing quote and its attributes.
    pub fn path(&mut self, x: f64, y: f64, rest: &str) {
        self.0 += &format!("<path d=\"M{x:.1} {y:.1}{rest}/>\n");
    }

    /// A filled rectangle with a tooltip.
    pub fn bar(&mut self, [x, y, width, height]: [f64; 4], colour: &str, tooltip: &str) {
        self.0 += &format!(
            "<rect x=\"{x:.1}\" y=\"{y}\" width=\"{width:.1}\" height=\"{height}\" \
             fill=\"{colour}\"><title>{}</title></rect>\n",
            escape::for_xml(tooltip)
        );
    }

    /// The whole document, on white.
    pub fn finish(self, width: f64, height: f64) -> String {
        let (ink, body) = (Self::INK, self.0);
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\" font-family=\"Helvetica, Arial, sans-serif\" \
             font-size=\"11\" fill=\"{ink}\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
        )
    }
}
