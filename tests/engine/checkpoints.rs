//! Saving and resuming.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use crate::support::{ENDLESS, Sandbox, findings, module, wait_for};
use crate::trained::{DROPOUT, GRID, Trained, flags, llama, read, strs, train};

/// Settings under which all saved state matters: moments, schedule, dropout and the shuffled data.
fn settings(more: &str) -> String {
    format!(
        "{DROPOUT} data.shuffle=true optimizer.lr=0.003 optimizer.schedule=cosine optimizer.warmup_steps=2 train.steps=6 {more}"
    )
}

fn saved_steps(sandbox: &Sandbox) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path("saved")).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn resume_from_step_3(sandbox: &Sandbox, layout: &str) -> Trained {
    fs::remove_dir_all(sandbox.path("saved/step-6")).unwrap();
    let resumed = train(sandbox, &settings(&format!("checkpoint.dir=saved --resume {layout}")));
    assert_eq!(
        (&resumed.snapshot["resumed_from"], resumed.column("step")),
        (&3.into(), vec![4.into(), 5.into(), 6.into()])
    );
    resumed
}

#[test]
fn a_run_resumes_bit_for_bit_on_its_layout_and_correctly_on_others() {
    let sandbox = Sandbox::tiny();
    let unbroken =
        train(&sandbox, &settings(&format!("checkpoint.dir=saved checkpoint.every=3 {GRID}")));
    resume_from_step_3(&sandbox, GRID).assert_like(&unbroken, 0.0, GRID);
    for layout in ["", "parallel.pipeline=3", "parallel.data=4 parallel.zero=1", "parallel.data=2"]
    {
        resume_from_step_3(&sandbox, layout).assert_like(&unbroken, 1e-4, layout);
    }
}

#[test]
fn the_last_few_are_kept_and_no_run_mixes_with_anothers() {
    let sandbox = Sandbox::tiny();
    let refusal = |more: &[&str]| {
        sandbox.dstop(&[&["train.toml", "--set=checkpoint.dir=saved"], more].concat()).fails(2)
    };
    assert!(refusal(&["--resume"]).contains("holds no checkpoint"));
    train(&sandbox, "checkpoint.dir=saved checkpoint.every=2 checkpoint.keep=2 train.steps=7");
    assert_eq!(saved_steps(&sandbox), ["step-6", "step-7"]);
    assert!(refusal(&[]).contains("add --resume"));
    assert!(refusal(&["--resume", "--set=optimizer.type=sgd"]).contains("holds the state of Adam"));
    assert!(
        refusal(&["--resume", "--set=model.config.n_embd=32"])
            .contains("is [256, 16], not [256, 32]")
    );

    let tensors = fs::read(sandbox.path("saved/step-7/rank-0.safetensors")).unwrap();
    sandbox.write("saved/step-7/rank-0.safetensors", &tensors[..tensors.len() - 1]);
    assert!(refusal(&["--resume"]).contains("is truncated"));
    let manifest = sandbox.read("saved/step-7/checkpoint.json");
    sandbox.write("saved/step-7/checkpoint.json", manifest.replace("checkpoint/2", "checkpoint/3"));
    assert!(refusal(&["--resume"]).contains("install a newer dstop"));
}

#[test]
fn a_damaged_file_is_refused_on_any_layout() {
    let sandbox = Sandbox::tiny();
    train(&sandbox, &format!("checkpoint.dir=saved {GRID}"));
    for name in ["rank-3.safetensors", "model/config.json"] {
        let file = format!("saved/step-4/{name}");
        let whole = fs::read(sandbox.path(&file)).unwrap();
        let mut damaged = whole.clone();
        damaged[whole.len() - 64..].fill(0);
        sandbox.write(&file, damaged);
        let resume = ["train.toml", "--set=checkpoint.dir=saved", "--resume", "--steps=6"];
        let grid = [&resume[..], &crate::support::GRID].concat();
        for args in [&resume[..], &grid, &["export", "saved", "again"]] {
            let message = sandbox.dstop(args).fails(2);
            assert!(message.contains(&format!("{name}: is damaged")), "{message}");
        }
        sandbox.write(&file, whole);
    }
}

