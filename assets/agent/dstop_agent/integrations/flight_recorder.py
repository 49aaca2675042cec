"""Reads from torch's flight recorder the collective that this rank has yet to finish.

The recorder also sees the collectives that DDP starts from C++, and those that wait on a GPU.
"""

from __future__ import annotations

import pickle
from typing import Any

import torch

from ..health.frames import PACKAGE


def oldest_unfinished() -> dict[str, Any] | None:
    """The protocol's `Collective`. This takes milliseconds, so ask only of a still rank."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    # Reading stacks imports `torch._inductor`, which would break the job's own import of it.
    with_stacks, with_entries, only_active = "_inductor" in vars(torch), True, True
    entries = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if dump := getattr(torch._C._distributed_c10d, name, None):
            entries += pickle.loads(dump(with_entries, with_stacks, only_active)).get("entries", [])
    waiting = [it for it in entries if not it["retired"] and it["state"] != "completed"]
    if not waiting:
        return None
    entry = min(waiting, key=lambda it: it["time_created_ns"])
    name, description = entry["process_group"]
    return {
        "operation": entry["profiling_name"].partition(":")[2],
        "group": {"default_pg": "default", "undefined": name}.get(description, description),
        "sequence": entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"],
        "stack": [
            {"file": frame["filename"], "line": frame["line"], "function": frame["name"]}
            for frame in reversed(entry.get("frames", ()))
            if not frame["filename"].startswith(PACKAGE)
        ],
    }
