//! Hangs and deaths of a Python job, from what its launcher reports.

use signal_hook::consts::{SIGKILL, SIGSEGV, SIGTERM};

use crate::diagnose::FindingAges;
use crate::profile::Profile;
use crate::profile::synthetic::{Job, MS};
use crate::protocol::*;

const SECOND: u64 = 1000 * MS;

fn frame(file: &str, line: u32, function: &str) -> Frame {
    Frame { file: file.into(), line, function: function.into() }
}

/// A rank that has been blocked at this line of train.py for some seconds.
fn blocked(rank: u32, line: u32, seconds: u64) -> Position {
    Position {
        rank,
        point: StepPoint { step: Some(11), phase: Some(Phase::Other), module: None },
        stack: vec![frame("train.py", line, "main")],
        still_ns: seconds * SECOND,
        idle_ns: seconds * SECOND,
        quiet_ns: seconds * SECOND,
        is_followed: true,
        ..Position::default()
    }
}

fn waiting(rank: u32, line: u32, operation: &str) -> Position {
    let (operation, group) = (operation.into(), "default".into());
    let collective = Some(Collective { operation, group, sequence: 7, stack: Vec::new() });
    Position { collective, ..blocked(rank, line, 20) }
}

fn findings(steps: u64, facts: impl IntoIterator<Item = Fact>) -> Vec<Finding> {
    let mut job = Job::of(Source::Python, 1, 3);
    job.train(steps, |_, _| {});
    facts.into_iter().for_each(|fact| job.tell(Event::Fact(fact)));
    let mut replayed = Profile::default();
    job.records.iter().for_each(|record| replayed.apply(record));
    assert_eq!(replayed.findings(), job.profile.findings());
    job.profile.findings()
}

fn of_standstill<const N: usize>(positions: [Position; N]) -> Vec<(String, Option<u32>, String)> {
    let found = findings(10, [Fact::Standstill(positions.into())]);
    found.into_iter().map(|it| (it.kind, it.rank, it.source.unwrap_or_default())).collect()
}

#[test]
fn the_rank_that_never_came_is_blamed_and_not_those_that_wait() {
    let positions = [waiting(0, 9, "all_reduce"), blocked(1, 5, 20), waiting(2, 9, "all_reduce")];
    let [stall] = &findings(10, [Fact::Standstill(positions.into())])[..] else { panic!() };
    assert_eq!((stall.subject(), stall.step), (("stall", None, Some(1)), Some(11)));
    assert!(
        stall.message.contains("ranks 0, 2 wait in all_reduce #7 of group default at train.py:9")
    );
    assert_eq!(of_standstill([blocked(0, 5, 9)]), []);
}

#[test]
fn ranks_that_wait_for_one_out_of_view_get_five_minutes() {
    let may_pass = |positions: Vec<Position>| {
        let mut job = Job::of(Source::Python, 1, 3);
        job.train(10, |_, _| {});
        job.tell(Event::Fact(Fact::Standstill(positions)));
        crate::diagnose::may_await_unseen_rank(&job.profile)
    };
    let waits =
        |rank, seconds| Position { still_ns: seconds * SECOND, ..waiting(rank, 9, "barrier") };
    assert!(may_pass(vec![waits(1, 20), waits(2, 20)]));
    assert!(!may_pass(vec![waits(1, 300), waits(2, 300)]));
    assert!(!may_pass(vec![waits(0, 20), waits(1, 20), waits(2, 20)]));
    assert!(!may_pass(vec![waits(1, 20), blocked(2, 5, 20)]));
}

#[test]
fn the_smaller_side_of_a_mismatch_is_blamed() {
    let reducing = |rank| {
        let mut position = waiting(rank, 9, "all_reduce");
        position.point.phase = Some(Phase::Reduce);
        position
    };
    let odd = [("collective_mismatch".into(), Some(1), "train.py:12".into())];
    assert_eq!(of_standstill([reducing(0), waiting(1, 12, "barrier"), reducing(2)]), odd);
    assert_eq!(of_standstill([reducing(0), waiting(1, 12, "barrier")]), odd);
    assert_eq!(
        of_standstill([reducing(0), reducing(1)]),
        [("stall".into(), None, "train.py:9".into())]
    );
}

