//! The tables of PyTorch's fused async-TP ops.

use super::summary::group_by;
use super::table::{Style, Table};
use crate::record::{AsyncTp, Record};
use crate::stats::{geometric_mean, ratio};

pub fn blocks(records: &[Record], style: Style) -> Vec<String> {
    let rows = records.iter().filter_map(|record| match record {
        Record::AsyncTp(row) => Some(&**row),
        _ => None,
    });
    let mut blocks = Vec::new();
    for (conditions, rows) in group_by(&Vec::from_iter(rows), |row| &row.conditions) {
        let (card, link) = (style.literal(&conditions.card), conditions.link);
        blocks.push(style.heading(&format!("PyTorch's async-TP, {}", conditions.launch())));
        blocks.push(format!("Microseconds. {card}; {link}.\n"));
        blocks.push(times(&rows, style));
        blocks.push(means(&rows, style));
        let mut notes = Vec::from_iter(rows.iter().flat_map(|row| &row.notes));
        notes.sort();
        notes.dedup();
        blocks.extend(notes.iter().map(|note| format!("Note: {note}.\n")));
    }
    blocks
}

fn speed_up(row: &AsyncTp) -> Option<f64> {
    ratio(row.theirs_us(), row.ours_us)
}

fn times(rows: &[&AsyncTp], style: Style) -> String {
    Table::of(rows)
        .left("layer", |row| Some(style.literal(&row.name)))
        .left("op", |row| Some(row.kind()))
        .number("P", 0, |row| Some(row.ranks.into()))
        .left("type", |row| Some(row.dtype.to_string()))
        .number("tokens", 0, |row| Some(row.tokens.into()))
        .number("GEMM", 0, |row| row.gemm_us)
        .number("link", 0, |row| row.link_us)
        .number("async-TP", 0, |row| row.pipeline_us)
        .number("native", 0, |row| row.native_us)
        .number("ours", 0, |row| row.ours_us)
        .number("async-TP / ours", 2, |row| speed_up(row))
        .number("our CPU", 0, |row| row.ours_cpu_us)
        .render(style)
}

/// Over the rows that have both contenders' times.
fn means(rows: &[&AsyncTp], style: Style) -> String {
    let compared = rows.iter().copied().filter(|row| speed_up(row).is_some());
    let compared = Vec::from_iter(compared);
    let mut groups = group_by(&compared, AsyncTp::kind);
    groups.push(("all".to_owned(), compared));
    let mean = |rows: &[&AsyncTp], of: fn(&AsyncTp) -> Option<f64>| {
        geometric_mean(rows.iter().filter_map(|row| of(row)))
    };
    Table::of(&groups)
        .left("geometric mean", |(kind, _)| Some(kind.clone()))
        .right("rows", |(_, rows)| Some(rows.len().to_string()))
        .number("async-TP / floor", 3, |(_, rows)| {
            mean(rows, |row| ratio(row.theirs_us(), row.floor_us()))
        })
        .number("ours / floor", 3, |(_, rows)| {
            mean(rows, |row| ratio(row.ours_us, row.floor_us()))
        })
        .number("async-TP / ours", 3, |(_, rows)| mean(rows, speed_up))
        .number("worst", 3, |(_, rows)| {
            rows.iter().filter_map(|row| speed_up(row)).reduce(f64::min)
        })
        .render(style)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pytorchs_faster_way_counts_and_a_row_without_it_does_not() {
        let row = |returns_a: bool, pipeline_us: Option<f64>, native_us: Option<f64>| {
            let row = json!({
                "suite": "async-tp", "name": "a|b", "op": "AG", "returns_a": returns_a,
                "layout": "TN", "ranks": 8, "dtype": "bf16", "tokens": 64, "m": 64, "k": 64,
                "card": "GPU", "link": "modelled", "link_gbps": 370, "connections": 8,
                "mode": "eager", "gemm_us": 80, "link_us": 50, "pipeline_us": pipeline_us,
                "native_us": native_us, "ours_us": 100, "samples": 3, "notes": [], "errors": [],
            });
            Record::from_json(row).unwrap()
        };
        let records = [
            row(false, Some(400.0), None),
            row(true, Some(900.0), Some(100.0)),
            row(true, None, None),
        ];
        let text = blocks(&records, Style::Markdown).join("\n");
        for line in [
            "| a\\|b | AG + A | 8 | bf16 | 64 | 80 | 50 | 900 | 100 | 100 | 1.00 |",
            "| AG + A | 1 | 1.250 | 1.250 | 1.000 | 1.000 |",
            "| all | 2 | 2.500 | 1.250 | 2.000 | 1.000 |",
        ] {
            assert!(text.contains(line), "no `{line}` in\n{text}");
        }
    }
}
