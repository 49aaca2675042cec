use crate::error::Failure;
use crate::profile::synthetic::{BUSY, Job, MS, SILENT};
use crate::protocol::{Event, Finding, Phase, State, Status};

/// Three ranks, one second into step 5.
fn in_step_5(state: State, step_seconds: u64) -> Job {
    let mut job = Job::new(1, 3);
    job.train(4, |_, sample| sample.phases = [(Phase::Forward, step_seconds * 1000 * MS)].into());
    (0..3).for_each(|rank| job.send(rank, Event::Status(Status { state, ..Status::default() })));
    job.wait(1, &[BUSY; 3]);
    job
}

fn after(job: &mut Job, seconds: u32, doing: [&str; 3]) -> Vec<Finding> {
    job.wait(seconds, &doing);
    job.profile.findings()
}

#[test]
fn a_silent_rank_is_named_with_its_waiters_until_the_step_ends() {
    let mut job = in_step_5(State::Training, 1);
    let [stall] = &after(&mut job, 5, ["gather", SILENT, "receive"])[..] else { panic!() };
    assert_eq!(stall.subject(), ("stall", Some("h.1"), Some(1)));
    assert_eq!(
        stall.message,
        "rank 1 has been silent for 5.00 s: step 5 has taken 5.80 s (usually 1.00 s); rank 0 waits \
         in gather; rank 2 waits in receive"
    );
    job.train(1, |_, _| {});
    assert_eq!(after(&mut job, 1, [BUSY; 3]), []);
}

#[test]
fn a_busy_rank_is_late_if_awaited_past_the_usual_time() {
    let mut job = in_step_5(State::Training, 20);
    assert_eq!(after(&mut job, 25, ["reduce", "reduce", BUSY]), []);
    let [stall] = &after(&mut job, 4, ["reduce", "reduce", BUSY])[..] else { panic!() };
    assert!(stall.rank == Some(2) && stall.message.ends_with("ranks 0, 1 wait in reduce"));
}

#[test]
fn ranks_that_nobody_waits_for_are_late_after_three_usual_steps_or_ten_seconds() {
    for (step_seconds, in_time) in [(1, 8), (20, 58)] {
        let mut job = in_step_5(State::Training, step_seconds);
        assert_eq!(after(&mut job, in_time, [BUSY; 3]), []);
        assert_eq!(after(&mut job, 2, [BUSY; 3])[0].subject(), ("stall", Some("h.1"), Some(0)));
    }
}

#[test]
fn ranks_that_all_wait_blame_nobody() {
    let [stall] = &after(&mut in_step_5(State::Training, 1), 5, ["reduce"; 3])[..] else {
        panic!()
    };
    assert_eq!(stall.subject(), ("stall", None, None));
}

#[test]
fn the_peers_of_a_dead_rank_are_not_said_to_wait_for_each_other() {
    let mut job = in_step_5(State::Training, 1);
    job.send(2, Event::Disconnected);
    assert_eq!(after(&mut job, 60, ["reduce", "reduce", SILENT]), []);
}

#[test]
fn a_rank_that_was_restarted_after_a_failure_can_stall() {
    let mut job = in_step_5(State::Training, 1);
    job.send(1, Event::Failed(Failure::run("an exception")));
    job.send(1, Event::Disconnected);
    job.send(1, Event::Hello(job.profile.hello(1).unwrap().clone()));
    job.send(1, Event::Status(Status { state: State::Training, ..Status::default() }));
    job.wait(1, &[BUSY; 3]);
    assert_eq!(after(&mut job, 5, [BUSY, SILENT, BUSY])[0].rank, Some(1));
}

#[test]
fn nothing_stalls_outside_training_or_while_the_supervisor_sleeps() {
    for state in [State::Loading, State::Paused, State::Saving, State::Generating] {
        assert_eq!(after(&mut in_step_5(state, 1), 60, ["gather", SILENT, BUSY]), []);
    }
    let mut job = in_step_5(State::Training, 1);
    job.at_ns += 600_000 * MS;
    assert_eq!(after(&mut job, 1, [SILENT; 3]), []);
}
