//! Memory that is added to when a call needs more.

use crate::engine::{GROWTH_STEP as STEP, check_may_grow};
use crate::{Error, Result};

/// Blocks and their sizes, each at least twice the one before. None is freed, which would wait for
/// the device. A call takes the smallest that fits, and so always the one that its graphs name.
pub(super) struct GrowOnly<T>(Vec<(T, usize)>);

impl<T> GrowOnly<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// A `T` of at least `bytes` for a call, which is `captured` or not. `make` gives a new one.
    pub fn get(
        &mut self,
        bytes: usize,
        captured: bool,
        make: impl FnOnce(usize) -> Result<T>,
    ) -> Result<&mut T> {
        let index = self.0.partition_point(|(_, size)| *size < bytes);
        if index == self.0.len() {
            check_may_grow(bytes, captured)?;
            let least = self.0.last().map_or(1, |(_, size)| 2 * size);
            let size = bytes.max(least).checked_next_multiple_of(STEP);
            let size = size.ok_or(Error::OutOfMemory(bytes))?;
            self.0.push((make(size)?, size));
        }
        Ok(&mut self.0[index].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_keeps_its_block_and_a_failure_to_grow_loses_none() {
        let mut grow_only = GrowOnly::new();
        let mut steps = |steps, captured| {
            grow_only
                .get(steps * STEP, captured, Ok)
                .map(|it| *it / STEP)
        };
        let sizes = [3, 4, 5, 3, 20, 6].map(|size| steps(size, false).unwrap());
        assert_eq!(sizes, [3, 6, 6, 3, 20, 6]);
        let refusal = steps(21, true).unwrap_err().to_string();
        assert!(refusal.ends_with("once before the capture"), "{refusal}");
        assert!(grow_only.get(usize::MAX, false, Ok).is_err());
        let full = |bytes| Err(Error::OutOfMemory(bytes));
        assert!(grow_only.get(21 * STEP, false, full).is_err());
        assert_eq!(grow_only.get(20 * STEP, true, full).copied(), Ok(20 * STEP));
    }
}
