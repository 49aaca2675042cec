//! The same foreign hook, registered more than once in one place.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, quote_hook, quote_module};
use crate::protocol::{CountedHook, Finding};

pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = &'a CountedHook> {
    evidence.facts.iter().filter_map(|(_, fact)| fact.try_as_duplicate_hooks_ref()).flatten()
}

pub fn describe(CountedHook { hook, count, .. }: &CountedHook, _: &Evidence) -> Finding {
    let (name, kind, module) = (quote_hook(hook), &hook.kind, quote_module(&hook.module));
    let message = format!("{name} is registered {count} times as a {kind} hook of {module}");
    let remedy = "register it once; a module that several parents share is reached through each";
    Finding { module: Some(hook.module.clone()), ..finding(message, remedy) }
}
