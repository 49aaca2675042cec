//! The first host of a Python job no longer hears from another.

use std::collections::BTreeMap;

use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::{error, finding};
use crate::protocol::{Finding, HostLoss};
use crate::text::rank_list;

pub struct Symptom<'a> {
    host: &'a str,
    ranks: Vec<u32>,
    loss: HostLoss,
}

pub fn check<'a>(evidence: &Evidence<'a>) -> impl Iterator<Item = Symptom<'a>> {
    let mut by_name = BTreeMap::new();
    for host in evidence.profile.health.hosts() {
        let Some(loss) = host.loss else { continue };
        let new = Symptom { host: &host.name, ranks: Vec::new(), loss };
        by_name.entry(&host.name).or_insert(new).ranks.extend(&host.ranks);
    }
    by_name.into_values()
}

pub fn describe(Symptom { host, mut ranks, loss }: Symptom, evidence: &Evidence) -> Finding {
    let health = &evidence.profile.health;
    ranks.sort_unstable();
    let (rank, ranks) = (ranks.first().copied(), rank_list(ranks));
    let (what, remedy) = match loss {
        HostLoss::Silent => (
            format!("Host {host}, with {ranks}, has stopped answering"),
            "See whether it is up, and its network; it is shown again if it comes back.",
        ),
        HostLoss::Closed => (
            format!("dstop has ended on host {host}, which has {ranks}"),
            "If nobody stopped it there, a scheduler or a limit on memory is the usual cause.",
        ),
    };
    let lost_peer = health.endings().iter().flat_map(|it| &it.raised).any(|it| it.lost_peer);
    let waits = health.standstill().iter().any(|position| position.waiting().is_some());
    let found = match (lost_peer, waits) {
        (true, _) => {
            error(format!("{what}, and the other ranks' collectives have failed."), remedy)
        }
        (_, true) => error(format!("{what}, and the other ranks wait in a collective."), remedy),
        _ => finding(format!("{what}. The figures are those of the other ranks."), remedy),
    };
    Finding { rank, ..found }
}
