//! Whether a Python job whose ranks all stand still is stuck, and who waits for whom.

use std::collections::BTreeMap;

use crate::profile::{Profile, stats};
use crate::protocol::{Frame, Phase, Position, State};
use crate::text::rank_list;

const SHORTEST_STALL_NS: u64 = 10_000_000_000;
const USUAL_STEPS_IN_A_STALL: u64 = 3;
const RECENT_STEPS: usize = 15;
/// How long a rank may wait while it saves or compiles, or compute between two steps.
const LONGEST_PAUSE_NS: u64 = 60_000_000_000;
const LONGEST_UNSEEN_PAUSE_NS: u64 = 300_000_000_000;
const COMPILERS: [&str; 6] = [
    "/_dynamo/convert_frame.py",
    "/_inductor/compile_fx.py",
    "/_inductor/async_compile.py",
    "/triton/compiler/",
    "/triton/runtime/autotuner.py",
    "/utils/cpp_extension.py",
];

pub struct Standstill<'a> {
    /// The ranks that wait for no other.
    pub late: Vec<&'a Position>,
    /// The ranks that wait, grouped by what they wait in. The likeliest culprits come first.
    pub sides: Vec<Vec<&'a Position>>,
    pub usual_ns: Option<u64>,
}

impl<'a> Standstill<'a> {
    pub fn of(profile: &'a Profile) -> Option<Self> {
        let positions = profile.health.standstill();
        let recent = profile.series.steps.iter().rev().take(RECENT_STEPS);
        let usual_ns = stats::median(recent.map(|step| step.training_ns() as f64));
        let usual_ns = usual_ns.map(|time| time as u64);
        let limit_ns = usual_ns.unwrap_or(0).saturating_mul(USUAL_STEPS_IN_A_STALL);
        let limit_ns = limit_ns.max(SHORTEST_STALL_NS);
        let (waiting, late): (Vec<_>, Vec<_>) =
            positions.iter().partition(|it| it.waiting().is_some() && !it.is_suspended);
        // A job that was stuck when dstop joined it has begun, though no step of it was seen.
        let has_stood_long = |it: &Position| it.is_followed && it.still_ns >= LONGEST_PAUSE_NS;
        let has_begun = !profile.series.steps.is_empty()
            || (profile.run.joined == Some(true) && positions.iter().any(has_stood_long));
        let stands = |it: &&Position| it.still_ns >= limit_ns;
        // Ranks that all wait at the start may be waiting for one that is still importing.
        let is_awaited_idle = |it: &&Position| has_begun || it.idle_ns >= limit_ns;
        let is_stuck = !positions.is_empty()
            && profile.state() != State::Paused
            && waiting.iter().chain(&late).all(stands)
            && late.iter().all(|it| !is_at_work(it, has_begun, limit_ns))
            && (!late.is_empty() || waiting.iter().any(is_awaited_idle));
        let mut sides = BTreeMap::<_, Vec<_>>::new();
        for position in waiting {
            let number = position.collective.as_ref().map(|it| (&it.group, it.sequence));
            let line = line_of_wait(position).map(Frame::to_string);
            sides.entry((position.waiting(), number, line)).or_default().push(position);
        }
        let mut sides: Vec<_> = sides.into_values().collect();
        sides.sort_by_key(|side| (side.len(), side[0].point.is_in_every_step()));
        is_stuck.then_some(Self { late, sides, usual_ns })
    }
}

/// Whether the ranks in view all wait, perhaps for one out of view that only saves or evaluates.
pub fn may_await_unseen_rank(profile: &Profile) -> bool {
    let positions = profile.health.standstill();
    let ended = profile.health.endings().iter().filter(|it| !it.is_worker).count();
    let world = profile.first_rank().map_or(usize::MAX, |rank| rank.hello.world as usize);
    Standstill::of(profile).is_some_and(|it| it.late.is_empty())
        && positions.len() + ended < world
        && positions.iter().any(|it| it.still_ns < LONGEST_UNSEEN_PAUSE_NS)
}

/// Whether a rank that begins nothing new is still getting something done.
fn is_at_work(position: &Position, has_begun: bool, limit_ns: u64) -> bool {
    let Position { point, stack, idle_ns, quiet_ns, .. } = position;
    let blocked_ns = *idle_ns.min(quiet_ns);
    let is_saving = |frame: &Frame| frame.function.split('_').any(|word| word == "save");
    let is_compiling = |frame: &Frame| COMPILERS.iter().any(|it| frame.file.contains(it));
    let is_in_own_module = point.module.is_some() && stack.last().is_some_and(Frame::is_users);
    match point.phase {
        _ if position.is_suspended => false,
        _ if position.is_between_tasks() => true,
        Some(Phase::Checkpoint | Phase::Compile) => blocked_ns < LONGEST_PAUSE_NS,
        _ if stack.iter().any(|it| is_saving(it) || is_compiling(it)) => {
            blocked_ns < LONGEST_PAUSE_NS
        }
        _ if is_in_own_module => false,
        _ if position.is_spinning => *quiet_ns < limit_ns,
        // Loading, a first step and an evaluation's metrics may all compute for long.
        Some(Phase::Evaluation) => blocked_ns < limit_ns,
        _ if !(has_begun && position.is_followed) => blocked_ns < limit_ns,
        // Work between steps looks like an endless loop, and is far more common.
        Some(Phase::Other) if position.still_ns < LONGEST_PAUSE_NS => blocked_ns < limit_ns,
        None | Some(Phase::Other | Phase::Data) => *quiet_ns < limit_ns,
        _ => false,
    }
}

/// The stack that began a rank's collective, or else the one that waits for it.
pub fn stack_of_wait(position: &Position) -> &[Frame] {
    let begun = position.collective.as_ref().map(|it| &it.stack).filter(|it| !it.is_empty());
    begun.unwrap_or(&position.stack)
}

fn line_of_wait(position: &Position) -> Option<&Frame> {
    Frame::source_in(stack_of_wait(position))
}

/// `ranks 1-2 wait in all_reduce #44 of group default at train.py:56`.
pub fn describe_side(side: &[&Position]) -> String {
    let first = side[0];
    let verb = if side.len() == 1 { "waits" } else { "wait" };
    let (who, operation) = (rank_list(side.iter().map(|it| it.rank)), first.waiting());
    let number =
        first.collective.as_ref().map(|it| format!(" #{} of group {}", it.sequence, it.group));
    let line = line_of_wait(first).map(|line| format!(" at {}", line.short()));
    let [number, line] = [number, line].map(Option::unwrap_or_default);
    let mut below_line = stack_of_wait(first).iter().rev().take_while(|frame| !frame.is_users());
    let is_ddps = below_line.any(|it| it.file.ends_with("/nn/parallel/distributed.py"));
    let whose = if is_ddps { "DDP's own " } else { "" };
    format!("{who} {verb} in {whose}{}{number}{line}", operation.unwrap_or_default())
}
