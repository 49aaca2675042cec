//! The CUDA paths, on the null GPU. The tests themselves are in Python: see `run`.

#[path = "../support/mod.rs"]
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gpu").join(name)
}

fn run_on_the_null_gpu(file: &str) {
    let mut run = Command::new(script("run"));
    run.args(["--null", support::DSTOP, "--pattern", file]).env("PYTHON", support::python());
    let done = run.output().unwrap();
    let said = String::from_utf8_lossy(&done.stderr);
    let all_ran = !said.contains("Ran 0 tests") && said.trim_end().ends_with("OK");
    assert!(done.status.success() && all_ran, "{said}");
}

#[cfg(feature = "engine")]
#[test]
fn the_engine() {
    run_on_the_null_gpu("test_engine.py");
}

#[test]
fn python_jobs() {
    run_on_the_null_gpu("test_python_*.py");
}

/// The README's first run. It downloads the model, which is why it is not in the Python suite.
#[cfg(feature = "engine")]
#[test]
fn distilgpt2_trains_to_exported_weights_on_the_cpu_and_through_the_cuda_path() {
    if support::opted_out_of("hub") {
        return;
    }
    let sandbox = support::Sandbox::new();
    sandbox.dstop(&["init", "distilbert/distilgpt2"]).ok();
    let short = ["--steps=2", "--set=train.global_batch=2", "--set=data.seq_len=32"];
    let cpu = sandbox.train(&[&short[..], &["--set=train.device=cpu"]].concat());
    // Random weights would give 10.8.
    assert!((2.0..6.0).contains(&cpu["steps"][0]["loss"].as_f64().unwrap()), "{}", cpu["steps"]);
    sandbox.dstop(&["export", "dstop-runs/train", "cpu"]).ok();

    let mut null = sandbox.program(script("null/run"));
    null.env("PYTHON", support::python()).env("NULL_GPU_BYTE", "63");
    null.args([support::DSTOP, "train.toml", "--snapshot=cuda.json", "--export=cuda"]).args(short);
    support::finish(null).ok();
    let cuda = sandbox.json("cuda.json");
    assert_eq!((&cuda["ranks"][0]["device"]["id"], &cuda["step"]), (&"cuda:0".into(), &2.into()));
    assert_eq!(support::module(&cuda, "")["flops"], support::module(&cpu, "")["flops"]);
    assert!(sandbox.path("dstop-runs/train-2/checkpoints/step-2").is_dir());
    for file in ["model.safetensors", "config.json", "tokenizer.json"] {
        let size = |folder| sandbox.path(folder).join(file).metadata().unwrap().len();
        assert_eq!(size("cuda"), size("cpu"), "{file}");
    }
}
