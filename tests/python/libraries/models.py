"""Tiny `transformers` models in folders, and configs that train them on the engine."""

import json
import os
from pathlib import Path

import torch
import transformers

from support import Snapshot, dstop

TEXT = Path(os.__file__).read_bytes()[:4096]
SEQ_LEN = 16
GLOBAL_BATCH = 8
GPT2 = {"n_layer": 2, "n_head": 4, "n_embd": 32, "n_positions": 64}
GPT2 |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
LLAMA = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"hidden_size": 48, "intermediate_size": 80, "max_position_embeddings": 64}


def save_model(family, dtype=torch.float32, shard="1GB", **settings):
    """Biases and norms are random too, so that leaving one out shows."""
    torch.manual_seed(0)
    settings = (GPT2 if family == "gpt2" else LLAMA) | settings
    special = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **special, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    model.to(dtype).save_pretrained("model", max_shard_size=shard)
    return "model"


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def write_config(folder, steps, lr=0.05):
    Path("text.txt").write_bytes(TEXT)
    tables = {
        "model": {"source": folder},
        "data": {"path": "text.txt", "tokenizer": "bytes", "seq_len": SEQ_LEN, "shuffle": False},
        "train": {"steps": steps, "global_batch": GLOBAL_BATCH, "micro_batch": 4, "clip": 0.0},
        "optimizer": {"type": "sgd", "lr": lr, "schedule": "constant", "warmup_steps": 0},
    }
    tables["train"] |= {"device": "cpu", "threads": 1}
    lines = [f"{t}.{k} = {json.dumps(v)}" for t, keys in tables.items() for k, v in keys.items()]
    Path("train.toml").write_text("\n".join(lines))
    return "train.toml"


def train_on_the_engine(folder, steps):
    dstop(write_config(folder, steps), "--snapshot", "engine.json", "--export", "exported")
    return Snapshot.read("engine.json")
