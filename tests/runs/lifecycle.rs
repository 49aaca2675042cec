//! A headless run from its start to each of its good ends.

use rustix::process::Signal;

use crate::support::{ENDLESS, GRID, Run, Sandbox, alive, rank_pids, signal, wait_for};

const CHECKPOINTS: [&str; 2] = ["--set=checkpoint.dir=saved", "--set=checkpoint.every=0"];

#[test]
fn the_demo_prints_plain_lines_and_leaves_its_files() {
    let sandbox = Sandbox::new();
    let output = sandbox.dstop(&["demo", "--steps", "2", "--snapshot", "end.json"]).ok();
    assert!(output.contains("step 2/2  loss ") && !output.contains('\x1b'), "{output}");
    assert!(output.ends_with("finished at step 2; files in dstop-runs/demo\n"), "{output}");
    let snapshot = sandbox.json("end.json");
    assert_eq!(snapshot, sandbox.json("dstop-runs/demo/snapshot.json"));
    assert_eq!(snapshot["state"], "finished");
    for (rank, row) in snapshot["ranks"].as_array().unwrap().iter().enumerate() {
        assert!(row["stage"] == rank / 2 && row["replica"] == rank % 2, "{row}");
    }
    assert_eq!(rank_pids(&snapshot).into_iter().filter(|pid| !alive(*pid)).count(), 4);
    assert_eq!(sandbox.runtime_dir().read_dir().unwrap().count(), 0);
}

#[test]
fn no_run_overwrites_another_or_takes_a_live_name() {
    let sandbox = Sandbox::tiny();
    sandbox.write("dstop-runs/train/snapshot.json", "earlier");
    assert_eq!(sandbox.train(&[])["run"]["name"], "train");

    let mut run = sandbox.start("train", &ENDLESS);
    assert_eq!(sandbox.live_runs(), [("train".into(), run.pid())]);
    let message = sandbox.dstop(&["train.toml", "--name", "train"]).fails(2);
    assert!(message.contains("already named `train`"), "{message}");
    run.after_steps(1);
    run.ctl(&["stop"]).ok();
    // Once `stop` has returned, the files are written and the name is free.
    assert_eq!(sandbox.json("dstop-runs/train-3/snapshot.json")["state"], "finished");
    assert_eq!(sandbox.live_runs(), []);
    assert_eq!(run.wait(), Some(0));
    assert_eq!(sandbox.read("dstop-runs/train/snapshot.json"), "earlier");
}

#[test]
fn bad_input_is_refused_before_training_and_leaves_nothing() {
    let sandbox = Sandbox::tiny();
    let uneven = ["--set=train.global_batch=256", "--set=parallel.data=7"];
    for (args, named) in [
        (&uneven[..], ["252", "266"]),
        (&["--set=data.path=missing.txt"], ["missing.txt", "data.path"]),
        (&["--set=profile.hooks=['flops:no.such']"], ["`no.such`", "nearest"]),
        (&["--snapshot", "no/end.json"], ["no/end.json", "make it first"]),
    ] {
        let message = sandbox.dstop(&[&["train.toml"], args].concat()).fails(2);
        assert!(named.iter().all(|word| message.contains(word)), "{args:?}: {message}");
        assert!(!sandbox.path("dstop-runs").exists(), "{args:?}");
    }
}

#[test]
fn pause_step_and_files_of_the_callers_folder() {
    let sandbox = Sandbox::tiny();
    let run = sandbox.start("a", &[&ENDLESS[..], &GRID].concat());
    run.ctl(&["pause"]).ok();
    let paused = run.snapshot();
    assert_eq!(paused["state"], "paused");
    run.ctl(&["step"]).ok();
    assert_eq!(run.snapshot()["step"], paused["step"].as_u64().unwrap() + 1);
    assert!(sandbox.dstop(&["ls"]).ok().contains("paused"));
    run.ctl(&["resume"]).ok();

    sandbox.write("elsewhere/keep", "");
    for (verb, key) in [("snapshot", "modules"), ("trace", "traceEvents")] {
        let mut command = sandbox.command(&["ctl", "a", verb, "out.json"]);
        command.current_dir(sandbox.path("elsewhere"));
        crate::support::finish(command).ok();
        assert!(sandbox.json("elsewhere/out.json")[key].is_array());
    }
    assert!(!sandbox.path("out.json").exists());
}

fn assert_stops_and_saves(stop: impl Fn(&Run)) {
    let sandbox = Sandbox::tiny();
    let layout = ["--set=parallel.data=2", "--snapshot=end.json"];
    let mut run = sandbox.start("a", &[&ENDLESS[..], &CHECKPOINTS, &layout].concat());
    let pids = rank_pids(&run.after_steps(2));
    stop(&run);
    assert_eq!(run.wait(), Some(0));
    assert!(!pids.into_iter().any(alive));
    let step = sandbox.json("end.json")["step"].as_u64().unwrap();
    assert!(run.log().contains(&format!("stopped at step {step};")));
    let steps = format!("--steps={}", step + 1);
    let resumed = sandbox.train(&[&CHECKPOINTS[..], &["--resume", &steps]].concat());
    assert_eq!(resumed["resumed_from"], step);
}

#[test]
fn the_stop_verb_finishes_the_step_and_saves() {
    assert_stops_and_saves(|run| drop(run.ctl(&["stop"]).ok()));
}

#[test]
fn ctrl_c_finishes_the_step_and_saves() {
    assert_stops_and_saves(|run| run.signal_group(Signal::INT));
}

#[test]
fn sigterm_to_every_process_finishes_the_step_and_saves() {
    assert_stops_and_saves(|run| run.signal_group(Signal::TERM));
}

#[test]
fn a_second_ctrl_c_ends_a_stuck_run_at_once() {
    let sandbox = Sandbox::tiny();
    let mut run = sandbox.start("a", &ENDLESS);
    let pids = rank_pids(&run.after_steps(1));
    signal(pids[0], Signal::STOP);
    run.signal_group(Signal::INT);
    wait_for("the first to be heard", || run.log().contains("Ctrl-C again").then_some(()));
    run.signal_group(Signal::INT);
    assert_eq!(run.wait(), Some(1));
    assert!(run.log().contains("without saving") && !alive(pids[0]));
}

#[test]
fn a_closed_output_does_not_end_the_run() {
    let sandbox = Sandbox::tiny();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = sandbox.command(&["train.toml", "--snapshot", "end.json"]);
    let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
    assert!(status.success());
    assert_eq!(sandbox.json("end.json")["step"], 4);
}

#[test]
fn a_snapshot_that_cannot_be_written_fails_the_run_but_is_not_lost() {
    let sandbox = Sandbox::tiny();
    sandbox.write("out/keep", "");
    let mut run = sandbox.start("a", &[&ENDLESS[..], &["--snapshot=out/end.json"]].concat());
    run.after_steps(1);
    std::fs::remove_dir_all(sandbox.path("out")).unwrap();
    sandbox.write("out", "a file in the folder's place");
    assert!(run.ctl(&["stop"]).fails(1).contains("end.json"));
    assert_eq!(run.wait(), Some(1));
    assert!(sandbox.json("dstop-runs/a/snapshot.json")["step"].as_u64() >= Some(1));
}
