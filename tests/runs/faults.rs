//! Ranks that die or stall, and a supervisor that is killed.

use rustix::process::Signal;

use crate::support::{
    DSTOP, ENDLESS, GRID, Sandbox, alive, findings, finish, rank_pids, signal, wait_for,
    wait_until_dead,
};

#[test]
fn a_dead_rank_ends_the_run_and_is_blamed_instead_of_its_peers() {
    for (victim, cause, name) in [(2, Signal::KILL, "SIGKILL"), (1, Signal::TERM, "SIGTERM")] {
        let sandbox = Sandbox::tiny();
        let mut run = sandbox.start("a", &[&ENDLESS[..], &GRID, &["--snapshot=end.json"]].concat());
        let pids = rank_pids(&run.after_steps(2));
        signal(pids[victim], cause);
        assert_eq!(run.wait(), Some(1));
        let account = format!("rank {victim} was killed by {name} in step ");
        assert!(
            run.log().contains(&format!("error: {account}")) && run.log().contains("last seen")
        );
        assert!(!pids.into_iter().any(alive));

        let last = sandbox.json("end.json");
        assert!(last["state"] == "failed" && last["step"].as_u64() >= Some(2));
        assert!(last["failure"]["message"].as_str().unwrap().starts_with(&account));
        assert_eq!(last, sandbox.json("dstop-runs/a/snapshot.json"));
    }
}

#[test]
fn a_rank_that_dies_while_paused_ends_the_run_too() {
    let sandbox = Sandbox::tiny();
    let mut run = sandbox.start("a", &[&ENDLESS[..], &["--set=parallel.data=2"]].concat());
    run.ctl(&["pause"]).ok();
    let pids = rank_pids(&run.snapshot());
    signal(pids[1], Signal::ABORT);
    assert_eq!(run.wait(), Some(1));
    assert!(
        run.log().contains("rank 1 was killed by SIGABRT while paused after step")
            && !alive(pids[0])
    );
}

#[test]
fn running_out_of_memory_names_the_rank_and_the_setting() {
    let sandbox = Sandbox::tiny();
    // The step needs over a gigabyte, which a plan lets through and the limit does not.
    let script = r#"ulimit -d 600000 && exec "$0" train.toml \
        --set train.global_batch=10000 --set train.micro_batch=10000"#;
    let mut command = sandbox.program("sh");
    command.args(["-c", script, DSTOP]);
    let message = finish(command).fails(1);
    assert!(message.contains("rank 0") && message.contains("lower train.micro_batch"), "{message}");
}

#[test]
fn ranks_end_with_a_killed_supervisor_and_its_name_is_free_again() {
    let sandbox = Sandbox::tiny();
    let mut run = sandbox.start("a", &[&ENDLESS[..], &["--set=parallel.data=2"]].concat());
    let pids = rank_pids(&run.after_steps(1));
    // A stopped rank cannot notice that its socket has closed.
    signal(pids[1], Signal::STOP);
    signal(run.pid(), Signal::KILL);
    run.wait();
    wait_until_dead(&pids);
    assert!(run.ctl(&["hooks"]).fails(1).contains("no live run is named `a`"));
    assert_eq!(sandbox.train(&["--name", "a"])["step"], 4);
}

#[test]
fn a_stall_names_the_late_rank_and_its_waiters_and_then_is_past() {
    let sandbox = Sandbox::tiny();
    let run = sandbox.start("a", &[&ENDLESS[..], &GRID].concat());
    let pids = rank_pids(&run.after_steps(3));
    let hooks = run.hooks();
    signal(pids[1], Signal::STOP);
    run.snapshot_when("a stall of rank 1 alone, with its waiters", |snapshot| {
        let [stall] = findings(snapshot, "stall")[..] else { return false };
        let message = stall["message"].as_str().unwrap();
        stall["rank"] == 1 && (message.contains(" waits in ") || message.contains(" wait in "))
    });
    assert_eq!(run.hooks(), hooks);
    wait_for("the printed finding", || run.log().contains("finding (stall): rank 1").then_some(()));
    signal(pids[1], Signal::CONT);
    run.snapshot_when("the stall to be past", |snapshot| {
        let stalls = findings(snapshot, "stall");
        !stalls.is_empty() && stalls.iter().all(|stall| stall["past"] == true)
    });
    run.after_steps(2);
}

#[test]
fn a_replay_shows_the_stall_and_the_death_that_the_run_showed() {
    let sandbox = Sandbox::tiny();
    let mut run = sandbox.start("a", &[&ENDLESS[..], &["--set=parallel.data=2"]].concat());
    let pids = rank_pids(&run.after_steps(3));
    signal(pids[1], Signal::STOP);
    wait_for("the stall", || run.log().contains("(stall): rank 1 has been silent").then_some(()));
    signal(pids[1], Signal::KILL);
    assert_eq!(run.wait(), Some(1));
    let last = sandbox.json("dstop-runs/a/snapshot.json");
    let stall = findings(&last, "stall")[0]["message"].as_str().unwrap();

    let mut terminal = sandbox.terminal(&["show", "dstop-runs/a/recording.jsonl"]);
    terminal.wait_for("rank 1 was killed by SIGKILL in step");
    terminal.press("6");
    terminal.wait_for(stall.split(" (usually").next().unwrap());
    assert!(!sandbox.read("dstop-runs/a/recording.jsonl").contains(r#""event":{"activity""#));
}
