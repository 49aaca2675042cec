//! Faults planted in real runs. Each test waits for its finding, so load only makes it slower.

use serde_json::Value;

use crate::support::{ENDLESS, Run, Sandbox, findings};

fn start<'a>(sandbox: &'a Sandbox, settings: &[&str]) -> Run<'a> {
    let settings = settings.iter().flat_map(|setting| ["--set", setting]);
    sandbox.start("planted", &ENDLESS.into_iter().chain(settings).collect::<Vec<_>>())
}

fn start_case<'a>(sandbox: &'a Sandbox, case: &str, replicas: u32) -> Run<'a> {
    let replicas = format!("--set=parallel.data={replicas}");
    let args = ["--name=planted", "--steps=100000000", &replicas];
    let mut run = sandbox.spawn("planted", sandbox.case(case, &args));
    run.wait_until_ready();
    run
}

#[track_caller]
fn found(run: &Run, kind: &str) -> Value {
    let snapshot = run.snapshot_when(kind, |snapshot| !findings(snapshot, kind).is_empty());
    findings(&snapshot, kind)[0].clone()
}

#[track_caller]
fn assert_says(finding: &Value, field: &str, words: &str) {
    assert!(finding[field].as_str().unwrap().contains(words), "{finding}");
}

/// Once the rules have had steps and samples enough to speak.
fn settled(run: &Run) -> Value {
    run.snapshot_when("16 steps and two seconds", |snapshot| {
        let figure = |name| snapshot["overall"]["step_ns"][name].as_u64().unwrap_or(0);
        figure("count") >= 16 && figure("count") * figure("mean") >= 2_000_000_000
    })
}

#[test]
fn the_demo_has_none() {
    let sandbox = Sandbox::new();
    let snapshot = settled(&sandbox.start("demo", &["demo"]));
    assert_eq!(snapshot["findings"], Value::Array(Vec::new()));
}

#[test]
fn a_lopsided_split_unbalances_the_stages() {
    let sandbox = Sandbox::tiny();
    let split = r#"parallel.split=["transformer.h.1"]"#;
    let run = start(&sandbox, &["model.config.n_layer=16", "parallel.pipeline=2", split]);
    let finding = found(&run, "unbalanced_stages");
    assert_says(&finding, "message", "Stage 1 computes");
    assert_says(&finding, "module", "transformer.h.");
}

#[test]
fn a_slow_replica_is_a_straggler() {
    let sandbox = Sandbox::new();
    let run = start_case(&sandbox, "slow-replica", 2);
    assert_eq!(found(&run, "straggler")["rank"], 1);
    assert!(findings(&run.snapshot(), "waiting_on_data").is_empty());
}

#[test]
fn a_slow_data_source_is_waited_for() {
    let sandbox = Sandbox::new();
    let run = start_case(&sandbox, "slow-data", 1);
    assert_says(&found(&run, "waiting_on_data"), "message", "Rank 0 waits for its data");
}

#[test]
fn one_micro_batch_leaves_a_large_bubble() {
    let sandbox = Sandbox::tiny();
    let run = start(&sandbox, &["parallel.pipeline=2", "train.micro_batch=8"]);
    assert_says(&found(&run, "large_bubble"), "message", "leaves 50%");
}

#[test]
fn gathering_for_every_tiny_layer_is_slow_until_the_model_is_unsharded() {
    let sandbox = Sandbox::tiny();
    let run = start(&sandbox, &["parallel.data=2", "parallel.zero=3", "train.micro_batch=1"]);
    assert_says(&found(&run, "slow_gathers"), "remedy", "parallel.reshard");
    run.ctl(&["unshard"]).ok();
    assert!(findings(&settled(&run), "slow_gathers").is_empty());
}

#[test]
fn numerics_on_every_tiny_module_are_costly_until_detached() {
    let sandbox = Sandbox::tiny();
    // Steps so short that most go unsampled would make the hooks cheap.
    let run = start(&sandbox, &[r#"profile.hooks=["numerics:**"]"#, "model.config.n_layer=24"]);
    assert_says(&found(&run, "costly_hook"), "message", "numerics");
    run.ctl(&["detach", "numerics", "**"]).ok();
    assert!(findings(&settled(&run), "costly_hook").is_empty());
}

#[test]
fn a_batch_of_noise_spikes_the_loss() {
    let sandbox = Sandbox::tiny();
    let batch = 8 * 16;
    let noise: String = (0..batch).map(|n| char::from(b'A' + (n * 7 % 26) as u8)).collect();
    sandbox.write("corpus.txt", "ab".repeat(80 * batch / 2) + &noise + &"ab".repeat(10 * batch));
    let steps = |count| sandbox.train(&["--steps", count, "--set", "optimizer.lr=0.01"]);
    assert!(findings(&steps("79"), "loss_spike").is_empty());
    assert_says(findings(&steps("90"), "loss_spike")[0], "message", "at step 81");
}
