//! The command's options.

use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use itertools::iproduct;

use crate::case::{Dtype, Suite};
use crate::conditions::{Conditions, Link, LinkModel, Load, Mode};
use crate::rows::{Linear, Model, Set, distinct, or_own};

const ROWS: &str = "Rows";
const METHOD: &str = "Method";
const OUTPUT: &str = "Output";

/// The rate of an H100's copy engines over NVLink, and that of an H800's, in GB/s a direction.
const NVLINK_GBPS: f64 = 370.0;
const SLOW_GBPS: f64 = 160.0;

/// Times te-overlap beside stock Transformer Engine.
///
/// By default one GPU runs one rank against a modelled link. With --real, each GPU runs a rank.
#[derive(Debug, Clone, clap::Args)]
#[group(id = "bench")]
pub struct Args {
    /// Whole layers, all sets of single calls, the harsh link, the interfaces and the fit, in one run
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "whole_layers", "interfaces", "fit", "suite", "set", "layer", "only", "ranks", "tokens",
        "dtype", "real", "link_model", "connections", "mode", "memory",
    ])]
    pub(crate) all: bool,

    /// Time Megatron's transformer layer under real recipes, in place of single calls
    ///
    /// It takes the five conditions that matter most. Given any of --load, --mode, --connections,
    /// --link-gbps and --link-model, it takes all their combinations instead, and the others are
    /// sustained, eager, 1, 370 and plain. With --real it takes two, sustained eager and sustained
    /// in a graph, and runs from the pip package alone.
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "interfaces", "fit", "suite", "set", "layer", "memory", "search",
    ])]
    pub(crate) whole_layers: bool,

    /// Take a Llama block under PyTorch's parallelize_module as the whole layer; needs no TE
    ///
    /// It times overlap_linears beside eager DTensor, and compiled beside async-TP. The default is
    /// 8 connections.
    #[arg(long, help_heading = ROWS, requires = "whole_layers", conflicts_with_all = ["dtype", "mode"])]
    pub(crate) dtensor: bool,

    /// Time the comm-gemm, c and torch suites, and set-up
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "fit", "suite", "set", "memory", "real", "search",
    ])]
    pub(crate) interfaces: bool,

    /// Time PyTorch's fused async-TP ops, as they are and routed to te-overlap; needs no TE
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "all", "whole_layers", "interfaces", "fit", "suite", "memory", "real", "link_model", "mode",
        "search",
    ])]
    pub(crate) async_tp: bool,

    /// Fit the cost model to this GPU, and print a value for TE_OVERLAP_COST_MODEL
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "suite", "set", "layer", "only", "ranks", "tokens", "dtype", "memory", "real", "link_model",
        "connections", "mode", "search", "samples", "rest",
    ])]
    pub(crate) fit: bool,

    /// The interfaces to time
    #[arg(long, value_delimiter = ',', default_value = "ring,pipeline,bulk", help_heading = ROWS)]
    pub(crate) suite: Vec<Suite>,

    /// The built-in layers to use
    #[arg(long, value_delimiter = ',', default_value = "standard", help_heading = ROWS)]
    pub(crate) set: Vec<Set>,

    /// A layer of your own, such as fc1:AG:8192:57344; WIDTH is the side that the ranks share out.
    /// May be repeated
    #[arg(long, value_name = "NAME:OP:HIDDEN:WIDTH", conflicts_with = "set", help_heading = ROWS)]
    pub(crate) layer: Vec<Linear>,

    /// A whole layer of your own, such as 8B:4096:14336:32:8. May be repeated
    #[arg(long, value_name = "NAME:HIDDEN:FFN:HEADS:KV_HEADS", requires = "whole_layers",
          help_heading = ROWS)]
    pub(crate) model: Vec<Model>,

    /// Only layers whose name or recipe contains this text
    #[arg(long, value_name = "TEXT", help_heading = ROWS)]
    pub(crate) only: Option<String>,

    /// Tensor-parallel sizes, in place of each layer's own [default with --real: all GPUs]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(2..=128),
          help_heading = ROWS)]
    pub(crate) ranks: Vec<u32>,

    /// Token counts over all ranks, in place of each layer's own
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..),
          help_heading = ROWS)]
    pub(crate) tokens: Vec<u32>,

    /// Operand types, in place of each layer's own
    #[arg(long, value_delimiter = ',', help_heading = ROWS)]
    pub(crate) dtype: Vec<Dtype>,

    /// Also measure the GPU memory of Megatron's twelve objects, and with --real their set-up time
    #[arg(long, help_heading = ROWS)]
    pub(crate) memory: bool,

    /// Run a rank on each GPU, over real links, and check the results
    ///
    /// A single call's are compared with stock TE's, and a whole layer's with those of no overlap.
    #[arg(long, conflicts_with_all = ["link_gbps", "link_model", "search"], help_heading = METHOD)]
    pub(crate) real: bool,

    /// Your job's ub_cfgs, in Megatron's YAML, for TE and te-overlap in place of TE's defaults
    #[arg(long, value_name = "FILE", requires_all = ["real", "model"], help_heading = METHOD)]
    pub(crate) tp_comm_overlap_cfg: Option<PathBuf>,

    /// Speeds of the modelled link, in GB/s a direction
    #[arg(long, value_name = "GBPS", value_delimiter = ',', default_value = "370",
          default_value_if("whole_layers", "true", None),
          value_parser = within(1.0, 10_000.0), help_heading = METHOD)]
    pub(crate) link_gbps: Vec<f64>,

    /// What else the modelled link does
    #[arg(long, value_delimiter = ',', default_value = "plain",
          default_value_if("whole_layers", "true", None), help_heading = METHOD)]
    pub(crate) link_model: Vec<LinkModel>,

    /// Values of CUDA_DEVICE_MAX_CONNECTIONS
    #[arg(long, value_delimiter = ',', default_value = "8,1",
          default_value_ifs([("whole_layers", "true", None), ("interfaces", "true", Some("8"))]),
          value_parser = value_parser!(u32).range(1..=32), help_heading = METHOD)]
    pub(crate) connections: Vec<u32>,

    /// How calls are launched
    #[arg(long, value_delimiter = ',', default_value = "eager",
          default_value_if("whole_layers", "true", None), help_heading = METHOD)]
    pub(crate) mode: Vec<Mode>,

    /// How a whole layer loads the GPU
    #[arg(long, value_delimiter = ',', requires = "whole_layers", help_heading = METHOD)]
    pub(crate) load: Vec<Load>,

    /// Also time up to LIMIT of the planner's candidate schedules, and report the best
    #[arg(long, value_name = "LIMIT", num_args = 0..=1, default_missing_value = "64",
          value_parser = value_parser!(u32).range(1..), help_heading = METHOD)]
    pub(crate) search: Option<u32>,

    /// The least number of samples behind a single call's median; a whole layer gets a round for every 8
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u32).range(1..=10_000),
          help_heading = METHOD)]
    pub(crate) samples: u32,

    /// The GPU's rest before each sample, as a multiple of the row's time with no communication
    #[arg(long, default_value_t = 1.0, value_parser = within(0.0, 100.0), help_heading = METHOD)]
    pub(crate) rest: f64,

    /// How long a worker may take over a request; starting and loading may take six times as long
    /// [default: 20, or 60 for real layers]
    #[arg(long, value_name = "SECONDS", value_parser = within(0.1, 86_400.0), help_heading = METHOD)]
    timeout: Option<f64>,

    /// Where CMake put the worker and the libraries [default: beside this program, then ./build]
    #[arg(long, value_name = "DIR", help_heading = METHOD)]
    pub(crate) build_dir: Option<PathBuf>,

    /// The interpreter with PyTorch, and for whole layers with a stock TE and megatron-core too
    #[arg(long, value_name = "PROGRAM", default_value = "python3", help_heading = METHOD)]
    pub(crate) python: PathBuf,

    /// Print one JSON object a line
    #[arg(long, help_heading = OUTPUT)]
    pub(crate) json: bool,

    /// Print Markdown
    #[arg(long, conflicts_with = "json", help_heading = OUTPUT)]
    pub(crate) markdown: bool,

    /// Print no results; for use with --save or --svg
    #[arg(long, conflicts_with_all = ["json", "markdown"], help_heading = OUTPUT)]
    pub(crate) quiet: bool,

    /// Also write the JSON lines to this file
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub(crate) save: Option<PathBuf>,

    /// Also draw a chart
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub(crate) svg: Option<PathBuf>,

    /// Report a saved run and measure nothing; needs no GPU
    #[arg(long, value_name = "FILE", help_heading = OUTPUT, conflicts_with_all = [
        "suite", "set", "layer", "only", "ranks", "tokens", "dtype", "memory", "real", "link_gbps",
        "connections", "mode", "search", "samples", "rest", "timeout", "build_dir", "save",
        "all", "whole_layers", "fit", "link_model", "python", "async_tp", "interfaces",
        "tp_comm_overlap_cfg",
    ])]
    pub(crate) from: Option<PathBuf>,

    /// Show what the workers print
    #[arg(long, help_heading = OUTPUT)]
    pub(crate) verbose: bool,
}

