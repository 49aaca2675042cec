//! No rank moves: which rank is late, where it is, and who waits for it.

use crate::diagnose::evidence::Evidence;
use crate::diagnose::first_cause::left_early;
use crate::diagnose::late_ranks::{is_silent, late_ranks, waiters};
use crate::diagnose::standstill::{Standstill, describe_side, stack_of_wait};
use crate::diagnose::wording::{at_point, error};
use crate::protocol::{Finding, Frame, Heartbeats, Position};
use crate::text::rank_list;
use crate::units::duration;

pub enum Symptom<'a> {
    /// A late rank of the engine; `None` means that all wait for each other.
    EngineRank(Option<u32>),
    Job(Standstill<'a>),
}

pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = Symptom<'a>> {
    let profile = evidence.profile;
    // Ranks that all wait, but not alike, are a `collective_mismatch`.
    let is_stall = |it: &Standstill| {
        !it.late.is_empty() || (it.sides.len() == 1 && left_early(profile).next().is_none())
    };
    let job = Standstill::of(profile).filter(is_stall).map(Symptom::Job);
    late_ranks(profile).into_iter().map(Symptom::EngineRank).chain(job)
}

pub fn describe(symptom: Symptom, evidence: &Evidence) -> Finding {
    let Standstill { mut late, sides, usual_ns } = match symptom {
        Symptom::EngineRank(rank) => {
            return of_engine(rank, &evidence.profile.liveness.heartbeats);
        }
        Symptom::Job(standstill) => standstill,
    };
    let usual = usual_ns.map_or(String::new(), |it| format!(" (a step takes {})", duration(it)));
    // Of several late ranks, the one with the rarest stack is the likeliest cause.
    let alike =
        |it: &Position, all: &[&Position]| all.iter().filter(|o| o.stack == it.stack).count();
    let Some(&first) = late.iter().min_by_key(|it| alike(it, &late)) else {
        let (waiter, side) = (sides[0][0], describe_side(&sides[0]));
        let message =
            format!("No rank here has moved for {}{usual}: {side}.", duration(waiter.still_ns));
        let lost = evidence.profile.health.lost_hosts().next();
        let remedy = match lost {
            Some(host) => format!("Look at host {}, which is out of contact.", host.name),
            None if evidence.profile.health.hosts().is_empty() => {
                "No rank on this host is late: look at the other hosts and the network, or for a \
                 rank that never started."
                    .into()
            }
            None => "No watched rank is late: look at the network between the hosts.".into(),
        };
        let finding = error(message, remedy).with_stack(stack_of_wait(waiter));
        let rank = lost.and_then(|host| host.ranks.first().copied());
        return Finding { rank, step: waiter.point.step, ..finding };
    };
    late.retain(|it| it.rank != first.rank);
    let (doing, remedy) = doing(first);
    let point = first.on_gpu.as_ref().unwrap_or(&first.point);
    // A silent rank cannot say its step, nor report the last ones that it finished.
    let reported = evidence.profile.ranks.get(&first.rank).map(|it| it.step);
    let place = match (reported.filter(|_| first.point.step.is_none()), &first.point.module) {
        (Some(step), None) => format!("after step {step}"),
        (Some(step), Some(_)) => format!("after step {step}, {}", at_point(&first.point)),
        (None, _) => at_point(&first.point),
    };
    let (rank, time) = (first.rank, duration(first.still_ns));
    let mut message = format!("Rank {rank} has not moved for {time}{usual}, {place}: {doing}.");
    if !late.is_empty() {
        message += &format!(" Also stuck: {}.", rank_list(late.iter().map(|it| it.rank)));
    }
    if !sides.is_empty() {
        let sides: Vec<_> = sides.iter().take(3).map(|side| describe_side(side)).collect();
        message += &format!(" Meanwhile {}.", sides.join("; "));
    }
    let stack = first.workers.first().map_or(&first.stack, |worker| &worker.stack);
    let finding = error(message, remedy).on(rank, point).with_stack(stack);
    Finding { step: first.point.step, ..finding }
}

fn doing(position: &Position) -> (String, &'static str) {
    let line = |stack: &[Frame]| match Frame::source_in(stack) {
        Some(line) => format!(" at {}", line.short()),
        None => position.unreadable.as_ref().map_or(String::new(), |why| format!(" ({why})")),
    };
    let at = line(&position.stack);
    let is_busy = position.idle_ns < position.still_ns / 2;
    let (state, remedy) = match is_busy {
        true => ("computes", "Look for a loop that never ends there."),
        false => {
            ("is blocked", "Find what that line waits for: a lock, a queue, a disk or a server.")
        }
    };
    match (position.workers.first(), &position.on_gpu) {
        _ if position.is_suspended => (
            format!("its process is stopped{at}"),
            "Continue it with SIGCONT, or detach the debugger.",
        ),
        (Some(worker), _) => {
            let (pid, at) = (worker.pid, line(&worker.stack));
            (format!("it waits for its loader, whose worker (pid {pid}) {state}{at}"), remedy)
        }
        (_, Some(gpu)) => (
            format!("it waits{at} for its GPU, which is still {}", at_point(gpu)),
            "A kernel does not end: run with CUDA_LAUNCH_BLOCKING=1 to stop at its line.",
        ),
        _ if position.is_silent => {
            (format!("it {state} in native code that holds Python's lock{at}"), remedy)
        }
        _ => (format!("it {state}{at}"), remedy),
    }
}

fn of_engine(rank: Option<u32>, heartbeats: &Heartbeats) -> Finding {
    let Heartbeats { step, taken_ns, usual_ns, ranks } = heartbeats;
    let late = ranks.iter().find(|it| Some(it.0) == rank);
    let (cause, remedy) = match late {
        Some(late @ (rank, quiet_ns, _)) if is_silent(late) => (
            format!("rank {rank} has been silent for {}", duration(*quiet_ns)),
            "see whether its process is stopped or swapping, or its host is cut off",
        ),
        Some((rank, ..)) => (
            format!("rank {rank} is still computing or reading data"),
            "look for another load on its cores, GPU or disk",
        ),
        None => ("every rank waits for another".into(), "check the network between the hosts"),
    };
    let usual = usual_ns.map_or(String::new(), |usual| format!(" (usually {})", duration(usual)));
    let (taken, waiters) = (duration(*taken_ns), waiters(ranks));
    let message = format!("{cause}: step {step} has taken {taken}{usual}{waiters}");
    let module = late.and_then(|(.., activity)| activity.as_ref()?.module.clone());
    Finding { module, rank, step: Some(*step), ..error(message, remedy) }
}
