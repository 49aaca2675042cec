//! FLOPs and parameters against figures worked out by hand.

use crate::support::{Sandbox, module};
use crate::trained::{GRID, case, flags, flops, strs, train};

const ONE_SAMPLE: &str = "train.global_batch=1 train.micro_batch=1";

#[test]
fn a_shared_module_counts_under_each_parent_and_its_weight_once() {
    for layout in ["", "parallel.pipeline=3"] {
        let snapshot = case("shared", &format!("{ONE_SAMPLE} optimizer.lr=0 {layout}")).snapshot;
        for path in ["a", "b", "c", "a.linear", "b.linear", "c.linear"] {
            assert_eq!(flops(&snapshot, path)[0], 20_000, "{path}");
            assert_eq!(module(&snapshot, path)["params"], 10_000);
            assert_eq!(module(&snapshot, path)["shared"], path.ends_with("linear"));
        }
        assert_eq!(flops(&snapshot, ""), [60_000, 100_000]);
        assert_eq!(module(&snapshot, "")["params"], 10_000);
    }
}

#[test]
fn every_spelling_of_an_operation_counts_the_same() {
    let snapshot = case("operations", ONE_SAMPLE).snapshot;
    let attention = ["fused", "written_out", "grouped"].map(|path| (path, 32_768));
    let products =
        ["mm", "matmul", "linear", "addmm", "einsum", "tensordot"].map(|path| (path, 384));
    let others = [("batched", 1_920), ("conv", 10_368), ("transposed", 18_432)];
    for (path, forward) in [&attention[..], &products, &others].concat() {
        assert_eq!(flops(&snapshot, path), [forward, 2 * forward], "{path}");
    }
    assert_eq!(flops(&snapshot, "vector")[0], 64);
    let ops = module(&snapshot, "fourier")["ops"].as_array().unwrap();
    let transform = ops.iter().find(|op| op["name"] == "fft_rfft").unwrap();
    assert!(transform["flops"].is_null(), "an operation with no formula is uncounted, not free");
}

#[test]
fn a_lookup_is_free_and_a_tied_weight_counts_once() {
    for (name, parameters) in [("tied", 1_600), ("untied", 3_200)] {
        let snapshot = case(name, ONE_SAMPLE).snapshot;
        assert_eq!(
            [flops(&snapshot, "lookup"), flops(&snapshot, "head")],
            [[0, 0], [25_600, 51_200]]
        );
        assert_eq!(module(&snapshot, "")["params"], parameters);
        assert_eq!(module(&snapshot, "head")["tied"], name == "tied");
    }
}

#[test]
fn backward_is_counted_from_what_ran() {
    let total = |frozen: &str| {
        let snapshot =
            case("two-linears", &format!("train.global_batch=4 model.freeze=[{frozen}]")).snapshot;
        flops(&snapshot, "").iter().sum::<u64>()
    };
    assert_eq!(total(""), 3_072);
    assert_eq!(total(r#""bias.*""#), 2_560);
    assert_eq!(total(r#""bias.*","second.*""#), 2_048);
}

#[test]
fn a_module_that_was_not_called_has_nothing() {
    for (steps, calls) in [(5, 1), (6, 0)] {
        let snapshot = case("odd-steps", &format!("{ONE_SAMPLE} train.steps={steps}")).snapshot;
        assert_eq!(module(&snapshot, "gate.sometimes")["calls"], calls);
        assert_eq!(flops(&snapshot, "gate.sometimes"), [128 * calls, 256 * calls]);
    }
}

#[test]
fn gpt2_has_the_flops_of_its_formula_however_the_batch_is_cut() {
    let sandbox = Sandbox::tiny();
    let (tokens, width) = (8 * 16, 16);
    let block = 2 * tokens * 12 * width * width + 4 * tokens * 16 * width;
    let whole = 4 * block + 2 * tokens * width * 256;
    for cut in ["train.micro_batch=8", "train.micro_batch=1", GRID] {
        let trained = train(&sandbox, cut);
        assert_eq!(flops(&trained.snapshot, "transformer.h.3"), [block, 2 * block]);
        assert_eq!(flops(&trained.snapshot, "transformer.h"), [4 * block, 8 * block]);
        assert_eq!(flops(&trained.snapshot, ""), [whole, 2 * whole]);
        assert_eq!(trained.column("samples"), [8; 4]);
        assert_eq!(trained.column("tokens"), [tokens; 4]);
    }
}

#[test]
fn hooks_come_and_go_without_a_trace() {
    let sandbox = Sandbox::tiny();
    let run = sandbox.start(
        "live",
        &strs(&flags(&format!("--steps=100000000 profile.hooks=[] {GRID}")))
            .into_iter()
            .chain(["train.toml"])
            .collect::<Vec<_>>(),
    );
    let before = run.hooks();
    assert!(before.iter().all(|hook| hook[0] != "user"));
    for _ in 0..2 {
        run.ctl(&["attach", "flops", "transformer.h.*.mlp.**"]).ok();
        let once = run.hooks();
        run.ctl(&["attach", "flops", "**.act"]).ok();
        assert_eq!((run.hooks(), once.len()), (once.clone(), before.len() + 4 * 5));
        let snapshot = run.after_steps(2);
        assert_eq!(flops(&snapshot, "transformer.h.2.mlp"), [524_288, 1_048_576]);
        assert!(module(&snapshot, "transformer.h.2")["flops"].is_null());
        assert!(module(&snapshot, "transformer.h.2.mlp")["time_ns"].is_null());
        run.ctl(&["detach", "all", "**"]).ok();
        assert_eq!(run.hooks(), before);
    }
    assert!(run.ctl(&["detach", "gather", "**"]).fails(1).contains("`unshard`"));
    assert!(run.ctl(&["attach", "time", "transformer.h.9"]).fails(2).contains("the nearest is"));
    assert_eq!(run.hooks(), before);
}