#[test]
fn another_model_of_the_same_shapes_is_refused() {
    let (gpt2, llama) = (Sandbox::tiny(), llama());
    let refusal = |sandbox: &Sandbox, settings: &str| {
        let flags = flags(&format!("--resume --steps=6 {settings}"));
        sandbox.dstop(&[&["train.toml"], &strs(&flags)[..]].concat()).fails(2)
    };
    gpt2.train(&["--export=first"]);
    llama.train(&[]);
    for (sandbox, setting, named) in [
        (&gpt2, "model.config.activation_function=relu", "activation"),
        (&gpt2, "model.config.n_head=4", "attention heads is 2, not 4"),
        (&gpt2, "model.config.layer_norm_epsilon=0.001", "norm epsilon"),
        (&gpt2, "model.source=./first model.init=pretrained", "began from random weights"),
        (&llama, "model.config.rope_theta=500000", "rotary frequency"),
    ] {
        let message = refusal(sandbox, setting);
        assert!(message.contains("another model") && message.contains(named), "{message}");
    }

    let source = "model.init=pretrained model.source";
    gpt2.train(&strs(&flags(&format!("{source}=./first --export=tuned"))));
    assert!(refusal(&gpt2, &format!("{source}=./tuned")).contains("other weights"));
    fs::rename(gpt2.path("first"), gpt2.path("moved")).unwrap();
    let resumed = gpt2.train(&strs(&flags(&format!("{source}=./moved --resume --steps=6"))));
    assert_eq!(resumed["resumed_from"], 4);
}

#[test]
fn what_has_changed_since_the_checkpoint_is_logged() {
    let sandbox = Sandbox::tiny();
    sandbox.train(&[]);
    let log = |settings: &str| {
        let output =
            sandbox.dstop(&[&["train.toml", "--resume"], &strs(&flags(settings))[..]].concat());
        assert_eq!(output.code, Some(0), "{}", output.stderr);
        output.stdout + &output.stderr
    };
    assert!(!log("--steps=5").contains("will not continue"));
    let tokenizer = serde_json::json!({
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "times": 1, "is": 2}, "unk_token": "?"},
    });
    sandbox.write("corpus.txt", sandbox.read("corpus.txt") + "more");
    sandbox.write("tokenizer.json", tokenizer.to_string());
    let said = log(
        "--steps=6 optimizer.type=adam optimizer.schedule=cosine optimizer.eps=0.1 data.tokenizer=tokenizer.json",
    );
    for change in [
        "optimizer.type was",
        "optimizer.schedule was",
        "optimizer.eps was",
        "the tokenizer",
        "other files",
    ] {
        assert!(said.contains(change), "{change}: {said}");
    }
}

#[test]
fn stopping_saves_and_what_was_frozen_stays_so() {
    let sandbox = Sandbox::tiny();
    let mut run = sandbox.start(
        "stopped",
        &[
            &ENDLESS[..],
            &["--set=checkpoint.dir=saved", "--set=checkpoint.every=0", "--snapshot=stopped.json"],
        ]
        .concat(),
    );
    let second = sandbox.dstop(&["train.toml", "--set=checkpoint.dir=saved"]).fails(2);
    assert!(second.contains("is in use by a live run"), "{second}");
    run.ctl(&["freeze", "**.wpe.*"]).ok();
    run.signal_group(Signal::TERM);
    assert_eq!(run.wait(), Some(0));
    let step = sandbox.json("stopped.json")["step"].as_u64().unwrap();
    assert_eq!(saved_steps(&sandbox), [format!("step-{step}")]);
    let resumed =
        train(&sandbox, &format!("checkpoint.dir=saved --resume train.steps={}", step + 1));
    assert_eq!(module(&resumed.snapshot, "transformer.wpe")["trainable"], 0);
}

