//! A rank that computes for longer than the other replicas, which must wait for it.

use super::{Evidence, Finding, finding};
use crate::diagnose::compute_time::ComputeTime;
use crate::diagnose::evidence::Replica;
use crate::units::duration;

/// Returns the straggler, its compute time, and the median of the other replicas' times.
pub fn check<'a>(evidence: &Evidence<'a>) -> Option<(Replica<'a>, f64, f64)> {
    let slowest = |replicas: &[Replica<'a>]| {
        let mut times: Vec<_> = replicas.iter().map(ComputeTime::of).collect();
        let place = (0..times.len()).max_by(|&a, &b| times[a].mean.total_cmp(&times[b].mean))?;
        let (slow, replica) = (times.remove(place), replicas[place]);
        let others = ComputeTime::median(&times)?;
        slow.holds_up(others, 1.25, &replica).then_some((replica, slow.mean, others.mean))
    };
    evidence.periods.iter().find_map(|stages| {
        let work = |replica: &Replica| replica.rank.hello.coords.work();
        let mut ranks: Vec<_> = stages.values().flatten().copied().collect();
        ranks.sort_by_key(work);
        let replicas = ranks.chunk_by(|a, b| work(a) == work(b));
        replicas.filter_map(slowest).max_by(|a, b| (a.1 - a.2).total_cmp(&(b.1 - b.2)))
    })
}

pub fn describe((replica, slow, others): (Replica, f64, f64), evidence: &Evidence) -> Finding {
    let (id, pid, host) = (replica.id, replica.rank.hello.pid, &replica.rank.hello.host);
    let (factor, slow, others) = (slow / others, duration(slow as u64), duration(others as u64));
    let message = format!(
        "Rank {id} (pid {pid} on {host}) computes for {slow} a step, {factor:.1} times the \
         {others} of the other replicas, which wait for it."
    );
    let engine = "Look for another process on its device, or throttling. If ranks share cores, \
                  lower train.threads.";
    let python =
        "Look for another process on its device, throttling, or longer samples on that rank.";
    Finding { rank: Some(id), ..finding(message, evidence.remedy(engine, python)) }
}
