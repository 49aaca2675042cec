"""Trains under `torch.compile` in each of its forms, and prints what a watcher must not change."""

import sys

import torch
from torch import nn

graphs = []


def backend(graph, inputs):
    graphs.append(len(graph.graph.nodes))
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def compiled(target, **options):
    return torch.compile(target, backend=backend, **options)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(8, 8), nn.Linear(8, 8)
        self.other.register_forward_hook(lambda module, inputs, output: output * 2)

    def forward(self, x):
        x = self.one(x)
        torch._dynamo.graph_break()
        return self.other(x)


def update(model, optimizer, batch):
    loss = model(batch).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


torch.manual_seed(0)
for form in ["parts", "model", "step"]:
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Dropout()), Broken(), nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if form == "parts":
        model[0] = compiled(model[0], fullgraph=True)
        model[1].compile(backend=backend)
    elif form == "model":
        model = compiled(model)
    step = compiled(update) if form == "step" else update
    print([step(model, optimizer, torch.rand(4, 8)).item() for _ in range(5)], graphs)
print(getattr(sys.modules.get("sitecustomize"), "WHOSE", None))
