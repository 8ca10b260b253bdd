//! The cost model's constants, fitted to a run's timings.

use te_overlap_plan::Fit;

use super::table::{Style, Table};
use super::text::percent;
use crate::fit::Timings;

pub fn blocks(timings: &Timings, style: Style) -> Vec<String> {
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
