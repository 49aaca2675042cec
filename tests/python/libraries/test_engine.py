"""The engine against plain PyTorch and `transformers`, on the folders that the latter writes."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from models import (
    GRID,
    assert_same_weights,
    load_model,
    paused_on_the_engine,
    save_model,
    text_samples,
    train_in_pytorch,
    train_on_the_engine,
    write_config,
)
from support import NAME, dstop


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **settings}}


SHORT = {"original_max_position_embeddings": 16}
WINDOW = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 5, "pad_token_id": 32}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
SMOL = {"pad_token_id": None, "no_rope_layer_interval": 2}
MODELS = {
    "gpt2": ("gpt2", {}),
    "gpt2-untied-fp16": ("gpt2", {"tie_word_embeddings": False, "dtype": torch.float16}),
    "gpt2-variant": ("gpt2", {"activation_function": "relu", "n_inner": 40}),
    # Heads whose width is a multiple of 16 take the engine's own attention kernel.
    "gpt2-wide-heads": ("gpt2", {"n_head": 2}),
    "llama-wide-heads": ("llama", {"head_dim": 32}),
    "llama-sharded-bf16": ("llama", {"shard": "40KB", "dtype": torch.bfloat16}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8}),
    "llama-linear": ("llama", rope("linear")),
    "llama-dynamic": ("llama", rope("dynamic")),
    "llama-yarn": ("llama", rope("yarn", **SHORT)),
    "llama-llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-window": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True, **WINDOW}),
    "smollm3": ("smollm3", SMOL),
    "smollm3-window": ("smollm3", SMOL | {"use_sliding_window": True, "sliding_window": 5}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3-capped": ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0}),
}


@pytest.mark.parametrize(("name", "layout"), [*((name, {}) for name in MODELS), ("gemma3", GRID)])
def test_losses_and_weights_are_those_of_transformers(name, layout):
    family, settings = MODELS[name]
    folder = save_model(family, **settings)
    snapshot = train_on_the_engine(folder, steps=3, export={"dtype": "fp32"}, **layout)
    model = load_model(folder)
    assert snapshot.losses == pytest.approx(train_in_pytorch(model, text_samples(), 3), rel=1e-5)
    assert_same_weights(load_model("exported"), model)


def test_the_kernels_for_avx2_are_right_also_where_wider_ones_would_run(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    test_losses_and_weights_are_those_of_transformers("gpt2-wide-heads", {})


@pytest.mark.parametrize("name", ["gpt2", "llama-yarn", "mistral", "qwen3", "smollm3", "gemma3"])
def test_greedy_tokens_are_those_of_transformers(name):
    family, settings = MODELS[name]
    prompt = "The rank"
    with paused_on_the_engine(write_config(save_model(family, **settings), steps=10**6, lr=1e-4)):
        answer = dstop("ctl", NAME, "generate", prompt, "--tokens", 20, "--json")
    tokens = torch.tensor([list(prompt.encode())])
    expected = load_model("exported").generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=20, do_sample=False
    )
    assert json.loads(answer.stdout)["tokens"] == expected[0, len(prompt) :].tolist()


def test_an_export_has_the_dtype_of_its_source_unless_told_otherwise():
    def dtypes(folder):
        weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
        stated = json.loads(Path(folder, "config.json").read_text())["dtype"]
        return {weight.dtype for weight in weights.values()} | {getattr(torch, stated)}

    train_on_the_engine(save_model("llama", dtype=torch.bfloat16), steps=1)
    dstop("export", "dstop-runs/train", "later")
    dstop("export", "dstop-runs/train", "exact", "--dtype", "fp32")
    assert dtypes("exported") == dtypes("later") == {torch.bfloat16}
    assert dtypes("exact") == {torch.float32}
    assert_same_weights(load_model("exported"), load_model("exact").bfloat16().float())
