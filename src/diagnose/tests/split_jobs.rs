//! What the rules say of a Python job with stages or tensor-parallel ranks.

use crate::profile::synthetic::{Job, MS};
use crate::protocol::*;

/// The findings, none of which may name a key of train.toml.
fn findings(mut job: Job, extra: impl Fn(u32) -> (Phase, u64)) -> Vec<Finding> {
    job.train(40, |rank, sample| {
        let (phase, milliseconds) = extra(rank);
        *sample.phases.entry(phase).or_default() += milliseconds * MS;
    });
    let findings = job.profile.findings();
    for remedy in findings.iter().filter_map(|finding| finding.remedy.as_ref()) {
        assert!(!remedy.contains("train.") && !remedy.contains("parallel."), "{remedy}");
    }
    findings
}

/// Each stage sends only its own modules.
fn pipeline() -> Job {
    let mut job = Job::of(Source::Python, 2, 1);
    for rank in job.ranks() {
        let own = job.modules.iter().map(|module| ModuleInfo {
            params: if module.stages.contains(&rank) { module.params } else { 0 },
            stages: vec![rank],
            ..module.clone()
        });
        job.send(rank, Event::Modules(own.collect()));
    }
    job
}

fn tensor_parallel() -> Job {
    let mut job = Job::of(Source::Python, 1, 2);
    job.tell(Event::Run(RunInfo { replicas: Some(1), tensor: Some(2), ..RunInfo::default() }));
    job.send(1, Event::Coords(RankCoords { tensor: 1, ..RankCoords::default() }));
    job
}

#[test]
fn a_heavy_stage_is_no_straggler_and_its_costliest_layer_is_a_block() {
    let extra = |rank| (if rank == 1 { Phase::Backward } else { Phase::Idle }, 30);
    let [finding] = &findings(pipeline(), extra)[..] else { panic!() };
    assert!(finding.message.starts_with("Stage 1 computes for 60.0 ms a step, 2.0"), "{finding:?}");
    assert_eq!(finding.module.as_deref(), Some("h.3"));
}

#[test]
fn a_bubble_names_the_schedules_for_which_its_formula_holds() {
    let mut job = pipeline();
    job.tell(Event::Run(RunInfo { micro_batches: Some(1), ..RunInfo::default() }));
    let [finding] = &findings(job, |_| (Phase::Idle, 31))[..] else { panic!() };
    assert!(finding.message.ends_with("GPipe's or 1F1B's schedule itself leaves 50%."));
}

#[test]
fn a_slow_tensor_parallel_rank_is_a_straggler() {
    let extra = |rank| (if rank == 1 { Phase::Forward } else { Phase::Reduce }, 20);
    let [finding] = &findings(tensor_parallel(), extra)[..] else { panic!() };
    let expected = "40.0 ms a step in its forward pass, 2.0 times the 20.0 ms of the other ranks";
    assert!(finding.rank == Some(1) && finding.message.contains(expected), "{finding:?}");
}

#[test]
fn gathers_under_tensor_parallelism_are_not_called_those_of_weights() {
    let [finding] = &findings(tensor_parallel(), |_| (Phase::Gather, 40))[..] else { panic!() };
    assert_eq!(finding.message, "Ranks wait in all-gathers for 40% of the step.");
}

#[test]
fn ranks_that_split_a_layer_may_share_batches_and_differ_in_weights() {
    let mut job = tensor_parallel();
    for (step, rank) in (0..40).flat_map(|step| [(step, 0), (step, 1)]) {
        let (weights, batch) = (Some([Real(rank.into()), Real(1.0)]), Some(step as u32));
        let checksum = Checksum { step, weights, batch, first_replica: Some(0), has_ddp: true };
        job.send(rank, Event::Checksum(checksum));
    }
    assert_eq!(job.profile.findings(), []);
}
