//! Times, memory and numerics against what is known of a model.

use serde_json::Value;

use crate::support::{Sandbox, module};
use crate::trained::{GRID, case, train};

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[test]
fn memory_is_charged_to_the_module_that_holds_it() {
    let snapshot =
        case("memory-hog", r#"profile.hooks=["memory:**"] parallel.pipeline=2"#).snapshot;
    let memory = |path, what| module(&snapshot, path)["memory"][what].as_u64().unwrap();
    let row_block = 2 * 64 * 4;
    // The module holds the exponentials, their mean and its output.
    assert_eq!(memory("c.site", "activations"), (4096 + 2) * row_block);
    // The child's product is freed at once; the tanh that follows is the parent's.
    assert_eq!([memory("a.linear", "activations"), memory("a.linear", "peak")], [0, row_block]);
    assert_eq!([memory("a", "activations"), memory("a", "peak")], [row_block, 2 * row_block]);
    assert!(
        memory("", "activations")
            >= ["a", "b", "c", "d"].map(|path| memory(path, "activations")).iter().sum()
    );
    let hog = &snapshot["ranks"][1];
    assert_eq!([&hog["peak_at"]["module"], &hog["peak_at"]["phase"]], ["c.site", "backward"]);
    assert!(
        number(&hog["bytes"]["peak"]) > number(&hog["bytes"]["activations"])
            && number(&hog["bytes"]["activations"]) > 2e6
    );
}

#[test]
fn numerics_are_right_on_sharded_modules() {
    for layout in ["", GRID] {
        // The first step's weights are 1 and 1, and its gradients 3 and 4.
        let snapshot =
            case("norms", &format!(r#"train.steps=1 profile.hooks=["numerics:**"] {layout}"#))
                .snapshot;
        let (root, three) =
            (&module(&snapshot, "")["numerics"], &module(&snapshot, "three")["numerics"]);
        for (found, expected) in [
            (&three["output"]["count"], 8.0),
            (&three["output"]["mean"], 4.0),
            (&three["output"]["std"], 0.0),
            (&three["gradient"]["max_abs"], 0.125),
            (&three["grad_norm"], 3.0),
            (&three["weight_norm"], 1.0),
            (&three["update_norm"], 0.3),
            (&root["grad_norm"], 5.0),
            (&root["update_norm"], 0.5),
        ] {
            assert!(
                (number(found) - expected).abs() < 1e-6,
                "{found} is not {expected} on `{layout}`"
            );
        }
    }
}

#[test]
fn time_goes_to_the_module_that_spent_it_and_the_step_adds_up() {
    let snapshot = case("slow-stage", "parallel.pipeline=2").snapshot;
    // The module sleeps 40 ms for each of 4 micro-batches.
    let forward = |path| number(&module(&snapshot, path)["time_ns"]["forward"]);
    assert!(
        forward("c.site") >= 160e6
            && forward("c") >= forward("c.site")
            && forward("") >= forward("c")
    );
    assert!(number(&snapshot["ranks"][0]["phases"]["idle"]) > 0.0);
    for rank in snapshot["ranks"].as_array().unwrap() {
        let mut end = 0.0;
        for span in rank["timeline"]["spans"].as_array().unwrap() {
            assert_eq!(number(&span["start_ns"]), end);
            end += number(&span["time_ns"]);
        }
        assert_eq!(end, number(&rank["timeline"]["time_ns"]));
    }
}

#[test]
fn traffic_is_what_the_layout_must_move() {
    let sandbox = Sandbox::tiny();
    let moved = |reshard: &str| {
        let snapshot =
            train(&sandbox, &format!("parallel.data=2 parallel.zero=3 parallel.reshard={reshard}"))
                .snapshot;
        let block = module(&snapshot, "transformer.h.1");
        number(&block["traffic"]["bytes"]) / (4.0 * number(&block["params"]))
    };
    // Each of 2 ranks sends half and receives half, for each gather and reduce of 2 micro-batches.
    assert_eq!([moved("step"), moved("layer")], [2.0 * (1.0 + 1.0), 2.0 * 2.0 * (2.0 + 1.0)]);
}

#[test]
fn details_give_shapes_and_operations() {
    let snapshot = train(&Sandbox::tiny(), "").snapshot;
    let row = module(&snapshot, "transformer.h.0.mlp.c_fc");
    assert_eq!([&row["inputs"][0], &row["outputs"][0]], ["f32[2, 16, 16]", "f32[2, 16, 64]"]);
    for pass in ["forward", "backward"] {
        let ops = row["ops"].as_array().unwrap().iter().filter(|op| op["pass"] == pass);
        assert_eq!(ops.map(|op| number(&op["flops"])).sum::<f64>(), number(&row["flops"][pass]));
    }
}
