"""LoRA on SmolLM2-135M with chats of mixed length, against `transformers` with PEFT.

Run as a script, this is the peer.
"""

from __future__ import annotations

import importlib
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import workloads
from driver import DSTOP
from turns import Series, heading, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, GLOBAL_BATCH, MICRO_BATCH, RANK = 5, 8, 4, 16
IGNORED = -100


@dataclass
class Result:
    losses: list[float]
    seconds: list[float]
    #: Resident bytes on a CPU, and the allocator's on a GPU.
    peak: int


def write_job(folder: Path, device: str) -> None:
    """The text is from Python's manual. Questions have 5 to 100 words, and answers 5 to 200."""
    words, draw = " ".join(topics.values()).split(), random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        start, count = draw.randrange(len(words) - most), 5 * (most / 5) ** draw.random()
        return {"role": role, "content": " ".join(words[start : start + round(count)])}

    chats = ([message("user", 100), message("assistant", 200)] for _ in range(STEPS * GLOBAL_BATCH))
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": it}) for it in chats))
    (folder / "train.toml").write_text(f"""
        model.source = "{MODEL}"
        lora.rank = {RANK}
        data = {{ path = "chats.jsonl", shuffle = false }}
        [train]
        steps = {STEPS}
        global_batch = {GLOBAL_BATCH}
        micro_batch = {MICRO_BATCH}
        save = false
        device = "{device}"
        precision = "{"bf16" if device == "cuda" else "fp32"}"
    """)


def run_dstop(folder: Path, device: str) -> Result:
    command = [DSTOP, "train.toml", "--snapshot=end.json"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    snapshot = json.loads((folder / "end.json").read_text())
    steps, rank = snapshot["steps"], snapshot["ranks"][0]
    peak = rank["bytes"]["peak"] if device == "cuda" else rank["peak_resident"]
    return Result([it["loss"] for it in steps], [it["time_ns"] / 1e9 for it in steps], peak)


def run_peer(folder: Path, device: str) -> Result:
    command = [sys.executable, "-B", __file__, device]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return Result(**json.loads(done.stdout.splitlines()[-1]))


def measure(device: str, rounds: int) -> None:
    results: dict[str, list[Result]] = {"dstop": [], "peer": []}
    with tempfile.TemporaryDirectory() as folder:
        write_job(Path(folder), device)
        contenders = [("dstop", run_dstop), ("peer", run_peer)]
        for number in range(rounds):
            for who, run in contenders[:: -1 if number % 2 else 1]:
                results[who].append(run(Path(folder), device))
    # A new adapter changes nothing, so the first losses show that the two do the same job.
    first = [runs[0].losses[0] for runs in results.values()]
    if not math.isclose(first[0], first[1], rel_tol=2e-2 if device == "cuda" else 1e-4):
        sys.exit(f"the first losses differ: {first}")
    heading("LoRA on SmolLM2-135M", "dstop", "`transformers` with PEFT", "dstop ÷ peer")
    ours, theirs = (Series([sum(it.seconds) / STEPS for it in runs]) for runs in results.values())
    row("Step, s", ours.show(2), theirs.show(2), ours.over(theirs).show(2))
    ours, theirs = (Series([it.peak / 2**20 for it in runs]) for runs in results.values())
    row("Peak memory, MiB", ours.show(0), theirs.show(0), ours.over(theirs).show(2))


def train_with_peft(device: str) -> Result:
    """Pads each micro-batch to its longest chat, as the Trainer's collators do."""
    transformers, peft = map(importlib.import_module, ("transformers", "peft"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    settings = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, settings).to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, collate = workloads.adamw(trained), transformers.DataCollatorForSeq2Seq(tokenizer)

    def sample(chat: list[Any]) -> dict[str, list[int]]:
        tokens = tokenizer.apply_chat_template(chat)["input_ids"]
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        return {"input_ids": tokens, "labels": [IGNORED] * len(prompt) + tokens[len(prompt) :]}

    lines = Path("chats.jsonl").read_text().splitlines()
    samples, result = [sample(json.loads(line)["messages"]) for line in lines], Result([], [], 0)
    for first in range(0, len(samples), GLOBAL_BATCH):
        began = time.perf_counter()
        starts = range(first, first + GLOBAL_BATCH, MICRO_BATCH)
        batches = [collate(samples[start : start + MICRO_BATCH]).to(device) for start in starts]
        labels, losses = sum((batch["labels"] != IGNORED).sum() for batch in batches), []
        optimizer.zero_grad()
        for batch in batches:
            loss = model(**batch, num_items_in_batch=labels, use_cache=False).loss
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        result.losses.append(float(sum(losses)))
        result.seconds.append(time.perf_counter() - began)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result.peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident
    return result


if __name__ == "__main__":
    print(json.dumps(vars(train_with_peft(sys.argv[1]))))
