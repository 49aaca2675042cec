//! One rule a file, named after its kind of finding. Its `check` gives the symptoms, in any type
//! that can be iterated, and its `describe` puts one of them into words.

pub use self::stall::late_ranks;
use super::evidence::Evidence;
use crate::profile::Profile;
use crate::protocol::{Finding, HookInfo};

/// The most findings of one kind. The earliest are kept, since later faults tend to follow them.
const FINDINGS_OF_A_KIND: usize = 32;

macro_rules! rules {
    ($($kind:ident,)*) => {
        $(mod $kind;)*

        pub fn findings(profile: &Profile) -> Vec<Finding> {
            let evidence = Evidence::new(profile);
            [$({
                let symptoms = $kind::check(&evidence).into_iter();
                distinct(stringify!($kind), symptoms.map(|it| $kind::describe(it, &evidence)))
            }),*].concat()
        }
    };
}

// Findings are listed in this order.
rules! {
    non_finite,
    stall,
    checkpoint_failed,
    no_gradient,
    agent_off,
    duplicate_hook,
    hook_growth,
    zero_hooks_lost,
    loss_spike,
    straggler,
    unbalanced_stages,
    large_bubble,
    slow_gathers,
    waiting_on_data,
    costly_hook,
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

/// A finding about no particular module or rank. The kind is filled in from the rule's name.
fn finding(message: String, remedy: impl Into<String>) -> Finding {
    Finding { kind: String::new(), module: None, rank: None, message, remedy: Some(remedy.into()) }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn quote_module(path: &str) -> String {
    if path.is_empty() { "the model".into() } else { format!("`{path}`") }
}

fn quote_hook(hook: &HookInfo) -> String {
    let source = hook.source.as_ref().map_or(String::new(), |source| format!(" ({source})"));
    format!("`{}`{source}", hook.function.as_deref().unwrap_or_default())
}