impl Args {
    /// The runs that these options stand for, which are several with `--all`.
    pub(crate) fn parts(&self) -> Vec<Self> {
        let part = |change: fn(&mut Self)| {
            let mut part = self.clone();
            change(&mut part);
            if part.interfaces {
                part.suite = vec![Suite::CommGemm, Suite::C, Suite::Torch];
            } else if part.async_tp {
                part.suite = vec![Suite::AsyncTp];
            }
            part
        };
        if !self.all {
            return vec![part(|_| {})];
        }
        vec![
            part(|layers| {
                layers.whole_layers = true;
                (layers.connections, layers.mode, layers.link_model) = Default::default();
                if layers.link_gbps == [NVLINK_GBPS] {
                    layers.link_gbps.clear();
                }
            }),
            part(|calls| {
                calls.connections = vec![1];
                calls.set.extend([Set::Backward, Set::LinkBound]);
                calls.link_model.push(LinkModel::Harsh);
            }),
            part(|others| {
                others.connections = vec![1];
                (others.set, others.suite) = (vec![Set::HeldOut], vec![Suite::Ring]);
            }),
            part(|calls| (calls.connections, calls.memory) = (vec![8], true)),
            part(|others| {
                (others.connections, others.interfaces, others.search) = (vec![8], true, None)
            }),
            part(|fit| fit.fit = true),
        ]
    }

