//! The options that TE's users tune, and the values of them that the benchmark tries.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::case::{Case, Layout, Op, Suite};
use crate::rows::distinct;

/// `initialize_ub`'s `ub_cfgs`: the options for each of a layer's calls.
pub type UbCfgs = BTreeMap<String, TeOptions>;

/// The `ub_cfgs` of a user's job. TE fills in what they leave out, and judges their values.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OwnCfgs(BTreeMap<String, Map<String, Value>>);

impl OwnCfgs {
    /// Refuses names that TE would pass over in silence, which would time its defaults instead.
    pub fn new(file: Value) -> Result<Self> {
        let own: Self = serde_json::from_value(file).ok().context(
            "expected each overlap's options under its name, such as `fc2_fprop: {num_sm: 8}`",
        )?;
        let names = iproduct!(["qkv", "proj", "fc1", "fc2"], ["fprop", "dgrad", "wgrad"]);
        let names = names.map(|(linear, pass)| format!("{linear}_{pass}"));
        let names = names.collect_vec();
        if let Some(name) = own.0.keys().find(|name| !names.contains(name)) {
            bail!("TE has no overlap {name:?}, only {}", names.join(", "));
        }
        ensure!(
            own.scatters("qkv_dgrad") == own.scatters("fc1_dgrad"),
            "Megatron needs the bulk method for both qkv_dgrad and fc1_dgrad, or for neither"
        );
        Ok(own)
    }

    /// Whether they are meant for Megatron's `tp_comm_overlap_rs_dgrad`.
    pub fn scatter_with_dgrad(&self) -> bool {
        self.scatters("qkv_dgrad")
    }

    fn scatters(&self, dgrad: &str) -> bool {
        let method = self.0.get(dgrad).and_then(|it| it.get("method"));
        method.is_some_and(|method| method != "bulk")
    }
}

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
    fn ring(aggregate: bool, set_sm_margin: bool) -> Self {
        Self {
            method: Method::RingExchange,
            num_sm: 1,
            cga_size: 1,
            set_sm_margin,
            num_splits: 4,
            aggregate,
        }
    }

    /// For the pipeline and bulk methods, which communicate with a kernel.
    fn on_sms(method: Method, num_sm: u32, num_splits: u32, set_sm_margin: bool) -> Self {
        Self {
            method,
            num_sm,
            cga_size: 2,
            set_sm_margin,
            num_splits,
            aggregate: false,
        }
    }

    /// Why stock TE has no pipeline and no bulk overlap for so many ranks, if it has none.
    pub fn lack_of_kernels(ranks: u32) -> Option<&'static str> {
        (![2, 4, 8, 16, 32].contains(&ranks))
            .then_some("stock TE has pipeline and bulk kernels for 2, 4, 8, 16 and 32 ranks only")
    }

    /// What `initialize_ub` gives a suite's objects by default.
    pub fn default_of(suite: Suite) -> Self {
        match suite {
            Suite::Pipeline => Self::on_sms(Method::Pipeline, 16, 4, true),
            Suite::Bulk => Self::on_sms(Method::Bulk, 16, 4, true),
            _ => Self::ring(false, false),
        }
    }

    /// All that is tried for a row that stock TE can run, with the default first.
    pub fn candidates(case: &Case) -> Vec<Self> {
        let bulk = |(margin, sms)| Self::on_sms(Method::Bulk, sms, 4, margin);
        let pipeline =
            |(sms, (splits, margin))| Self::on_sms(Method::Pipeline, sms, splits, margin);
        let rings = |aggregate| [false, true].map(|margin| Self::ring(aggregate, margin));
        let mut all = vec![Self::default_of(case.suite)];
        if case.suite == Suite::Bulk {
            all.extend(iproduct!([true, false], BULK_SMS).map(bulk));
        } else if case.op == Some(Op::Gather) {
            all.extend([rings(false), rings(true)].concat());
        } else {
            let splits_and_margins = [(2, true), (4, true), (8, true), (4, false)];
            all.extend(rings(false));
            all.extend(iproduct!(PIPELINE_SMS, splits_and_margins).map(pipeline));
        }
        let is_tried = |options: &&Self| **options == all[0] || options.suit(case);
        distinct(all.iter().filter(is_tried).copied())
    }

    /// Whether TE computes `case` rightly with these options.
    fn suit(&self, case: &Case) -> bool {
        match self.method {
            Method::RingExchange => !self.aggregate || case.ranks.is_multiple_of(2),
            // It cuts A as if that were transposed, into pieces whose rows are multiples of 16 bytes.
            Method::Pipeline => {
                let can_split = |m: u32| m.is_multiple_of(16 * self.num_splits);
                let has_kernel = Self::lack_of_kernels(case.ranks).is_none();
                case.layout == Layout::TN && has_kernel && case.m.is_some_and(can_split)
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
        let (sms, cga, splits) = (self.num_sm, self.cga_size, self.num_splits);
        let (margin, aggregate) = (u8::from(self.set_sm_margin), u8::from(self.aggregate));
        format!("open {rank} {method} {sms} {cga} {margin} {splits} {aggregate}")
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
