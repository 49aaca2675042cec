"""Trains the model in a folder, compiled by Inductor if asked, and prints what must not change."""

import sys

import torch
import transformers

form, folder = sys.argv[-2:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False).train()
called = torch.compile(model) if form == "compiled" else model
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(0)
for _ in range(4):
    tokens = torch.randint(256, (2, 16))
    loss = called(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
counters = torch._dynamo.utils.counters
print(counters["stats"]["unique_graphs"])
print(counters["inductor"]["fxgraph_cache_miss"], counters["aot_autograd"]["autograd_cache_miss"])
