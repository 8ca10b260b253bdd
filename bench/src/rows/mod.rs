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

/// Every pair of one from each list.
pub fn pairs<A: Copy, B: Copy>(a: &[A], b: &[B]) -> Vec<(A, B)> {
    let with = |&a: &A| b.iter().map(move |&b| (a, b));
    a.iter().flat_map(with).collect()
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
