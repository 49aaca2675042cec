//! DeepSpeed's ZeRO-3 has lost hooks, so weights stay gathered, or are never gathered.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, quote_module};
use crate::protocol::{Fact, Finding};

pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = (u64, u64, &'a str)> {
    evidence.facts.iter().filter_map(|&(_, fact)| match fact {
        Fact::LostZeroHooks { hooks, modules, first_module } => {
            Some((*hooks, *modules, first_module.as_deref()?))
        }
        _ => None,
    })
}

pub fn describe((hooks, modules, first): (u64, u64, &str), _: &Evidence) -> Finding {
    let name = quote_module(first);
    let message = format!(
        "{hooks} of ZeRO-3's hooks have vanished from {modules} of the modules, first from {name}"
    );
    let remedy = "find what removes them, often a helper for generation, and have it put them back";
    Finding { module: Some(first.into()), ..finding(message, remedy) }
}
