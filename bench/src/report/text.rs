//! The results as text: a table for each suite and set of conditions, then the means and failures.

use te_overlap_plan::Fit;

use super::table::{Style, Table};
use super::{Figure, OURS, group_by, mean_ratio, ratios, rows};
use crate::case::{Layout, Suite};
use crate::fit::Timings;
use crate::record::{Record, Row, Tuning};
use crate::rows::distinct;
use crate::stats::{mean, ratio};

/// Rows whose GEMM takes longer than this have a mean of their own.
const LARGE_GEMM_US: f64 = 500.0;

const UNPACED: &str = "This run was saved when the link did not pace TE's pipeline and bulk kernels, \
    which flatters TE. Its times in brackets are not compared.\n";

pub fn render(records: &[Record], style: Style) -> String {
    let mut blocks = Vec::new();
    let mut failures = String::new();
    for (place, rows) in group_by(&rows(records), |row| place(row, style)) {
        let tables = group_by(&rows, title);
        for (title, rows) in &tables {
            let in_ms = matches!(rows[0].case.suite, Suite::Layer | Suite::Memory);
            let unit = if in_ms {
                "Milliseconds"
            } else {
                "Microseconds"
            };
            blocks.extend([style.heading(title), format!("{unit}. {place}\n")]);
            blocks.push(times(rows, in_ms, style));
            let notes = distinct(rows.iter().flat_map(|row| &row.figures.notes));
            let note = |note: &&String| format!("Note: {}.\n", style.literal(note));
            blocks.extend(notes.iter().map(note));
            for row in rows {
                let case = style.literal(&row.case.to_string());
                let failure =
                    |cause: &String| format!("- {title}; {case}: {}\n", style.literal(cause));
                failures.extend(row.figures.errors.iter().map(failure));
            }
        }
        let lines = lines_of_means(&tables);
        if !lines.is_empty() {
            blocks.extend([style.heading("Geometric means"), format!("{place}\n")]);
            blocks.push(means(&lines, style));
            blocks.extend(search_error(&rows));
        }
        let is_unpaced = |row: &&Row| {
            let is_older = row
                .conditions
                .is_some_and(|it| it.load.is_none() && it.link.gbps().is_some());
            is_older && row.figures.te_us.is_some()
        };
        blocks.extend(rows.iter().any(is_unpaced).then(|| UNPACED.to_owned()));
    }
    for record in records {
        if let Record::Fit(timings) = record {
            blocks.extend(fit(timings, style));
            let failure = |cause: &String| format!("- fit: {}\n", style.literal(cause));
            failures.extend(timings.errors.iter().map(failure));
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
    let show = |us: Option<f64>| match in_ms {
        true => Some(format!("{:.2}", us? / 1e3)),
        false => Some(format!("{:.0}", us?)),
    };
    let of_te = |row: &Row, us| match row.flatters_te() {
        true => Some(format!("({})", show(us)?)),
        false => show(us),
    };
    let over_ours = |above: Figure| move |row: &&Row| ratio(above(row), OURS(row));
    let mebibytes = |bytes: Option<u64>| Some(bytes?.div_ceil(1 << 20).to_string());
    let is_layer = rows[0].case.suite == Suite::Layer;
    let any_backward = rows.iter().any(|row| row.case.layout != Layout::TN);
    Table::of(rows)
        .left("layer", |row| Some(style.literal(&row.case.name)))
        .left(if is_layer { "recipe" } else { "op" }, |row| {
            row.case.kind()
        })
        .left("layout", |row| {
            any_backward.then(|| row.case.layout.to_string())
        })
        .number("P", 0, |row| Some(row.case.ranks.into()))
        .left("type", |row| Some(row.case.dtype.to_string()))
        .number("tokens", 0, |row| Some(row.case.tokens.into()))
        .right("GEMM", |row| show(row.figures.gemm_us))
        .right("link", |row| {
            show(row.figures.link_us).filter(|_| !is_layer)
        })
        .right("floor", |row| show(row.floor_us()))
        .right("no overlap", |row| show(row.no_overlap_us()))
        .right("TE", |row| of_te(row, row.figures.te_us))
        .right("tuned TE", |row| of_te(row, row.figures.te_best_us))
        .right("async-TP", |row| show(row.figures.pipeline_us))
        .right("native", |row| show(row.figures.native_us))
        .right("ours", |row| show(OURS(row)))
        .number("no overlap / ours", 2, over_ours(Row::no_overlap_us))
        .number("TE / ours", 2, over_ours(Row::te_us))
        .number("tuned TE / ours", 2, over_ours(Row::te_best_us))
        .number("async-TP / ours", 2, over_ours(Row::async_tp_us))
        .number("ours / floor", 2, |row| ratio(OURS(row), row.floor_us()))
        .right("no overlap CPU", |row| show(row.figures.no_overlap_cpu_us))
        .right("TE CPU", |row| show(row.figures.te_cpu_us))
        .right("tuned TE CPU", |row| show(row.figures.te_best_cpu_us))
        .right("our CPU", |row| show(row.figures.ours_cpu_us))
        .right("TE, MiB", |row| mebibytes(row.figures.te_bytes))
        .right("ours, MiB", |row| mebibytes(row.figures.ours_bytes))
        .left("result", |row| {
            Some(
                if row.figures.agrees? {
                    "agrees"
                } else {
                    "DIFFERS"
                }
                .to_owned(),
            )
        })
        .left("TE's options", |row| match row.figures.te_best_options {
            Some(Tuning::Call(options)) => Some(options.to_string()),
            _ => None,
        })
        .right("model", |row| show(row.figures.predicted_us))
        .left("schedule", |row| {
            Some(style.literal(row.figures.schedule.as_ref()?))
        })
        .right("best", |row| show(row.figures.best_us))
        .left("best schedule", |row| {
            Some(style.literal(row.figures.best_schedule.as_ref()?))
        })
        .render(style)
}

/// Each table of times, and where only some of its rows wait for the CPU, also both parts.
fn lines_of_means<'a>(tables: &[(String, Vec<&'a Row>)]) -> Vec<(String, Vec<&'a Row>)> {
    let mut lines = Vec::new();
    for (title, rows) in tables
        .iter()
        .filter(|it| it.1[0].case.suite != Suite::Memory)
    {
        lines.push((title.clone(), rows.clone()));
        let parts = group_by(rows, Row::is_cpu_bound);
        for (is_cpu_bound, rows) in parts.iter().filter(|_| parts.len() > 1) {
            let name = is_cpu_bound.map(|it| {
                if it {
                    "waits for the CPU"
                } else {
                    "keeps the GPU busy"
                }
            });
            lines.extend(name.map(|name| (format!("... where tuned TE {name}"), rows.clone())));
        }
    }
    lines
}

