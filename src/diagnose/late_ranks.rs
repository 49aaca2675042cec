//! Which of the engine's ranks hold up a step that takes far too long, and who waits for them.

use std::collections::BTreeMap;

use crate::profile::Profile;
use crate::protocol::{Activity, Heartbeats};

/// How far past its usual time a step may go, on top of a quarter of that time.
const GRACE_NS: u64 = 3_000_000_000;
/// A rank is silent after this long, which is ten heartbeats.
const SILENCE_NS: u64 = 2_000_000_000;
/// A rank that nobody waits for is late after three usual steps, and no sooner than this.
const SHORTEST_LONE_STALL_NS: u64 = 10_000_000_000;
const MOST_NAMED: usize = 8;

type Heartbeat = (u32, u64, Option<Activity>);

/// The late ranks; `None` means that all wait for each other. Cheap enough for every tick.
pub fn late_ranks(profile: &Profile) -> Vec<Option<u32>> {
    let Heartbeats { taken_ns, usual_ns, ranks, .. } = &profile.liveness.heartbeats;
    if *taken_ns < usual_ns.map_or(0, |usual| usual.saturating_mul(5) / 4) + GRACE_NS {
        return Vec::new();
    }
    let those = |test: fn(&Heartbeat) -> bool| -> Vec<_> {
        ranks.iter().filter(|it| test(it)).map(|it| Some(it.0)).take(MOST_NAMED).collect()
    };
    let silent = those(is_silent);
    let Some(usual_ns) = usual_ns.filter(|_| silent.is_empty()) else { return silent };
    let busy = those(|it| it.2.is_some() && waiting(it).is_none());
    if those(|it| waiting(it).is_some()).is_empty() {
        let is_stuck = *taken_ns >= usual_ns.saturating_mul(3).max(SHORTEST_LONE_STALL_NS);
        return if is_stuck { busy } else { Vec::new() };
    }
    if busy.is_empty() { vec![None] } else { busy }
}

/// Whether a rank has gone quiet. A source that sends no heartbeats never counts as silent.
pub fn is_silent((_, quiet_ns, activity): &Heartbeat) -> bool {
    activity.is_some() && *quiet_ns > SILENCE_NS
}

fn waiting((.., activity): &Heartbeat) -> Option<&str> {
    activity.as_ref()?.waiting.as_deref()
}

/// Says who waits where: `; rank 0 waits in gather; ranks 2, 3 wait in receive`.
pub fn waiters(ranks: &[Heartbeat]) -> String {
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
