//! The rows that the options ask for.

pub mod calls;
pub mod layers;

pub use calls::{Linear, Set};
pub use layers::{Layer, Model, Recipe};

/// The values that an option gives, or else the one that applies without it.
pub fn or_own<T: Copy>(asked: &[T], own: T) -> Vec<T> {
    match asked {
        [] => vec![own],
        _ => asked.to_vec(),
    }
}

/// The values of each key, with keys in the order of their first appearance.
pub fn group_by<T: Copy, Key: PartialEq>(all: &[T], key: impl Fn(T) -> Key) -> Vec<(Key, Vec<T>)> {
    let group = |own| {
        let members = all.iter().filter(|&&it| key(it) == own).copied().collect();
        (own, members)
    };
    let keys = distinct(all.iter().map(|&it| key(it)));
    keys.into_iter().map(group).collect()
}

/// The first of each value, in order.
pub fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(&value) {
            kept.push(value);
        }
    }
    kept
}

fn size(text: &str) -> Result<u32, String> {
    let size = text.parse().ok().filter(|&size| size > 0);
    size.ok_or_else(|| format!("`{text}` is not a positive size"))
}