fn means(lines: &[(String, Vec<&Row>)], style: Style) -> String {
    type Line<'a> = (String, Vec<&'a Row>);
    let of = |above: Figure, below: Figure| move |line: &Line| mean_ratio(&line.1, above, below);
    let worst = |above: Figure| move |line: &Line| ratios(&line.1, above, OURS).reduce(f64::min);
    let floor_if_large: Figure = |row| {
        row.floor_us()
            .filter(|_| row.figures.gemm_us > Some(LARGE_GEMM_US))
    };
    let (our_cpu, our_linears): (Figure, Figure) = (
        |row| row.figures.ours_cpu_us,
        |row| row.figures.ours_linears_cpu_us,
    );
    Table::of(lines)
        .left("suite", |line| Some(line.0.clone()))
        .right("rows", |line| Some(line.1.len().to_string()))
        .number("no overlap / ours", 3, of(Row::no_overlap_us, OURS))
        .number("worst", 3, worst(Row::no_overlap_us))
        .number("TE / ours", 3, of(Row::te_us, OURS))
        .number("worst", 3, worst(Row::te_us))
        .number("tuned TE / ours", 3, of(Row::te_best_us, OURS))
        .number("worst", 3, worst(Row::te_best_us))
        .number("async-TP / ours", 3, of(Row::async_tp_us, OURS))
        .number("worst", 3, worst(Row::async_tp_us))
        .number("tuned TE / floor", 3, of(Row::te_best_us, Row::floor_us))
        .number("ours / floor", 3, of(OURS, Row::floor_us))
        .number("the same, GEMM over 500", 3, of(OURS, floor_if_large))
        .number(
            "our CPU / TE's",
            2,
            of(our_cpu, |row| row.figures.te_cpu_us),
        )
        .number(
            "in linears, / tuned TE's",
            2,
            of(our_linears, |row| row.figures.te_best_linears_cpu_us),
        )
        .number("ours / best", 3, of(OURS, |row| row.figures.best_us))
        .right("model error", |line| {
            mean_error(ratios(&line.1, |row| row.figures.predicted_us, OURS))
        })
        .render(style)
}

/// The mean of |predicted / measured - 1|.
fn mean_error(ratios: impl Iterator<Item = f64>) -> Option<String> {
    mean(ratios.map(|ratio| (ratio - 1.0).abs())).map(percent)
}

fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

/// The cost model's error on all the schedules that a search has timed.
fn search_error(rows: &[&Row]) -> Option<String> {
    let candidates = rows.iter().flat_map(|row| &row.figures.candidates);
    let ratios =
        candidates.filter_map(|timing| ratio(timing.predicted_us, Some(timing.measured_us)));
    let (count, error) = (ratios.clone().count(), mean_error(ratios)?);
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
    vec![
        heading,
        format!(
            "{}; {} GEMMs and {} calls. To plan with it, give every rank:\n",
            style.literal(&timings.card),
            timings.gemms.len(),
            timings.calls.len()
        ),
        format!("    export TE_OVERLAP_COST_MODEL={fit}\n"),
        Table::of(&errors)
            .left("constants", |(name, _)| Some((*name).to_owned()))
            .right("error on GEMMs", |(_, errors)| Some(percent(errors.gemms)))
            .right("error on calls", |(_, errors)| Some(percent(errors.calls)))
            .render(style),
    ]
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
