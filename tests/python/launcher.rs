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
    assert!(run.log().contains("stopped at step 0;"), "{}", run.log());
    assert!(sandbox.dstop(&["show", "dstop-runs/job"]).ok().contains("stopped"));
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
    let terminal = sandbox.terminal(&job(PATIENT));
    let job = pid_in(&sandbox, "pid");
    let supervisor = wait_for("the run", || sandbox.live_runs().pop()).1;
    for process in [terminal.pid(), supervisor] {
        signal(process, Signal::KILL);
        wait_until_dead(&[process]);
        let printed = || sandbox.read("dstop-runs/job/output.log").len();
        let before = printed();
        wait_for("more output", || (printed() > before + 10).then_some(()));
    }

    // A later run of the same name stops its own processes only.
    let command = sandbox.command(&self::job("sleep 600"));
    let mut later = sandbox.spawn("job", command);
    later.wait_until_it_answers(&["stop"]);
    assert_eq!(later.wait(), Some(0));
    assert!(alive(job));
    sandbox.write("end", "");
    wait_for("the job's own end", || sandbox.path("ended").exists().then_some(()));
}

/// Prints far more than a pipe holds once the file `go` appears, and fails if it cannot.
const FLOOD: &str = "set -e; echo $$ >pid; until [ -e go ]; do sleep 0.05; done; \
    seq -f %01000.0f 3000; echo the last line; : >ended";

fn children(parent: u32) -> Vec<u32> {
    let child = |entry: fs::DirEntry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let of = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
        entry.file_name().to_str()?.parse().ok().filter(|_| of == parent.to_string())
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
}

#[test]
fn a_job_prints_on_while_the_supervisor_is_stopped_or_every_dstop_is_dead() {
    for how in [Signal::STOP, Signal::KILL] {
        let sandbox = Sandbox::new();
        let _terminal = sandbox.terminal(&job(FLOOD));
        pid_in(&sandbox, "pid");
        let supervisor = wait_for("the run", || sandbox.live_runs().pop()).1;
        if how == Signal::KILL {
            let is_dstop = |pid: &u32| {
                fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "dstop\n")
            };
            let mut below = children(supervisor).into_iter().flat_map(children);
            signal(below.find(is_dstop).expect("the log writer"), how);
        }
        signal(supervisor, how);
        sandbox.write("go", "");
        wait_for("the job's own end", || sandbox.path("ended").exists().then_some(()));
    }
}

