"""The benchmark's workloads, as a plain PyTorch GPT-2 with fused attention and fused AdamW."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Workload:
    """GPT-2 with no dropout."""

    layers: int
    heads: int
    width: int
    tokens: int
    vocabulary: int = 256
    global_batch: int = 4
    tied: bool = False


WORKLOADS = {
    "tiny": Workload(layers=4, heads=4, width=128, tokens=64),
    "small": Workload(layers=6, heads=6, width=384, tokens=128),
}


class Attention(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.heads = workload.heads
        self.c_attn = nn.Linear(workload.width, 3 * workload.width)
        self.c_proj = nn.Linear(workload.width, workload.width)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.c_attn(hidden).chunk(3, dim=-1)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        output: Tensor = self.c_proj(mixed.transpose(1, 2).flatten(2))
        return output


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.act = nn.GELU(approximate="tanh")
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.c_proj(self.act(self.c_fc(hidden)))
        return output


class Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(workload.width)
        self.attn = Attention(workload)
        self.ln_2 = nn.LayerNorm(workload.width)
        self.mlp = Mlp(workload.width)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.ln_1(hidden))
        output: Tensor = hidden + self.mlp(self.ln_2(hidden))
        return output


class Embedding(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.wte = nn.Embedding(workload.vocabulary, workload.width)
        self.wpe = nn.Embedding(workload.tokens, workload.width)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        output: Tensor = self.wte(tokens) + self.wpe(positions)
        return output


def gpt2(workload: Workload) -> nn.Sequential:
    """Builds the model from tokens to logits, as a sequence that slices into pipeline stages."""
    model = nn.Sequential(
        Embedding(workload),
        *(Block(workload) for _ in range(workload.layers)),
        nn.LayerNorm(workload.width),
        nn.Linear(workload.width, workload.vocabulary, bias=False),
    )
    if workload.tied:
        model[-1].weight = model.get_parameter("0.wte.weight")
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.02)
    return model


def adamw(parameters: Iterable[Tensor]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=3e-4, weight_decay=0.0, fused=True)


def batch(workload: Workload, samples: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Random inputs and their labels. Take new ones in each step: a model that learnt one batch by
    heart would be slowed by subnormal gradients."""
    tokens = torch.randint(workload.vocabulary, (samples, workload.tokens + 1), device=device)
    return tokens[:, :-1], tokens[:, 1:]


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
