//! Draws a plan's timeline, with a lane for each stream.
#![warn(
    clippy::wildcard_enum_match_arm,
    clippy::match_wildcard_for_single_variants
)]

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

/// How a step is drawn.
struct Look {
    colour: &'static str,
    /// The first that fits is used.
    labels: [String; 2],
}

/// `None` for a step that takes no time.
fn look(action: &Action, plan: &Plan) -> Option<Look> {
    let bar = |colour, label: &str, short_label: &str| Look {
        colour,
        labels: [label.into(), short_label.into()],
    };
    let way_and_peer = |from: usize, to: usize| match from == plan.problem.rank {
        true => ("to", to),
        false => ("from", from),
    };
    let transfer = |(way, peer): (&str, usize)| {
        bar(
            TRANSFER,
            &format!("{way} rank {peer}"),
            &format!("{way} {peer}"),
        )
    };
    Some(match action {
        Action::Start | Action::Yield | Action::Finish => return None,
        Action::Gemm { input, .. } => {
            let rows = input.rows.len().to_string();
            bar(GEMM, &format!("GEMM, {rows} rows"), &rows)
        }
        Action::Fused { .. } => bar(GEMM, "fused GEMM", "GEMM"),
        Action::RetryLaunch { .. } => bar(GEMM, "retry launch", ""),
        Action::SetReadyFlag { .. } => bar(PROGRESS, "set ready flag", ""),
        Action::AwaitTiles { .. } => bar(PROGRESS, "await tiles", ""),
        Action::SideGemm => bar(GEMM, "unrelated GEMM", "GEMM"),
        Action::CompareScales => bar(SUM, "compare scales", ""),
        Action::Activate { .. } => bar(GEMM, "GELU", ""),
        Action::Signal { .. } if action.only_lowers_flags() => bar(SIGNAL, "lower", ""),
        Action::Signal { phase, .. } => bar(SIGNAL, &phase.to_string(), ""),
        Action::Sum { .. } => bar(SUM, "sum", ""),
        Action::Add { .. } => bar(SUM, "add", ""),
        Action::Batch { copies } => {
            let ends = copies
                .iter()
                .map(|copy| way_and_peer(copy.from.rank, copy.to.rank));
            let (ways, mut peers): (Vec<_>, Vec<_>) =
                ends.map(|(way, peer)| (way, peer.to_string())).unzip();
            peers.dedup();
            let peers = peers.join(", ");
            bar(TRANSFER, &format!("{} {peers}", ways.first()?), &peers)
        }
        Action::Multicast { .. } => bar(TRANSFER, "to all ranks", "to all"),
        Action::Exchange { distance, .. } => {
            transfer(("to", plan.problem.peers().ahead(*distance)))
        }
        Action::Copy { from, to } => transfer(way_and_peer(from.rank, to.rank)),
    })
}

/// The least of 1, 2 and 5 times a power of ten that puts at most ten ticks in `span`.
fn tick(span: f64) -> f64 {
    let power = 10_f64.powf((span / 10.0).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|it| it * power);
    steps
        .into_iter()
        .find(|it| span / it <= 10.0)
        .unwrap_or(10.0 * power)
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{words}</text>"#)
}

pub fn render(plan: &Plan, timeline: &Timeline, [title, subtitle]: &[String; 2]) -> String {
    let used = |lane: &Lane| plan.steps.iter().any(|it| it.lane == *lane);
    let lanes: Vec<_> = Lane::ALL.into_iter().filter(used).collect();
    let bottom = TOP + LANE * lanes.len() as f64;
    let (floor, total) = (timeline.floor_us(), timeline.total_us);
    let span = total.max(floor).max(10.0);
    let x = |us: f64| LEFT + (RIGHT - LEFT) * us / span;
    let rule = |us: f64, top: f64, style: &str| {
        format!(r#"<path d="M{:.1} {top}V{bottom}" {style}/>"#, x(us))
    };

    let height = bottom + 44.0;
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="11">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(16.0, 24.0, r#"font-size="14" font-weight="bold""#, title),
        text(16.0, 42.0, FAINT, subtitle),
    ];
    let centred = format!(r#"{FAINT} text-anchor="middle""#);
    let ticks = (0..=10).map(|it| f64::from(it) * tick(span));
    for us in ticks.take_while(|&it| it <= span) {
        parts.push(rule(us, TOP, r##"stroke="#e4e7eb""##));
        parts.push(text(x(us), bottom + 14.0, &centred, &format!("{us:.0}")));
    }
    parts.push(text(x(span / 2.0), bottom + 32.0, &centred, "microseconds"));

    for (row, lane) in lanes.iter().enumerate() {
        let top = TOP + LANE * row as f64 + (LANE - BAR) / 2.0;
        let baseline = top + BAR / 2.0 + 4.0;
        parts.push(text(16.0, baseline, "", &lane.to_string()));
        let steps = plan.steps.iter().zip(&timeline.spans);
        for (step, time) in steps.filter(|(step, _)| step.lane == *lane) {
            let Some(Look { colour, labels }) = look(&step.action, plan) else {
                continue;
            };
            // The gap tells neighbours apart.
            let (left, width) = (x(time.start), (x(time.end) - x(time.start) - 1.0).max(1.0));
            let tip = step.action.to_string().replace('>', "&gt;");
            parts.push(format!(
                r#"<rect x="{left:.1}" y="{top}" width="{width:.1}" height="{BAR}" fill="{colour}"><title>{tip}</title></rect>"#
            ));
            let fits = |it: &&String| !it.is_empty() && CHARACTER * it.len() as f64 + 4.0 < width;
            let style = r#"fill="white" text-anchor="middle""#;
            parts.extend(
                labels
                    .iter()
                    .find(fits)
                    .map(|it| text(left + width / 2.0, baseline, style, it)),
            );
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
        parts.push(rule(
            us,
            top,
            &format!(r#"stroke="{colour}" stroke-dasharray="{dashes}""#),
        ));
        let (anchor, shift) = if us < span / 4.0 {
            ("start", 5.0)
        } else {
            ("end", -5.0)
        };
        let style = format!(r#"fill="{colour}" text-anchor="{anchor}""#);
        parts.push(text(
            x(us) + shift,
            top + 10.0,
            &style,
            &format!("{name} {us:.0} µs"),
        ));
    }
    parts.join("\n") + "\n</svg>\n"
}
