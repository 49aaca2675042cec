//! The CUDA paths, on the null GPU. The tests themselves are in Python: see `run`.

#[path = "../support/mod.rs"]
mod support;

use std::path::Path;
use std::process::Command;

fn run_on_the_null_gpu(file: &str) {
    let mut run = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gpu/run"));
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
    run_on_the_null_gpu("test_python_jobs.py");
}
