//! A run behind a screen, in a real pseudo-terminal.

use rustix::process::Signal;

use crate::support::custom::example;
use crate::support::terminal::Terminal;
use crate::support::{DSTOP, ENDLESS, Sandbox, alive, rank_pids, signal, wait_until_dead};

const CTRL_C: &str = "\x03";
/// On the screen once the module tree is.
const TREE: &str = "lm_head";

/// Returns the process ids of the supervisor and the rank too.
fn watch(sandbox: &Sandbox) -> (Terminal, Vec<u32>) {
    let terminal = sandbox.terminal(&ENDLESS);
    terminal.wait_for(TREE);
    assert!(terminal.is_full_screen());
    let ranks = rank_pids(&sandbox.remote("train").after_steps(1));
    (terminal, [vec![sandbox.live_runs()[0].1], ranks].concat())
}

#[test]
fn every_way_of_stopping_restores_the_terminal_and_leaves_no_process() {
    let ways: [fn(&mut Terminal); 3] = [
        |terminal| terminal.press("qs"),
        |terminal| terminal.press(CTRL_C),
        |terminal| signal(terminal.pid(), Signal::TERM),
    ];
    for stop in ways {
        let sandbox = Sandbox::tiny();
        let (mut terminal, pids) = watch(&sandbox);
        stop(&mut terminal);
        assert_eq!(terminal.wait(), 0);
        terminal.assert_restored();
        assert!(terminal.text().starts_with("stopped at step "), "{}", terminal.text());
        assert!(!alive(pids[1]));
        wait_until_dead(&pids);
    }
}

#[test]
fn a_second_ctrl_c_ends_a_stuck_run_at_once() {
    let sandbox = Sandbox::tiny();
    let (mut terminal, pids) = watch(&sandbox);
    signal(pids[1], Signal::STOP);
    terminal.press(&CTRL_C.repeat(2));
    assert_eq!(terminal.wait(), 1);
    terminal.assert_restored();
    assert!(terminal.text().contains("without saving") && !alive(pids[1]));
}

#[test]
fn a_terminal_that_vanishes_leaves_training_running_with_or_without_sighup() {
    for open in [Sandbox::terminal, Sandbox::foreign_terminal] {
        let sandbox = Sandbox::tiny();
        let mut terminal = open(&sandbox, &ENDLESS);
        terminal.wait_for(TREE);
        terminal.vanish();
        // A screen that has ended cannot spin.
        terminal.wait();
        let run = sandbox.remote("train");
        let pids = rank_pids(&run.after_steps(3));

        let mut again = sandbox.terminal(&["attach"]);
        again.wait_for(TREE);
        again.press("qs");
        assert_eq!(again.wait(), 0);
        assert!(!alive(pids[0]));
    }
}

#[test]
fn several_screens_watch_at_once_and_a_visitors_ctrl_c_stops_nothing() {
    let sandbox = Sandbox::tiny();
    let (mut owner, _) = watch(&sandbox);
    let (mut bare, mut named) = (sandbox.terminal(&[]), sandbox.terminal(&["attach", "train"]));
    bare.wait_for(TREE);
    named.wait_for(TREE);
    bare.press("p");
    owner.wait_for("paused");
    named.wait_for("paused");

    bare.press(CTRL_C);
    owner.press("ql");
    for terminal in [&mut bare, &mut owner] {
        assert_eq!(terminal.wait(), 0);
        terminal.assert_restored();
        assert!(terminal.text().contains("`dstop attach train`"), "{}", terminal.text());
    }
    let run = sandbox.remote("train");
    run.ctl(&["resume"]).ok();
    run.after_steps(2);
    run.ctl(&["stop"]).ok();
    named.wait_for("stopped");
    named.press("q");
    assert_eq!(named.wait(), 0);
}

#[test]
fn a_suspended_screen_holds_nothing_up_and_still_learns_the_end() {
    let sandbox = Sandbox::tiny();
    let (mut terminal, pids) = watch(&sandbox);
    signal(terminal.pid(), Signal::STOP);
    let run = sandbox.remote("train");
    run.after_steps(100);
    run.ctl(&["stop"]).ok();
    wait_until_dead(&pids);
    signal(terminal.pid(), Signal::CONT);
    terminal.press(CTRL_C);
    assert_eq!(terminal.wait(), 0);
    terminal.assert_restored();
}

