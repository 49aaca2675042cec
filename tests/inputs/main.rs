//! The files that users bring, through the binary: `init`, `plan`, DeepSpeed configs and the hub.

#![cfg(feature = "engine")]

mod hub;
mod plan;
#[path = "../support/mod.rs"]
mod support;

use support::{Sandbox, TINY_CONFIG};

#[test]
fn init_writes_a_config_that_runs_and_overwrites_nothing() {
    let sandbox = Sandbox::new();
    let schema = sandbox.dstop(&["init", "--schema"]).ok();
    assert_eq!(schema, include_str!("../../assets/config.schema.json"));
    sandbox.dstop(&["init"]).ok();
    assert_eq!(sandbox.train(&["--steps=1", "--export=out"])["step"], 1);
    assert!(sandbox.dstop(&["init", "out"]).fails(2).contains("train.toml exists already"));

    std::fs::remove_file(sandbox.path("train.toml")).unwrap();
    sandbox.write("corpus.txt", "my own text. ".repeat(20));
    assert!(sandbox.dstop(&["init", "./elsewhere"]).fails(2).contains("has no config.json"));
    sandbox.dstop(&["init", "out"]).ok();
    assert_eq!(sandbox.train(&["--steps=1"])["config"]["model"]["init"], "pretrained");
    assert!(sandbox.read("corpus.txt").starts_with("my own"));
}

#[test]
fn a_deepspeed_config_drives_a_run() {
    let sandbox = Sandbox::tiny();
    sandbox.write("train.toml", format!("deepspeed = 'ds.json'\n{TINY_CONFIG}"));
    sandbox.write(
        "ds.json",
        r#"{
            "gradient_clipping": 0.5,
            "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}},
            "flops_profiler": {"enabled": true, "module_depth": 1, "output_file": "flops.txt"},
            "steps_per_print": 10,
        }"#,
    );
    let output = sandbox.dstop(&["train.toml", "--snapshot=end.json"]);
    assert_eq!(format!("{}{}", output.stdout, output.stderr).matches("steps_per_print").count(), 1);
    output.ok();
    let snapshot = sandbox.json("end.json");
    let rate = |step: usize| snapshot["steps"][step]["lr"].as_f64().unwrap();
    assert_eq!([rate(0), rate(1), rate(2)], [0.0, 0.0, 0.005]);
    assert_eq!(snapshot["config"]["train"]["clip"], 0.5);
    assert_eq!(snapshot["origins"]["train.clip"], "ds.json:2");
    let table = sandbox.read("flops.txt");
    assert!(table.contains("lm_head") && !table.contains("wte"), "{table}");
}

#[test]
fn the_shuffled_order_follows_the_seed_and_not_the_layout() {
    let sandbox = Sandbox::tiny();
    sandbox.train(&["--export=model"]);
    let losses = |sets: &[&str]| {
        let same =
            ["--set=model.source=model", "--set=model.init=pretrained", "--set=data.shuffle=true"];
        let snapshot = sandbox.train(&[&same, sets].concat());
        [0, 1, 2, 3].map(|step| snapshot["steps"][step]["loss"].as_f64().unwrap())
    };
    let near = |a: [f64; 4], b: [f64; 4]| a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4);
    let alone = losses(&[]);
    assert!(near(alone, losses(&support::GRID)));
    assert!(!near(alone, losses(&["--set=train.seed=1"])));
}

#[test]
fn a_run_prints_what_it_trains_on() {
    let sandbox = Sandbox::tiny();
    sandbox.write("d/train.csv", format!("id,text\n1,{}\n2,\n", "x".repeat(1999)));
    sandbox.write("d/test.csv", "id,text\n1,held out\n");
    let output = sandbox.dstop(&["train.toml", "--set=data.path=d"]);
    let printed = format!("{}{}", output.stdout, output.stderr);
    for line in [
        "data: left out test.csv (not the training split)",
        "data: 1 file (train.csv), 1 record, 2,000 tokens; skipped 1 record without text",
    ] {
        assert!(printed.contains(line), "{printed}");
    }
    output.ok();
}
