//! The options that TE's users tune, and the values of them that the benchmark tries.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::case::{Case, Layout, Op, Suite};

/// `initialize_ub`'s `ub_cfgs`: the options for each of a layer's calls.
pub type UbCfgs = BTreeMap<String, TeOptions>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    RingExchange,
    Pipeline,
    Bulk,
}

/// One entry of [`UbCfgs`], under its names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TeOptions {
    pub method: Method,
    pub num_sm: u32,
    pub cga_size: u32,
    pub set_sm_margin: bool,
    /// Only the pipeline reads it.
    pub num_splits: u32,
    pub aggregate: bool,
}

/// The numbers of SMs in NeMo's recipes.
const BULK_SMS: [u32; 6] = [2, 4, 8, 16, 24, 32];
const PIPELINE_SMS: [u32; 4] = [8, 16, 24, 32];

impl TeOptions {
    pub const RING: Self = Self {
        method: Method::RingExchange,
        num_sm: 1,
        cga_size: 1,
        set_sm_margin: false,
        num_splits: 4,
        aggregate: false,
    };
    const PIPELINE: Self = Self {
        method: Method::Pipeline,
        num_sm: 16,
        cga_size: 2,
        set_sm_margin: true,
        ..Self::RING
    };
    const BULK: Self = Self {
        method: Method::Bulk,
        ..Self::PIPELINE
    };

    /// What `initialize_ub` gives a suite's objects by default.
    pub fn default_of(suite: Suite) -> Self {
        match suite {
            Suite::Pipeline => Self::PIPELINE,
            Suite::Bulk => Self::BULK,
            _ => Self::RING,
        }
    }

    fn with_sms(self, num_sm: u32) -> Self {
        Self { num_sm, ..self }
    }

    fn with_margin(self, set_sm_margin: bool) -> Self {
        Self {
            set_sm_margin,
            ..self
        }
    }

    /// All that is tried for a row that stock TE can run, with the default first.
    pub fn candidates(case: &Case) -> Vec<Self> {
        let rings = [Self::RING, Self::RING.with_margin(true)];
        let mut all = Vec::new();
        match (case.suite, case.op) {
            (Suite::Bulk, _) => {
                let sized = BULK_SMS.map(|sms| Self::BULK.with_sms(sms));
                all.extend(sized);
                all.extend(sized.map(|bulk| bulk.with_margin(false)));
            }
            (_, Some(Op::Gather)) => {
                let aggregate = true;
                all.extend(rings);
                all.extend(rings.map(|ring| Self { aggregate, ..ring }));
            }
            _ => {
                all.extend(rings);
                for sized in PIPELINE_SMS.map(|sms| Self::PIPELINE.with_sms(sms)) {
                    all.extend([2, 4, 8].map(|num_splits| Self {
                        num_splits,
                        ..sized
                    }));
                    all.push(sized.with_margin(false));
                }
            }
        }
        let default = Self::default_of(case.suite);
        all.retain(|options| *options != default && options.suit(case));
        all.insert(0, default);
        all
    }

    /// Whether TE computes `case` rightly with these options.
    fn suit(&self, case: &Case) -> bool {
        match self.method {
            Method::RingExchange => !self.aggregate || case.ranks.is_multiple_of(2),
            // It cuts A as if that were transposed, into pieces whose rows are multiples of 16 bytes.
            Method::Pipeline => {
                case.layout == Layout::TN
                    && [2, 4, 8, 16, 32].contains(&case.ranks)
                    && case
                        .m
                        .is_some_and(|m| m.is_multiple_of(16 * self.num_splits))
            }
            Method::Bulk => true,
        }
    }

    /// The request that has a worker construct an object with these options, as `rank`.
    pub fn open_request(&self, rank: u32) -> String {
        let method = match self.method {
            Method::RingExchange => Suite::Ring,
            Method::Pipeline => Suite::Pipeline,
            Method::Bulk => Suite::Bulk,
        };
        format!(
            "open {rank} {method} {} {} {} {} {}",
            self.num_sm,
            self.cga_size,
            u8::from(self.set_sm_margin),
            self.num_splits,
            u8::from(self.aggregate)
        )
    }
}

impl fmt::Display for TeOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.method {
            Method::RingExchange if self.aggregate => write!(f, "ring, aggregate")?,
            Method::RingExchange => write!(f, "ring")?,
            Method::Pipeline => write!(f, "{} splits, {} SMs", self.num_splits, self.num_sm)?,
            Method::Bulk => write!(f, "{} SMs", self.num_sm)?,
        }
        f.write_str(if self.set_sm_margin { ", margin" } else { "" })
    }
}
