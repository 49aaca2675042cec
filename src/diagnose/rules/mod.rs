//! One rule a file, named after its kind of finding. Its `check` gives the symptoms, in any type
//! that can be iterated, and its `describe` puts one of them into words.

use super::evidence::Evidence;
use crate::profile::Profile;
use crate::protocol::Finding;

/// The most findings of one kind. The earliest are kept, since later faults tend to follow them.
const FINDINGS_OF_A_KIND: usize = 32;

macro_rules! rules {
    ($($kind:ident,)*) => {
        $(mod $kind;)*

        pub const KINDS: &[&str] = &[$(stringify!($kind)),*];

        fn present(profile: &Profile) -> Vec<Finding> {
            let evidence = Evidence::new(profile);
            [$({
                let symptoms = $kind::check(&evidence).into_iter();
                distinct(stringify!($kind), symptoms.map(|it| $kind::describe(it, &evidence)))
            }),*].concat()
        }
    };
}

// Findings of equal severity are listed in this order.
rules! {
    host_lost,
    crash,
    out_of_memory,
    collective_mismatch,
    stall,
    non_finite,
    memory_growth,
    checkpoint_failed,
    replicas_differ,
    same_data,
    not_updated,
    no_gradient,
    stale_gradients,
    eval_mode,
    agent_off,
    duplicate_hook,
    hook_growth,
    zero_hooks_lost,
    loss_spike,
    validation_rising,
    straggler,
    recompile,
    slow_steps,
    unbalanced_stages,
    large_bubble,
    slow_gathers,
    waiting_on_data,
    outside_model,
    host_syncs,
    costly_hook,
}

/// The findings, worst first, and then those that are past.
pub fn findings(profile: &Profile) -> Vec<Finding> {
    let mut findings = present(profile);
    findings.sort_by_key(|finding| finding.severity);
    for finding in &mut findings {
        finding.host = finding.rank.and_then(|rank| host_of(profile, rank));
        finding.excerpt =
            finding.source.as_ref().and_then(|it| profile.health.excerpts.get(it)).cloned();
    }
    let has_gone = |past: &&Finding| findings.iter().all(|it| it.subject() != past.subject());
    let past: Vec<_> = profile.health.past_findings.iter().filter(has_gone).cloned().collect();
    [findings, past].concat()
}

/// A rank's host, if the job has several.
fn host_of(profile: &Profile, rank: u32) -> Option<String> {
    let listed = profile.health.hosts().iter().find(|host| host.ranks.contains(&rank));
    let name = listed.map(|host| &host.name).or(profile.hello(rank).map(|hello| &hello.host))?;
    let of_ranks = profile.ranks.values().map(|rank| &rank.hello.host);
    let mut all = profile.health.hosts().iter().map(|host| &host.name).chain(of_ranks);
    all.any(|other| other != name).then(|| name.clone())
}

/// Keeps only the last of the findings that are about the same module and rank.
fn distinct(kind: &str, found: impl Iterator<Item = Finding>) -> Vec<Finding> {
    let mut kept = Vec::<Finding>::new();
    for finding in found.map(|finding| Finding { kind: kind.into(), ..finding }) {
        match kept.iter().position(|old| old.subject() == finding.subject()) {
            Some(place) => kept[place] = finding,
            None => kept.extend((kept.len() < FINDINGS_OF_A_KIND).then_some(finding)),
        }
    }
    kept
}
