//! What the job's process gets and gives, tried with shell scripts for jobs.

use std::fs;

use rustix::process::Signal;

use crate::support::{DSTOP, Run, Sandbox, alive, signal, wait_for, wait_until_dead};

/// Counts signals in the file `got`, until the file `end` appears.
const PATIENT: &str = "trap 'echo INT >>got' INT; trap 'echo USR1 >>got' USR1; : >got; \
    echo $$ >pid; until [ -e end ]; do echo tick; sleep 0.05; done; : >ended; exit 3";

fn job(script: &str) -> [&str; 7] {
    ["run", "--name", "job", "--", "sh", "-c", script]
}

fn pid_in(sandbox: &Sandbox, file: &str) -> u32 {
    wait_for("the job's start", || fs::read_to_string(sandbox.path(file)).ok()?.trim().parse().ok())
}

fn started<'a>(sandbox: &'a Sandbox, script: &str) -> (Run<'a>, u32) {
    (sandbox.spawn("job", sandbox.command(&job(script))), pid_in(sandbox, "pid"))
}

#[test]
fn output_and_exit_code_pass_through() {
    let done = Sandbox::new().dstop(&job("echo out; echo err >&2; exit 7"));
    assert_eq!(done.stdout, "out\n");
    assert!(done.fails(7).lines().any(|line| line == "err"));
    assert!(Sandbox::new().dstop(&job("kill -KILL $$")).fails(137).contains("SIGKILL"));
}

#[test]
fn a_job_that_never_trains_is_told_why_nothing_showed() {
    let done = Sandbox::new().dstop(&["run", "python3", "-c", "import sys; print(sys.path[1:])"]);
    assert!(done.stderr.contains("no training was seen"), "{}", done.stderr);
    assert!(!done.ok().contains("/agent"));
}

#[test]
fn a_command_that_cannot_start_is_bad_usage_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    assert!(sandbox.dstop(&["run", "--", "pyhton"]).fails(2).contains("cannot start `pyhton`"));
    assert!(sandbox.dstop(&["run", "train.py"]).fails(2).contains("run -- python train.py"));
    assert!(!sandbox.path("dstop-runs/train").exists());
}

#[test]
fn each_signal_reaches_the_job_once_whoever_it_was_sent_to() {
    let sandbox = Sandbox::new();
    let (mut run, _) = started(&sandbox, PATIENT);
    let got = |count| {
        wait_for("the signal", || (sandbox.read("got").lines().count() >= count).then_some(()));
    };
    run.signal_group(Signal::INT);
    got(1);
    // Signals are taken in order, so a second copy of the first would come before this one.
    signal(run.pid(), Signal::USR1);
    got(2);
    signal(run.pid(), Signal::INT);
    got(3);
    sandbox.write("end", "");
    assert_eq!((run.wait(), sandbox.read("got").as_str()), (Some(3), "INT\nUSR1\nINT\n"));
}

#[test]
fn a_signal_that_nohup_ignores_stays_ignored() {
    let sandbox = Sandbox::new();
    let mut nohup = sandbox.program("nohup");
    nohup.arg(DSTOP).args(job("kill -HUP $$; exit 4"));
    crate::support::finish(nohup).fails(4);
}

#[test]
fn stop_ends_a_script_and_what_it_started() {
    let sandbox = Sandbox::new();
    let (mut run, shell) =
        started(&sandbox, "sh -c 'echo $$ >inner; exec sleep 900' & echo $$ >pid; wait");
    let inner = pid_in(&sandbox, "inner");
    run.ctl(&["stop"]).ok();
    assert_eq!(run.wait(), Some(0));
    wait_until_dead(&[shell, inner]);
}

#[test]
fn behind_a_screen_stopping_is_an_interrupt_that_the_job_can_handle() {
    let sandbox = Sandbox::new();
    let script = "import os, signal, time; signal.signal(2, signal.default_int_handler)\n\
        try: print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(600)\n\
        finally: open('saved', 'w')";
    let _terminal = sandbox.terminal(&["run", "--name", "job", "--", "python3", "-c", script]);
    pid_in(&sandbox, "pid");
    sandbox.remote("job").ctl(&["stop"]).ok();
    assert!(sandbox.path("saved").exists());
}

#[test]
fn behind_a_screen_output_shows_in_the_log_and_a_failure_is_quoted() {
    let sandbox = Sandbox::new();
    let mut terminal = sandbox.terminal(&job(PATIENT));
    pid_in(&sandbox, "pid");
    let has_log = |snapshot: &serde_json::Value| snapshot["log"][0]["text"] == "tick";
    sandbox.remote("job").snapshot_when("the job's output", has_log);
    sandbox.write("end", "");
    terminal.wait_for("failed");
    terminal.press("q");
    assert_eq!(terminal.wait(), 3);
    terminal.wait_for("the job exited with code 3");
    assert!(sandbox.read("dstop-runs/job/output.log").starts_with("tick\n"));
}

#[test]
fn a_job_that_prints_outlives_a_killed_dstop() {
    let sandbox = Sandbox::new();
    let _terminal = sandbox.terminal(&job(PATIENT));
    let job = pid_in(&sandbox, "pid");
    let supervisor = wait_for("the run", || sandbox.live_runs().pop()).1;
    signal(supervisor, Signal::KILL);
    wait_until_dead(&[supervisor]);
    let printed = || sandbox.read("dstop-runs/job/output.log").len();
    let before = printed();
    wait_for("more output", || (printed() > before + 10).then_some(()));
    assert!(alive(job));
    sandbox.write("end", "");
    wait_for("the job's own end", || sandbox.path("ended").exists().then_some(()));
}
