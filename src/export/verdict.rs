//! The few lines with which a headless run ends: where its time went, its memory, its findings.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::plain;
use crate::profile::{Snapshot, TimeSpent};
use crate::protocol::{Finding, Severity};
use crate::units::{bytes, duration, percent};

/// A part of the run that is smaller than this goes unnamed.
const LEAST_SHARE: f64 = 0.005;
const FINDINGS_LISTED: usize = 5;
const OPERATIONS_LISTED: usize = 3;

pub fn lines(snapshot: &Snapshot) -> Vec<String> {
    let Some(spent) = &snapshot.time_spent else { return Vec::new() };
    let mut lines = vec![time(spent)];
    lines.extend(uncounted_work(snapshot));
    lines.extend(memory(snapshot));
    lines.extend(snapshot.findings.is_empty().then(|| "findings: none".into()));
    let listed = snapshot.findings.iter().take(FINDINGS_LISTED);
    lines.extend(listed.map(|finding| format!("findings: {}", label(finding))));
    let rest = snapshot.findings.len().saturating_sub(FINDINGS_LISTED);
    lines.extend((rest > 0).then(|| format!("findings: and {rest} more")));
    lines
}

/// The name, the time and the share of each part of the run that is worth naming, largest first.
pub fn parts_of_time(spent: &TimeSpent) -> Vec<(&'static str, u64, f64)> {
    let mut parts: Vec<_> = spent.phases.iter().map(|(phase, &ns)| (phase.name(), ns)).collect();
    parts.push(("start-up", spent.start_up_ns));
    let known_ns = parts.iter().map(|part| part.1).fold(0, u64::saturating_add);
    parts.push(("outside any step", spent.total_ns.saturating_sub(known_ns)));
    parts.sort_by_key(|&(_, time_ns)| Reverse(time_ns));
    let share = |time_ns: u64| time_ns as f64 / spent.total_ns.max(known_ns) as f64;
    parts
        .into_iter()
        .map(|(name, ns)| (name, ns, share(ns)))
        .filter(|it| it.2 >= LEAST_SHARE)
        .collect()
}

fn time(spent: &TimeSpent) -> String {
    let garbage = spent
        .garbage_ns
        .map(|it| it as f64 / spent.total_ns as f64)
        .filter(|&it| it >= LEAST_SHARE);
    let garbage = garbage
        .map_or(String::new(), |it| format!("; within those, garbage collection {}", percent(it)));
    let parts = parts_of_time(spent)
        .into_iter()
        .map(|(name, _, share)| format!("{name} {}", percent(share)));
    format!(
        "time: {} in all: {}{garbage}",
        duration(spent.total_ns),
        Vec::from_iter(parts).join(", ")
    )
}

/// Says why the run's FLOP/s are a lower bound, if they are.
fn uncounted_work(snapshot: &Snapshot) -> Option<String> {
    let rates = Some(&snapshot.rates).filter(|rates| rates.lower_bound)?;
    let figures =
        Vec::from_iter(plain::flop_rate(rates).into_iter().chain(plain::utilisation(rates)));
    let ops = snapshot.modules.iter().flat_map(|module| &*module.ops);
    let names: BTreeSet<_> = ops.filter(|op| op.flops.is_none()).map(|op| &*op.name).collect();
    let listed = Vec::from_iter(names.iter().copied().take(OPERATIONS_LISTED)).join(", ");
    let what = match names.len() {
        0 => "some operations".into(),
        1..=OPERATIONS_LISTED => listed,
        count => format!("{listed} and {} more", count - OPERATIONS_LISTED),
    };
    Some(format!("work: {}; no FLOP formula for {what}", figures.join(", ")))
}

fn memory(snapshot: &Snapshot) -> Option<String> {
    let ranks = snapshot.ranks.iter();
    let gpu = ranks.clone().filter_map(|it| it.memory?.allocator).max_by_key(|it| it.peak);
    let gpu =
        gpu.map(|it| format!("{} of {} allocated on a GPU", bytes(it.peak), bytes(it.capacity)));
    let host = ranks.filter_map(|rank| rank.peak_resident).max();
    let host = host.map(|held| format!("{} resident between steps", bytes(held)));
    let parts: Vec<_> = gpu.into_iter().chain(host).collect();
    (!parts.is_empty()).then(|| format!("peak memory of a rank: {}", parts.join(", ")))
}

/// `stall · rank 1 · blocks.1.act · train.py:6`.
pub fn label(finding: &Finding) -> String {
    let parts = [
        Some(format!("{}{}", finding.kind, if finding.past { " (past)" } else { "" })),
        finding.culprit(),
        finding.module.clone().filter(|path| !path.is_empty()),
        finding.short_source().map(Into::into),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(" · ")
}

/// The finding that explains why the run has failed.
pub fn cause(snapshot: &Snapshot) -> Option<&Finding> {
    let is_fatal = |it: &&Finding| {
        !it.past
            && it.severity == Severity::Error
            && matches!(&it.kind[..], "host_lost" | "crash" | "out_of_memory")
    };
    snapshot.findings.iter().find(|it| is_fatal(it) || it.is_standstill())
}

/// A finding in full: its message, its line of source and its remedy.
pub fn in_full(finding: &Finding) -> Vec<String> {
    let code = finding.excerpt.as_ref().and_then(|it| it.text()).map(|code| format!(": {code}"));
    let source = finding.source.as_ref().map(|it| format!("  at {it}{}", code.unwrap_or_default()));
    let remedy = finding.remedy.as_ref().map(|remedy| format!("  → {remedy}"));
    let host = finding.host.as_ref().map(|host| format!("  on host {host}"));
    [Some(finding.message.clone()), host, source, remedy].into_iter().flatten().collect()
}
