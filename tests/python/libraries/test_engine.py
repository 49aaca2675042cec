"""The engine against plain PyTorch and `transformers`, on the folders that the latter writes."""

import json
import subprocess

import pytest
import torch

from models import (
    GLOBAL_BATCH,
    SEQ_LEN,
    TEXT,
    load_model,
    save_model,
    train_on_the_engine,
    write_config,
)
from support import DSTOP, NAME, dstop, wait_for


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **settings}}


SHORT = {"original_max_position_embeddings": 16}
WINDOW = {"sliding_window": 32, "use_sliding_window": True, "max_window_layers": 1}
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
    "mistral": ("mistral", {"sliding_window": 32}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-window": ("qwen2", WINDOW),
}


@pytest.mark.parametrize("name", MODELS)
def test_losses_and_weights_are_those_of_transformers(name):
    family, settings = MODELS[name]
    folder = save_model(family, **settings)
    snapshot = train_on_the_engine(folder, steps=3)
    model, losses = load_model(folder), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    samples = torch.tensor(list(TEXT)).unfold(0, SEQ_LEN + 1, SEQ_LEN)
    for batch in samples.split(GLOBAL_BATCH)[:3]:
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert snapshot.losses == pytest.approx(losses, rel=1e-5)
    weights = load_model("exported").state_dict()
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama-yarn", "mistral", "qwen2-window"])
def test_greedy_tokens_are_those_of_transformers(name):
    family, settings = MODELS[name]
    config = write_config(save_model(family, **settings), steps=10**6, lr=1e-4)
    prompt = "The rank"
    with subprocess.Popen([DSTOP, config, "--name", NAME, "--export", "exported"]) as run:
        try:
            pause = [DSTOP, "ctl", NAME, "pause"]
            wait_for(lambda: run.poll() or not subprocess.run(pause).returncode)
            answer = dstop("ctl", NAME, "generate", prompt, "--tokens", 20, "--json")
            dstop("ctl", NAME, "stop")
            assert run.wait() == 0
        finally:
            run.kill()
    tokens = torch.tensor([list(prompt.encode())])
    expected = load_model("exported").generate(tokens, max_new_tokens=20, do_sample=False)
    assert json.loads(answer.stdout)["tokens"] == expected[0, len(prompt) :].tolist()