#[test]
fn a_kill_during_a_save_leaves_the_one_before_whole() {
    let sandbox = Sandbox::tiny();
    let saving = "--set=checkpoint.dir=saved --set=checkpoint.every=1 --set=checkpoint.keep=1 --set=parallel.data=2";
    let mut run =
        sandbox.start("killed", &[&ENDLESS[..], &saving.split(' ').collect::<Vec<_>>()].concat());
    let pids = crate::support::rank_pids(&run.after_steps(2));
    let signal_ranks = |signal| pids.iter().for_each(|&pid| crate::support::signal(pid, signal));
    wait_for("a save under way", || {
        signal_ranks(Signal::STOP);
        let caught = sandbox.path("saved/.dstop-partial").exists();
        signal_ranks(if caught { Signal::KILL } else { Signal::CONT });
        caught.then_some(())
    });
    assert_eq!(run.wait(), Some(1));
    let step = saved_steps(&sandbox)
        .iter()
        .filter_map(|name| name.strip_prefix("step-")?.parse::<u64>().ok())
        .max()
        .unwrap();
    let steps = format!("train.steps={}", step + 1);
    train(&sandbox, &format!("{saving} --resume {steps}")).assert_like(
        &train(&sandbox, &format!("parallel.data=2 {steps}")),
        0.0,
        "resumed",
    );
}

#[test]
fn a_full_disk_costs_neither_the_run_nor_the_checkpoint_before() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let sandbox = Sandbox::tiny();
    let saving = flags("checkpoint.dir=saved checkpoint.every=5 parallel.data=2");
    let run = sandbox.start("full", &[&ENDLESS[..], &strs(&saving)].concat());
    // A file size limit fails writes as a full disk does.
    let pid = Pid::from_raw(crate::support::rank_pids(&run.after_steps(6))[1] as i32);
    let limit = |current| prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    limit(Some(1000));
    run.snapshot_when("the finding", |snapshot| {
        !findings(snapshot, "checkpoint_failed").is_empty()
    });
    run.ctl(&["pause"]).ok();
    run.ctl(&["checkpoint"]).fails(1);
    let whole = saved_steps(&sandbox);
    assert!(!whole.is_empty());
    for name in whole {
        assert!(!read(&sandbox.path(&format!("saved/{name}/rank-1.safetensors"))).is_empty());
    }
    limit(None);
    run.ctl(&["checkpoint"]).ok();
    assert!(findings(&run.snapshot(), "checkpoint_failed").is_empty());
}

/// Each fixture was saved at step 2 of the run below, on 2 stages × 2 replicas with ZeRO-3.
#[test]
fn a_checkpoint_of_every_format_resumes_and_exports() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    for format in ["checkpoint-1", "checkpoint-2"] {
        assert_resumes(
            &fixtures.join(format),
            &fixtures.join("checkpoint-1/after-step-4.safetensors"),
        );
    }
}

fn assert_resumes(fixture: &Path, expected: &Path) {
    let sandbox = Sandbox::new();
    for entry in fs::read_dir(fixture.join("step-2")).unwrap().flatten() {
        sandbox.write(
            &format!("step-2/{}", entry.file_name().display()),
            fs::read(entry.path()).unwrap(),
        );
    }
    assert!(sandbox.dstop(&["export", "step-2", "out"]).ok().contains("of step 2"));
    assert!(read(&sandbox.path("out/model.safetensors")).keys().eq(read(expected).keys()));
    let settings = "train.steps=4 optimizer.type=adamw optimizer.lr=0.01 optimizer.schedule=linear";
    let resumed = crate::trained::case(
        "odd-sizes",
        &format!("{settings} checkpoint.dir={} --resume", sandbox.dir().display()),
    );
    assert_eq!(resumed.snapshot["resumed_from"], 2);
    for (name, expected) in read(expected) {
        assert!(
            resumed.weights[&name]
                .iter()
                .zip(&expected)
                .all(|(found, expected)| (found - expected).abs() < 1e-5),
            "{name}"
        );
    }
}
