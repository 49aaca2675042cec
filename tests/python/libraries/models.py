"""Tiny `transformers` models in folders, and configs that train them on the engine."""

import contextlib
import itertools
import json
import os
import subprocess
from pathlib import Path

import torch
import transformers

from support import DSTOP, NAME, Snapshot, dstop, wait_for

TEXT = Path(os.__file__).read_bytes()[:4096]
SEQ_LEN = 16
GLOBAL_BATCH = 8
GRID = {"parallel": {"pipeline": 2, "data": 2, "zero": 3}, "train": {"micro_batch": 2}}
GPT2 = {"n_layer": 2, "n_head": 4, "n_embd": 32, "n_positions": 64}
GPT2 |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
LLAMA = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"hidden_size": 48, "intermediate_size": 80, "max_position_embeddings": 64}


def save_model(family, dtype=torch.float32, shard="1GB", **settings):
    """Biases and norms are random too, so that leaving one out shows."""
    torch.manual_seed(0)
    settings = (GPT2 if family == "gpt2" else LLAMA) | settings
    special = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **special | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    model.to(dtype).save_pretrained("model", max_shard_size=shard)
    return "model"


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def write_config(folder, steps, lr=0.05, **more):
    """`more` adds to the tables. A value of `None` takes its key out."""
    Path("text.txt").write_bytes(TEXT)
    tables = {
        "model": {"source": folder},
        "data": {"path": "text.txt", "tokenizer": "bytes", "seq_len": SEQ_LEN, "shuffle": False},
        "train": {"steps": steps, "global_batch": GLOBAL_BATCH, "micro_batch": 4, "clip": 0.0},
        "optimizer": {"type": "sgd", "lr": lr, "schedule": "constant", "warmup_steps": 0},
    }
    tables["train"] |= {"device": "cpu", "threads": 1}
    tables |= {name: tables.get(name, {}) | keys for name, keys in more.items()}
    lines = []
    for name, keys in tables.items():
        lines += [
            f"[{name}]",
            *(f"{k} = {json.dumps(v)}" for k, v in keys.items() if v is not None),
        ]
    Path("train.toml").write_text("\n".join(lines))
    return "train.toml"


def train_on_the_engine(folder, steps, *flags, **tables):
    files = ["--snapshot", "engine.json", "--export", "exported", "--overwrite"]
    dstop(write_config(folder, steps, **tables), *files, *flags)
    return Snapshot.read("engine.json")


def text_samples(text=TEXT):
    """Each sample's tokens, and which of them are labels."""
    rows = torch.tensor(list(text)).unfold(0, SEQ_LEN + 1, SEQ_LEN)
    return [(row, torch.arange(len(row)) > 0) for row in rows]


def mean_loss(model, samples):
    """The mean over all labels. Each sample has a pass of its own, so none can see another."""
    losses = []
    for tokens, is_label in samples:
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        each = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
        losses.append(each[is_label[1:]])
    return torch.cat(losses).mean()


def train_in_pytorch(model, samples, steps):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    stream = itertools.cycle(samples)
    for _ in range(steps):
        loss = mean_loss(model, itertools.islice(stream, GLOBAL_BATCH))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


@contextlib.contextmanager
def paused_on_the_engine(config):
    """Exports the weights at the pause when it is left."""
    with subprocess.Popen([DSTOP, config, "--name", NAME, "--export", "exported"]) as run:
        try:
            pause = [DSTOP, "ctl", NAME, "pause"]
            wait_for(lambda: run.poll() or not subprocess.run(pause).returncode)
            yield
            dstop("ctl", NAME, "stop")
            assert run.wait() == 0
        finally:
            run.kill()
