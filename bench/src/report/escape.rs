//! Keeps a name that a user chose from being taken for layout or markup.

/// Spells out control characters, which would break a line, drive a terminal or invalidate XML.
pub fn printable(text: &str) -> String {
    let spell = |letter: char| match letter.is_control() {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    text.chars().map(spell).collect()
}

pub fn for_xml(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;");
    text.replace('<', "&lt;").replace("]]>", "]]&gt;")
}

/// For text within a line. A table escapes its own `|`.
pub fn for_markdown(text: &str) -> String {
    // The backslash goes first, as the others bring their own.
    let escape = |text: String, mark| text.replace(mark, &format!("\\{mark}"));
    "\\`*_[<&~$".chars().fold(printable(text), escape)
}
