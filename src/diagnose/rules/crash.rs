//! A rank has raised an exception, exited with a failure or been killed.

use signal_hook::consts::{SIGKILL, SIGTERM};

use crate::diagnose::ending::{blame, blamed_rank};
use crate::diagnose::evidence::Evidence;
use crate::diagnose::first_cause::{FirstCause, first_cause};
use crate::diagnose::wording::{at_point, error, first_line};
use crate::protocol::{Ending, Exit, Finding};
use crate::text::signal_name;

pub enum Symptom<'a> {
    Process(&'a Ending),
    EngineRank(u32),
}

/// Running out of memory has a rule of its own.
pub fn check<'a>(evidence: &Evidence<'a>) -> Option<Symptom<'a>> {
    if let Some((rank, process)) = blamed_rank(evidence.profile) {
        return (!process.ran_out_of_memory()).then_some(Symptom::EngineRank(rank));
    }
    let FirstCause::Died(ending) = first_cause(evidence.profile)? else { return None };
    let out_of_memory = ending.exit == Some(Exit::OutOfMemory)
        || ending.raised.as_ref().is_some_and(|raised| raised.out_of_memory);
    (!out_of_memory).then_some(Symptom::Process(ending))
}

pub fn describe(symptom: Symptom, evidence: &Evidence) -> Finding {
    let ending = match symptom {
        Symptom::Process(ending) => ending,
        Symptom::EngineRank(rank) => {
            let remedy = "Mend the cause, and go on from the last checkpoint with --resume.";
            return blame(evidence.profile, rank, remedy);
        }
    };
    let Ending { rank, pid, last_point, .. } = ending;
    let who = match ending.is_worker {
        true => format!("A loader's worker (pid {pid}) of rank {rank}"),
        false => format!("Rank {rank}"),
    };
    if let Some(raised) = &ending.raised {
        let (name, text) = (&raised.type_name, first_line(&raised.message));
        let message = format!("{who} raised {name} {}: {text}", at_point(&raised.point));
        let remedy = match raised.lost_peer {
            true => "A collective failed, but no rank here ended first: look at the other hosts.",
            false => {
                "Mend the cause at this line; later errors of other ranks only follow from it."
            }
        };
        let finding = error(message.trim_end_matches([':', ' ']).into(), remedy);
        return finding.on(*rank, &raised.point).with_stack(&raised.stack);
    }
    let (how, remedy) = match ending.exit {
        Some(Exit::Code(code)) => (format!("exited with code {code}"), "See its last output."),
        Some(Exit::Signal(number @ (SIGKILL | SIGTERM))) => (
            format!("was killed by {}", signal_name(number)),
            "Look for who sent the signal: a scheduler's limit on time or memory is the usual cause.",
        ),
        Some(Exit::Signal(number)) => (
            format!("was killed by {}", signal_name(number)),
            "Native code failed under this line: see its last output, and the library's version.",
        ),
        _ => ("has gone without a word".into(), "See whether something killed its process."),
    };
    if ending.stack.is_empty() {
        let seen = last_point.step.map(|_| format!("; it was last seen {}", at_point(last_point)));
        let finding = error(format!("{who} {how}{}.", seen.unwrap_or_default()), remedy);
        // The last heartbeat's line may be a second old, so it is no cause to point at.
        let stack = ending.last_stack.clone();
        return Finding { rank: Some(*rank), stack, ..finding };
    }
    let step = Some(evidence.profile.step).filter(|&step| step > 0);
    let when = step.map_or(String::new(), |step| format!(" after step {step}"));
    let finding =
        Finding { rank: Some(*rank), step, ..error(format!("{who} {how}{when}."), remedy) };
    finding.with_stack(&ending.stack)
}
