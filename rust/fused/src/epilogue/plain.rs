//! The product as it is.

use super::{Epilogue, EpilogueKind, MAX_OPERANDS};
use crate::common::Matrix;

static PLAIN: EpilogueKind = EpilogueKind {
    suffix: "",
    source: include_str!("plain.cuh"),
    twin: |_, _| (),
};

impl Epilogue {
    /// Stores the product in `result`.
    pub fn plain(result: Matrix) -> Self {
        Self {
            kind: &PLAIN,
            result,
            adds_to_result: false,
            operands: [None; MAX_OPERANDS],
        }
    }

    /// Whether it has no code of its own.
    pub(crate) fn is_plain(&self) -> bool {
        *self.kind == PLAIN
    }
}
