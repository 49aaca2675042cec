//! A run keeps its weights with nothing configured, however it ends.

use std::fs;

use rustix::process::Signal;

use crate::support::{DSTOP, ENDLESS, Sandbox, finish, wait_for};
use crate::trained::{GRID, case, flags, read, strs, train};

/// The steps of the checkpoints in a folder, in order.
fn steps_in(sandbox: &Sandbox, folder: &str) -> Vec<u64> {
    let step =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok();
    let entries = fs::read_dir(sandbox.path(folder)).into_iter().flatten().flatten();
    let mut steps: Vec<_> = entries.filter_map(step).collect();
    steps.sort_unstable();
    steps
}

#[test]
fn a_finished_run_says_where_its_weights_are_unless_it_only_profiles() {
    let sandbox = Sandbox::tiny();
    let output = sandbox.dstop(&["train.toml"]);
    let said = output.stdout + &output.stderr;
    assert!(said.contains("dstop-runs/train/checkpoints/step-4"), "{said}");
    assert_eq!(steps_in(&sandbox, "dstop-runs/train/checkpoints"), [4]);

    let off = "train.save=false checkpoint.dir=saved checkpoint.every=1 --name=off";
    sandbox.train(&strs(&flags(off)));
    sandbox.dstop(&["demo", "--steps=1", "--set=parallel.data=1"]).ok();
    for folder in ["saved", "dstop-runs/off/checkpoints", "dstop-runs/demo/checkpoints"] {
        assert!(!sandbox.path(folder).exists(), "{folder}");
    }
}

#[test]
fn resume_finds_the_newest_checkpoint_of_its_own_config_and_name() {
    let sandbox = Sandbox::tiny();
    assert!(sandbox.dstop(&["train.toml", "--resume"]).fails(2).contains("has left a checkpoint"));
    let unbroken = train(&sandbox, "--steps=9 --name=long");
    sandbox.train(&["--steps=3"]);
    sandbox.write("other.toml", sandbox.read("train.toml"));
    sandbox.dstop(&["other.toml", "--steps=5"]).ok();
    let resumed = train(&sandbox, "--steps=9 --resume");
    assert_eq!(resumed.snapshot["resumed_from"], 3);
    resumed.assert_like(&unbroken, 0.0, "resumed");

    sandbox.train(&["--steps=2", "--name=long-2"]);
    assert_eq!(sandbox.train(&["--steps=10", "--resume", "--name=long"])["resumed_from"], 9);

    let with_table =
        ["--steps=10", "--resume", "--set=checkpoint.dir=new", "--set=train.save=false"];
    assert_eq!(sandbox.train(&with_table)["resumed_from"], 10);

    // The project may move, and dstop may be started from another folder.
    let moved = Sandbox::new();
    fs::rename(sandbox.dir(), moved.path("project")).unwrap();
    moved.dstop(&["project/train.toml", "--steps=11", "--resume", "--snapshot=end.json"]).ok();
    assert_eq!(moved.json("end.json")["resumed_from"], 10);
}

#[test]
fn a_hangup_and_a_schedulers_warning_save_too() {
    for signal in [Signal::HUP, Signal::USR1] {
        let sandbox = Sandbox::tiny();
        let mut run = sandbox.start("train", &[&ENDLESS[..], &["--set=parallel.data=2"]].concat());
        run.after_steps(2);
        run.signal_group(signal);
        assert_eq!(run.wait(), Some(0));
        let step = sandbox.json("dstop-runs/train/snapshot.json")["step"].as_u64().unwrap();
        assert_eq!(steps_in(&sandbox, "dstop-runs/train/checkpoints"), [step]);
    }
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let sandbox = Sandbox::tiny();
    let mut command = sandbox.program("nohup");
    command.arg(DSTOP).args(ENDLESS);
    let mut run = sandbox.spawn("train", command);
    run.wait_until_ready();
    run.signal_group(Signal::HUP);
    run.after_steps(50);
    assert!(!run.log().contains("stopping"));
}

#[test]
fn saves_come_by_the_clock_and_one_asked_for_by_hand_is_never_pruned() {
    for (table, folder) in [("", "dstop-runs/a/checkpoints"), ("checkpoint.keep=2", "checkpoints")]
    {
        let sandbox = Sandbox::tiny();
        let settings = flags(&format!("train.save_minutes=0.001 parallel.data=2 {table}"));
        let run = sandbox.start("a", &[&ENDLESS[..], &strs(&settings)].concat());
        run.ctl(&["pause"]).ok();
        run.ctl(&["checkpoint"]).ok();
        let by_hand = run.snapshot()["step"].as_u64().unwrap();
        run.ctl(&["resume"]).ok();
        let saves = || run.log().matches("saved ").count();
        let before = saves();
        wait_for("four more saves", || (saves() >= before + 4).then_some(()));
        run.ctl(&["stop"]).ok();
        let kept = steps_in(&sandbox, folder);
        assert!(kept.len() == 3 && kept[0] == by_hand, "{kept:?}, of which {by_hand} by hand");
    }
}

