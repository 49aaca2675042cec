//! Steps, rates, clocks and the run's state.

use super::*;
use crate::error::Failure;

#[test]
fn a_step_is_complete_when_every_rank_has_reported_it() {
    let mut job = Job::new(2, 1);
    job.report(0, job.sample(0, 1));
    job.report(0, job.sample(0, 2));
    assert_eq!((job.profile.step, job.profile.series.steps.len()), (0, 0));
    job.report(1, job.sample(1, 1));
    assert_eq!((job.profile.step, job.profile.series.steps.len()), (1, 1));
}

#[test]
fn a_resumed_run_stands_at_its_checkpoint() {
    let mut job = Job::new(2, 1);
    for rank in job.ranks() {
        job.send(rank, Event::Status(Status { resumed_from: Some(30), ..Status::default() }));
    }
    let snapshot = job.profile.snapshot();
    assert_eq!((snapshot.step, snapshot.resumed_from), (30, Some(30)));
}

#[test]
fn rates_follow_from_the_steps_and_a_shared_gpu_counts_once() {
    let mut job = Job::new(2, 2);
    for rank in job.ranks() {
        let (id, name) = (format!("cuda:{}", rank % 2), "card".into());
        let peak_flops = Some(600_000_000);
        job.send(
            rank,
            Event::Device(Device {
                id,
                uuid: None,
                name,
                threads: None,
                peak_flops,
                peak_origin: None,
            }),
        );
    }
    job.train(5, |_, sample| _ = sample.phases.insert(Phase::Idle, 9 * MS));
    let snapshot = job.profile.snapshot();
    let rates = snapshot.rates;
    assert_eq!(rates.step_ns, Some(Mean { mean: 40 * MS, spread: 0, count: 4 }));
    assert_eq!((rates.tokens_per_s, rates.flops_per_s), (Some(25_000.0), Some(6e8)));
    assert_eq!(rates.utilisation, Some(0.5));
    assert_eq!((rates.bubble, rates.ideal_bubble), (Some(0.225), Some(1.0 / 9.0)));
    assert_eq!(snapshot.phases.values().map(|phase| phase.mean).sum::<u64>(), 40 * MS);
}

#[test]
fn the_phases_add_up_to_the_step_time_while_it_drifts() {
    let mut job = Job::new(1, 1);
    job.train(200, |_, sample| _ = sample.phases.insert(Phase::Data, sample.step * MS));
    let snapshot = job.profile.snapshot();
    let sum: u64 = snapshot.phases.values().map(|phase| phase.mean).sum();
    assert_eq!(sum, snapshot.rates.step_ns.unwrap().mean);
}

#[test]
fn a_wait_that_no_sample_sees_is_in_the_phases_and_the_rates() {
    let mut job = Job::new(1, 2);
    job.train_sampling_sparsely(400, |rank, sample| {
        let waits = rank == 1 && sample.step % 4 == 1;
        sample.phases.insert(Phase::Data, if waits { 800 * MS } else { 0 });
        sample
            .phases
            .insert(Phase::Reduce, if sample.step % 4 == 1 && !waits { 800 * MS } else { 0 });
    });
    let snapshot = job.profile.snapshot();
    assert_eq!(snapshot.rates.step_ns.unwrap().mean, 261 * MS);
    assert_eq!(snapshot.phases[&Phase::Data].mean, 100 * MS);
    assert_eq!(snapshot.phases.values().map(|phase| phase.mean).sum::<u64>(), 261 * MS);
    // A rank's own means are over 107 steps here, of which 26 waited.
    assert_eq!(snapshot.ranks[1].phases[&Phase::Data], 26 * 800 * MS / 107);
    assert!(snapshot.steps.iter().all(|step| step.phases.values().sum::<u64>() == step.time_ns));
}

#[test]
fn a_step_without_phases_counts_as_other() {
    let mut job = Job::new(1, 1);
    job.train(4, |_, _| {});
    let steps = vec![Step { step: 5, time_ns: 461 * MS, ..Step::default() }];
    job.send(0, Event::Report(Report { steps, ..Report::default() }.into()));
    let snapshot = job.profile.snapshot();
    assert_eq!(snapshot.rates.step_ns.unwrap().mean, 161 * MS);
    assert_eq!(snapshot.phases[&Phase::Other].mean, 116 * MS);
}

#[test]
fn the_overall_means_reach_past_the_steps_that_are_kept() {
    let mut job = Job::new(1, 1);
    job.train(2005, |_, sample| {
        let waits = [300, 600].contains(&sample.step);
        sample.phases.insert(Phase::Data, if waits { 100_000 * MS } else { 0 });
    });
    let overall = job.profile.snapshot().overall.unwrap();
    assert_eq!((overall.step_ns.mean, overall.step_ns.count), (161 * MS, 2000));
    assert_eq!(overall.phases[&Phase::Data].mean, 100 * MS);
    job.attach(&["time"]);
    job.train(3, |_, _| {});
    assert_eq!(job.profile.snapshot().overall.unwrap().step_ns.mean, 61 * MS);
}

#[test]
fn the_agents_own_time_is_in_the_rates_but_not_in_what_is_compared() {
    let mut job = Job::of(Source::Python, 1, 1);
    let phases = [(Phase::Forward, 5 * MS), (Phase::Other, 4 * MS)].into();
    let step =
        Step { step: 1, time_ns: 9 * MS, phases, overhead_ns: Some(3 * MS), ..Step::default() };
    job.send(0, Event::Report(Report { steps: vec![step], ..Report::default() }.into()));
    let snapshot = job.profile.snapshot();
    let overall = snapshot.overall.unwrap();
    assert_eq!((snapshot.rates.step_ns.unwrap().mean, overall.step_ns.mean), (9 * MS, 6 * MS));
    assert_eq!(overall.phases[&Phase::Other].mean, MS);
}

#[test]
fn gpus_that_ranks_know_by_the_same_number_each_count() {
    let mut job = Job::new(1, 2);
    for rank in job.ranks() {
        let (id, uuid, name) = ("cuda:0".into(), Some(format!("GPU-{rank}")), "card".into());
        let device =
            Device { id, uuid, name, threads: None, peak_flops: Some(7), peak_origin: None };
        job.send(rank, Event::Device(device));
    }
    assert_eq!(job.profile.snapshot().hardware.peak_flops, Some(14));
}

#[test]
fn lanes_show_one_step_on_one_clock() {
    let mut job = Job::new(1, 2);
    let (hello, ahead) = (job.profile.hello(1).unwrap().clone(), 7000 * MS);
    job.send(1, Event::Hello(Hello { host: "far".into(), clock_ns: job.at_ns + ahead, ..hello }));
    job.train(3, |rank, sample| sample.start_ns += u64::from(rank) * ahead);
    job.report(0, job.sample(0, 4));
    for rank in job.profile.snapshot().ranks {
        let lane = rank.timeline.unwrap();
        assert_eq!((lane.step, lane.start_ns), (3, job.at_ns));
    }
}

#[test]
fn the_supervisor_has_the_last_word_on_the_state() {
    let mut job = Job::new(1, 1);
    assert_eq!(job.profile.state(), State::Training);
    job.tell(Event::Failed(Failure::run("rank 0 died")));
    let snapshot = job.profile.snapshot();
    assert_eq!(
        (snapshot.state, snapshot.failure),
        (State::Failed, Some(Failure::run("rank 0 died")))
    );
}
