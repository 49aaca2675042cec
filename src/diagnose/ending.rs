//! Whether the ranks have ended, and which of them is to blame if they failed.

use signal_hook::consts::SIGKILL;

use super::wording;
use crate::error::{Failure, RunResult};
use crate::profile::{Liveness, Process, Profile};
use crate::protocol::{Activity, Cause, Exit, Finding, State};
use crate::text::signal_name;

/// How long after the first sign of trouble the other ranks may still report their own errors.
const GRACE_NS: u64 = 1_500_000_000;
const SILENCE_NS: u64 = 1_000_000_000;

/// How a rank went wrong, ordered so that the likeliest cause of a failed run comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    Killed,
    Failed,
    Exited,
    PeerLost,
}

/// The run's result, or `None` while its ranks still run or it is too early to blame one.
pub fn ending(profile: &Profile, ranks: u32, memory_remedy: &str) -> Option<RunResult> {
    let liveness @ Liveness { processes, tick_ns, .. } = &profile.liveness;
    let is_gone = |process: &Process| process.exit.is_some() && !process.connected;
    let over = (0..ranks).all(|rank| processes.get(&rank).is_some_and(is_gone));
    let Some(rank) = culprit(liveness) else { return over.then_some(Ok(())) };
    let troubled = processes.values().filter(|it| trouble(it).is_some());
    let since_ns = troubled.filter_map(|it| it.ended_ns).min()?;
    // The last output of a rank that never connected may still be on its way.
    let all_heard = over && profile.ranks.len() >= ranks as usize;
    (all_heard || tick_ns.abs_diff(since_ns) >= GRACE_NS)
        .then(|| Err(describe(profile, rank, memory_remedy)))
}

fn culprit(liveness: &Liveness) -> Option<u32> {
    let troubled = liveness.processes.iter().filter_map(|(&rank, it)| Some((trouble(it)?, rank)));
    let (trouble, rank) = troubled.min()?;
    Some(silent_rank(liveness).filter(|_| trouble == Trouble::PeerLost).unwrap_or(rank))
}

/// The rank of the engine that has made the run fail, unless the user's input did.
pub fn blamed_rank(profile: &Profile) -> Option<(u32, &Process)> {
    profile.failure.as_ref().filter(|failure| failure.code != 2)?;
    let rank = culprit(&profile.liveness)?;
    Some((rank, &profile.liveness.processes[&rank]))
}

/// The finding for a blamed rank, in the words of the run's failure.
pub fn blame(profile: &Profile, rank: u32, remedy: &str) -> Finding {
    let failure = profile.failure.as_ref().map_or("", |it| wording::first_line(&it.message));
    let module = profile.liveness.processes[&rank].activity.clone().and_then(|it| it.module);
    Finding { rank: Some(rank), module, ..wording::error(failure.into(), remedy) }
}

fn trouble(process: &Process) -> Option<Trouble> {
    match (&process.failure, process.exit) {
        (Some(_), _) if process.cause == Some(Cause::PeerLost) => Some(Trouble::PeerLost),
        (Some(_), _) => Some(Trouble::Failed),
        // A clean exit is judged once everything that the rank sent has been read.
        (None, Some(Exit::Code(0))) if process.done || process.connected => None,
        (None, Some(Exit::Code(_))) => Some(Trouble::Exited),
        (None, exit) => exit.map(|_| Trouble::Killed),
    }
}

/// Finds a rank that went silent. On another host, the process that would report it can die too.
fn silent_rank(liveness: &Liveness) -> Option<u32> {
    let silent = liveness.processes.iter().filter(|(_, it)| {
        it.exit.is_none() && !it.has_reported_its_end() && liveness.quiet_ns(it) > SILENCE_NS
    });
    silent.min_by_key(|(_, process)| process.heard_ns).map(|(&rank, _)| rank)
}

fn describe(profile: &Profile, rank: u32, remedy: &str) -> Failure {
    let process = &profile.liveness.processes[&rank];
    let who = match profile.hello(rank).map(|hello| &hello.host) {
        Some(host) if profile.ranks.values().any(|other| other.hello.host != *host) => {
            format!("rank {rank} on {host}")
        }
        _ => format!("rank {rank}"),
    };
    let location = location(process);
    let output: String = process.output.iter().map(|line| format!("\n  {line}")).collect();
    let output = if output.is_empty() { output } else { format!("; its last output:{output}") };
    let out_of_memory = process.ran_out_of_memory();
    let message = match (&process.failure, process.exit) {
        (Some(usage @ Failure { code: 2, .. }), _) => return usage.clone(),
        (Some(failure), _) => format!("{who} failed {location}: {failure}"),
        (_, Some(Exit::OutOfMemory)) => {
            format!("{who} ran out of memory {location}, and the kernel killed it (SIGKILL)")
        }
        (_, Some(Exit::Signal(SIGKILL))) => {
            let hint = "If nobody sent that, a memory limit is the usual cause";
            return Failure::run(format!(
                "{who} was killed by SIGKILL {location}\n{hint}: {remedy}"
            ));
        }
        (_, Some(Exit::Signal(signal))) => {
            format!("{who} was killed by {} {location}{output}", signal_name(signal))
        }
        (_, Some(Exit::Code(code))) => format!("{who} exited with code {code} {location}{output}"),
        (_, Some(Exit::Unreachable) | None) => {
            format!("{who} stopped answering {location}: it was killed, or its host is cut off")
        }
    };
    Failure::run(if out_of_memory { message + "\nTo need less memory, " + remedy } else { message })
}

fn location(process: &Process) -> String {
    let Activity { module, waiting, .. } = process.activity.clone().unwrap_or_default();
    let completed = process.step.saturating_sub(1);
    let when = match process.state {
        _ if process.done => return "after its last step".into(),
        State::Loading => return "while loading".into(),
        State::Paused => return format!("while paused after step {completed}"),
        State::Saving => return format!("while saving after step {completed}"),
        State::Validating => format!("while validating after step {completed}"),
        State::Generating => format!("while generating after step {completed}"),
        _ => format!("in step {}", completed + 1),
    };
    match (module.as_deref(), waiting) {
        (Some(""), _) => format!("{when}, last seen in the root module"),
        (Some(module), _) => format!("{when}, last seen in module {module}"),
        (None, Some(operation)) => format!("{when}, last seen between modules, in {operation}"),
        (None, None) => format!("{when}, last seen between modules"),
    }
}
