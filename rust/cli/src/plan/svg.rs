//! Draws a plan's timeline, with a lane for each stream.
#![warn(
    clippy::wildcard_enum_match_arm,
    clippy::match_wildcard_for_single_variants
)]

use itertools::Itertools;
use te_overlap_bench::Svg;
use te_overlap_plan::{Action, Lane, Plan, Timeline};

const WIDTH: f64 = 920.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = 890.0;
const TOP: f64 = 84.0;
const LANE: f64 = 36.0;
const BAR: f64 = 26.0;
/// The width of a character of a label, roughly.
const CHARACTER: f64 = 6.4;
const FAINT: &str = r##"fill="#59636e""##;

const GEMM: &str = "#0b62b8";
const TRANSFER: &str = "#b85c00";
const SIGNAL: &str = "#59636e";
const PROGRESS: &str = "#1a7f37";
const SUM: &str = "#8250df";

/// A step's colour, and a long and a short label, of which the first that fits in the bar is drawn.
/// `None` for a step that takes no time.
fn look(action: &Action, plan: &Plan) -> Option<(&'static str, [String; 2])> {
    let bar = |colour, label: &str, short: &str| (colour, [label, short].map(String::from));
    let way_and_peer = |from: usize, to: usize| match from == plan.problem.rank {
        true => ("to", to),
        false => ("from", from),
    };
    let transfer = |(way, peer): (&str, usize)| {
        let labels = [format!("{way} rank {peer}"), format!("{way} {peer}")];
        (TRANSFER, labels)
    };
    Some(match action {
        Action::Start | Action::Yield | Action::Finish => return None,
        Action::Gemm { input, .. } => {
            let rows = input.rows.len().to_string();
            bar(GEMM, &format!("GEMM, {rows} rows"), &rows)
        }
        Action::Fused { .. } => bar(GEMM, "fused GEMM", "GEMM"),
        Action::RetryLaunch(_) => bar(GEMM, "retry launch", ""),
        Action::SetReadyFlag { .. } => bar(PROGRESS, "set ready flag", ""),
        Action::AwaitTiles { .. } => bar(PROGRESS, "await tiles", ""),
        Action::SideGemm => bar(GEMM, "unrelated GEMM", "GEMM"),
        Action::CompareScales => bar(SUM, "compare scales", ""),
        Action::Activate { .. } => bar(GEMM, "GELU", ""),
        Action::Signal { .. } if action.only_lowers_flags() => bar(SIGNAL, "lower", ""),
        Action::Signal { phase, .. } => bar(SIGNAL, &phase.to_string(), ""),
        Action::Sum { .. } => bar(SUM, "sum", ""),
        Action::Add { .. } => bar(SUM, "add", ""),
        Action::Copy { copies } if copies.len() == 1 => {
            transfer(way_and_peer(copies[0].from.rank, copies[0].to.rank))
        }
        Action::Copy { copies } => {
            let ends = (copies.iter()).map(|copy| way_and_peer(copy.from.rank, copy.to.rank));
            let peers = ends.clone().map(|(_, peer)| peer).dedup().join(", ");
            let (way, _) = ends.clone().next()?;
            bar(TRANSFER, &format!("{way} {peers}"), &peers)
        }
        Action::Multicast { .. } => bar(TRANSFER, "to all ranks", "to all"),
        Action::Exchange { distance, .. } => {
            transfer(("to", plan.problem.peers().ahead(*distance)))
        }
    })
}

/// The least of 1, 2 and 5 times a power of ten that puts at most ten ticks in `span`.
fn tick(span: f64) -> f64 {
    let power = 10_f64.powf((span / 10.0).log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|it| it * power);
    steps.find(|it| span / it <= 10.0).unwrap_or(10.0 * power)
}

pub fn render(plan: &Plan, timeline: &Timeline, [title, subtitle]: &[String; 2]) -> String {
    let used = |lane: &Lane| plan.steps.iter().any(|it| it.lane == *lane);
    let lanes: Vec<_> = Lane::ALL.into_iter().filter(used).collect();
    let bottom = TOP + LANE * lanes.len() as f64;
    let (floor, total) = (timeline.floor_us(), timeline.total_us);
    let span = total.max(floor).max(10.0);
    let x = |us: f64| LEFT + (RIGHT - LEFT) * us / span;

    let mut svg = Svg::default();
    svg.text(16.0, 20.0, r#"font-size="14" font-weight="bold""#, title);
    svg.text(16.0, 38.0, FAINT, subtitle);
    let centred = format!(r#"{FAINT} text-anchor="middle""#);
    let ticks = (0..=10).map(|index| f64::from(index) * tick(span));
    for us in ticks.take_while(|&us| us <= span) {
        svg.path(x(us), TOP, &format!(r##"V{bottom}" stroke="#e4e7eb""##));
        svg.text(x(us), bottom + 10.0, &centred, format!("{us:.0}"));
    }
    svg.text(x(span / 2.0), bottom + 28.0, &centred, "microseconds");

    for (row, lane) in lanes.iter().enumerate() {
        let middle = TOP + LANE * (row as f64 + 0.5);
        svg.text(16.0, middle, "", lane);
        let steps = plan.steps.iter().zip(&timeline.spans);
        for (step, time) in steps.filter(|(step, _)| step.lane == *lane) {
            let Some((colour, labels)) = look(&step.action, plan) else {
                continue;
            };
            // A gap of one pixel separates neighbouring bars.
            let (left, width) = (x(time.start), (x(time.end) - x(time.start) - 1.0).max(1.0));
            let area = [left, middle - BAR / 2.0, width, BAR];
            svg.bar(area, colour, &step.action.to_string());
            let fits = |it: &&String| !it.is_empty() && CHARACTER * it.len() as f64 + 4.0 < width;
            if let Some(label) = labels.iter().find(fits) {
                let style = r#"fill="white" text-anchor="middle""#;
                svg.text(left + width / 2.0, middle, style, label);
            }
        }
    }

    let mut marks = [
        ("total", total, "black", "none"),
        ("floor", floor, "#cf222e", "4 3"),
    ];
    // The later mark is the taller, so that its label passes over the other.
    if floor > total {
        marks.reverse();
    }
    for ((name, us, colour, dashes), top) in marks.into_iter().zip([TOP - 32.0, TOP - 16.0]) {
        let line = format!(r#"V{bottom}" stroke="{colour}" stroke-dasharray="{dashes}""#);
        svg.path(x(us), top, &line);
        let (anchor, left) = match us < span / 4.0 {
            true => ("start", x(us) + 5.0),
            false => ("end", x(us) - 5.0),
        };
        let style = format!(r#"fill="{colour}" text-anchor="{anchor}""#);
        svg.text(left, top + 6.0, &style, format!("{name} {us:.0} µs"));
    }
    svg.finish(WIDTH, bottom + 44.0)
}
