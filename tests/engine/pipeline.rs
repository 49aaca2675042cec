//! What crosses stage boundaries, and what must add up across them.

use crate::support::{Sandbox, findings, finish, module};
use crate::trained::{case, counts, flops, read};

#[test]
fn the_gradient_tail_cannot_go_missing() {
    // Each rotation puts another of the boundary's tensors last, even the one with no gradient.
    let serial = case("tuple-0", "");
    for turn in 0..5 {
        case(&format!("tuple-{turn}"), "parallel.pipeline=3").assert_like(&serial, 1e-6, "a tuple");
    }
}

#[test]
fn a_nan_gradient_crosses_like_any_other_and_skips_the_step_everywhere() {
    let calls = |trained: &crate::trained::Trained| {
        let hooks = trained.snapshot["hooks"].as_array().unwrap().iter();
        hooks
            .filter(|hook| hook["owner"] == "pipeline")
            .map(|hook| hook["calls"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    let layout = "parallel.pipeline=2 parallel.data=2 parallel.zero=3 optimizer.type=adamw optimizer.schedule=linear";
    let hit = case("nan-backward", &format!("{layout} train.steps=3"));
    assert_eq!(hit.column("skipped"), [false, true, false]);
    assert_eq!(hit.column("grad_norm")[1], "NaN");
    assert_eq!(hit.column("lr")[1], hit.column("lr")[2], "the schedule waits");
    assert_eq!(findings(&hit.snapshot, "non_finite").len(), 1);
    // The count covers three steps and one replay.
    assert_eq!(calls(&hit), calls(&case("healthy", &format!("{layout} train.steps=4"))));
    let after = |steps| case("nan-backward", &format!("{layout} train.steps={steps}")).weights;
    assert_eq!(after(2), after(1));
}

#[test]
fn micro_batches_may_differ_in_length() {
    let settings = "train.global_batch=3 train.micro_batch=1";
    let (serial, staged) =
        (case("lengths", settings), case("lengths", &format!("{settings} parallel.pipeline=2")));
    staged.assert_like(&serial, 1e-6, "lengths");
    assert_eq!(counts(&staged.snapshot), counts(&serial.snapshot));
    assert_eq!(flops(&staged.snapshot, "second"), [17 * 128, 17 * 256]);
}

#[test]
fn the_loss_is_the_mean_over_labels_not_over_micro_batches() {
    for layout in ["", "parallel.pipeline=2", "parallel.data=3 parallel.zero=2"] {
        let trained = case(
            "label-counts",
            &format!("train.steps=1 train.global_batch=3 train.micro_batch=1 {layout}"),
        );
        assert_eq!(trained.column("loss"), [1.375]);
        assert!((trained.weights["a.weight"][0] - (1.0 - 0.1 * 2.75)).abs() < 1e-6, "{layout}");
    }
}

#[test]
fn three_scalar_stages_all_reach_0_8() {
    for schedule in ["1f1b", "gpipe"] {
        let settings = format!(
            "train.steps=1 train.global_batch=4 train.micro_batch=1 parallel.pipeline=3 parallel.schedule={schedule}"
        );
        assert_eq!(
            case("scalars", &settings).weights.into_values().collect::<Vec<_>>(),
            [[0.8]; 3]
        );
    }
}

#[test]
fn the_clipping_norm_is_global() {
    let trained = case("norms", "train.steps=1 train.clip=1 optimizer.lr=1 parallel.pipeline=2");
    assert_eq!(trained.column("grad_norm"), [5.0]);
    assert!((trained.weights["three.weight"][0] - (1.0 - 0.2 * 3.0)).abs() < 1e-6);
    assert!((trained.weights["four.weight"][0] - (1.0 - 0.2 * 4.0)).abs() < 1e-6);
}

#[test]
fn a_weight_tied_across_stages_stays_equal_and_counts_and_is_saved_once() {
    let sandbox = Sandbox::new();
    let settings = [
        "--set=train.steps=20",
        "--set=optimizer.type=adamw",
        "--set=parallel.pipeline=2",
        "--set=checkpoint.dir=saved",
        r#"--set=profile.hooks=["numerics:**"]"#,
    ];
    let snapshot = sandbox.train_case("tied", &settings);
    // Each stage measures its own copy of the tied weight.
    let norm = |path| module(&snapshot, path)["numerics"]["weight_norm"].as_f64().unwrap();
    assert_eq!([norm("head"), norm("")], [norm("lookup"); 2]);
    let saved = |rank| read(&sandbox.path(&format!("saved/step-20/rank-{rank}.safetensors")));
    assert!(saved(0).contains_key("weight/lookup.weight@0") && saved(1).is_empty());
    case("tied", "parallel.pipeline=2").assert_like(&case("tied", ""), 1e-6, "tied");
}

#[test]
fn no_stage_may_be_empty() {
    let sandbox = Sandbox::new();
    let refusal = |args: &[&str]| finish(sandbox.case("scalars", args)).fails(2);
    assert!(
        refusal(&["--set=parallel.pipeline=4"])
            .contains("4 stages are more than the model's 3 layers")
    );
    let split = |names: &str| {
        refusal(&["--set=parallel.pipeline=2", &format!("--set=parallel.split=[{names}]")])
    };
    assert!(split(r#""a""#).contains("leaves the stage before it empty"));
    assert!(split(r#""z""#).contains("`z` is not a layer"));
}
