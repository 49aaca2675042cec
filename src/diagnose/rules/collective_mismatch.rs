//! Ranks wait in different collectives, or wait for a rank that has left.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::first_cause::{FirstCause, first_cause, left_early};
use crate::diagnose::standstill::{Standstill, describe_side, stack_of_wait};
use crate::diagnose::wording::error;
use crate::protocol::{Ending, Finding, Frame};
use crate::units::duration;

const SIDES_NAMED: usize = 4;

pub enum Symptom<'a> {
    Differ(Standstill<'a>),
    /// The rank that has left, what the others do, and the stack of one of them.
    Left(&'a Ending, String, &'a [Frame]),
}

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<Symptom<'a>> {
    let Some(standstill) = Standstill::of(evidence.profile) else {
        let FirstCause::Left(left, waiter) = first_cause(evidence.profile)? else { return None };
        let stack = &waiter.raised.as_ref()?.stack;
        let line =
            Frame::source_in(stack).map_or(String::new(), |it| format!(" at {}", it.short()));
        return Some(Symptom::Left(
            left,
            format!("rank {}'s collective{line} failed", waiter.rank),
            stack,
        ));
    };
    if !standstill.late.is_empty() {
        return None;
    }
    match left_early(evidence.profile).next() {
        Some(left) => {
            let stack = stack_of_wait(standstill.sides[0][0]);
            Some(Symptom::Left(left, sides(&standstill), stack))
        }
        None => (standstill.sides.len() > 1).then_some(Symptom::Differ(standstill)),
    }
}

fn sides(standstill: &Standstill) -> String {
    let mut sides: Vec<_> = standstill.sides.iter().map(|side| describe_side(side)).collect();
    if sides.len() > SIDES_NAMED {
        sides.splice(SIDES_NAMED.., ["others wait elsewhere".into()]);
    }
    sides.join("; ")
}

pub fn describe(symptom: Symptom, evidence: &Evidence) -> Finding {
    match symptom {
        Symptom::Differ(standstill) => {
            let odd = standstill.sides[0][0];
            let (time, sides) = (duration(odd.still_ns), sides(&standstill));
            let message = format!("Ranks have been in different collectives for {time}: {sides}.");
            let remedy = "Have every rank call the same collectives in the same order: look for \
                          a condition on the rank, or for uneven numbers of batches.";
            error(message, remedy).on(odd.rank, &odd.point).with_stack(stack_of_wait(odd))
        }
        Symptom::Left(left, others, stack) => {
            let step = evidence.profile.ranks.get(&left.rank).map(|rank| rank.step);
            let when = step.map_or(String::new(), |step| format!(" after step {step}"));
            let message = format!("Rank {} has left{when} with no error, and {others}.", left.rank);
            let remedy = "Give every rank the same number of batches, and have all stop together.";
            Finding { rank: Some(left.rank), step, ..error(message, remedy) }.with_stack(stack)
        }
    }
}