/// Each fault strikes in step 2, on one rank, while the others wait for that rank.
#[test]
fn a_failure_of_the_data_or_the_model_leaves_the_weights_of_the_step_before() {
    let expected = case("healthy", "train.steps=1").weights;
    for (fault, layout) in [
        ("failing-data", ""),
        ("failing-data", GRID),
        ("panic", GRID),
        ("bad-shapes", "parallel.pipeline=4 parallel.schedule=gpipe model.recompute=true"),
        ("panic", "parallel.data=2 parallel.zero=3"),
    ] {
        let sandbox = Sandbox::new();
        let args = flags(&format!("--export=unfinished {layout}"));
        assert!(finish(sandbox.case(fault, &strs(&args))).fails(1).contains("in step 2"));
        assert!(!sandbox.path("unfinished").exists());
        assert!(sandbox.dstop(&["export", "dstop-runs/case", "out"]).ok().contains("of step 1"));
        for (name, found) in read(&sandbox.path("out/model.safetensors")) {
            let mut pairs = found.iter().zip(&expected[&name]);
            assert!(pairs.all(|(a, b)| (a - b).abs() < 1e-5), "{fault} {layout}: {name}");
        }
    }
}

#[test]
fn a_bad_token_late_in_the_corpus_ends_the_run_with_its_weights_saved() {
    let sandbox = Sandbox::tiny();
    // The first million tokens are checked before training. A step takes 512 × 32 tokens.
    let (good_steps, mut tokens) = (65, [7, 0].repeat(1 << 21));
    tokens[2 * (good_steps * 512 * 32 + 1000) + 1] = 9;
    sandbox.write("tokens.bin", tokens);
    let settings = "data.path=tokens.bin data.dtype=uint16 data.seq_len=32 train.global_batch=512 \
                    train.micro_batch=256 model.config.n_layer=1 parallel.data=2 --steps=100";
    let message = sandbox.dstop(&[&["train.toml"], &strs(&flags(settings))[..]].concat()).fails(2);
    assert!(message.contains("tokens.bin"), "{message}");
    assert_eq!(steps_in(&sandbox, "dstop-runs/train/checkpoints"), [good_steps as u64]);
}

#[test]
fn a_run_that_diverges_keeps_its_last_good_checkpoint() {
    let sandbox = Sandbox::tiny();
    let table = "checkpoint.dir=saved checkpoint.every=2 checkpoint.keep=1 optimizer.type=sgd";
    train(&sandbox, table);
    let ruinous = flags(&format!("{table} optimizer.lr=1e30 train.clip=0 --resume --steps=100"));
    let message = sandbox.dstop(&[&["train.toml"], &strs(&ruinous)[..]].concat()).fails(1);
    assert!(message.contains("50 steps in a row"), "{message}");
    assert_eq!(steps_in(&sandbox, "saved"), [4, 6]);
}

#[test]
fn freezing_and_unfreezing_keeps_the_moments_also_through_a_checkpoint() {
    let sandbox = Sandbox::tiny();
    let layout = "optimizer.lr=0.01 parallel.data=2 parallel.zero=3";
    let run = sandbox.start("a", &[&ENDLESS[..], &strs(&flags(layout))].concat());
    run.after_steps(2);
    run.ctl(&["pause"]).ok();
    run.ctl(&["freeze", "transformer.h.**"]).ok();
    run.ctl(&["stop"]).ok();
    let step = sandbox.json("dstop-runs/a/snapshot.json")["step"].as_u64().unwrap();

    // A changed `model.freeze` undoes what was frozen by hand.
    let manifest = format!("dstop-runs/a/checkpoints/step-{step}/checkpoint.json");
    let mut saved = sandbox.json(&manifest);
    saved["settings"]["model.freeze"] = serde_json::json!(["transformer.h.**"]);
    sandbox.write(&manifest, saved.to_string());
    let steps = format!("{layout} --steps={}", step + 2);
    let resumed = train(&sandbox, &format!("{steps} --resume"));
    resumed.assert_like(&train(&sandbox, &steps), 0.0, "unfrozen");
}
