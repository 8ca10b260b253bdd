//! Reads the JSON lines that `--save` and `--json` write.

use std::path::Path;

use serde_json::{Deserializer, Value};

use crate::error::Error;
use crate::record::Record;

/// The file may have been through an editor, PowerShell or `jq`: a byte-order mark selects its
/// encoding, and any white space may lie between and within the records.
pub fn load(path: &Path) -> Result<Vec<Record>, Error> {
    let bytes = std::fs::read(path).map_err(Error::file("read", path))?;
    parse(&bytes).map_err(|cause| Error::Saved {
        path: path.to_owned(),
        cause,
    })
}

fn parse(bytes: &[u8]) -> Result<Vec<Record>, String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed || text.contains('\0') {
        return Err("it is not UTF-8 text; save it as UTF-8".to_owned());
    }
    let mut values = Deserializer::from_str(&text).into_iter::<Value>();
    let mut records = Vec::new();
    while let Some(value) = values.next() {
        // An error of syntax names its own line.
        let value = value.map_err(|cause| cause.to_string())?;
        records.push(Record::from_json(&value).map_err(|cause| {
            let line = text[..values.byte_offset()].lines().count();
            format!("line {line}: {cause}")
        })?);
    }
    if records.is_empty() {
        return Err("it is empty".to_owned());
    }
    Ok(records)
}
