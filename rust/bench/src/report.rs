//! The results as text: a table for each suite and setting, then the means, memory and failures.

use crate::record::{Memory, Record, Row};
use crate::stats::{mean, ratio};
use crate::summary::{self, Summary, group_by, speed_up};
use crate::table::{Style, Table};

pub fn render(records: &[Record], style: Style) -> String {
    let mut blocks = Vec::new();
    let rows = summary::rows(records);
    for ((card, link), rows) in group_by(&rows, |row| (&row.setting.card, row.setting.link)) {
        let suites = group_by(&rows, |row| (row.case.suite, row.setting.launch()));
        let mut summaries = Vec::new();
        for ((suite, launch), rows) in suites {
            blocks.push(style.heading(&format!("{suite}, {launch}")));
            blocks.push(format!("Microseconds. {card}; {link}.\n"));
            blocks.push(times(&rows, style));
            blocks.extend(notes(&rows));
            summaries.push((format!("{suite}, {launch}"), rows.len(), Summary::of(&rows)));
        }
        blocks.push(style.heading("Geometric means"));
        blocks.push(format!("{card}; {link}.\n"));
        blocks.push(means(&summaries, style));
        blocks.extend(search_error(&rows));
    }
    let mut memories = Vec::new();
    let mut failures = String::new();
    for record in records {
        let place = match record {
            Record::Row(row) => {
                format!("{} {}; {}", row.case.suite, row.case, row.setting.launch())
            }
            Record::Memory(memory) => {
                memories.push(memory);
                "memory".to_owned()
            }
        };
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
    Table::of(rows)
        .left("layer", |r| Some(r.case.name.clone()))
        .left("op", |r| Some(r.case.op.to_string()))
        .number("P", 0, |r| Some(r.case.ranks.into()))
        .left("type", |r| Some(r.case.dtype.to_string()))
        .number("tokens", 0, |r| Some(r.case.tokens.into()))
        .number("GEMM", 0, |r| r.figures.gemm_us)
        .number("link", 0, |r| r.figures.link_us)
        .number("floor", 0, |r| r.floor_us())
        .number("no overlap", 0, |r| r.no_overlap_us())
        .right("TE", |r| {
            let us = r.figures.te_us?;
            Some(if r.flatters_te() {
                format!("({us:.0})")
            } else {
                format!("{us:.0}")
            })
        })
        .number("ours", 0, |r| r.figures.ours_us)
        .number("TE / ours", 2, |r| speed_up(r))
        .number("ours / floor", 2, |r| {
            ratio(r.figures.ours_us, r.floor_us())
        })
        .number("TE CPU", 0, |r| r.figures.te_cpu_us)
        .number("our CPU", 0, |r| r.figures.ours_cpu_us)
        .left("result", |r| {
            Some(
                if r.figures.agrees? {
                    "agrees"
                } else {
                    "DIFFERS"
                }
                .to_owned(),
            )
        })
        .number("model", 0, |r| r.figures.predicted_us)
        .left("schedule", |r| r.figures.schedule.clone())
        .number("best", 0, |r| r.figures.best_us)
        .left("best schedule", |r| r.figures.best_schedule.clone())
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
    if rows.iter().any(|r| r.figures.te_us != r.fair_te_us()) {
        notes.push(
            "Times in brackets are not compared: the link is the limit, and the model does not \
             pace these kernels of TE's.\n"
                .to_owned(),
        );
    }
    notes
}

fn means(summaries: &[(String, usize, Summary)], style: Style) -> String {
    Table::of(summaries)
        .left("suite", |(name, ..)| Some(name.clone()))
        .right("rows", |(_, rows, s)| {
            Some(format!("{} of {rows}", s.compared))
        })
        .number("TE / floor", 3, |(.., s)| s.te_over_floor)
        .number("ours / floor", 3, |(.., s)| s.ours_over_floor)
        .number("TE / ours", 3, |(.., s)| s.speed_up)
        .number("worst TE / ours", 3, |(.., s)| s.least_speed_up)
        .number("worst ours / no overlap", 3, |(.., s)| {
            s.worst_over_no_overlap
        })
        .number("our CPU / TE's", 2, |(.., s)| s.cpu_over_te)
        .number("ours / best", 3, |(.., s)| s.ours_over_best)
        .right("model error", |(.., s)| s.model_error.map(percent))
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
        .left("buffer", |m| {
            Some(format!("[{}, {}] bf16", m.tokens, m.hidden))
        })
        .number("P", 0, |m| Some(m.ranks.into()))
        .right("TE, MiB", |m| mebibytes(m.te_bytes))
        .right("ours, MiB", |m| mebibytes(m.ours_bytes))
        .render(style)
}

fn percent(fraction: f64) -> String {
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
