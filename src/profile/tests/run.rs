//! Steps, rates, clocks and the run's state.

use super::*;
use crate::failure::Failure;

#[test]
fn a_step_is_complete_when_every_rank_has_reported_it() {
    let mut job = Job::new(2, 1);
    job.report(0, job.sample(0, 1));
    job.report(0, job.sample(0, 2));
    assert_eq!((job.profile.step(), job.profile.steps().len()), (0, 0));
    job.report(1, job.sample(1, 1));
    assert_eq!((job.profile.step(), job.profile.steps().len()), (1, 1));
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
            Event::Device(Device { id, name, threads: None, peak_flops, peak_origin: None }),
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
fn findings_are_replaced_and_cleared_by_their_sender() {
    let mut job = Job::new(1, 1);
    let stall = |message: &str| {
        let (kind, message) = ("stall".into(), message.into());
        Event::Finding(Finding { kind, module: None, rank: Some(0), message, remedy: None })
    };
    job.tell(stall("3 s"));
    job.tell(stall("4 s"));
    job.send(0, Event::Cleared { kind: "stall".into() });
    let messages: Vec<_> = job.profile.findings().into_iter().map(|found| found.message).collect();
    assert_eq!(messages, ["4 s"]);
    job.tell(Event::Cleared { kind: "stall".into() });
    assert_eq!(job.profile.findings(), []);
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
