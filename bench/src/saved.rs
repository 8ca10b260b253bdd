//! Reads the JSON lines that `--save` and `--json` write.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Deserializer, Value};

use crate::record::Record;

/// The file may have been through an editor, PowerShell or `jq`: a byte-order mark selects its
/// encoding, and any white space may lie between and within the records.
pub fn load(path: &Path) -> Result<Vec<Record>> {
    let name = path.display();
    let bytes = std::fs::read(path).context(format!("cannot read {name}"))?;
    parse(&bytes).context(format!("{name} is not a saved benchmark run"))
}

fn parse(bytes: &[u8]) -> Result<Vec<Record>> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let is_text = !malformed && !text.contains('\0');
    ensure!(is_text, "it is not UTF-8 text; save it as UTF-8");
    let mut values = Deserializer::from_str(&text).into_iter::<Value>();
    let mut records = Vec::new();
    // An error of syntax names its own line.
    while let Some(value) = values.next().transpose()? {
        let line = || format!("line {}", text[..values.byte_offset()].lines().count());
        records.push(Record::from_json(&value).with_context(line)?);
    }
    ensure!(!records.is_empty(), "it is empty");
    Ok(records)
}
