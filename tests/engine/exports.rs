//! `--export` and `dstop export`.

use std::fs;

use crate::support::{ENDLESS, GRID, Sandbox};
use crate::trained::{read, train};

#[test]
fn a_run_its_checkpoints_and_one_of_them_all_export_what_the_flag_does() {
    let sandbox = Sandbox::tiny();
    train(&sandbox, &format!("checkpoint.dir=saved {}", crate::trained::GRID));
    // An export needs nothing but the checkpoint.
    fs::remove_file(sandbox.path("train.toml")).unwrap();
    for (index, run) in ["dstop-runs/train", "saved", "saved/step-4"].into_iter().enumerate() {
        let dir = format!("copy-{index}");
        sandbox.dstop(&["export", run, &dir]).ok();
        for file in ["model.safetensors", "config.json", "tokenizer.json"] {
            let content = |dir: &str| fs::read(sandbox.path(dir).join(file)).unwrap();
            assert!(content(&dir) == content("out"), "{run}: {file}");
        }
    }
    assert!(sandbox.dstop(&["export", "out", "x"]).fails(2).contains("holds no checkpoint"));
    assert!(sandbox.dstop(&["export", "nobody", "x"]).fails(2).contains("nor a live run"));
}

#[test]
fn a_live_run_exports_its_current_weights_and_goes_on() {
    let sandbox = Sandbox::tiny();
    let run = sandbox.start("a", &[&ENDLESS[..], &GRID, &["--export=by-name"]].concat());
    run.ctl(&["pause"]).ok();
    sandbox.dstop(&["export", "a", "by-name"]).ok();
    sandbox.dstop(&["export", "dstop-runs/a", "by-folder"]).ok();
    assert!(sandbox.dstop(&["export", "a", "by-folder"]).fails(2).contains("--overwrite"));
    sandbox.dstop(&["export", "a", "train.toml/below-a-file"]).fails(2);
    let weights = |dir: &str| read(&sandbox.path(dir).join("model.safetensors"));
    assert!(weights("by-name") == weights("by-folder"));
    let step = run.snapshot()["step"].clone();
    run.ctl(&["step"]).ok();
    run.ctl(&["stop"]).ok();
    assert!(weights("by-name") != weights("by-folder"));
    let again = train(&sandbox, &format!("{} --steps={step}", crate::trained::GRID));
    assert!(weights("by-folder") == again.weights);
}

#[test]
fn no_model_is_replaced_without_overwrite_but_that_of_the_run_being_resumed() {
    let sandbox = Sandbox::tiny();
    let refused = |args: &[&str]| assert!(sandbox.dstop(args).fails(2).contains("--overwrite"));
    sandbox.train(&["--export=out", "--name=first"]);
    let weights = || fs::read(sandbox.path("out/model.safetensors")).unwrap();
    let first = weights();
    refused(&["train.toml", "--export=out"]);
    refused(&["train.toml", "--export=out", "--set=model.source=./out"]);
    refused(&["export", "dstop-runs/first", "out"]);
    sandbox.train(&["--set=train.seed=1", "--export=other", "--name=second"]);
    refused(&["train.toml", "--export=out", "--resume"]);
    assert!(weights() == first);

    let own = ["out/chat_template.jinja", "out/adapter_model.safetensors"];
    own.into_iter().for_each(|file| drop(sandbox.write(file, "the user's own")));
    let resume = ["train.toml", "--export=out", "--resume", "--name=first", "--steps=6"];
    sandbox.dstop(&resume).ok();
    assert!(weights() != first && own.iter().all(|file| sandbox.path(file).exists()));
    assert!(sandbox.dstop(&["export", "dstop-runs/first", "earlier"]).ok().contains("step-6"));
    sandbox.write("out/model.safetensors", first);
    refused(&resume);
}

#[test]
fn overwriting_leaves_nothing_of_the_old_model_and_follows_no_link() {
    let sandbox = Sandbox::tiny();
    let old =
        ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "tokenizer.json"];
    let others = ["tokenizer.py", "model.safetensors.bak"];
    for name in old.iter().chain(&others) {
        sandbox.write(&format!("out/{name}"), "old");
    }
    std::os::unix::fs::symlink(sandbox.write("blob", "shared"), sandbox.path("out/config.json"))
        .unwrap();
    sandbox.dstop(&["train.toml", "--export=out"]).fails(2);
    sandbox.train(&["--export=out", "--overwrite"]);
    let is_old = |name: &str| fs::read(sandbox.path("out").join(name)).is_ok_and(|it| it == b"old");
    assert!(!old.into_iter().any(is_old) && others.into_iter().all(is_old));
    assert_eq!(sandbox.json("out/config.json")["model_type"], "gpt2");
    assert_eq!(sandbox.read("blob"), "shared");
}
