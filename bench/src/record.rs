//! The results, as `--json` prints them. Times are in microseconds, and null if not measured.
//!
//! Saved files must keep opening, so no key may change, and a new one needs a default.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::case::{Case, Suite};
use crate::conditions::{Conditions, Load, Mode};
use crate::fit::Timings;
use crate::te_options::{OwnCfgs, TeOptions, UbCfgs};

#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
pub enum Record {
    Row(Box<Row>),
    Fit(Timings),
}

/// The result for one case of any suite.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    /// Only older lines of the `memory` suite lack these two.
    pub card: Option<String>,
    #[serde(flatten)]
    pub conditions: Option<Conditions>,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    /// A single call's GEMM alone.
    pub gemm_us: Option<f64>,
    /// A single call's transfers alone, or those of one of a layer's collectives in bf16.
    pub link_us: Option<f64>,
    /// A whole layer with collectives that take no time.
    pub floor_us: Option<f64>,
    pub no_overlap_us: Option<f64>,
    /// With its default options.
    pub te_us: Option<f64>,
    pub te_best_us: Option<f64>,
    /// Async-TP's pipeline, and its one kernel that waits for its input.
    pub pipeline_us: Option<f64>,
    pub native_us: Option<f64>,
    /// A compiled block with async-TP, whose other collectives Inductor moves beside kernels.
    pub reordered_us: Option<f64>,
    /// For a single call, the slower of `by_rank`. A block runs eagerly here.
    pub ours_us: Option<f64>,
    pub ours_compiled_us: Option<f64>,

    /// The CPU's time to queue the work.
    pub floor_cpu_us: Option<f64>,
    pub no_overlap_cpu_us: Option<f64>,
    pub te_cpu_us: Option<f64>,
    pub te_best_cpu_us: Option<f64>,
    pub ours_cpu_us: Option<f64>,
    /// A compiled block's. That of async-TP is of its faster way.
    pub async_tp_cpu_us: Option<f64>,
    pub ours_compiled_cpu_us: Option<f64>,
    /// The part of that which a rested, eager layer spends in its four linears.
    pub te_best_linears_cpu_us: Option<f64>,
    pub ours_linears_cpu_us: Option<f64>,

    /// A layer's peak memory, or that of Megatron's twelve objects.
    pub no_overlap_bytes: Option<u64>,
    pub te_bytes: Option<u64>,
    pub te_best_bytes: Option<u64>,
    pub ours_bytes: Option<u64>,

    /// How often a step of default TE's layer waits for an all-reduce of FP8's amax.
    pub amax_reductions: Option<u64>,
    pub samples: usize,
    /// The rate of copies: to the host if the link is modelled, else to the next rank.
    pub copy_gbps: Option<f64>,
    pub te_best_options: Option<Tuning>,
    /// The slower rank's schedule, and the time that the cost model predicts for it.
    pub schedule: Option<String>,
    pub predicted_us: Option<f64>,
    /// With `--search`, the slower of the ranks' fastest schedules.
    pub best_us: Option<f64>,
    pub best_schedule: Option<String>,
    /// With real ranks, whether a call's results agree with stock TE's, or a layer's with those of no
    /// overlap.
    pub agrees: Option<bool>,
    /// For a layer, the greatest relative difference in any block of those results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub difference: Option<f64>,
    /// The user's `ub_cfgs`, with which `te_us` and `ours_us` were then measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub te_options: Option<OwnCfgs>,
    pub by_rank: Vec<Timing>,
    pub candidates: Vec<Timing>,
    pub te_candidates: Vec<Trial>,
    /// Only in older lines of whole layers: stock TE's time under three settings of its options.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub te_settings: Option<Value>,
    pub notes: Vec<String>,
    pub errors: Vec<String>,
}

/// The options with which stock TE was fastest.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Tuning {
    Call(TeOptions),
    /// Ahead of `Layer`, so that reading a line keeps the keys that only a user's options have.
    Own(OwnCfgs),
    Layer(UbCfgs),
}

/// Stock TE with one set of options.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Trial {
    #[serde(flatten)]
    pub options: TeOptions,
    pub measured_us: f64,
    pub samples: usize,
}

/// One schedule on one rank.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Timing {
    pub rank: u32,
    /// The candidate that was forced, if any, and how many the planner has.
    pub index: Option<u32>,
    pub of: u32,
    pub schedule: Option<String>,
    pub predicted_us: Option<f64>,
    pub measured_us: f64,
    pub samples: usize,
}

impl Row {
    pub fn floor_us(&self) -> Option<f64> {
        let it = &self.figures;
        it.floor_us.or_else(|| Some(it.gemm_us?.max(it.link_us?)))
    }

    /// Older lines of single calls have only its two parts.
    pub fn no_overlap_us(&self) -> Option<f64> {
        let it = &self.figures;
        let is_older = self.conditions?.load.is_none();
        (it.no_overlap_us).or_else(|| Some(it.gemm_us? + it.link_us?).filter(|_| is_older))
    }

    /// Whether it was saved before the modelled link paced TE's pipeline and bulk kernels.
    pub fn is_unpaced(&self) -> bool {
        (self.conditions).is_some_and(|it| it.load.is_none() && it.link.gbps().is_some())
    }

    /// Whether the link held only te-overlap back.
    pub fn flatters_te(&self) -> bool {
        let has_kernels = matches!(self.case.suite, Suite::Pipeline | Suite::Bulk);
        self.is_unpaced() && has_kernels && self.figures.link_us > self.figures.gemm_us
    }

    /// Default TE's time, where it can be compared.
    pub fn te_us(&self) -> Option<f64> {
        self.figures.te_us.filter(|_| !self.flatters_te())
    }

    /// Tuned TE's time, where it can be compared.
    pub fn te_best_us(&self) -> Option<f64> {
        self.figures.te_best_us.filter(|_| !self.flatters_te())
    }

    /// The faster of async-TP's two ways.
    pub fn async_tp_us(&self) -> Option<f64> {
        let it = &self.figures;
        let other_us = it.native_us.or(it.reordered_us);
        Some(it.pipeline_us?.min(other_us.unwrap_or(f64::MAX)))
    }

    /// What async-TP is compared with: a block has that only when it is compiled.
    pub fn ours_beside_async_tp_us(&self) -> Option<f64> {
        match self.case.suite {
            Suite::Dtensor => self.figures.ours_compiled_us,
            _ => self.figures.ours_us,
        }
    }

    /// Whether tuned TE's GPU waits for the CPU, where the way of measuring lets it.
    pub fn is_cpu_bound(&self) -> Option<bool> {
        let Conditions { mode, load, .. } = self.conditions?;
        let share = self.figures.te_best_cpu_us? / self.figures.te_best_us?;
        (mode == Mode::Eager && load? == Load::Sustained).then_some(share > 0.95)
    }
}

impl Record {
    pub fn errors(&self) -> &[String] {
        match self {
            Self::Row(row) => &row.figures.errors,
            Self::Fit(timings) => &timings.errors,
        }
    }

    pub fn to_line(&self) -> String {
        serde_json::to_string(self).expect("all keys of a record are strings") + "\n"
    }

    pub fn from_json(value: &Value) -> serde_json::Result<Self> {
        if value["suite"] == "fit" {
            return Timings::deserialize(value).map(Self::Fit);
        }
        let row = Row::deserialize(value)?;
        if row.case.suite != Suite::Memory {
            // A flattened `Option` hides why its content could not be read.
            Conditions::deserialize(value)?;
        }
        Ok(Self::Row(Box::new(row)))
    }
}
