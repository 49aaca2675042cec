//! A step that takes far too long: which rank is late, and who waits for it.

use std::collections::BTreeMap;

use super::{Evidence, Finding, Profile, finding};
use crate::protocol::{Activity, Heartbeats};
use crate::units::duration;

/// How far past its usual time a step may go, on top of a quarter of that time.
const GRACE_NS: u64 = 3_000_000_000;
/// A rank is silent after this long, which is ten heartbeats.
const SILENCE_NS: u64 = 2_000_000_000;
const MOST_NAMED: usize = 8;

type Heartbeat = (u32, u64, Option<Activity>);

pub fn check(evidence: &Evidence) -> Vec<Option<u32>> {
    late_ranks(evidence.profile)
}

/// The late ranks; `None` means that all wait for each other. Cheap enough for every tick.
pub fn late_ranks(profile: &Profile) -> Vec<Option<u32>> {
    let Heartbeats { taken_ns, usual_ns, ranks, .. } = &profile.liveness().heartbeats;
    if *taken_ns < usual_ns.map_or(0, |usual| usual.saturating_mul(5) / 4) + GRACE_NS {
        return Vec::new();
    }
    let those = |test: fn(&Heartbeat) -> bool| -> Vec<_> {
        ranks.iter().filter(|it| test(it)).map(|it| Some(it.0)).take(MOST_NAMED).collect()
    };
    let silent = those(is_silent);
    if !silent.is_empty() || usual_ns.is_none() || those(|it| waiting(it).is_some()).is_empty() {
        return silent;
    }
    let busy = those(|it| waiting(it).is_none());
    if busy.is_empty() { vec![None] } else { busy }
}

/// Whether a rank has gone quiet. A source that sends no heartbeats never counts as silent.
fn is_silent((_, quiet_ns, activity): &Heartbeat) -> bool {
    activity.is_some() && *quiet_ns > SILENCE_NS
}

fn waiting((.., activity): &Heartbeat) -> Option<&str> {
    activity.as_ref()?.waiting.as_deref()
}

pub fn describe(rank: Option<u32>, evidence: &Evidence) -> Finding {
    let Heartbeats { step, taken_ns, usual_ns, ranks } = &evidence.profile.liveness().heartbeats;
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
    Finding { module, rank, ..finding(message, remedy) }
}

/// Says who waits where: `; rank 0 waits in gather; ranks 2, 3 wait in receive`.
fn waiters(ranks: &[Heartbeat]) -> String {
    let mut by_operation = BTreeMap::<_, Vec<_>>::new();
    for heartbeat in ranks.iter().filter(|it| !is_silent(it)) {
        if let Some(operation) = waiting(heartbeat) {
            by_operation.entry(operation).or_default().push(heartbeat.0.to_string());
        }
    }
    let clause = |(operation, ranks): (&str, Vec<String>)| match ranks.len() {
        1 => format!("; rank {} waits in {operation}", ranks[0]),
        ..=MOST_NAMED => format!("; ranks {} wait in {operation}", ranks.join(", ")),
        many => format!("; {many} ranks wait in {operation}"),
    };
    by_operation.into_iter().map(clause).collect()
}
