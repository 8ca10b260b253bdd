//! The results as text: a table for each suite and set of conditions, then the means, memory and failures.

use super::summary::{self, Summary, group_by, speed_up, tuned_speed_up};
use super::table::{Style, Table};
use super::{async_tp, fit, layers};
use crate::record::{Memory, Record, Row};
use crate::stats::{mean, ratio};

pub fn render(records: &[Record], style: Style) -> String {
    let mut blocks = layers::blocks(records, style);
    let rows = summary::rows(records);
    for ((card, link), rows) in group_by(&rows, |row| (&row.conditions.card, row.conditions.link)) {
        let card = style.literal(card);
        let suites = group_by(&rows, |row| (row.case.group(), row.conditions.launch()));
        let mut summaries = Vec::new();
        for ((suite, launch), rows) in suites {
            blocks.push(style.heading(&format!("{suite}, {launch}")));
            blocks.push(format!("Microseconds. {card}; {link}.\n"));
            blocks.push(times(&rows, style));
            blocks.extend(notes(&rows));
            summaries.push(SuiteMeans {
                name: format!("{suite}, {launch}"),
                rows: rows.len(),
                summary: Summary::of(&rows),
            });
        }
        blocks.push(style.heading("Geometric means"));
        blocks.push(format!("{card}; {link}.\n"));
        blocks.push(means(&summaries, style));
        blocks.extend(search_error(&rows));
    }
    blocks.extend(async_tp::blocks(records, style));
    let mut memories = Vec::new();
    let mut failures = String::new();
    for record in records {
        let place = style.literal(&match record {
            Record::Row(row) => {
                format!(
                    "{} {}; {}",
                    row.case.group(),
                    row.case,
                    row.conditions.launch()
                )
            }
            Record::Memory(memory) => {
                memories.push(memory);
                "memory".to_owned()
            }
            Record::Layer(layer) => format!("whole layer {layer}"),
            Record::AsyncTp(row) => format!("async-TP {row}; {}", row.conditions.launch()),
            Record::Fit(timings) => {
                blocks.extend(fit::blocks(timings, style));
                "fit".to_owned()
            }
        });
        failures.extend(record.errors().iter().map(|e| format!("- {place}: {e}\n")));
    }
    if !memories.is_empty() {
        blocks.push(style.heading("GPU memory of Megatron's twelve objects"));
        blocks.push(memory(&memories, style));
    }
    if !failures.is_empty() {
        blocks.extend([style.heading("Failures"), failures]);
    }
    blocks.join("\n")
}

fn times(rows: &[&Row], style: Style) -> String {
    let of_te = |row: &Row, us: f64| match row.flatters_te() {
        true => format!("({us:.0})"),
        false => format!("{us:.0}"),
    };
    let any_backward = rows.iter().any(|row| !row.case.layout.is_forward());
    Table::of(rows)
        .left("layer", |row| Some(style.literal(&row.case.name)))
        .left("op", |row| Some(row.case.op.to_string()))
        .left("layout", |row| {
            any_backward.then(|| row.case.layout.to_string())
        })
        .number("P", 0, |row| Some(row.case.ranks.into()))
        .left("type", |row| Some(row.case.dtype.to_string()))
        .number("tokens", 0, |row| Some(row.case.tokens.into()))
        .number("GEMM", 0, |row| row.figures.gemm_us)
        .number("link", 0, |row| row.figures.link_us)
        .number("floor", 0, |row| row.floor_us())
        .number("no overlap", 0, |row| row.no_overlap_us())
        .right("TE", |row| Some(of_te(row, row.figures.te_us?)))
        .right("tuned TE", |row| Some(of_te(row, row.figures.te_best_us?)))
        .number("ours", 0, |row| row.figures.ours_us)
        .number("TE / ours", 2, |row| speed_up(row))
        .number("tuned TE / ours", 2, |row| tuned_speed_up(row))
        .number("ours / floor", 2, |row| {
            ratio(row.figures.ours_us, row.floor_us())
        })
        .number("TE CPU", 0, |row| row.figures.te_cpu_us)
        .number("our CPU", 0, |row| row.figures.ours_cpu_us)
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
        .left("TE's options", |row| {
            Some(row.figures.te_best_options?.to_string())
        })
        .number("model", 0, |row| row.figures.predicted_us)
        .left("schedule", |row| row.figures.schedule.clone())
        .number("best", 0, |row| row.figures.best_us)
        .left("best schedule", |row| row.figures.best_schedule.clone())
        .render(style)
}

