//! A rank of a Python job is no longer watched.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::finding;
use crate::protocol::{Fact, Finding};

pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = (u32, &'a String)> {
    evidence.facts.iter().filter_map(|&(rank, fact)| match fact {
        Fact::AgentOff { reason } => Some((rank, reason)),
        _ => None,
    })
}

pub fn describe((rank, reason): (u32, &String), _: &Evidence) -> Finding {
    let remedy = "the job goes on unwatched; please report this, with torch's version";
    Finding { rank: Some(rank), ..finding(reason.clone(), remedy) }
}