#[test]
fn a_job_outlives_files_that_cannot_grow_and_its_code_comes_through() {
    for (code, state) in [(0, "finished"), (5, "failed")] {
        let sandbox = Sandbox::new();
        sandbox.write("go", "");
        // Every write past 100 KiB fails, as on a full disk; the snapshot is larger too.
        let limited = ["sh", "-c", r#"ulimit -f 200; exec "$@""#, "sh", DSTOP];
        let script = format!("{FLOOD}; exit {code}");
        let mut terminal = sandbox.terminal_of(200, 40, &[&limited[..], &job(&script)].concat());
        terminal.wait_for(state);
        terminal.press("q");
        assert_eq!(terminal.wait(), code);
        assert!(terminal.text().contains("snapshot.json: File too large"), "{}", terminal.text());
        assert!(sandbox.path("ended").exists());
    }
}

#[test]
fn a_flood_leaves_a_bounded_log_and_its_last_lines_in_the_snapshot() {
    let sandbox = Sandbox::new();
    let _terminal = sandbox.terminal(&job("seq -f %04000.0f 9000; echo the last line"));
    let path = |file| sandbox.path(&format!("dstop-runs/job/{file}"));
    wait_for("the run's end", || path("snapshot.json").exists().then_some(()));
    let snapshot = sandbox.json("dstop-runs/job/snapshot.json");
    let log = snapshot["log"].as_array().unwrap();
    assert!(log[log.len() - 2..].iter().any(|line| line["text"] == "the last line"));
    assert!(sandbox.read("dstop-runs/job/output.log").ends_with("9000\nthe last line\n"));
    for (file, most) in [("output.log", 16), ("output.log.1", 16), ("recording.jsonl", 4)] {
        assert!(path(file).metadata().unwrap().len() <= most << 20, "{file}");
    }
}

#[test]
fn behind_a_screen_piped_input_reaches_the_job_and_the_keyboard_does_not() {
    for (pipe, expected) in [("printf 'one\\ntwo' |", "one\ntwo"), ("", "")] {
        let sandbox = Sandbox::new();
        let script = format!(r#"{pipe} "$@""#);
        let shell = ["sh", "-c", &script, "sh", DSTOP];
        let mut terminal = sandbox.terminal_of(80, 24, &[&shell[..], &job("cat >got")].concat());
        terminal.wait_for("finished");
        terminal.press("q");
        assert_eq!((terminal.wait(), sandbox.read("got").as_str()), (0, expected));
    }
}

#[test]
fn a_failure_after_stop_comes_through() {
    let script = "trap 'exit 9' INT TERM; echo $$ >pid; while :; do sleep 0.05; done";
    let sandbox = Sandbox::new();
    let (mut run, _) = started(&sandbox, script);
    assert!(run.ctl(&["stop"]).ok().contains("the job exited with code 9"));
    assert_eq!(run.wait(), Some(9));

    let sandbox = Sandbox::new();
    let mut terminal = sandbox.terminal(&job(script));
    pid_in(&sandbox, "pid");
    sandbox.remote("job").ctl(&["stop"]).ok();
    terminal.wait_for("failed");
    terminal.press("q");
    assert_eq!(terminal.wait(), 9);
}

#[test]
fn a_launcher_that_answers_every_signal_with_1_has_not_failed() {
    let sandbox = Sandbox::new();
    sandbox.write("torchrun", "trap 'exit 1' TERM; echo $$ >pid; while :; do sleep 0.05; done");
    let mut run = sandbox.spawn("job", sandbox.command(&["run", "--name=job", "sh", "torchrun"]));
    pid_in(&sandbox, "pid");
    run.ctl(&["stop"]).ok();
    assert_eq!(run.wait(), Some(0));
}

#[test]
fn secrets_reach_no_file_and_the_folder_ignores_itself_in_git() {
    let sandbox = Sandbox::new();
    let token = format!("hf_{}", "aB3".repeat(12));
    let secrets = [&token, "pass9word8", "from-a-variable", "from-a-flag"];
    let script = format!("echo got {token} db://me:pass9word8@db/x $MY_API_KEY $2 $3 $4; exit 1");
    let command = ["env", "MY_API_KEY=from-a-variable", DSTOP];
    let arguments = ["sh", "--token", "from-a-flag", "--max-tokens", "512"];
    let mut terminal =
        sandbox.terminal_of(200, 24, &[&command[..], &job(&script), &arguments].concat());
    terminal.wait_for("failed");
    terminal.press("q");
    assert_eq!(terminal.wait(), 1);
    let files = ["snapshot.json", "recording.jsonl", "output.log"];
    let texts = files.map(|file| sandbox.read(&format!("dstop-runs/job/{file}")));
    for text in texts.into_iter().chain([terminal.text()]) {
        let line = "got [redacted] db://me:[redacted]@db/x [redacted] [redacted] --max-tokens 512";
        assert!(text.contains(line) && !secrets.iter().any(|it| text.contains(it)), "{text}");
    }
    assert!(sandbox.read("dstop-runs/.gitignore").lines().any(|line| line == "*"));
}

#[test]
fn a_secret_is_no_part_of_a_default_name() {
    let done = Sandbox::new().dstop(&["run", "sh", "-c", "HF_TOKEN=hunter2 true train.py"]);
    assert!(done.stderr.contains("files in") && !done.stderr.contains("hunter2"), "{done:?}");
}

#[test]
fn a_folder_takes_a_number_and_a_name_only_while_it_is_held() {
    let sandbox = Sandbox::new();
    sandbox.dstop(&["run", "sleep", "0"]).ok();
    let _runs = [("sleep", "sleep-2"), ("sleep-2", "sleep-3")].map(|(name, folder)| {
        let mut run = sandbox.spawn(name, sandbox.command(&["run", "sleep", "600"]));
        run.wait_until_it_answers(&["snapshot", "live.json"]);
        assert!(sandbox.json("live.json")["run"]["dir"].as_str().unwrap().ends_with(folder));
        run
    });
}
