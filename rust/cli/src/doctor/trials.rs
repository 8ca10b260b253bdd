//! Tries each way between ranks for real: fresh processes set it up, and check an all-gather on it.

use te_overlap::Settings;
use te_overlap_userbuffers::Nccl;

use super::check::{Check, Status, Verdict};
use crate::output;
use crate::ranks::Launcher;
use crate::selftest::Finding;

/// Each way's name, which is also how a `Path` names it when declined, and its remedy.
const SHARINGS: [(&str, &str); 3] = [
    (
        "descriptor",
        "The ranks need one host, one network namespace, one user, and GPUs with peer access and \
         virtual memory management.",
    ),
    (
        "fabric",
        "Only for NVLink domains that span hosts. It needs a running IMEX daemon, and access to a \
         channel in /dev/nvidia-caps-imex-channels.",
    ),
    (
        "ipc",
        "Only where descriptors do not work. The ranks need one host and GPUs with peer access.",
    ),
];

/// Runs a small selftest under `variables`, and has `judge` say what its path shows. A path that cannot
/// be had gets the status `otherwise`. A path that delivers wrong data is always a problem.
fn trial(
    launcher: &Launcher,
    (name, otherwise, remedy): (&str, Status, &str),
    variables: &[(&str, &str)],
    judge: impl FnOnce(Finding) -> Verdict,
) -> Check {
    let (ranks, tokens) = (launcher.ranks, 64 * launcher.ranks);
    let line = format!("selftest --op external-ag --calls 3 --ranks {ranks} --tokens {tokens}");
    let arguments = Vec::from_iter(line.split(' ').map(Into::into));
    let mut variables = variables.to_vec();
    variables.extend([("UB_TIMEOUT", "20"), ("TE_OVERLAP_LOG", "off")]);
    let mut findings: Vec<Finding> = Vec::new();
    let outcome = launcher.run(&arguments, &variables, |_, finding| findings.push(finding));

    if let Some(wrong) = findings.iter().find_map(|it| it.tally.first_wrong.as_ref()) {
        let remedy = "Do not train on this path, and report it with this output.";
        let verdict = Err(format!("wrong data arrived {wrong}"));
        return Check::new(name, verdict, Status::Problem, remedy);
    }
    let verdict = outcome
        .map_err(|error| error.to_string())
        .and_then(|()| judge(findings.pop().ok_or("no rank reported")?));
    Check::new(name, verdict, otherwise, remedy)
}

/// An error with the reason, if the ranks tried `way` and went on without it.
fn took(way: &str, finding: &Finding) -> Result<(), String> {
    let declined = finding.declined.iter().find(|(name, _)| name == way);
    declined.map_or(Ok(()), |(_, reason)| Err(reason.clone()))
}

pub fn run(launcher: &Launcher, settings: &Settings, on_cuda: bool) -> Vec<Check> {
    let (bar, mut checks) = (output::progress("doctor", SHARINGS.len() + 3), Vec::new());
    let mut add = |check| {
        checks.push(check);
        bar.inc(1);
    };
    let success = &format!("works between {} ranks", launcher.ranks);
    let works = |way| move |finding| took(way, &finding).map(|()| success.clone());
    let mapped = |sharing, multicast| {
        [
            ("TE_OVERLAP_BACKEND", "userbuffers"),
            ("TE_OVERLAP_SHARING", sharing),
            ("TE_OVERLAP_MULTICAST", multicast),
        ]
    };
    for (way, remedy) in SHARINGS {
        let check = (&*format!("{way} handles"), Status::Absent, remedy);
        add(trial(launcher, check, &mapped(way, "0"), works(way)));
    }

    let remedy = "Optional: it needs an NVSwitch and a GPU for each rank. Without it, set \
                  UB_SKIPMC=1, or TE's initialize_ub refuses to start.";
    let check = ("multicast", Status::Absent, remedy);
    add(trial(launcher, check, &mapped("auto", "1"), |finding| {
        took("multicast", &finding)?;
        match (finding.multicasts, settings.multicast) {
            (false, _) => Err("UB_SKIPMC forbids it".into()),
            (true, true) => Ok("works".into()),
            (true, false) => Ok("works; TE_OVERLAP_MULTICAST=1 would use it".into()),
        }
    }));

    if on_cuda && Nccl::load().is_ok() {
        let remedy = "Run again with NCCL_DEBUG=WARN to see NCCL's own reason.";
        let check = ("NCCL", Status::Absent, remedy);
        let variables = [("TE_OVERLAP_BACKEND", "nccl")];
        add(trial(launcher, check, &variables, works("nccl")));
    }

    let remedy = "Make one of the ways above work, and check that TE_OVERLAP_DEVICE, \
                  TE_OVERLAP_BACKEND and TE_OVERLAP_SHARING allow it.";
    let check = ("path", Status::Problem, remedy);
    add(trial(launcher, check, &[], |finding| {
        let mut text = format!("{}, on {}", finding.path, finding.device);
        for (way, why) in &finding.declined {
            text += &format!("\nnot {way}: {why}");
        }
        Ok(text)
    }));
    checks
}