    pub(crate) fn has_real_layers(&self) -> bool {
        self.real && self.whole_layers
    }

    /// How long a worker may take over a request. On 8 GPUs, real layers have 32 workers, which all
    /// import Megatron at once, often from a network's file system.
    pub(crate) fn patience(&self) -> Duration {
        let usual = if self.has_real_layers() { 60.0 } else { 20.0 };
        Duration::from_secs_f64(self.timeout.unwrap_or(usual))
    }

    /// The conditions to measure under, each with a modelled link, which real ranks replace.
    pub(crate) fn conditions(&self) -> Vec<Conditions> {
        use {LinkModel::Plain, Load::Rested, Load::Sustained, Mode::Eager, Mode::Graph};

        let conditions = |(gbps, model, mode, load, connections)| Conditions {
            link: Link::Modelled { gbps, model },
            connections,
            mode,
            load: Some(load),
        };
        // Only --whole-layers takes the defaults away.
        let no_link = self.link_gbps.is_empty() && self.link_model.is_empty();
        let no_launch = self.mode.is_empty() && self.load.is_empty() && self.connections.is_empty();
        if no_link && no_launch && !self.dtensor {
            let usual = [
                (NVLINK_GBPS, Plain, Eager, Sustained, 1),
                (NVLINK_GBPS, Plain, Graph, Sustained, 1),
                (NVLINK_GBPS, Plain, Eager, Rested, 1),
                (NVLINK_GBPS, Plain, Eager, Rested, 8),
                (SLOW_GBPS, Plain, Eager, Sustained, 1),
            ];
            let count = if self.real { 2 } else { usual.len() };
            return usual.into_iter().take(count).map(conditions).collect();
        }
        let load = if self.whole_layers { Sustained } else { Rested };
        let all = iproduct!(
            or_own(&self.link_gbps, NVLINK_GBPS),
            or_own(&self.link_model, Plain),
            or_own(&self.mode, Eager),
            or_own(&self.load, load),
            or_own(&self.connections, if self.dtensor { 8 } else { 1 }),
        );
        distinct(all.map(conditions))
    }

    /// Whether `--only` lets a layer of this name through.
    pub(crate) fn wants(&self, name: &str) -> bool {
        let wanted = self.only.as_deref().unwrap_or("").to_lowercase();
        name.to_lowercase().contains(&wanted)
    }
}

fn within(least: f64, most: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|it| (least..=most).contains(it));
        number.ok_or_else(|| format!("expected a number from {least} to {most}"))
    }
}
