use serde_json::Value;

use crate::support::{Sandbox, module};

const GPT2: &str = "model_type = 'gpt2', n_embd = 64, n_layer = 4, n_head = 4, n_positions = 64";
const LLAMA: &str = "model_type = 'llama', hidden_size = 64, intermediate_size = 171, \
    num_hidden_layers = 4, num_attention_heads = 4, num_key_value_heads = 2";
const NO_DROPOUT: &str = "model.config.attn_pdrop=0 model.config.resid_pdrop=0";
const SEVENTY_B: &str = "model_type = 'llama', hidden_size = 8192, intermediate_size = 28672, \
    num_hidden_layers = 80, num_attention_heads = 64, num_key_value_heads = 8";

fn sandbox(model: &str) -> Sandbox {
    let sandbox = Sandbox::tiny();
    let rest = "data = { path = 'corpus.txt', seq_len = 32 }\n\
        train = { steps = 2, global_batch = 12, device = 'cpu', threads = 1 }";
    sandbox.write("train.toml", format!("model.config = {{ vocab_size = 301, {model} }}\n{rest}"));
    sandbox
}

fn flags(sets: &str) -> Vec<&str> {
    sets.split_whitespace().flat_map(|set| ["--set", set]).collect()
}

fn plan(sandbox: &Sandbox, args: &[&str]) -> Value {
    serde_json::from_str(&sandbox.dstop(&[&["plan", "train.toml", "--json"], args].concat()).ok())
        .unwrap()
}

fn assert_plan_comes_true(model: &str, sets: &str) {
    let sandbox = sandbox(model);
    let (plan, run) = (plan(&sandbox, &flags(sets)), sandbox.train(&flags(sets)));
    let root = module(&run, "");
    assert_eq!((&plan["flops"], &plan["params"]), (&root["flops"], &root["params"]), "{sets}");
    let ranks = plan["ranks"].as_array().unwrap();
    let traffic: f64 = ranks.iter().map(|rank| rank["traffic"].as_f64().unwrap()).sum();
    let moved = root["traffic"]["bytes"].as_f64().unwrap_or(0.0);
    assert!((traffic - moved).abs() <= 0.001 * moved, "{sets}: traffic {traffic}, not {moved}");
    for (rank, measured) in ranks.iter().zip(run["ranks"].as_array().unwrap()) {
        let close = [("params", 0.01), ("grads", 0.01), ("optimizer", 0.01)];
        for (figure, margin) in close.into_iter().chain([("activations", 0.15), ("peak", 0.15)]) {
            let [planned, real] = [rank, measured].map(|it| it["bytes"][figure].as_f64().unwrap());
            let rank = &rank["rank"];
            assert!(
                (planned - real).abs() <= margin * real,
                "{sets}: rank {rank}: {figure} {planned}, not {real}"
            );
        }
    }
}

#[test]
fn a_plan_comes_true_on_one_rank() {
    assert_plan_comes_true(GPT2, "train.micro_batch=6");
    assert_plan_comes_true(GPT2, &format!("{NO_DROPOUT} model.recompute=true optimizer.type=sgd"));
    assert_plan_comes_true(LLAMA, "train.precision=bf16 train.micro_batch=4");
    assert_plan_comes_true(
        GPT2,
        "train.precision=bf16 model.config.vocab_size=20000 data.seq_len=4",
    );
    assert_plan_comes_true(LLAMA, "model.freeze=model.embed*.*,**.0.**,**.up_proj.*");
}

#[test]
fn a_plan_comes_true_with_adapters_and_for_gemma() {
    assert_plan_comes_true(LLAMA, "lora.rank=4 lora.dropout=0.1 train.precision=bf16");
    assert_plan_comes_true(GPT2, "lora.rank=4 parallel.pipeline=2 parallel.data=2 parallel.zero=3");
    assert_plan_comes_true(
        LLAMA,
        "model.config.model_type=gemma3_text model.config.head_dim=16 model.config.sliding_window=8",
    );
}

#[test]
fn a_plan_comes_true_on_replicas() {
    assert_plan_comes_true(GPT2, "parallel.data=2");
    assert_plan_comes_true(LLAMA, "parallel.data=2 parallel.zero=1 train.precision=bf16");
    assert_plan_comes_true(GPT2, &format!("{NO_DROPOUT} parallel.data=2 parallel.zero=2"));
    assert_plan_comes_true(LLAMA, "parallel.data=3 parallel.zero=3");
}

#[test]
fn a_plan_comes_true_on_pipelines() {
    assert_plan_comes_true(LLAMA, "parallel.pipeline=2 parallel.schedule=gpipe");
    assert_plan_comes_true(GPT2, "parallel.pipeline=3 train.micro_batch=1 model.recompute=true");
    assert_plan_comes_true(GPT2, "parallel.pipeline=2 parallel.data=2 parallel.zero=3");
}

#[test]
fn layouts_of_a_large_model_are_compared_with_a_given_memory() {
    let sets = "parallel.data=64 parallel.pipeline=8 train.global_batch=2048 train.micro_batch=1 \
        data.seq_len=2048 train.precision=bf16 train.device=cuda model.config.vocab_size=32000";
    let (sandbox, args) = (sandbox(SEVENTY_B), [flags(sets), vec!["--memory=80GiB"]].concat());
    let plan = plan(&sandbox, &args);
    assert_eq!(plan["params"], 68_976_648_192u64);
    assert_eq!((plan["ranks"].as_array().unwrap().len(), &plan["fits"]), (512, &false.into()));
    let layouts = plan["layouts"].as_array().unwrap();
    let fits = |stages: u32, zero: u32| {
        let is_it =
            |it: &&Value| it["parallel"]["pipeline"] == stages && it["parallel"]["zero"] == zero;
        layouts.iter().find(is_it).unwrap()["fits"].as_bool().unwrap()
    };
    assert_eq!([fits(1, 0), fits(16, 3)], [false, true]);
    let text = sandbox.dstop(&[&["plan"], &args[..]].concat()).ok();
    assert!(text.contains("▸ 8×64") && text.contains("does not fit in 80.0 GiB"));
    assert!(
        text.lines().any(|line| line.starts_with("train.steps") && line.ends_with("train.toml:3"))
    );
}

#[test]
fn a_run_that_cannot_fit_is_refused_with_the_figures() {
    let sandbox = sandbox(SEVENTY_B);
    let message =
        sandbox.dstop(&["train.toml", "--set=model.config.num_hidden_layers=8000"]).fails(2);
    for words in ["cannot fit", "parameters 24.9 TiB", "optimizer state 49.8 TiB", "dstop plan"] {
        assert!(message.contains(words), "{message}");
    }
}