#[test]
fn the_screen_stays_when_training_ends() {
    let sandbox = Sandbox::tiny();
    let mut terminal = sandbox.terminal(&["train.toml", "--snapshot", "end.json"]);
    assert!(terminal.wait_for("finished").contains(TREE) && terminal.is_full_screen());
    assert_eq!(sandbox.json("end.json")["step"], 4);
    terminal.press("q");
    assert_eq!(terminal.wait(), 0);
    assert_eq!(
        terminal.text().lines().next(),
        Some("finished at step 4; files in dstop-runs/train")
    );
}

#[test]
fn the_closing_words_say_where_the_run_saved() {
    let sandbox = Sandbox::tiny();
    let mut terminal = sandbox.terminal(&["train.toml", "--set=checkpoint.dir=kept"]);
    terminal.wait_for("finished");
    terminal.press("q");
    assert_eq!(terminal.wait(), 0);
    let words =
        "finished at step 4; files in dstop-runs/train\nthe latest checkpoint is kept/step-4";
    assert_eq!(terminal.text(), words);
}

#[test]
fn a_failure_is_on_the_screen_and_readable_after_it() {
    let sandbox = Sandbox::tiny();
    let (mut terminal, pids) = watch(&sandbox);
    signal(pids[1], Signal::ABORT);
    terminal.wait_for("SIGABRT");
    terminal.press("q");
    assert_eq!(terminal.wait(), 1);
    terminal.assert_restored();
    assert!(terminal.text().starts_with("error: rank 0 was killed by SIGABRT"));
}

#[test]
fn a_killed_supervisor_takes_its_ranks_along_and_is_reported() {
    let sandbox = Sandbox::tiny();
    let (mut terminal, pids) = watch(&sandbox);
    signal(pids[0], Signal::KILL);
    wait_until_dead(&pids);
    terminal.press(CTRL_C);
    assert_eq!(terminal.wait(), 1);
    terminal.assert_restored();
    assert!(terminal.text().contains("SIGKILL"), "{}", terminal.text());
}

#[test]
fn bad_input_never_opens_the_screen() {
    let sandbox = Sandbox::tiny();
    // Found while reading the config, while reading the data, and on seeing the model.
    for (setting, named) in [
        ("train.stepz=1", "steps"),
        ("data.path=missing.txt", "missing.txt"),
        ("profile.hooks=['flops:no.such']", "no.such"),
    ] {
        let mut terminal = sandbox.terminal(&["train.toml", "--set", setting]);
        assert_eq!(terminal.wait(), 2);
        terminal.assert_restored();
        let text = terminal.text();
        assert!(text.starts_with("error: ") && text.contains(named), "{text}");
    }
}

#[test]
fn a_panic_or_a_libtorch_error_in_a_program_of_ones_own_is_readable_afterwards() {
    let program = example("cases");
    for (case, cause) in [("panic", "the planted panic"), ("bad-shapes", "cannot be multiplied")] {
        let (sandbox, case) = (Sandbox::new(), format!("CASE={case}"));
        let command = ["env", &case, program.to_str().unwrap(), "--set=train.global_batch=8"];
        let mut terminal = sandbox.terminal_of(300, 40, &command);
        terminal.wait_for("failed");
        if terminal.is_full_screen() {
            terminal.press("q");
        }
        assert_eq!(terminal.wait(), 1);
        terminal.assert_restored();
        let text = terminal.text();
        assert!(
            text.starts_with("error: rank 0 failed in step 2") && text.contains(cause),
            "{text}"
        );
        wait_until_dead(&rank_pids(&sandbox.json("dstop-runs/cases/snapshot.json")));
    }
}

#[test]
fn a_headless_run_names_its_device_first_and_saves_when_its_terminal_closes() {
    let sandbox = Sandbox::tiny();
    let mut terminal =
        sandbox.terminal_of(200, 100, &[&[DSTOP], &ENDLESS[..], &["--headless"]].concat());
    let text = terminal.wait_for("step ");
    assert!(text.lines().next().unwrap().to_lowercase().contains("cpu"), "{text}");
    terminal.vanish();
    assert_eq!(terminal.wait(), 0);
    let snapshot = sandbox.json("dstop-runs/train/snapshot.json");
    assert_eq!(snapshot["state"], "finished");
    assert!(
        sandbox.path(&format!("dstop-runs/train/checkpoints/step-{}", snapshot["step"])).is_dir()
    );
}
