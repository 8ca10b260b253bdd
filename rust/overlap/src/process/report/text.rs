//! A report in words: the whole, and the few lines at a job's end. Both have a bounded length.

use std::cmp::Reverse;

use itertools::Itertools;
use te_overlap_userbuffers::TICK;

use super::{FallBack, Group, Layer, Member, Path, Report};

const MAX_LAYERS: usize = 24;
const MAX_GROUPS: usize = 4;
const MAX_RANKS: usize = 8;
/// Of the layers, reasons or ranks that one line or a summary names.
const MAX_NAMED: usize = 3;

const NOT_SET_UP: &str = "Overlap has not been set up. TE needs te-overlap loaded before it, \
    tensor parallelism and initialize_ub() (Megatron: --tp-comm-overlap). Plain PyTorch needs \
    overlap_linears(), or async-TP in compiled code after route_symm_mem()";

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few, and how many are left out.
fn some_of(items: impl ExactSizeIterator<Item = String>) -> String {
    match (items.len(), items.take(MAX_NAMED).join(", ")) {
        (..=MAX_NAMED, all) => all,
        (count, first) => format!("{first} and {} more", count - MAX_NAMED),
    }
}

fn left_out(count: usize, shown: usize, what: &str) -> Option<String> {
    (count > shown).then(|| format!("... and {} more {what}, in the JSON", count - shown))
}

/// Such as `12`, `12+` or `some`.
fn number_of<'a>(fall_backs: impl Iterator<Item = &'a FallBack> + Clone) -> String {
    let calls: u64 = fall_backs.clone().map(|it| it.calls).sum();
    match (
        calls,
        fall_backs.into_iter().any(|it| it.has_uncounted_calls),
    ) {
        (0, true) => "some".into(),
        (_, true) => format!("{calls}+"),
        (_, false) => calls.to_string(),
    }
}

impl Report {
    /// The whole report.
    pub fn to_text(&self) -> String {
        let mut lines = vec![format!("te-overlap {}: {}", self.version, self.headline())];
        // Those that fall back, and then the busiest, are the last to be left out.
        let mut shown = Vec::from_iter(&self.layers);
        shown.sort_by_key(|layer| (layer.not_overlapped.is_empty(), Reverse(layer.calls())));
        shown.truncate(MAX_LAYERS);
        shown.sort_by_key(|layer| &layer.name);
        lines.extend(shown.into_iter().flat_map(Layer::lines));
        lines.extend(left_out(self.layers.len(), MAX_LAYERS, "layers"));

        let watched = Vec::from_iter(self.groups.iter().filter(|it| it.watched_seconds > 0.0));
        lines.extend(watched.iter().take(MAX_GROUPS).flat_map(|it| it.lines()));
        lines.extend(left_out(watched.len(), MAX_GROUPS, "groups"));
        if watched.iter().any(|group| group.has_waited()) {
            lines.push(format!(
                "Waits are sampled every {TICK:?}. A GEMM may hide a short wait, so \"waited for\" is \
                 the most that was lost.\n\"Stalled\" is the part of it in waits that outlasted a sample."
            ));
        }
        lines.join("\n")
    }

    /// The first rank's lines at the end of a job.
    pub(super) fn summary(&self) -> Vec<String> {
        let mut lines = vec![self.headline()];
        let fall_backs = (self.layers.iter())
            .flat_map(|layer| layer.not_overlapped.iter().map(move |it| (layer, it)));
        let mut reasons = Vec::from_iter(fall_backs.into_group_map_by(|(_, it)| &it.reason));
        reasons.sort_by_key(|(reason, all)| {
            let calls: u64 = all.iter().map(|(_, it)| it.calls).sum();
            (Reverse(calls), *reason)
        });
        for (reason, all) in reasons.iter().take(MAX_NAMED) {
            let layers = some_of(all.iter().map(|(layer, _)| layer.name.clone()));
            let calls = number_of(all.iter().map(|(_, it)| *it));
            lines.push(format!("{calls} not overlapped in {layers}: {reason}"));
        }
        if reasons.len() > MAX_NAMED {
            lines.push("TE_OVERLAP_REPORT=text gives the other reasons".into());
        }
        lines.extend(slow_ranks(self.groups.iter()));
        lines
    }

    /// What a later rank has to say at the end of a job. Each group's first rank speaks for it.
    pub(super) fn summary_of_later_rank(&self) -> Vec<String> {
        slow_ranks(self.groups.iter().filter(|group| group.is_led_here()))
    }

