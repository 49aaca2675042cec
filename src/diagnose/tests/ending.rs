use signal_hook::consts::{SIGABRT, SIGKILL, SIGSEGV};

use crate::diagnose::ending;
use crate::error::{Failure, RunResult};
use crate::profile::synthetic::{BUSY, Job, SILENT};
use crate::protocol::{Cause, Event, Exit};

fn in_step_7() -> Job {
    let mut job = Job::new(1, 3);
    job.train(6, |_, _| {});
    job.wait(1, &[BUSY; 3]);
    job
}

fn fail(job: &mut Job, rank: u32, cause: Option<Cause>, failure: Failure) {
    let events = [Event::Failed(failure), Event::Exited(Exit::Code(1))];
    cause.map(Event::Cause).into_iter().chain(events).for_each(|event| job.send(rank, event));
}

fn verdict(job: &Job) -> Option<RunResult> {
    ending(&job.profile, 3, "lower train.micro_batch")
}

fn failure(mut job: Job) -> Failure {
    job.wait(2, &[]);
    verdict(&job).unwrap().unwrap_err()
}

#[test]
fn the_cause_is_blamed_even_when_a_peer_speaks_first() {
    let mut job = in_step_7();
    fail(&mut job, 0, Some(Cause::PeerLost), Failure::run("reset"));
    job.wait(1, &[]);
    assert_eq!(verdict(&job), None);
    job.send(2, Event::Exited(Exit::Signal(SIGSEGV)));
    let expected = "rank 2 was killed by SIGSEGV in step 7, last seen in module h.1";
    assert_eq!(failure(job), Failure::run(expected));
}

#[test]
fn a_lost_peer_whose_exit_nobody_saw_is_the_silent_one() {
    for (cause, blamed) in [(Some(Cause::PeerLost), "rank 2 stopped"), (None, "rank 0 failed")] {
        let mut job = in_step_7();
        fail(&mut job, 0, cause, Failure::run("lost contact with another rank"));
        job.wait(2, &[SILENT, BUSY, SILENT]);
        assert!(verdict(&job).unwrap().unwrap_err().message.starts_with(blamed));
    }
}

#[test]
fn every_way_of_running_out_of_memory_gets_the_remedy_once() {
    let ways: [fn(&mut Job); 4] = [
        |job| job.send(1, Event::Exited(Exit::OutOfMemory)),
        |job| job.send(1, Event::Exited(Exit::Signal(SIGKILL))),
        |job| fail(job, 1, Some(Cause::OutOfMemory), Failure::run("tried to allocate 2 GiB")),
        |job| {
            job.send(1, Event::Cause(Cause::OutOfMemory));
            job.send(1, Event::Exited(Exit::Signal(SIGABRT)));
        },
    ];
    for way in ways {
        let mut job = in_step_7();
        way(&mut job);
        let message = failure(job).message;
        assert!(
            message.starts_with("rank 1 ") && message.matches("train.micro_batch").count() == 1
        );
    }
}

#[test]
fn only_what_a_rank_said_since_its_last_step_counts() {
    let mut job = in_step_7();
    job.send(1, Event::Cause(Cause::OutOfMemory));
    job.send(1, Event::Log("old".into()));
    job.train(1, |_, _| {});
    job.send(1, Event::Log("new".into()));
    job.send(1, Event::Exited(Exit::Code(3)));
    let expected = "rank 1 exited with code 3 in step 8, last seen in module h.1; its last output:";
    assert_eq!(failure(job).message, format!("{expected}\n  new"));
}

#[test]
fn a_usage_error_stays_as_it_is() {
    let mut job = in_step_7();
    fail(&mut job, 1, None, Failure::usage("train.toml:3: no such module"));
    assert_eq!(failure(job), Failure::usage("train.toml:3: no such module"));
}

#[test]
fn a_run_ends_well_only_if_every_rank_said_so() {
    for (said, well) in [(3, true), (2, false)] {
        let mut job = in_step_7();
        (0..3).for_each(|rank| job.send(rank, Event::Exited(Exit::Code(0))));
        assert_eq!(verdict(&job), None, "their last events may be unread");
        (0..said).for_each(|rank| job.send(rank, Event::Done));
        (0..3).for_each(|rank| job.send(rank, Event::Disconnected));
        assert_eq!(verdict(&job).unwrap().is_ok(), well);
    }
}
