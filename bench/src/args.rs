//! The command's options.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::value_parser;

use crate::case::{Dtype, Mode, Suite};
use crate::layers::{Layer, Set};
use crate::record::{Link, LinkModel};

const ROWS: &str = "Rows";
const METHOD: &str = "Method";
const OUTPUT: &str = "Output";

/// Times te-overlap beside stock Transformer Engine.
///
/// By default one GPU runs one rank against a modelled link. With --real, each GPU runs a rank.
#[derive(Debug, Clone, clap::Args)]
#[group(id = "bench")]
pub struct Args {
    /// Whole layers, all sets of single calls, the harsh link and the fit, in one run
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "whole_layers", "fit", "suite", "set", "layer", "only", "ranks", "tokens", "dtype", "real",
        "link_model", "connections", "mode", "memory",
    ])]
    pub(crate) all: bool,

    /// Time whole transformer layers in TE's PyTorch modules, in place of single calls
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "fit", "suite", "set", "layer", "memory", "real", "connections", "mode", "search", "rest",
    ])]
    pub(crate) whole_layers: bool,

    /// Time PyTorch's fused async-TP ops, as they are and routed to te-overlap; needs no TE
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "all", "whole_layers", "fit", "suite", "memory", "real", "link_model", "mode", "search", "svg",
    ])]
    pub(crate) async_tp: bool,

    /// Fit the cost model to this GPU, and print a value for TE_OVERLAP_COST_MODEL
    #[arg(long, help_heading = ROWS, conflicts_with_all = [
        "suite", "set", "layer", "only", "ranks", "tokens", "dtype", "memory", "real", "link_model",
        "connections", "mode", "search", "samples", "rest",
    ])]
    pub(crate) fit: bool,

    /// The methods to time
    #[arg(long, value_delimiter = ',', default_value = "ring,pipeline,bulk", help_heading = ROWS)]
    pub(crate) suite: Vec<Suite>,

    /// The built-in layers to use
    #[arg(long, value_delimiter = ',', default_value = "standard", help_heading = ROWS)]
    pub(crate) set: Vec<Set>,

    /// A layer of your own, such as fc1:AG:8192:57344; WIDTH is the side that the ranks share out.
    /// May be repeated
    #[arg(long, value_name = "NAME:OP:HIDDEN:WIDTH", conflicts_with = "set", help_heading = ROWS)]
    pub(crate) layer: Vec<Layer>,

    /// Only layers whose name contains this text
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

    /// Also measure the GPU memory of Megatron's twelve objects
    #[arg(long, help_heading = ROWS)]
    pub(crate) memory: bool,

    /// Run a rank on each GPU, over real links, and check each result against stock TE's
    #[arg(long, conflicts_with_all = ["link_gbps", "link_model", "search"], help_heading = METHOD)]
    pub(crate) real: bool,

    /// Speeds of the modelled link, in GB/s a direction
    #[arg(long, value_name = "GBPS", value_delimiter = ',', default_value = "370",
          value_parser = within(1.0..=10_000.0), help_heading = METHOD)]
    pub(crate) link_gbps: Vec<f64>,

    /// What else the modelled link does
    #[arg(long, value_delimiter = ',', default_value = "plain", help_heading = METHOD)]
    pub(crate) link_model: Vec<LinkModel>,

    /// Values of CUDA_DEVICE_MAX_CONNECTIONS
    #[arg(long, value_delimiter = ',', default_value = "8,1",
          value_parser = value_parser!(u32).range(1..=32), help_heading = METHOD)]
    pub(crate) connections: Vec<u32>,

    /// How calls are launched
    #[arg(long, value_delimiter = ',', default_value = "eager", help_heading = METHOD)]
    pub(crate) mode: Vec<Mode>,

    /// Also time up to LIMIT of the planner's candidate schedules, and report the best
    #[arg(long, value_name = "LIMIT", num_args = 0..=1, default_missing_value = "64",
          value_parser = value_parser!(u32).range(1..), help_heading = METHOD)]
    pub(crate) search: Option<u32>,

    /// The least number of samples behind each median
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u32).range(1..=10_000),
          help_heading = METHOD)]
    pub(crate) samples: u32,

    /// The GPU's rest before each sample, as a multiple of the row's GEMM time
    #[arg(long, default_value_t = 1.0, value_parser = within(0.0..=100.0), help_heading = METHOD)]
    pub(crate) rest: f64,

    /// How long a worker may take over a request; its start may take six times as long
    #[arg(long, value_name = "SECONDS", default_value_t = 20.0,
          value_parser = within(0.1..=86_400.0), help_heading = METHOD)]
    pub(crate) timeout: f64,

    /// Where CMake put the worker and the libraries [default: beside this program, then ./build]
    #[arg(long, value_name = "DIR", help_heading = METHOD)]
    pub(crate) build_dir: Option<PathBuf>,

    /// The interpreter with PyTorch, for --async-tp, and with a stock TE too, for whole layers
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
        "all", "whole_layers", "fit", "link_model", "python", "async_tp",
    ])]
    pub(crate) from: Option<PathBuf>,

    /// Show what the workers print
    #[arg(long, help_heading = OUTPUT)]
    pub(crate) verbose: bool,
}

impl Args {
    /// The runs that these options stand for, which are several with `--all`.
    pub(crate) fn parts(&self) -> Vec<Self> {
        if self.async_tp {
            // Its two ops are those of TE's ring.
            let suite = vec![Suite::Ring];
            return vec![Self {
                suite,
                ..self.clone()
            }];
        }
        if !self.all {
            return vec![self.clone()];
        }
        let part = |change: fn(&mut Self)| {
            let mut part = self.clone();
            part.connections = vec![1];
            change(&mut part);
            part
        };
        vec![
            part(|layers| {
                layers.whole_layers = true;
                layers.link_model.push(LinkModel::Harsh);
            }),
            part(|calls| {
                calls.set.extend([Set::Backward, Set::LinkBound]);
                calls.link_model.push(LinkModel::Harsh);
            }),
            part(|others| (others.set, others.suite) = (vec![Set::HeldOut], vec![Suite::Ring])),
            part(|calls| (calls.connections, calls.memory) = (vec![8], true)),
            part(|fit| fit.fit = true),
        ]
    }

    /// Every model at each speed in turn.
    pub(crate) fn modelled_links(&self) -> Vec<Link> {
        let at_speed = |&link_gbps: &f64| {
            let models = self.link_model.iter();
            models.map(move |&link_model| Link::Modelled {
                link_gbps,
                link_model,
            })
        };
        self.link_gbps.iter().flat_map(at_speed).collect()
    }

    /// Whether `--only` lets a layer of this name through.
    pub(crate) fn wants(&self, name: &str) -> bool {
        let wanted = self.only.as_deref().unwrap_or("").to_lowercase();
        name.to_lowercase().contains(&wanted)
    }
}

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            format!(
                "expected a number from {} to {}",
                range.start(),
                range.end()
            )
        })
    }
}
