//! What the options of several subcommands share.

use anyhow::{Result, bail};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use te_overlap::DType;

/// For sizes and counts. No product of two can overflow.
pub fn positive() -> RangedU64ValueParser<usize> {
    (1..=1 << 30).into()
}

/// One rank's part of the option `name`, or `default` if that was not given.
pub fn share_out(name: &str, given: Option<usize>, default: usize, ranks: usize) -> Result<usize> {
    match given {
        None => Ok(default),
        Some(total) if total % ranks == 0 => Ok(total / ranks),
        Some(total) => bail!("{name} is {total}, which {ranks} ranks cannot share equally"),
    }
}

/// A value as its option spells it.
pub fn name_of(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value();
    value.map_or(String::new(), |value| value.get_name().into())
}

/// An element type, as options name it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
pub enum Type {
    Bf16,
    Fp16,
    Fp32,
    E4m3,
    E5m2,
}

impl From<Type> for DType {
    fn from(choice: Type) -> Self {
        match choice {
            Type::Bf16 => Self::Bf16,
            Type::Fp16 => Self::F16,
            Type::Fp32 => Self::F32,
            Type::E4m3 => Self::E4M3,
            Type::E5m2 => Self::E5M2,
        }
    }
}

/// Where GEMMs are cut.
#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
pub enum Cuts {
    /// Where the cost model chooses
    Auto,
    /// Twice in each slot, which takes small sizes through the steps that large ones need
    Finest,
}
