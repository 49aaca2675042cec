//! The files of real runs.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{ENDLESS, GRID, Sandbox, wait_for};

#[test]
fn the_recording_ends_as_the_run_did() {
    let sandbox = Sandbox::tiny();
    let hooks =
        r#"--set=profile.hooks=["flops:**","time:**","memory:**","numerics:**","kernels:**"]"#;
    sandbox.train(&[&GRID[..], &[hooks, "--name", "kept", "--steps", "12"]].concat());
    for flags in [&[][..], &["--csv"]] {
        let show = |file| sandbox.dstop(&[&["show", file], flags].concat()).ok();
        assert_eq!(show("dstop-runs/kept"), show("end.json"));
    }
    let table = sandbox.dstop(&["show", "end.json"]).ok();
    assert!(table.contains("step 12/12") && table.contains("transformer.h.3.mlp.c_fc"), "{table}");
}

#[test]
fn the_recording_of_a_killed_run_opens() {
    let sandbox = Sandbox::tiny();
    let mut run = sandbox.start("killed", &ENDLESS);
    let shows_flops = || sandbox.dstop(&["show", "dstop-runs/killed"]).ok().contains("FLOP/s");
    wait_for("a sample in the recording", || shows_flops().then_some(()));
    run.signal_group(Signal::KILL);
    run.wait();
    assert!(shows_flops());
}

#[test]
fn a_trace_has_every_rank_with_modules_inside_steps_on_one_clock() {
    let sandbox = Sandbox::tiny();
    let run = sandbox.start("traced", &[ENDLESS, GRID].concat());
    run.ctl(&["trace", "trace.json"]).ok();
    let trace = sandbox.json("trace.json");
    let mut ranks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for event in trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X")
    {
        let [start, time] = ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1e3).round());
        ranks.entry(event["pid"].as_u64().unwrap()).or_default().push((start, start + time, event));
    }
    assert!(ranks.keys().copied().eq(0..4));
    let first_step = ranks[&0][0];
    for spans in ranks.values() {
        let (steps, inner): (Vec<(f64, f64, &Value)>, Vec<_>) =
            spans.iter().copied().partition(|span| span.2["cat"] == "step");
        assert_eq!(steps[0].2["name"], first_step.2["name"]);
        assert!(steps[0].0 < first_step.1 && first_step.0 < steps[0].1, "ranks step together");
        assert!(inner.iter().any(|span| span.2["name"].as_str().unwrap().ends_with("mlp.c_fc")));
        for (start, end, event) in inner {
            assert!(steps.iter().any(|step| step.0 <= start && end <= step.1), "{event}");
        }
    }
}

#[test]
fn tensorboard_gets_the_loss_of_every_step() {
    let sandbox = Sandbox::tiny();
    let snapshot = sandbox.train(&["--name", "charted"]);
    let mut files = fs::read_dir(sandbox.path("dstop-runs/charted/tensorboard")).unwrap();
    let bytes = fs::read(files.next().unwrap().unwrap().path()).unwrap();
    // A value follows its tag, after one byte that says that it is a float.
    let values = bytes.windows(15).filter_map(|window| window.strip_prefix(b"train/loss\x15"));
    let losses: Vec<_> =
        values.map(|value| f32::from_le_bytes(value.try_into().unwrap())).collect();
    let steps = snapshot["steps"].as_array().unwrap().iter();
    assert_eq!(losses, steps.map(|step| step["loss"].as_f64().unwrap() as f32).collect::<Vec<_>>());
}

#[test]
fn deepspeeds_flops_profiler_section_prints_the_table_once() {
    let sandbox = Sandbox::tiny();
    sandbox.write("train.toml", format!("deepspeed = 'ds.json'\n{}", sandbox.read("train.toml")));
    let train = |more: &str| {
        let section = format!(r#""enabled": true, "profile_step": 1, "module_depth": 3{more}"#);
        sandbox.write("ds.json", format!(r#"{{"flops_profiler": {{{section}}}}}"#));
        sandbox.dstop(&["train.toml"]).ok()
    };
    let printed = train("");
    assert!(!train(r#", "output_file": "table.txt""#).contains("MODULE"));
    for table in [printed, sandbox.read("table.txt")] {
        assert_eq!(table.matches("transformer.h.3").count(), 1, "{table}");
        assert!(table.contains("FORWARD"), "{table}");
    }
}