#[test]
fn saving_compiling_evaluating_and_reading_are_no_stalls() {
    let in_phase = |phase, seconds, idle_ns| {
        let mut position = Position { idle_ns, ..blocked(0, 5, seconds) };
        position.point.phase = Some(phase);
        of_standstill([position, waiting(1, 12, "barrier")]).len()
    };
    for phase in [Phase::Checkpoint, Phase::Compile] {
        assert_eq!([in_phase(phase, 50, 50 * SECOND), in_phase(phase, 600, 0)], [0, 0]);
        assert_eq!(in_phase(phase, 70, 70 * SECOND), 1);
    }
    assert_eq!(
        [in_phase(Phase::Evaluation, 600, 0), in_phase(Phase::Evaluation, 20, 20 * SECOND)],
        [0, 1]
    );
    assert_eq!(of_standstill([Position { quiet_ns: 0, ..blocked(0, 5, 600) }]), []);
    assert_eq!([in_phase(Phase::Other, 50, 0), in_phase(Phase::Other, 70, 0)], [0, 1]);
    let saving = vec![frame("train.py", 5, "save_checkpoint")];
    assert_eq!(of_standstill([Position { stack: saving, ..blocked(0, 5, 30) }]), []);
}

#[test]
fn before_the_first_step_only_a_rank_that_does_nothing_is_stuck() {
    let starting = |idle_ns| Position { idle_ns, point: StepPoint::default(), ..blocked(0, 5, 30) };
    assert_eq!(findings(0, [Fact::Standstill(vec![starting(0)])]), []);
    let stuck = findings(0, [Fact::Standstill(vec![starting(30 * SECOND)])]);
    assert_eq!(stuck[0].subject(), ("stall", None, Some(0)));
}

fn ended(rank: u32, second: u64, exit: Exit) -> Ending {
    Ending {
        rank,
        pid: 100 + rank,
        exit: Some(exit),
        gone_ns: Some(second * SECOND),
        ..Ending::default()
    }
}

fn raised(rank: u32, second: u64, lost_peer: bool) -> Ending {
    let (stack, at_ns) = (vec![frame("train.py", 9, "main")], second * SECOND);
    let raised =
        Raised { type_name: "RuntimeError".into(), stack, lost_peer, at_ns, ..Raised::default() };
    Ending { raised: Some(raised), ..ended(rank, second + 1, Exit::Code(1)) }
}

fn of_endings<const N: usize>(endings: [Ending; N]) -> Vec<(String, Option<u32>)> {
    findings(10, [Fact::Endings(endings.into())]).into_iter().map(|it| (it.kind, it.rank)).collect()
}

#[test]
fn the_first_cause_is_named_and_not_its_echoes() {
    let crash = [("crash".to_owned(), Some(2))];
    let terminated = |rank, second| ended(rank, second, Exit::Signal(SIGTERM));
    assert_eq!(of_endings([raised(0, 4, true), terminated(1, 6), raised(2, 5, false)]), crash);
    assert_eq!(of_endings([raised(0, 5, true), ended(2, 5, Exit::Signal(SIGSEGV))]), crash);
    assert_eq!(of_endings([raised(0, 5, true), terminated(1, 7), terminated(2, 5)]), crash);
    let left = [raised(0, 5, true), terminated(1, 7), ended(2, 5, Exit::Code(0))];
    assert_eq!(of_endings(left), [("collective_mismatch".to_owned(), Some(2))]);
    let killed = [raised(0, 5, true), ended(2, 5, Exit::OutOfMemory)];
    assert_eq!(of_endings(killed), [("out_of_memory".to_owned(), Some(2))]);
}

#[test]
fn a_worker_that_is_killed_is_the_cause_of_its_ranks_error() {
    let worker = Ending { is_worker: true, pid: 7, ..ended(0, 4, Exit::Signal(SIGKILL)) };
    let found = findings(10, [Fact::Endings(vec![raised(0, 5, false), worker.clone()])]);
    assert!(
        found[0].message.starts_with("A loader's worker (pid 7) of rank 0 was killed by SIGKILL")
    );
    assert_eq!(of_endings([worker]), []);
}

#[test]
fn ending_well_or_being_stopped_is_no_crash() {
    let stopped = |ending| Ending { after_stop: true, ..ending };
    assert_eq!(of_endings([ended(0, 5, Exit::Code(0)), ended(1, 9, Exit::Code(0))]), []);
    assert_eq!(
        of_endings([stopped(ended(0, 5, Exit::Signal(SIGTERM))), stopped(raised(1, 5, true))]),
        []
    );
}

#[test]
fn a_finding_that_was_true_becomes_past_and_a_fleeting_or_disproved_one_goes() {
    let past_after = |kind: &str, seconds: u64| {
        let (mut ages, finding) =
            (FindingAges::default(), Finding { kind: kind.into(), ..Finding::default() });
        assert_eq!(ages.update(std::slice::from_ref(&finding), 0), []);
        assert_eq!(ages.update(&[Finding { rank: Some(1), ..finding }], SECOND), []);
        ages.update(&[], seconds * SECOND).len()
    };
    assert_eq!([past_after("stall", 2), past_after("straggler", 20)], [1, 1]);
    assert_eq!([past_after("straggler", 2), past_after("memory_growth", 600)], [0, 0]);
}
