//! The layout changes neither the weights nor the counts.

use crate::support::{Sandbox, module};
use crate::trained::{DROPOUT, GRID, PLAIN_SGD, bytes, case, counts, llama, train};

const LAYOUTS: [&str; 10] = [
    "parallel.data=2 parallel.zero=0",
    "parallel.data=2 parallel.zero=1",
    "parallel.data=2 parallel.zero=2",
    "parallel.data=2 parallel.zero=3",
    "parallel.data=2 parallel.zero=3 parallel.reshard=step",
    "parallel.pipeline=2 parallel.schedule=gpipe",
    // This layout has more stages than micro-batches, and layers that do not divide evenly.
    "parallel.pipeline=5",
    "parallel.pipeline=2 parallel.data=2 parallel.zero=1",
    GRID,
    "parallel.pipeline=2 parallel.data=2 parallel.zero=3 parallel.reshard=layer",
];

fn assert_every_layout_is_like_serial(sandbox: &Sandbox, settings: &str) {
    let serial = train(sandbox, &format!("{PLAIN_SGD} {settings}"));
    let losses = serial.column("loss");
    assert!(losses[3].as_f64() < losses[0].as_f64());
    for layout in LAYOUTS {
        let parallel = train(sandbox, &format!("{PLAIN_SGD} {settings} {layout}"));
        parallel.assert_like(&serial, 2e-6, layout);
        assert_eq!(counts(&parallel.snapshot), counts(&serial.snapshot), "{layout}");
    }
}

#[test]
fn gpt2_with_dropout_trains_alike_on_every_layout() {
    assert_every_layout_is_like_serial(&Sandbox::tiny(), DROPOUT);
}

#[test]
fn llama_with_momentum_trains_alike_on_every_layout() {
    assert_every_layout_is_like_serial(&llama(), "optimizer.momentum=0.5");
}

#[test]
fn adamw_with_clipping_and_decay_is_alike_on_the_grid() {
    let sandbox = llama();
    let settings =
        r#"train.clip=0.1 optimizer.weight_decay=5 optimizer.no_decay=["**.embed_tokens.*"]"#;
    let serial = train(&sandbox, settings);
    train(&sandbox, &format!("{settings} {GRID}")).assert_like(&serial, 2e-5, GRID);
    // The last byte is in no text, so only decay could move its row.
    let last_row = |trained: &crate::trained::Trained| {
        trained.weights["model.embed_tokens.weight"][255 * 16..].to_vec()
    };
    assert_eq!(last_row(&serial), last_row(&train(&sandbox, "optimizer.lr=0")));
    assert_ne!(last_row(&serial), last_row(&train(&sandbox, "optimizer.weight_decay=5")));
}

#[test]
fn the_same_seed_gives_the_same_bits_whatever_is_hooked() {
    let sandbox = Sandbox::tiny();
    let all = r#"profile.hooks=["flops:**","time:**","memory:**","numerics:**","kernels:**"]"#;
    for layout in ["", GRID, "train.precision=bf16"] {
        let bare = train(&sandbox, &format!("{DROPOUT} {layout} profile.hooks=[]"));
        train(&sandbox, &format!("{DROPOUT} {layout} {all}")).assert_like(&bare, 0.0, layout);
    }
    assert_ne!(train(&sandbox, "train.seed=1").weights, train(&sandbox, "train.seed=2").weights);
}

#[test]
fn recomputation_replays_dropout_and_is_counted_apart() {
    let sandbox = Sandbox::tiny();
    for layout in ["", GRID] {
        let held = train(&sandbox, &format!("{DROPOUT} {layout}"));
        let recomputed = train(&sandbox, &format!("{DROPOUT} {layout} model.recompute=true"));
        recomputed.assert_like(&held, 0.0, layout);
        assert_eq!(counts(&recomputed.snapshot), counts(&held.snapshot));
        let block = module(&recomputed.snapshot, "transformer.h.1");
        assert_eq!(block["flops"]["recompute"], block["flops"]["forward"]);
        assert!(block["time_ns"]["recompute"].as_u64() > Some(0));
        assert!(
            3 * bytes(&recomputed.snapshot, "activations")[0]
                < bytes(&held.snapshot, "activations")[0]
        );
    }
}

#[test]
fn bf16_keeps_updates_that_are_too_small_for_it() {
    let sandbox = llama();
    let small = "optimizer.lr=1e-5";
    let (start, exact) = (train(&sandbox, "optimizer.lr=0"), train(&sandbox, small));
    for layout in ["", "parallel.data=2 parallel.zero=1", GRID] {
        let rounded = train(&sandbox, &format!("{small} {layout} train.precision=bf16"));
        rounded.assert_like(&exact, 2e-3, layout);
        assert_ne!(rounded.column("loss"), exact.column("loss"));
        // These weights start at 1, where bf16's steps are 0.004 and more.
        let (before, after) =
            (&start.weights["model.norm.weight"], &rounded.weights["model.norm.weight"]);
        assert!(
            before
                .iter()
                .zip(after)
                .all(|(before, after)| before != after && (before - after).abs() < 1e-4)
        );
    }
}

#[test]
fn each_zero_stage_holds_less() {
    let sandbox = Sandbox::tiny();
    let mut peaks = Vec::new();
    for (zero, shares) in [(0, [4, 4, 8]), (1, [4, 4, 2]), (2, [4, 1, 2]), (3, [1, 1, 2])] {
        let snapshot = train(
            &sandbox,
            &format!("parallel.data=4 parallel.zero={zero} model.config.n_embd=128"),
        )
        .snapshot;
        let quarter = module(&snapshot, "")["params"].as_u64().unwrap();
        for (what, share) in ["params", "grads", "optimizer"].into_iter().zip(shares) {
            assert_eq!(bytes(&snapshot, what), [share * quarter; 4], "{what} at stage {zero}");
        }
        peaks.push(bytes(&snapshot, "peak")[0]);
    }
    assert!(peaks.is_sorted_by(|a, b| a > b) && peaks[3] * 10 < peaks[0] * 6, "{peaks:?}");
}

#[test]
fn buffers_follow_the_data_on_every_layout_and_are_saved() {
    let inputs = |sample: usize, channel: usize| ((8 * sample + channel) as f32).sin();
    let settings = "train.global_batch=8 train.steps=2 optimizer.lr=0.01";
    // With one micro-batch on each replica, the mean of their means is that of the whole batch.
    for layout in
        ["train.micro_batch=8 model.recompute=true".into(), format!("train.micro_batch=4 {GRID}")]
    {
        let trained = case("batch-norm", &format!("{settings} {layout}"));
        for (channel, found) in trained.weights["norm.running_mean"].iter().enumerate() {
            let mean =
                |step: usize| (0..8).map(|it| inputs(8 * step + it, channel)).sum::<f32>() / 8.0;
            let expected = 0.9 * 0.1 * mean(0) + 0.1 * mean(1);
            assert!((found - expected).abs() < 1e-6, "{layout}: {found}, not {expected}");
        }
        assert_eq!(module(&trained.snapshot, "norm")["params"], 16);
    }
}
