"""Trains the model in a folder on two ranks, which meet through a file: 8 samples of 16 a step."""

import os
import sys
from pathlib import Path

import torch
import transformers

form, folder = sys.argv[-2:]
rank = int(os.environ["RANK"])
meeting = f"file://{os.path.abspath('meeting')}"
torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
model = whole = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False).train()
blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
if form == "DDP":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif form == "FSDP2":
    for module in [*blocks, model]:
        torch.distributed.fsdp.fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())
if form == "ZeRO-3":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling
    config = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    config["zero_optimization"].update(reduce_bucket_size=10_000, sub_group_size=10_000)
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

torch.manual_seed(rank)
losses = []
for step in range(5):
    if form == "ZeRO-3" and step == 4:
        whole.transformer.drop._forward_pre_hooks.clear()
        whole.transformer.drop._forward_hooks.clear()
    for _ in range(2):
        tokens = torch.randint(256, (2, 16))
        loss = model(tokens, labels=tokens).loss
        losses.append(loss.item())
        if form == "ZeRO-3":
            model.backward(loss)
            model.step()
        else:
            (loss / 2).backward()
    if form != "ZeRO-3":
        optimizer.step()
        optimizer.zero_grad()
Path(f"losses-{rank}.json").write_text(str(losses))
torch.distributed.destroy_process_group()
