//! Lays out headings and tables for a terminal or as Markdown.

use itertools::chain;

use super::escape;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain,
    Markdown,
}

/// A table with a line for each of `items`. A cell with no value is shown as a dash, and a column with
/// no values not at all.
pub struct Table<'a, Item> {
    items: &'a [Item],
    style: Style,
    /// The titles, a rule and the items' lines, with the columns added so far.
    lines: Vec<String>,
}

impl Style {
    /// `text` as it must be written to be shown as it is.
    pub fn literal(self, text: &str) -> String {
        match self {
            Self::Plain => escape::printable(text),
            Self::Markdown => escape::for_markdown(text),
        }
    }

    pub fn heading(self, text: &str) -> String {
        match self {
            Self::Plain => format!("{text}\n{}\n", "=".repeat(text.chars().count())),
            Self::Markdown => format!("### {text}\n"),
        }
    }
}

impl<'a, Item> Table<'a, Item> {
    pub fn of(items: &'a [Item], style: Style) -> Self {
        let lines = vec![String::new(); 2 + items.len()];
        Self {
            items,
            style,
            lines,
        }
    }

    fn column(&mut self, title: &str, to_right: bool, cell: impl Fn(&Item) -> Option<String>) {
        let cells = Vec::from_iter(self.items.iter().map(cell));
        let Some(widest) = cells.iter().flatten().map(|it| it.chars().count()).max() else {
            return;
        };
        let width = widest.max(title.chars().count());
        let rule = match self.style {
            Style::Plain => &"-".repeat(width),
            Style::Markdown if to_right => "--:",
            Style::Markdown => "---",
        };
        let cells = cells.iter().map(|cell| cell.as_deref().unwrap_or("-"));
        for (line, text) in self.lines.iter_mut().zip(chain([title, rule], cells)) {
            *line += &match self.style {
                Style::Plain if to_right => format!("{text:>width$}  "),
                Style::Plain => format!("{text:width$}  "),
                // It is not padded, which keeps its diffs small.
                Style::Markdown => format!("| {} ", text.replace('|', "\\|")),
            };
        }
    }

    pub fn left(&mut self, title: &str, cell: impl Fn(&Item) -> Option<String>) {
        self.column(title, false, cell);
    }

    pub fn right(&mut self, title: &str, cell: impl Fn(&Item) -> Option<String>) {
        self.column(title, true, cell);
    }

    pub fn number(&mut self, title: &str, decimals: usize, value: impl Fn(&Item) -> Option<f64>) {
        self.right(title, |item| Some(format!("{:.decimals$}", value(item)?)));
    }

    pub fn render(self) -> String {
        let end = |line: &String| match self.style {
            Style::Plain => format!("{}\n", line.trim_end()),
            Style::Markdown => format!("{line}|\n"),
        };
        self.lines.iter().map(end).collect()
    }
}
