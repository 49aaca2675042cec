"""A job for the manual's pictures: on one rank, a module waits for ever."""

import os
import threading

import torch
from torch import Tensor, nn

table_ready = threading.Event()


class Lookup(nn.Module):
    calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        if self.calls > 200 and os.environ["RANK"] == "2":
            table_ready.wait()
        return x


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.lookup, self.head = nn.Linear(64, 256), Lookup(), nn.Linear(256, 64)

    def forward(self, x: Tensor) -> object:
        return self.head(self.lookup(self.encoder(x).relu()))


torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.AdamW(model.parameters())
while True:
    batch = torch.randn(32, 64)
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
