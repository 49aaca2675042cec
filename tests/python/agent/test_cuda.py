"""The agent's side of CUDA timing, against stand-ins for torch's events. No GPU is involved."""

import time

import torch
from torch import nn

from support import linear, trainer


class Event:
    """Of a device that is twice as slow as the host, and runs behind it until told."""

    passed = 0.0

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        self.at = time.perf_counter()

    def query(self):
        return self.at <= Event.passed

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return 2 * 1e3 * (later.at - self.at)


def test_events_are_read_once_passed_and_training_never_waits_for_them(run):
    run.start_agent()
    from dstop_agent import host

    step = trainer(nn.Sequential(linear(), linear()), torch.ones(4, 8))
    host.device_of = lambda nodes: torch.device("cuda", 1)
    torch.cuda.Event, torch.cuda.synchronize = Event, None
    torch.cuda.current_stream = lambda device: None
    torch.cuda.get_device_name = lambda device: "NVIDIA H100 80GB HBM3"
    losses = [step() for _ in range(2)]
    early = run.until(lambda: None, lambda now: now["hardware"]["peak_flops"])
    assert (early["step"], early["hardware"]["peak_flops"]) == (0, 67 * 10**12)
    Event.passed = time.perf_counter()
    losses.append(step())
    run.until(lambda: None, lambda now: now["step"] == 2)
    Event.passed = time.perf_counter()
    snapshot = run.finish()
    assert snapshot.losses == losses
    assert snapshot["ranks"][0]["timeline"]["step"] == 3
    times = snapshot.rows[""]["time_ns"]
    assert times["forward"] == snapshot["phases"]["forward"]["mean"] > 0
    assert all(op["time_ns"] is None for op in snapshot.rows["0"]["ops"])
