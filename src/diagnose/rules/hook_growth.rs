//! Foreign hooks that pile up in one place.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{finding, quote_hook, quote_module};
use crate::protocol::{CountedHook, Finding};

pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = &'a CountedHook> {
    evidence.facts.iter().filter_map(|(_, fact)| fact.try_as_growing_hooks_ref()).flatten()
}

pub fn describe(CountedHook { hook, count, first_count }: &CountedHook, _: &Evidence) -> Finding {
    let (name, kind, module) = (quote_hook(hook), &hook.kind, quote_module(&hook.module));
    let message = format!(
        "the {kind} hooks of {module} keep growing, from {first_count} to {count} so far; the \
         newest is {name}"
    );
    let remedy = "register it once, outside the loop, or call `remove()` on its handle";
    Finding { module: Some(hook.module.clone()), ..finding(message, remedy) }
}
