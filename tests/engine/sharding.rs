//! Frozen and odd parameters, and taking ZeRO-3's hooks off and on.

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::Value;

use crate::support::{Run, Sandbox, findings, module, rank_pids};
use crate::trained::{
    GRID, PLAIN_SGD, bytes, case, counts, flags, flops, llama, read, strs, train,
};

fn start<'a>(sandbox: &'a Sandbox, settings: &str) -> Run<'a> {
    sandbox.start(
        "live",
        &[&["train.toml"], &strs(&flags(&format!("--steps=100000000 {settings}")))[..]].concat(),
    )
}

#[test]
fn frozen_parameters_cannot_break_a_sharded_optimizer() {
    let sandbox = llama();
    let start = train(&sandbox, "optimizer.lr=0").weights;
    for (patterns, marks) in [
        (r#""model.embed_tokens.weight""#, &["embed"][..]),
        (r#""**.up_proj.weight""#, &["up_proj"]),
        (r#""**.*norm.weight""#, &["norm"]),
        (
            r#""model.embed_tokens.*","model.layers.0.**","model.layers.1.**","model.layers.2.**""#,
            &["embed", ".0.", ".1.", ".2."],
        ),
    ] {
        let settings = format!(
            r#"{PLAIN_SGD} optimizer.momentum=0.5 optimizer.weight_decay=0.1 optimizer.no_decay=["**.*norm.*"] model.freeze=[{patterns}]"#
        );
        let serial = train(&sandbox, &settings);
        for layout in ["parallel.data=2 parallel.zero=1", GRID] {
            let sharded = train(&sandbox, &format!("{settings} {layout}"));
            sharded.assert_like(&serial, 2e-6, patterns);
            assert_eq!(counts(&sharded.snapshot), counts(&serial.snapshot));
            for (name, weight) in &sharded.weights {
                assert_eq!(
                    *weight == start[name],
                    marks.iter().any(|mark| name.contains(mark)),
                    "{name}"
                );
            }
            let (state, trainable) = (
                bytes(&sharded.snapshot, "optimizer"),
                &module(&sharded.snapshot, "")["trainable"],
            );
            assert_eq!(state.iter().sum::<u64>() / 4, *trainable, "only what trains has state");
            assert!(state.chunks(2).all(|replicas| replicas[0] == replicas[1]), "{state:?}");
        }
    }
    assert!(
        sandbox
            .dstop(&["train.toml", r#"--set=model.freeze=["**"]"#])
            .fails(2)
            .contains("every parameter is frozen")
    );
}

#[test]
fn the_trainable_set_changes_during_a_run() {
    let sandbox = llama();
    let run = start(&sandbox, GRID);
    let plan = |snapshot: &Value| {
        let hashes: Vec<_> = snapshot["ranks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|rank| rank["plan_hash"].clone())
            .collect();
        assert!(hashes[0].is_string() && hashes.iter().all(|hash| *hash == hashes[0]));
        hashes[0].clone()
    };
    let saved = || {
        let said = run.ctl(&["checkpoint"]).ok();
        let folder = std::path::PathBuf::from(said.trim().strip_prefix("saved ").unwrap());
        (0..4)
            .flat_map(|rank| read(&folder.join(format!("rank-{rank}.safetensors"))))
            .collect::<crate::trained::Weights>()
    };
    run.ctl(&["pause"]).ok();
    let (before, kept) = (run.snapshot(), saved());
    for pattern in ["model.embed_tokens.**", "model.layers.0.**"] {
        run.ctl(&["freeze", pattern]).ok();
    }
    assert!(saved() == kept, "every parameter keeps its optimizer state");
    run.ctl(&["step"]).ok();
    let frozen = run.snapshot();
    assert_eq!(frozen["step"], before["step"].as_u64().unwrap() + 1);
    assert_ne!(plan(&frozen), plan(&before));
    assert_eq!(flops(&frozen, "model.layers.0")[1], 0);
    for (name, values) in &saved() {
        assert_eq!(
            *values == kept[name],
            name.contains("embed") || name.contains("layers.0"),
            "{name}"
        );
    }
    assert!(run.ctl(&["freeze", "**"]).fails(2).contains("every parameter"));
    run.ctl(&["unfreeze", "**"]).ok();
    run.ctl(&["step"]).ok();
    let thawed = run.snapshot();
    assert_eq!((plan(&thawed), counts(&thawed)), (plan(&before), counts(&before)));
}

#[test]
fn a_parameter_without_a_gradient_stays_put() {
    let adamw = "optimizer.type=adamw optimizer.weight_decay=0.1";
    let after =
        |steps, layout| case("first-step-only", &format!("{adamw} train.steps={steps} {layout}"));
    let (start, first) = (after(1, "optimizer.lr=0"), after(1, ""));
    assert_ne!(first.weights["layer.once"], start.weights["layer.once"]);
    for layout in ["parallel.data=2", "parallel.data=2 parallel.zero=3"] {
        let later = after(4, layout);
        later.assert_like(&after(4, ""), 1e-6, layout);
        assert_eq!(later.weights["layer.once"], after(1, layout).weights["layer.once"]);
    }
}

#[test]
fn a_parameter_that_never_gets_a_gradient_is_a_finding() {
    let snapshot = case("unused", "parallel.pipeline=2").snapshot;
    let [finding] = findings(&snapshot, "no_gradient")[..] else {
        panic!("{}", snapshot["findings"])
    };
    assert!(
        finding["module"] == "first"
            && finding["message"].as_str().unwrap().contains("first.spare")
    );
    assert!(
        findings(&case("unused", r#"model.freeze=["first.spare"]"#).snapshot, "no_gradient")
            .is_empty()
    );
}

#[test]
fn parameters_of_8_0_1_and_7_elements_shard_over_3_ranks() {
    let settings = "train.global_batch=6 train.micro_batch=1 optimizer.momentum=0.5";
    let serial = case("odd-sizes", settings);
    for zero in 1..=3 {
        let sandbox = Sandbox::new();
        let layout = format!(
            "{settings} parallel.data=3 parallel.zero={zero} checkpoint.dir={}",
            sandbox.dir().display()
        );
        case("odd-sizes", &layout).assert_like(&serial, 1e-6, &layout);
        let pieces =
            (0..3).flat_map(|rank| read(&sandbox.path(&format!("step-3/rank-{rank}.safetensors"))));
        let saved: usize = pieces
            .filter(|(name, _)| name.starts_with("weight/odd"))
            .map(|(_, piece)| piece.len())
            .sum();
        assert_eq!(saved, 16);
    }
}

#[test]
fn an_output_may_be_a_view_of_a_weight_that_is_freed() {
    case("weight-as-output", "parallel.data=2 parallel.zero=3").assert_like(
        &case("weight-as-output", ""),
        1e-6,
        "a view",
    );
}

#[test]
fn zero3_hooks_come_off_and_go_back_on_even_when_generating_fails() {
    let sandbox = llama();
    // A model in which the byte `~`, which the corpus lacks, gives NaN.
    train(&sandbox, "train.steps=1");
    let mut file = std::fs::read(sandbox.path("out/model.safetensors")).unwrap();
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&file).unwrap();
    let table = 8 + header + tensors.info("model.embed_tokens.weight").unwrap().data_offsets.0;
    let row = table + usize::from(b'~') * 16 * 4;
    file[row..row + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    sandbox.write("poisoned/model.safetensors", file);
    sandbox.write("poisoned/config.json", sandbox.read("out/config.json"));

    let settings = format!("{GRID} model.source=poisoned model.init=pretrained");
    let mut run = start(&sandbox, &format!("{settings} --export=disturbed"));
    let state = || (bytes(&run.after_steps(2), "params"), run.hooks());
    let generate = |prompt, more: &[&str]| {
        run.ctl(&[&["generate", prompt, "--tokens", "6", "--json"], more].concat())
    };
    let sharded = state();
    run.ctl(&["unshard"]).ok();
    let whole = state();
    assert_eq!(whole.0, sharded.0.iter().map(|bytes| 2 * bytes).collect::<Vec<_>>());
    assert!(whole.1.iter().all(|hook| hook[1] != "gather" && hook[1] != "release"));
    generate("1 times", &[]).ok();
    assert_eq!(state(), whole);
    run.ctl(&["reshard"]).ok();
    assert_eq!(state(), sharded);

    run.ctl(&["pause"]).ok();
    assert_eq!(generate("1 times", &[]).ok(), generate("1 times", &["--sharded"]).ok());
    for more in [&[][..], &["--sharded"]] {
        assert!(generate("1 ~", more).fails(1).contains("not finite"));
    }
    assert!(generate(&"x".repeat(30), &[]).fails(2).contains("32 positions"));
    run.ctl(&["resume"]).ok();
    assert_eq!(state(), sharded);

    run.ctl(&["pause"]).ok();
    let steps = run.snapshot()["step"].clone();
    run.ctl(&["stop"]).ok();
    assert_eq!(run.wait(), Some(0));
    train(&sandbox, &format!("{settings} train.steps={steps}"));
    let bytes = |folder| std::fs::read(sandbox.path(folder).join("model.safetensors")).unwrap();
    assert!(bytes("disturbed") == bytes("out"), "the weights are those of an undisturbed run");
}

#[test]
fn ranks_that_would_stop_generating_at_different_tokens_finish_together() {
    let sandbox = Sandbox::tiny();
    let run = start(&sandbox, GRID);
    // Each rank has its own seed, so at this temperature each would draw another text.
    for tokens in [2, 9] {
        let answer = run
            .ctl(&[
                "generate",
                "1",
                "--tokens",
                &tokens.to_string(),
                "--temperature",
                "5",
                "--sharded",
                "--json",
            ])
            .ok();
        assert_eq!(
            serde_json::from_str::<Value>(&answer).unwrap()["tokens"].as_array().unwrap().len(),
            tokens
        );
    }
    run.after_steps(2);
}

#[test]
fn unsharding_what_will_not_fit_is_refused_with_the_sizes() {
    let sandbox = Sandbox::tiny();
    let run = start(
        &sandbox,
        "parallel.data=2 parallel.zero=3 model.config.n_embd=512 train.global_batch=4",
    );
    run.ctl(&["pause"]).ok();
    // Empty the allocator's cache, which would otherwise count as free memory.
    run.ctl(&["reshard"]).ok();
    let (hooks, pid) = (run.hooks(), rank_pids(&run.snapshot())[1]);
    let pages: u64 = std::fs::read_to_string(format!("/proc/{pid}/statm"))
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let limit = |current| {
        prlimit(Pid::from_raw(pid as i32), Resource::As, Rlimit { current, maximum: None }).unwrap()
    };
    limit(Some(pages * 4096 + (16 << 20)));
    // Generating needs the weights and one block; training on needs a step's memory too.
    assert!(
        run.ctl(&["generate", "1", "--tokens=1"]).fails(1).contains("rank 1 would need 60.7 MiB")
    );
    let refusal = run.ctl(&["unshard"]).fails(1);
    assert!(refusal.contains("rank 1 would need") && !refusal.contains("60.7 MiB"), "{refusal}");
    assert_eq!(run.hooks(), hooks);
    limit(None);
    run.ctl(&["step"]).ok();
}
