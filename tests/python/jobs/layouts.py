"""Trains one small model under a layout of ranks: 8 samples of 4 tokens a step in all."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

form = sys.argv[-1]
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
meeting = f"file://{os.path.abspath('meeting')}"
dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=world)
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(10, 8), nn.Sequential(Block(), Block())
        self.head = nn.Linear(8, 10, bias=False)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


class ColumnParallelLinear(nn.Linear):
    pass


class Sliced(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        dist.all_reduce(total := x.detach().clone())
        return x + (total - x.detach())


class RowParallelLinear(Sliced):
    pass


class Exchange(nn.Module):
    def forward(self, x):
        from torch.distributed._functional_collectives import all_to_all_single_autograd

        return all_to_all_single_autograd(x, None, None, dist.group.WORLD) + 0


class Mixture(nn.Module):
    """Each rank has two of the four experts. Expert n gets n + 1 rows."""

    def __init__(self):
        super().__init__()
        self.exchange = Exchange()
        self.experts = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(2))

    def forward(self, x):
        rows = self.exchange(x).flatten(0, 1)
        return x + sum(it(rows[: 2 * rank + n + 1]).sum() for n, it in enumerate(self.experts))


def loss_of(logits, tokens):
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


model, tokens, step = Net(), torch.randint(10, (8, 4)), None
if form == "FSDP2 and TP":
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    parallelize_module(model, mesh["inner"], plan)
    for module in [*model.blocks, model]:
        dist.fsdp.fully_shard(module, mesh=mesh["outer"])
    tokens = tokens.chunk(2)[rank // 2]
elif form in ("Megatron", "unmarked"):
    kinds = (ColumnParallelLinear, RowParallelLinear) if form == "Megatron" else (nn.Linear, Sliced)
    for block in model.blocks:
        block.up, block.down = (kind(8, 8, bias=False) for kind in kinds)
elif form == "all to all":
    model.blocks[0].exchange = Exchange()
    model.blocks[0].register_forward_hook(lambda block, _, x: block.exchange(x))
    model, tokens = nn.parallel.DistributedDataParallel(model), tokens.chunk(2)[rank]
elif form == "experts":
    model.blocks.append(Mixture())
elif form == "DeepSpeed":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling
    deepspeed.init_distributed("gloo")
    layers = [model.embed, *model.blocks, model.head]
    model = deepspeed.PipelineModule(layers, 2, loss_fn=loss_of, partition_method="uniform")
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
    sgd = torch.optim.SGD(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd, config=config)

    def step():
        return engine.train_batch((part, part) for part in tokens.chunk(4))
else:
    from torch.distributed import pipelining

    if rank == 0:
        model.blocks[1], model.head = nn.Identity(), nn.Identity()
    else:
        model.embed, model.blocks[0] = nn.Identity(), nn.Identity()
    stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = getattr(pipelining, f"Schedule{form}")(
        [stage] if "Bubble" in form else stage, 4, loss_of
    )

    def step():
        losses = []
        schedule.step(target=tokens, losses=losses) if rank else schedule.step(tokens)
        optimizer.step()
        return torch.stack(losses).mean() if losses else torch.zeros(())


def plain_step():
    (loss := loss_of(model(tokens), tokens)).backward()
    optimizer.step()
    return loss


optimizer = torch.optim.SGD(model.parameters())
for _ in range(12):
    loss = (step or plain_step)()
    optimizer.zero_grad()
Path(f"loss-{rank}").write_text(str(loss.item()))
dist.barrier()
dist.destroy_process_group()