    fn headline(&self) -> String {
        let paths = self.layers.iter().flat_map(|layer| &layer.overlapped);
        let fall_backs = self.layers.iter().flat_map(|layer| &layer.not_overlapped);
        let rank = (self.rank).map_or(String::new(), |rank| format!(" on rank {rank}"));
        if self.overlapped == 0 {
            let is_unexplained = self.layers.is_empty() && self.groups.is_empty();
            let advice = is_unexplained.then(|| format!(". {NOT_SET_UP}"));
            return format!("no call was overlapped{rank}{}", advice.unwrap_or_default());
        }
        let sum = |chosen: &dyn Fn(&Path) -> bool| -> u64 {
            (paths.clone().filter(|it| chosen(it)).map(|it| it.calls)).sum()
        };
        let transports = paths.clone().map(|path| &path.transport).unique();
        let mut line = format!(
            "{} overlapped{rank} ({} with the fused GEMM) over {}, and {} did not",
            counted(self.overlapped, "call"),
            sum(&|path| path.gemm.as_deref() == Some(Path::FUSED)),
            transports.sorted().join(" and "),
            number_of(fall_backs),
        );
        if self.checked > 0 {
            line += &format!("; {} checked", self.checked);
        }
        line
    }
}

fn slow_ranks<'a>(groups: impl Iterator<Item = &'a Group>) -> Vec<String> {
    let of_group = |group: &'a Group| {
        let slow = group.by_delay().filter(|member| member.is_slow);
        slow.map(|member| {
            format!(
                "rank {} was slow ({}): its group waited for it {:.1} s of {:.1} s. Of that, {:.1} s \
                 were stalls, and GEMMs may have hidden the rest",
                member.rank,
                member.place,
                member.waited_for_seconds,
                group.watched_seconds,
                member.stalled_seconds
            )
        })
    };
    groups.flat_map(of_group).take(MAX_NAMED).collect()
}

impl Layer {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.name.clone()];
        for path in &self.overlapped {
            let gemm = path.gemm.as_ref().map(|gemm| format!("{gemm} GEMM"));
            let mut words = [Some(&path.operation), gemm.as_ref(), Some(&path.transport)]
                .into_iter()
                .flatten();
            lines.push(format!("{:>10}  {}", path.calls, words.join(", ")));
        }
        for fall_back in &self.not_overlapped {
            let calls = number_of([fall_back].into_iter());
            lines.push(format!("{calls:>10}  NOT overlapped: {}", fall_back.reason));
        }
        if self.checked > 0 {
            lines.push(format!("{:>10}  checked", self.checked));
        }
        if !self.waits.is_empty() {
            let total: f64 = self.waits.iter().map(|wait| wait.seconds).sum();
            let peers =
                (self.waits.iter()).map(|it| format!("rank {} {:.2} s", it.rank, it.seconds));
            lines.push(format!("{total:>8.2} s  waiting: {}", some_of(peers)));
        }
        lines
    }
}

impl Group {
    fn has_waited(&self) -> bool {
        self.ranks.iter().any(|it| it.waited_for_seconds > 0.0)
    }

    /// The ranks that have been waited for, the longest first.
    fn by_delay(&self) -> impl ExactSizeIterator<Item = &Member> {
        let awaited = self.ranks.iter().filter(|it| it.waited_for_seconds > 0.0);
        awaited.sorted_by(|one, other| other.waited_for_seconds.total_cmp(&one.waited_for_seconds))
    }

    fn lines(&self) -> Vec<String> {
        let (ranks, watched) = (self.ranks.len(), self.watched_seconds);
        let title = format!(
            "The group of {}, over {watched:.1} s",
            counted(ranks as u64, "rank")
        );
        if !self.has_waited() {
            return vec![format!("{title}: no wait was seen")];
        }
        let mut lines = vec![title, "  rank  waited for         stalled   longest".into()];
        lines.extend(self.by_delay().take(MAX_RANKS).map(|member| {
            format!(
                "{:>6} {:>9.2} s {:>3.0}% {:>8.2} s {:>7.2} s  {}{}",
                member.rank,
                member.waited_for_seconds,
                100.0 * member.waited_for_seconds / watched,
                member.stalled_seconds,
                member.longest_stall_seconds,
                if member.is_slow { "SLOW  " } else { "" },
                member.place
            )
        }));
        lines.extend(left_out(self.by_delay().len(), MAX_RANKS, "ranks"));
        if !self.sees_all_ranks {
            lines.push(
                "Between hosts or over NCCL a rank sees only its own waits, which over NCCL include \
                 the transfers.\nA peer above may itself have been waiting, so compare the ranks' \
                 reports: a slow rank waits least."
                    .into(),
            );
        }
        lines
    }
}
