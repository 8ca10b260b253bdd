//! Lays out headings and tables for a terminal or as Markdown.

use super::escape;

#[derive(Clone, Copy)]
enum Align {
    Left,
    Right,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain,
    Markdown,
}

/// A cell with no value is shown as a dash, and a column with no values not at all.
pub struct Column {
    title: &'static str,
    align: Align,
    cells: Vec<Option<String>>,
}

/// A table with a line for each of `items`.
pub struct Table<'a, Item> {
    items: &'a [Item],
    columns: Vec<Column>,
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
    pub fn of(items: &'a [Item]) -> Self {
        Self {
            items,
            columns: Vec::new(),
        }
    }

    fn column(
        mut self,
        title: &'static str,
        align: Align,
        cell: impl Fn(&Item) -> Option<String>,
    ) -> Self {
        let cells: Vec<_> = self.items.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            self.columns.push(Column {
                title,
                align,
                cells,
            });
        }
        self
    }

    pub fn left(self, title: &'static str, cell: impl Fn(&Item) -> Option<String>) -> Self {
        self.column(title, Align::Left, cell)
    }

    pub fn right(self, title: &'static str, cell: impl Fn(&Item) -> Option<String>) -> Self {
        self.column(title, Align::Right, cell)
    }

    pub fn number(
        self,
        title: &'static str,
        decimals: usize,
        value: impl Fn(&Item) -> Option<f64>,
    ) -> Self {
        self.right(title, |item| Some(format!("{:.decimals$}", value(item)?)))
    }

    pub fn render(&self, style: Style) -> String {
        let columns: Vec<Vec<String>> = self.columns.iter().map(|c| c.lines(style)).collect();
        let line = |index: usize| {
            let cells: Vec<&str> = columns.iter().map(|lines| lines[index].as_str()).collect();
            match style {
                Style::Plain => format!("{}\n", cells.join("  ").trim_end()),
                Style::Markdown => format!("| {} |\n", cells.join(" | ")),
            }
        };
        (0..self.items.len() + 2).map(line).collect()
    }
}

impl Column {
    /// The title, a rule and the cells. Markdown is not padded, which keeps its diffs small.
    fn lines(&self, style: Style) -> Vec<String> {
        let cells = self.cells.iter().map(|cell| cell.as_deref().unwrap_or("-"));
        let texts: Vec<&str> = [self.title].into_iter().chain(cells).collect();
        let width = texts.iter().map(|t| t.chars().count()).max().unwrap_or(0);
        let show = |text: &str| match (style, self.align) {
            (Style::Markdown, _) => text.replace('|', "\\|"),
            (Style::Plain, Align::Right) => format!("{text:>width$}"),
            (Style::Plain, Align::Left) => format!("{text:width$}"),
        };
        let mut lines: Vec<String> = texts.into_iter().map(show).collect();
        let rule = match (style, self.align) {
            (Style::Markdown, Align::Right) => "--:".to_owned(),
            (Style::Markdown, Align::Left) => "---".to_owned(),
            (Style::Plain, _) => "-".repeat(width),
        };
        lines.insert(1, rule);
        lines
    }
}
