"""The same training in PyTorch and DeepSpeed. Run as a script, this is one rank of a peer."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, distributed

import workloads
from workloads import Workload

Step = Callable[[], None]

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Keeps freed blocks in the process, which saves the page faults of every step.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
}


def plain(
    model: torch.nn.Module, batch: Callable[[], tuple[Tensor, Tensor]], compiled: bool = False
) -> Step:
    optimizer = workloads.adamw(model.parameters())

    def forward(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=inputs.is_cuda):
            return workloads.loss(model(inputs), labels)

    called = torch.compile(forward) if compiled else forward

    def step() -> None:
        optimizer.zero_grad()
        loss = called(*batch())
        torch.autograd.backward(loss)
        optimizer.step()
        loss.item()

    return step


def one_rank(workload: Workload, device: str, compiled: bool = False) -> Step:
    batch = functools.partial(workloads.batch, workload, workload.global_batch, device)
    return plain(workloads.gpt2(workload).to(device), batch, compiled)


def fsdp2(workload: Workload, device: str) -> Step:
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh(device, (2,))
    model = workloads.gpt2(workload)
    for module in [*(layer for layer in model if isinstance(layer, workloads.Block)), model]:
        fully_shard(module, mesh=mesh)
    return plain(model, lambda: workloads.batch(workload, workload.global_batch // 2))


def deepspeed_zero3(workload: Workload, _device: str) -> Step:
    import deepspeed

    # This extension would compile for a minute, and serves inference only.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = workloads.gpt2(workload)
    config = {
        "train_batch_size": workload.global_batch,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3},
    }
    optimizer = workloads.adamw(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step() -> None:
        inputs, labels = workloads.batch(workload, workload.global_batch // 2)
        engine.backward(workloads.loss(engine(inputs), labels))
        engine.step()

    return step


def pipelining(workload: Workload, device: str) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, model, cut = distributed.get_rank(), workloads.gpt2(workload), 1 + workload.layers // 2
    part = model[cut:] if rank else model[:cut]
    stage = PipelineStage(part, rank, 2, torch.device(device))
    schedule = Schedule1F1B(stage, 4, loss_fn=workloads.loss)
    optimizer = workloads.adamw(part.parameters())

    def step() -> None:
        inputs, labels = workloads.batch(workload, workload.global_batch)
        optimizer.zero_grad()
        if rank:
            schedule.step(target=labels, return_outputs=False)
        else:
            schedule.step(inputs.contiguous())
        optimizer.step()

    return step


PEERS: dict[str, tuple[Callable[[Workload, str], Step], int]] = {
    "PyTorch eager": (one_rank, 1),
    "torch.compile": (functools.partial(one_rank, compiled=True), 1),
    "FSDP2": (fsdp2, 2),
    "DeepSpeed": (deepspeed_zero3, 2),
    "torch.distributed.pipelining": (pipelining, 2),
}


@contextmanager
def started(peer: str, workload: Workload, device: str) -> Iterator[Callable[[float], float]]:
    """Gives a function that trains for about so many seconds, and returns the mean step time."""
    size = PEERS[peer][1]
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory()) + "/store"
        command = [sys.executable, "-B", __file__, peer, json.dumps(vars(workload)), device, store]
        ranks = []
        for rank in range(size):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_SIZE": size}
            environment = os.environ | ENVIRONMENT | {key: str(it) for key, it in place.items()}
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)

        def take(steps: int) -> float:
            for process in ranks:
                print(steps, file=process.stdin, flush=True)
            return max(float(process.stdout.readline()) for process in ranks if process.stdout)

        usual = take(2)
        yield lambda seconds: take(max(1, round(seconds / usual) - 1))


def serve(peer: str, workload: str, device: str, store: str) -> None:
    # The libraries write to standard output too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    make, size = PEERS[peer]
    if size > 1:
        rank = int(os.environ["RANK"])
        distributed.init_process_group("gloo", f"file://{store}", world_size=size, rank=rank)
    step = make(Workload(**json.loads(workload)), device)
    for line in sys.stdin:
        step()
        began = time.perf_counter()
        for _ in range(int(line)):
            step()
        print((time.perf_counter() - began) / int(line), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
