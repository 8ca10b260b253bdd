//! The results as text: a table for each suite and set of conditions, then the means and failures.

use te_overlap_plan::Fit;

use super::table::{Style, Table};
use super::{Figure, OURS, mean_ratio, ratios, rows};
use crate::case::{Layout, Suite};
use crate::fit::Timings;
use crate::record::{Record, Row, Tuning};
use crate::rows::{distinct, group_by};
use crate::stats::{mean_error, ratio};

/// Rows whose GEMM takes longer than this have a mean of their own.
const LARGE_GEMM_US: f64 = 500.0;

const UNPACED: &str = "This run was saved when the link did not pace TE's pipeline and bulk kernels, \
    which flatters TE. Its times in brackets are not compared.\n";

/// Each contender's time, and that of te-overlap's by which it is divided.
const OTHERS: [(&str, Figure, Figure); 4] = [
    ("no overlap / ours", Row::no_overlap_us, OURS),
    ("TE / ours", Row::te_us, OURS),
    ("tuned TE / ours", Row::te_best_us, OURS),
    (
        "async-TP / ours",
        Row::async_tp_us,
        Row::ours_beside_async_tp_us,
    ),
];

/// Rows with their title.
type Titled<'a> = (String, Vec<&'a Row>);

pub fn render(records: &[Record], style: Style) -> String {
    let mut blocks = Vec::new();
    let mut failures = String::new();
    let mut note_failures = |place: &str, causes: &[String]| {
        failures.extend((causes.iter()).map(|it| format!("- {place}: {}\n", style.literal(it))));
    };
    for (place, rows) in group_by(&rows(records), |row| place(row, style)) {
        let tables = group_by(&rows, title);
        for (title, rows) in &tables {
            let (unit, in_ms) = match rows[0].case.suite {
                Suite::Layer | Suite::Dtensor | Suite::Memory => ("Milliseconds", true),
                _ => ("Microseconds", false),
            };
            blocks.extend([style.heading(title), format!("{unit}. {place}\n")]);
            blocks.push(times(rows, in_ms, style));
            let notes = distinct(rows.iter().flat_map(|row| &row.figures.notes));
            let note = |note: &&String| format!("Note: {}.\n", style.literal(note));
            blocks.extend(notes.iter().map(note));
            for row in rows {
                let case = style.literal(&row.case.to_string());
                note_failures(&format!("{title}; {case}"), &row.figures.errors);
            }
        }
        let lines = lines_of_means(&tables);
        if !lines.is_empty() {
            blocks.extend([style.heading("Geometric means"), format!("{place}\n")]);
            blocks.push(means(&lines, style));
            blocks.extend(search_error(&rows));
        }
        let is_unpaced = |row: &&Row| row.is_unpaced() && row.figures.te_us.is_some();
        blocks.extend(rows.iter().any(is_unpaced).then(|| UNPACED.to_owned()));
    }
    for record in records {
        if let Record::Fit(timings) = record {
            blocks.extend(fit(timings, style));
            note_failures("fit", &timings.errors);
        }
    }
    if !failures.is_empty() {
        blocks.extend([style.heading("Failures"), failures]);
    }
    blocks.join("\n")
}

/// The card and the link.
fn place(row: &Row, style: Style) -> String {
    match (&row.card, row.conditions) {
        (Some(card), Some(it)) => format!("{}; {}.", style.literal(card), it.link),
        _ => "The line names no GPU.".to_owned(),
    }
}

fn title(row: &Row) -> String {
    match row.conditions.filter(|_| row.case.suite != Suite::Memory) {
        Some(conditions) => format!("{}, {}", row.case.group(), conditions.launch()),
        None => row.case.group(),
    }
}

