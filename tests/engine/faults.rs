//! Planted faults are found and named.

use crate::support::{Sandbox, findings, finish};
use crate::trained::{GRID, case};

#[test]
fn the_origin_of_a_nan_is_named_with_no_hook_attached() {
    // Sample 10 is in the second micro-batch of step 2, and `c` is on the second stage.
    for (name, module, words) in [
        ("nan-forward", Some("c.site"), "the forward pass of c.site, on rank 2, in micro-batch 1"),
        (
            "nan-backward",
            Some("c.site"),
            "the backward pass of c.site, on rank 2, in micro-batch 1",
        ),
        ("bad-data", None, "the data, on rank 0, in micro-batch 1"),
    ] {
        for more in ["", "model.recompute=true"] {
            let trained = case(name, &format!("{GRID} profile.hooks=[] {more}"));
            assert_eq!(trained.column("skipped"), [false, true, false]);
            let [finding] = findings(&trained.snapshot, "non_finite")[..] else {
                panic!("{}", trained.snapshot["findings"])
            };
            assert_eq!(finding["module"].as_str(), module);
            assert!(finding["message"].as_str().unwrap().contains(words), "{finding}");
        }
    }
    assert!(findings(&case("healthy", GRID).snapshot, "non_finite").is_empty());
}

#[test]
fn fifty_non_finite_steps_end_a_headless_run_and_pause_a_watched_one() {
    let sandbox = Sandbox::new();
    let args = ["--steps=1000", "--set=parallel.pipeline=2"];
    let message =
        finish(sandbox.case("nan-for-ever", &[&args[..], &["--snapshot=end.json"]].concat()))
            .fails(1);
    assert!(message.contains("50 steps in a row"), "{message}");
    assert_eq!(sandbox.json("end.json")["step"], 50);

    let program = crate::support::custom::example("cases");
    let command =
        ["env", "CASE=nan-for-ever", program.to_str().unwrap(), "case.toml", "--name=watched"];
    let terminal = sandbox.terminal_of(100, 30, &[&command[..], &args].concat());
    terminal.wait_for("paused");
    assert_eq!(sandbox.remote("watched").snapshot()["step"], 50);
}

#[test]
fn an_error_names_its_rank_step_module_and_cause() {
    let sandbox = Sandbox::new();
    for (name, words) in [
        ("bad-shapes", &["rank 1", "step 2", "c.site", "shapes cannot be multiplied"][..]),
        ("panic", &["rank 1", "step 2", "c.site", "the planted panic", "faults.rs"]),
        ("out-of-memory", &["rank 1", "c.site", "out of memory", "micro_batch"]),
        ("failing-data", &["step 2", "samples 10..12", "the planted error"]),
    ] {
        let message = finish(sandbox.case(name, &["--set=parallel.pipeline=2"])).fails(1);
        assert!(
            words.iter().all(|word| message.contains(word)) && !message.contains("panicked"),
            "{message}"
        );
    }
}
