//! The `kernels` hook, which on a CPU lists operators.

use serde_json::Value;

use crate::support::{self, ENDLESS, Sandbox, module};
use crate::trained::{GRID, train};

fn rows(snapshot: &Value) -> impl Iterator<Item = &Value> + Clone {
    snapshot["kernels"]["kernels"].as_array().unwrap().iter()
}

fn sum<'a>(rows: impl Iterator<Item = &'a Value>, figure: &str) -> u64 {
    rows.map(|row| row[figure].as_u64().unwrap()).sum()
}

#[test]
fn operators_add_up_to_the_flops_of_the_nearest_module_with_the_hook() {
    let sandbox = Sandbox::tiny();
    for (layout, replicas, ranks) in [("", 1, 1), (GRID, 2, 2)] {
        let hooks = r#"profile.hooks=["flops:**","kernels:**.mlp","kernels:lm_head"]"#;
        let snapshot = train(&sandbox, &format!("{hooks} {layout} model.recompute=true")).snapshot;
        for path in ["transformer.h.0.mlp", "transformer.h.3.mlp", "lm_head"] {
            for phase in ["forward", "backward", "recompute"] {
                let own = rows(&snapshot).filter(|it| it["module"] == path && it["phase"] == phase);
                assert_eq!(replicas * sum(own, "flops"), module(&snapshot, path)["flops"][phase]);
            }
        }
        let table = &snapshot["kernels"];
        assert!(rows(&snapshot).any(|it| it["phase"] == "optimizer" && it["module"].is_null()));
        assert!(sum(rows(&snapshot), "time_ns") <= table["time_ns"].as_u64().unwrap());
        assert_eq!(table["ranks"].as_array().unwrap().len(), ranks);
        assert!(table["on_gpu"] == false && table["idle_ns"].is_null(), "{table}");
        assert!(!snapshot["log"].to_string().contains("ERROR"), "{}", snapshot["log"]);
    }
}

#[test]
fn the_hook_is_attached_traced_and_detached_while_training() {
    let sandbox = Sandbox::tiny();
    let run = sandbox.start("live", &[ENDLESS, support::GRID].concat());
    run.ctl(&["detach", "all", "**"]).ok();
    run.ctl(&["attach", "kernels", "**"]).ok();
    let both_stages =
        |it: &Value| it["kernels"]["ranks"].as_array().is_some_and(|it| it.len() == 2);
    let snapshot = run.snapshot_when("the kernels of both stages", both_stages);
    assert!(sum(rows(&snapshot).filter(|it| it["module"] == "lm_head"), "flops") > 0);

    run.ctl(&["trace", "trace.json"]).ok();
    let trace = sandbox.json("trace.json");
    let events = trace["traceEvents"].as_array().unwrap();
    for rank in 0..4 {
        let spans = |name: &'static str| {
            let named = move |it: &&Value| it["name"].as_str().unwrap().ends_with(name);
            let own = events.iter().filter(move |it| it["pid"] == rank).filter(named);
            own.map(|it| ["ts", "dur"].map(|key| it[key].as_f64().unwrap()))
        };
        assert!(spans("mlp.c_fc").count() > 0);
        for [start, time] in spans("mlp.c_fc").take(1) {
            assert!(spans("aten::addmm").any(|[at, _]| (start..start + time).contains(&at)));
        }
    }

    run.ctl(&["detach", "kernels", "**"]).ok();
    assert!(run.after_steps(2)["kernels"].is_null());
}
