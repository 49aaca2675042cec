"""A small model for jobs that go wrong. A line that ends in `# cause` is the one to name."""

import linecache
import os

import torch
from torch import nn

RANK = int(os.environ.get("RANK", 0))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU()
        self.drop, self.down = nn.Dropout(0.1), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(self.act(self.up(self.norm(x)))))


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem, self.head = nn.Linear(8, width), nn.Linear(width, 1)
        self.blocks = nn.Sequential(Block(width), Block(width))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def train_step(model, optimizer, batch=None):
    loss = model(torch.randn(16, 8) if batch is None else batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def distributed(model):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(RANK)
    return nn.parallel.DistributedDataParallel(model)


def only_finding(snapshot, kind):
    assert [finding["kind"] for finding in snapshot["findings"]] == [kind], snapshot["findings"]
    return snapshot["findings"][0]


def names_the_cause(finding):
    file, _, line = finding["source"].rpartition(":")
    excerpt = finding["excerpt"]
    text = excerpt["lines"][excerpt["line"] - excerpt["first_line"]]
    return text == linecache.getline(file, int(line)).rstrip() and text.endswith("# cause")