/// A column without values is left out, so one table serves all suites.
fn times(rows: &[&Row], in_ms: bool, style: Style) -> String {
    let (us_a_unit, decimals) = if in_ms { (1e3, 2) } else { (1.0, 0) };
    let show = |us: Option<f64>| Some(format!("{:.decimals$}", us? / us_a_unit));
    let of_te = |row: &Row, us| match row.flatters_te() {
        true => Some(format!("({})", show(us)?)),
        false => show(us),
    };
    let text = |text: &Option<String>| Some(style.literal(text.as_ref()?));
    let mebibytes = |bytes: Option<u64>| Some(bytes?.div_ceil(1 << 20).to_string());
    let is_layer = matches!(rows[0].case.suite, Suite::Layer | Suite::Dtensor);
    let mut table = Table::of(rows, style);
    table.left("layer", |it| Some(style.literal(&it.case.name)));
    table.left(if is_layer { "recipe" } else { "op" }, |it| it.case.kind());
    if rows.iter().any(|it| it.case.layout != Layout::TN) {
        table.left("layout", |it| Some(it.case.layout.to_string()));
    }
    table.number("P", 0, |it| Some(it.case.ranks.into()));
    table.left("type", |it| Some(it.case.dtype.to_string()));
    table.number("tokens", 0, |it| Some(it.case.tokens.into()));
    table.right("GEMM", |it| show(it.figures.gemm_us));
    table.right("link", |it| show(it.figures.link_us).filter(|_| !is_layer));
    table.right("floor", |it| show(it.floor_us()));
    table.right("no overlap", |it| show(it.no_overlap_us()));
    table.right("TE", |it| of_te(it, it.figures.te_us));
    table.right("tuned TE", |it| of_te(it, it.figures.te_best_us));
    table.right("async-TP", |it| show(it.figures.pipeline_us));
    table.right("native", |it| show(it.figures.native_us));
    table.right("reordered", |it| show(it.figures.reordered_us));
    table.right("ours", |it| show(OURS(it)));
    table.right("ours, compiled", |it| show(it.figures.ours_compiled_us));
    for (title, other, ours) in OTHERS {
        table.number(title, 2, |it| ratio(other(it), ours(it)));
    }
    table.number("ours / floor", 2, |it| ratio(OURS(it), it.floor_us()));
    table.right("no overlap CPU", |it| show(it.figures.no_overlap_cpu_us));
    table.right("TE CPU", |it| show(it.figures.te_cpu_us));
    table.right("tuned TE CPU", |it| show(it.figures.te_best_cpu_us));
    table.right("async-TP CPU", |it| show(it.figures.async_tp_cpu_us));
    table.right("our CPU", |it| show(it.figures.ours_cpu_us));
    table.right("compiled", |it| show(it.figures.ours_compiled_cpu_us));
    table.right("TE, MiB", |it| mebibytes(it.figures.te_bytes));
    table.right("ours, MiB", |it| mebibytes(it.figures.ours_bytes));
    let verdict = |agrees| if agrees { "agrees" } else { "DIFFERS" }.to_owned();
    table.left("result", |it| it.figures.agrees.map(verdict));
    table.left("TE's options", |it| match it.figures.te_best_options {
        Some(Tuning::Call(options)) => Some(options.to_string()),
        _ => None,
    });
    table.right("model", |it| show(it.figures.predicted_us));
    table.left("schedule", |it| text(&it.figures.schedule));
    table.right("best", |it| show(it.figures.best_us));
    table.left("best schedule", |it| text(&it.figures.best_schedule));
    table.render()
}

/// Each table of times, and where only some of its rows wait for the CPU, also both parts.
fn lines_of_means<'a>(tables: &[Titled<'a>]) -> Vec<Titled<'a>> {
    let mut lines = Vec::new();
    let is_timed = |(_, rows): &&Titled| rows[0].case.suite != Suite::Memory;
    for (title, rows) in tables.iter().filter(is_timed) {
        lines.push((title.clone(), rows.clone()));
        for (is_cpu_bound, part) in group_by(rows, Row::is_cpu_bound) {
            let name = match is_cpu_bound.filter(|_| part.len() < rows.len()) {
                Some(true) => "waits for the CPU",
                Some(false) => "keeps the GPU busy",
                None => continue,
            };
            lines.push((format!("... where tuned TE {name}"), part));
        }
    }
    lines
}

fn means(lines: &[Titled], style: Style) -> String {
    let of = |above: Figure, below: Figure| move |line: &Titled| mean_ratio(&line.1, above, below);
    let mut table = Table::of(lines, style);
    table.left("suite", |line| Some(line.0.clone()));
    table.right("rows", |line| Some(line.1.len().to_string()));
    for (title, other, ours) in OTHERS {
        table.number(title, 3, of(other, ours));
        table.number("worst", 3, |it| ratios(&it.1, other, ours).reduce(f64::min));
    }
    table.number("tuned TE / floor", 3, of(Row::te_best_us, Row::floor_us));
    table.number("ours / floor", 3, of(OURS, Row::floor_us));
    let if_large: Figure = |it| OURS(it).filter(|_| it.figures.gemm_us > Some(LARGE_GEMM_US));
    table.number("the same, GEMM over 500", 3, of(if_large, Row::floor_us));
    let cpu = of(|it| it.figures.ours_cpu_us, |it| it.figures.te_cpu_us);
    table.number("our CPU / TE's", 2, cpu);
    let our_linears: Figure = |it| it.figures.ours_linears_cpu_us;
    let linears = of(our_linears, |it| it.figures.te_best_linears_cpu_us);
    table.number("in linears, / tuned TE's", 2, linears);
    table.number("ours / best", 3, of(OURS, |it| it.figures.best_us));
    table.right("model error", |line| {
        mean_error(ratios(&line.1, |it| it.figures.predicted_us, OURS)).map(percent)
    });
    table.render()
}

fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

/// The cost model's error on all the schedules that a search has timed.
fn search_error(rows: &[&Row]) -> Option<String> {
    let candidates = rows.iter().flat_map(|row| &row.figures.candidates);
    let ratios =
        candidates.filter_map(|timing| ratio(timing.predicted_us, Some(timing.measured_us)));
    let (count, error) = (ratios.clone().count(), percent(mean_error(ratios)?));
    Some(format!(
        "Over the {count} candidates timed, the model's mean error is {error}.\n"
    ))
}

