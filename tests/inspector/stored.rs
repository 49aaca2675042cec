//! `show` and `diff`, on files of format 1 that a real run wrote.

use serde_json::{Value, json};

use crate::support::Sandbox;

const SNAPSHOT: &str = include_str!("../fixtures/format-1/snapshot.json");
const RECORDING: &str = include_str!("../fixtures/format-1/recording.jsonl");

fn with_fixtures() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("a.json", SNAPSHOT);
    sandbox.write("run/recording.jsonl", RECORDING);
    sandbox
}

fn write_changed(sandbox: &Sandbox, file: &str, change: impl FnOnce(&mut Value)) {
    let mut snapshot = sandbox.json("a.json");
    change(&mut snapshot);
    sandbox.write(file, format!("\u{feff}{snapshot:#}"));
}

#[test]
fn piped_it_prints_a_table_or_csv() {
    let sandbox = with_fixtures();
    let table = sandbox.dstop(&["show", "a.json"]).ok();
    assert!(table.contains("2 stages") && table.contains("transformer.h.1.mlp.c_fc"), "{table}");
    let csv = sandbox.dstop(&["show", "run", "--csv"]).ok();
    // 4 samples of 8 tokens, through a layer of 8 by 32.
    let forward = 2 * 4 * 8 * 8 * 32;
    let row =
        format!(r#""transformer.h.1.mlp.c_fc","Conv1D",288,288,4,{forward},{},0,"#, 2 * forward);
    assert!(csv.contains(&row), "{csv}");
}

#[test]
fn in_a_terminal_it_opens_the_screen() {
    let sandbox = with_fixtures();
    for file in ["a.json", "run"] {
        let mut terminal = sandbox.terminal(&["show", file]);
        terminal.wait_for("lm_head");
        terminal.press("q");
        assert_eq!(terminal.wait(), 0);
        terminal.assert_restored();
    }
}

#[test]
fn the_gate_fails_on_a_slower_step_only() {
    let sandbox = with_fixtures();
    write_changed(&sandbox, "slow.json", |snapshot| {
        for step in snapshot["steps"].as_array_mut().unwrap() {
            step["time_ns"] = json!(step["time_ns"].as_u64().unwrap() * 11 / 10);
        }
        snapshot["config"]["train"]["seed"] = json!(77);
    });
    let diff = |args: &[&str]| sandbox.dstop(&[&["diff"], args].concat());
    assert!(diff(&["a.json", "run", "--fail-over", "0%"]).ok().contains("settings are the same"));
    let report = diff(&["a.json", "slow.json"]).ok();
    assert!(report.contains("+10.0%") && report.contains("train.seed"), "{report}");
    diff(&["slow.json", "a.json", "--fail-over", "5%"]).ok();
    diff(&["a.json", "slow.json", "--fail-over", "10.5%"]).ok();
    assert!(diff(&["a.json", "slow.json", "--fail-over", "5%"]).fails(1).contains("10.0% slower"));
    assert!(diff(&["a.json", "slow.json", "--fail-over", "0.05"]).fails(2).contains("as in 5%"));
}

#[test]
fn the_gate_does_not_pass_a_failed_run_and_a_new_phase_is_shown() {
    let sandbox = with_fixtures();
    write_changed(&sandbox, "failed.json", |snapshot| {
        snapshot["failure"] = json!({"code": 1, "message": "rank 2 died"});
        snapshot["phases"]["recompute"] = snapshot["phases"]["forward"].clone();
    });
    let outcome = sandbox.dstop(&["diff", "a.json", "failed.json", "--fail-over", "500%"]);
    assert!(outcome.stdout.contains("recompute"), "{}", outcome.stdout);
    assert!(outcome.fails(1).contains("B's run failed: rank 2 died"));
}

#[test]
fn the_gate_does_not_pass_a_run_with_no_steps() {
    let sandbox = with_fixtures();
    write_changed(&sandbox, "none.json", |snapshot| snapshot["steps"] = json!([]));
    let refusal = sandbox.dstop(&["diff", "a.json", "none.json", "--fail-over", "5%"]).fails(2);
    assert!(refusal.contains("none.json holds no step"), "{refusal}");
}

#[test]
fn a_newer_format_is_refused_but_new_fields_are_not() {
    let sandbox = with_fixtures();
    write_changed(&sandbox, "more.json", |snapshot| snapshot["modules"][0]["energy"] = json!(1));
    sandbox.dstop(&["show", "more.json"]).ok();
    write_changed(&sandbox, "new.json", |snapshot| snapshot["schema"] = json!("dstop.snapshot/2"));
    assert!(
        sandbox.dstop(&["show", "new.json"]).fails(2).contains("new.json is in a newer format")
    );
}
