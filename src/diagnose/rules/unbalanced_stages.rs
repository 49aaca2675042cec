//! A pipeline stage that computes for much longer than the lightest.

use std::collections::HashSet;

use crate::diagnose::compute_time::ComputeTime;
use crate::diagnose::evidence::Evidence;
use crate::diagnose::wording::finding;
use crate::profile::Rank;
use crate::protocol::Finding;
use crate::units::duration;

/// A rank of the heaviest stage and one of the lightest, each with its time.
type Imbalance<'a> = [(&'a Rank, f64); 2];

pub fn check<'a>(evidence: &Evidence<'a>) -> Option<Imbalance<'a>> {
    evidence.periods.iter().find_map(|stages| {
        // The quickest replica represents its stage, so that a straggler is not reported twice.
        let quickest = stages.values().filter_map(|replicas| {
            let times =
                replicas.iter().map(|replica| (replica, ComputeTime::of(replica, evidence)));
            times.min_by(|a, b| a.1.mean.total_cmp(&b.1.mean))
        });
        let mut stages: Vec<_> = quickest.collect();
        stages.sort_by(|a, b| a.1.mean.total_cmp(&b.1.mean));
        let (light, heavy) = (stages.first()?, stages.last()?);
        let unbalanced = heavy.1.holds_up(light.1, 1.5, heavy.0);
        unbalanced.then(|| [heavy, light].map(|(replica, time)| (replica.rank, time.mean)))
    })
}

pub fn describe([(rank, heavy), (lightest, light)]: Imbalance, evidence: &Evidence) -> Finding {
    let (stage, light_stage) = (rank.hello.coords.pipeline, lightest.hello.coords.pipeline);
    let (factor, light) = (heavy / light, duration(light as u64));
    let heavy = ComputeTime::describe(heavy, evidence);
    let mut message = format!(
        "Stage {stage} computes for {heavy}, {factor:.1} times the {light} of stage \
         {light_stage}."
    );
    let costliest = costliest_layer(rank, lightest);
    if let Some((path, time_ns)) = costliest {
        message += &format!(" Its costliest layer is {path}, at {}.", duration(time_ns));
    }
    let engine = format!(
        "Give stage {stage} fewer layers with parallel.split, which lists the first layer of each \
         later stage."
    );
    let remedy = evidence.remedy(engine, "Move layers from the slow stage to the others.");
    Finding { module: costliest.map(|(path, _)| path.into()), ..finding(message, remedy) }
}

fn costliest_layer<'a>(rank: &'a Rank, other_stage: &Rank) -> Option<(&'a str, u64)> {
    let modules = rank.window.timed.iter().map(|&index| &rank.tree.modules[index as usize]);
    let timed = modules.zip(rank.window.module_times(rank.window.ticks.back()?.work));
    // A list of layers is no layer itself, even if all of it lies on one stage.
    let parts = rank.tree.modules.iter().filter_map(|module| module.path.rsplit_once('.'));
    let numbered = parts.filter(|(_, name)| name.parse::<u32>().is_ok());
    let lists: HashSet<_> = numbered.map(|(list, _)| list).chain([""]).collect();
    // Each stage of a Python pipeline has its own copy of the modules around the layers.
    let is_around = |path: &str| {
        let twin = other_stage.tree.find(path).map(|it| &other_stage.tree.modules[it as usize]);
        twin.is_some_and(|twin| twin.params > 0 && other_stage.runs(twin))
    };
    timed
        .filter(|(module, _)| {
            module.stages == [rank.hello.coords.pipeline]
                && !lists.contains(&*module.path)
                && !is_around(&module.path)
        })
        .map(|(module, (time, _))| (module.path.as_str(), time.total()))
        .max_by_key(|&(_, time_ns)| time_ns)
}
