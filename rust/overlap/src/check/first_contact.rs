//! The *first-contact check*: a group tries its path with real calls before it trusts it.
//!
//! Whether one GPU sees another's writes in the order that the protocol needs depends on the machine,
//! and a word that set-up copies does not show it. So the first object of ranks on distinct GPUs
//! runs a [`Burst`] of calls. If any element differs on any rank, all give up the least safe
//! part of their path and set up again. A second burst tries the fused GEMM, which is given up alone.

use std::sync::Arc;
use std::time::Instant;

use te_overlap_plan::Transport;
use te_overlap_userbuffers::{Bootstrap, Window, refuse};

use super::burst::{Burst, Round};
use crate::{Error, GemmChoice, Group, Result};

/// As [`Window::connect`], on the first path that passes the check.
pub(crate) fn connect(
    group: &Arc<Group>,
    bootstrap: &mut dyn Bootstrap,
    bytes: usize,
    terms: &[(&str, String)],
) -> Result<Window> {
    loop {
        let window = Window::connect(&group.protocol, bootstrap, bytes, terms)?;
        if !window.needs_check() {
            return Ok(window);
        }
        let (start, name, path) = (Instant::now(), window.name(), window.path().to_string());
        let Some(fault) = find_fault(group, &window, bootstrap)? else {
            let time = start.elapsed();
            log::info!("{name}: the first-contact check passed in {time:.0?}");
            window.trust_path();
            return Ok(window);
        };
        let report = format!("{fault}. That was the first-contact check of {path}");
        let none_left = || Error::Setup(format!("{report}, and there is no safer path"));
        let part = window.distrust_path(&fault).ok_or_else(none_left)?;
        log::warn!("{report}. {name} goes on without {part}");
    }
}

/// What has gone wrong on the window's path, if anything. All ranks get the same answer.
fn find_fault(
    group: &Group,
    window: &Window,
    bootstrap: &mut dyn Bootstrap,
) -> Result<Option<String>> {
    let start = Instant::now();
    let trial = group.for_trial();
    let trial = trial.map_err(|error| refuse(bootstrap, error))?;
    let burst = Burst::new(&trial, bootstrap)?;
    let (name, time) = (window.name(), start.elapsed());
    log::debug!("{name}: the first-contact check made its objects in {time:.0?}");

    let fault = burst.find_fault(Round::Library, window, bootstrap)?;
    if fault.is_none()
        && any_may_fuse(group, window, bootstrap)?
        && let Some(fault) = burst.find_fault(Round::Fused, window, bootstrap)?
    {
        log::warn!(
            "{fault}. That was the first-contact check of the fused GEMM. {name} goes on without it"
        );
        group.distrust_fused_gemm();
    }
    Ok(fault)
}

/// Whether any rank may use the fused GEMM. All ranks get the same answer.
fn any_may_fuse(group: &Group, window: &Window, bootstrap: &mut dyn Bootstrap) -> Result<bool> {
    let may_fuse = group.gemm_choice() != GemmChoice::Library
        && group.ranks() <= te_overlap_fused::MAX_RANKS
        && window.path().transport != Transport::Messages;
    let mut all = vec![0; bootstrap.ranks()];
    bootstrap.all_gather(&[may_fuse.into()], &mut all)?;
    Ok(all.contains(&1))
}