/// The cost model's constants, fitted to a run's timings.
fn fit(timings: &Timings, style: Style) -> Vec<String> {
    let heading = style.heading("The cost model's fit");
    if let Err(cause) = timings.check() {
        return vec![heading, format!("There is none: {cause}.\n")];
    }
    let fit = timings.fit();
    let fits = [("these", fit), ("built in, for an H100", Fit::H100)];
    let errors = fits.map(|(name, fit)| (name, timings.errors_of(&fit)));
    let mut table = Table::of(&errors, style);
    table.left("constants", |(name, _)| Some((*name).to_owned()));
    table.right("error on GEMMs", |(_, errors)| Some(percent(errors.gemms)));
    table.right("error on calls", |(_, errors)| Some(percent(errors.calls)));
    let (card, gemms, calls) = (&timings.card, timings.gemms.len(), timings.calls.len());
    let text = format!(
        "{}; {gemms} GEMMs and {calls} calls. To plan with it, give every rank:\n\n    \
         export TE_OVERLAP_COST_MODEL={fit}\n",
        style.literal(card)
    );
    vec![heading, text, table.render()]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn report(base: &Value, changes: &[Value]) -> String {
        let record = |change: &Value| {
            let mut row = json!({
                "name": "a|b", "ranks": 8, "dtype": "bf16", "tokens": 64, "card": "GPU",
                "link": "modelled", "link_gbps": 370, "connections": 1, "mode": "eager",
            });
            for more in [base, change] {
                let more = more.as_object().unwrap().clone();
                row.as_object_mut().unwrap().extend(more);
            }
            Record::from_json(&row).unwrap()
        };
        render(&Vec::from_iter(changes.iter().map(record)), Style::Markdown)
    }

    #[track_caller]
    fn assert_lines(text: &str, lines: &[&str]) {
        for line in lines {
            assert!(text.contains(line), "no `{line}` in\n{text}");
        }
    }

    #[test]
    fn means_are_geometric_and_leave_out_older_rows_that_flatter_te() {
        let mut base = json!({"suite": "bulk", "op": "AG", "gemm_us": 100});
        let rows = [(50, 400, 100), (50, 144, 144), (300, 110, 310)]
            .map(|(link, te, ours)| json!({"link_us": link, "te_us": te, "ours_us": ours}));
        assert_lines(
            &report(&base, &rows),
            &[
                "GPU; one GPU, link modelled at 370 GB/s.",
                "| a\\|b | AG | 8 | bf16 | 64 | 100 | 300 | 300 | 400 | (110) | 310 | 1.29 | - | 1.03 |",
                "| bulk, eager, 1 connection | 3 | 1.263 | 1.042 | 2.000 | 1.000 | 1.142 |",
                UNPACED,
            ],
        );
        base["load"] = "rested".into();
        let paced = report(&base, &rows);
        assert_lines(&paced, &["| 3 | 1.124 | 0.355 | 1.142 |"]);
        assert!(!paced.contains(UNPACED));
    }

    #[test]
    fn async_tps_faster_way_counts_and_a_row_without_it_does_not() {
        let base = json!({"suite": "async-tp", "op": "AG", "returns_a": true, "ours_us": 100});
        let rows = [
            json!({"pipeline_us": 400}),
            json!({"pipeline_us": 900, "native_us": 100}),
            json!({}),
        ];
        assert_lines(
            &report(&base, &rows),
            &[
                "| a\\|b | AG + A | 8 | bf16 | 64 | 900 | 100 | 100 | 1.00 |",
                "| 3 | 2.000 | 1.000 |",
            ],
        );
    }

    #[test]
    fn a_blocks_async_tp_is_compared_with_ours_compiled() {
        let base = json!({"suite": "dtensor", "no_overlap_us": 600, "pipeline_us": 500});
        let row = json!({"reordered_us": 400, "ours_us": 200, "ours_compiled_us": 100});
        assert_lines(
            &report(&base, &[row]),
            &["| 1 | 3.000 | 3.000 | 4.000 | 4.000 |"],
        );
    }

    #[test]
    fn layers_that_wait_for_the_cpu_have_a_mean_of_their_own() {
        let base = json!({"suite": "layer", "load": "sustained", "te_best_us": 8000});
        let rows = [(7900, 10_000), (5000, 6400)]
            .map(|(cpu, ours)| json!({"te_best_cpu_us": cpu, "ours_us": ours}));
        assert_lines(
            &report(&base, &rows),
            &[
                "| whole layers, sustained, eager, 1 connection | 2 | 1.000 |",
                "waits for the CPU | 1 | 0.800 |",
                "keeps the GPU busy | 1 | 1.250 |",
            ],
        );
    }
}
