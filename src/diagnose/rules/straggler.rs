//! A rank that computes for longer than others with the same work, which must wait for it.

use std::collections::HashMap;

use crate::diagnose::compute_time::ComputeTime;
use crate::diagnose::evidence::{Evidence, Replica};
use crate::diagnose::wording::finding;
use crate::profile::Rank;
use crate::protocol::{Finding, Phase, RankCoords};
use crate::units::duration;

/// Returns the straggler, its compute time, and the median of the other replicas' times.
pub fn check<'a>(evidence: &Evidence<'a>) -> Option<(Replica<'a>, f64, f64)> {
    let slowest = |replicas: &[Replica<'a>]| {
        let mut times: Vec<_> = replicas.iter().map(|it| ComputeTime::of(it, evidence)).collect();
        let place = (0..times.len()).max_by(|&a, &b| times[a].mean.total_cmp(&times[b].mean))?;
        let (slow, replica) = (times.remove(place), replicas[place]);
        let others = ComputeTime::median(&times)?;
        slow.holds_up(others, 1.25, &replica).then_some((replica, slow.mean, others.mean))
    };
    evidence.periods.iter().find_map(|stages| {
        let work = |replica: &Replica| load(replica.rank);
        let mut ranks: Vec<_> = stages.values().flatten().copied().collect();
        ranks.sort_by_key(work);
        let replicas = ranks.chunk_by(|a, b| work(a) == work(b));
        replicas.filter_map(slowest).max_by(|a, b| (a.1 - a.2).total_cmp(&(b.1 - b.2)))
    })
}

/// Equal for ranks that have as much to do: replicas, and those that split a layer evenly.
fn load(rank: &Rank) -> RankCoords {
    RankCoords { tensor: 0, ..rank.hello.coords.work() }
}

pub fn describe((replica, slow, others): (Replica, f64, f64), evidence: &Evidence) -> Finding {
    let (id, pid, host) = (replica.id, replica.rank.hello.pid, &replica.rank.hello.host);
    let gap_ns = slow - others;
    let module = slow_module(replica, evidence, gap_ns);
    let lines = evidence.hot_lines(id, Phase::Forward);
    let line = lines.first().filter(|line| line.time_ns as f64 > gap_ns / 2.0);
    let (factor, others) = (slow / others, duration(others as u64));
    let (slow, run) = (ComputeTime::describe(slow, evidence), &evidence.profile.run);
    let peers = match run.replicas {
        _ if run.tensor > Some(1) => "ranks with the same work",
        Some(_) => "replicas",
        None => "ranks",
    };
    let mut message = format!(
        "Rank {id} (pid {pid} on {host}) computes for {slow}, {factor:.1} times the \
         {others} of the other {peers}, which wait for it."
    );
    message.extend(module.map(|path| format!(" Most of the gap is in `{path}`.")));
    let engine = "Look for another process on its device, or throttling. If ranks share cores, \
                  lower train.threads.";
    let python =
        "Look for another process on its device, throttling, or longer samples on that rank.";
    let finding = finding(message, evidence.remedy(engine, python));
    Finding { rank: Some(id), module: module.map(Into::into), ..finding }
        .at(line.map(|it| &it.source))
}

/// The lowest module that has most of the gap, and is slowed far more than the rest of the model.
fn slow_module<'a>(slow: Replica<'a>, evidence: &Evidence<'a>, gap_ns: f64) -> Option<&'a str> {
    let times = |rank: &'a Rank| -> HashMap<_, _> {
        let paths = rank.window.timed.iter().map(|&it| &rank.tree.modules[it as usize].path[..]);
        paths
            .zip(rank.window.module_times(None))
            .map(|(path, (time, _))| (path, time.total() as f64))
            .collect()
    };
    let work = load(slow.rank);
    let peers =
        evidence.profile.ranks.iter().filter(|(id, it)| **id != slow.id && load(it) == work);
    let (own, usual) = (times(slow.rank), times(peers.map(|it| it.1).next()?));
    let roots = own.get("").zip(usual.get(""));
    let has_gap = |(path, &time): (&&'a str, &f64)| {
        let usual_ns = *usual.get(path)?;
        let is_local = roots.is_none_or(|(&root, &usual_root)| {
            let (rest, usual_rest) = (root - time, usual_root - usual_ns);
            // The slowing of a sliver of the model is mostly noise.
            let outpaces_rest =
                usual_rest > 0.05 * usual_root && time / usual_ns > 2.0 * rest / usual_rest;
            usual_ns < usual_rest || outpaces_rest
        });
        (time - usual_ns > 0.6 * gap_ns && is_local).then_some(*path)
    };
    own.iter().filter_map(has_gap).max_by_key(|path| (path.len(), *path))
}