fn notes(rows: &[&Row]) -> Vec<String> {
    let mut notes: Vec<String> = rows
        .iter()
        .flat_map(|row| &row.figures.notes)
        .map(|note| format!("Note: {note}.\n"))
        .collect();
    notes.sort();
    notes.dedup();
    if rows.iter().any(|row| row.figures.te_us != row.fair_te_us()) {
        notes.push(
            "Times in brackets are not compared: the link is the limit, and the model does not \
             pace these kernels of TE's.\n"
                .to_owned(),
        );
    }
    notes
}

/// A line of the table of means.
struct SuiteMeans {
    name: String,
    rows: usize,
    summary: Summary,
}

fn means(summaries: &[SuiteMeans], style: Style) -> String {
    Table::of(summaries)
        .left("suite", |suite| Some(suite.name.clone()))
        .right("rows", |suite| {
            Some(format!("{} of {}", suite.summary.compared, suite.rows))
        })
        .number("TE / floor", 3, |suite| suite.summary.te_over_floor)
        .number("ours / floor", 3, |suite| suite.summary.ours_over_floor)
        .number("TE / ours", 3, |suite| suite.summary.speed_up)
        .number("worst TE / ours", 3, |suite| suite.summary.least_speed_up)
        .number("tuned TE / ours", 3, |suite| suite.summary.tuned_speed_up)
        .number("worst tuned TE / ours", 3, |suite| {
            suite.summary.least_tuned_speed_up
        })
        .number("ours / floor, GEMM over 500", 3, |suite| {
            suite.summary.large_over_floor
        })
        .number("worst ours / no overlap", 3, |suite| {
            suite.summary.worst_over_no_overlap
        })
        .number("our CPU / TE's", 2, |suite| suite.summary.cpu_over_te)
        .number("ours / best", 3, |suite| suite.summary.ours_over_best)
        .right("model error", |suite| {
            suite.summary.model_error.map(percent)
        })
        .render(style)
}

/// The model's error on all the schedules that a search has timed.
fn search_error(rows: &[&Row]) -> Option<String> {
    let candidates = rows.iter().flat_map(|row| &row.figures.candidates);
    let errors: Vec<f64> = candidates
        .filter_map(|timing| ratio(timing.predicted_us, Some(timing.measured_us)))
        .map(|ratio| (ratio - 1.0).abs())
        .collect();
    Some(format!(
        "Over the {} candidates timed, the model's mean error is {}.\n",
        errors.len(),
        percent(mean(errors.iter().copied())?)
    ))
}

fn memory(memories: &[&Memory], style: Style) -> String {
    let mebibytes = |bytes: Option<u64>| Some(bytes?.div_ceil(1 << 20).to_string());
    Table::of(memories)
        .left("buffer", |memory| {
            Some(format!("[{}, {}] bf16", memory.tokens, memory.hidden))
        })
        .number("P", 0, |memory| Some(memory.ranks.into()))
        .right("TE, MiB", |memory| mebibytes(memory.te_bytes))
        .right("ours, MiB", |memory| mebibytes(memory.ours_bytes))
        .render(style)
}

pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn row(link_us: f64, te_us: f64, ours_us: f64) -> Record {
        let row = json!({
            "suite": "bulk", "name": "a|b", "op": "AG", "ranks": 8, "dtype": "bf16", "tokens": 64,
            "m": 64, "k": 64, "card": "GPU", "link": "modelled", "link_gbps": 370, "connections": 1,
            "mode": "eager", "gemm_us": 100, "link_us": link_us, "te_us": te_us, "ours_us": ours_us,
            "predicted_us": ours_us * 0.9,
        });
        Record::Row(serde_json::from_value(row).unwrap())
    }

    #[test]
    fn means_are_geometric_and_leave_out_rows_that_flatter_te() {
        let records = [
            row(50.0, 400.0, 100.0),
            row(50.0, 144.0, 144.0),
            row(300.0, 110.0, 310.0),
        ];
        let text = render(&records, Style::Markdown);
        for line in [
            "GPU; one GPU, link modelled at 370 GB/s.",
            "| a\\|b | AG | 8 | bf16 | 64 | 100 | 300 | 300 | 400 | (110) | 310 | - | 1.03 | 279 |",
            "| bulk, 1 connection, eager | 2 of 3 | 2.400 | 1.200 | 2.000 | 1.000 | 0.960 | 10.0% |",
        ] {
            assert!(text.contains(line), "no `{line}` in\n{text}");
        }
    }
}
