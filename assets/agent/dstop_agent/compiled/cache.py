"""Stores a graph's costs beside AOTAutograd's cache, which skips the tracing that gives them."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from .costs import Costs, Operation, Work

#: Raise this when a formula or the stored form changes.
_VERSION = 2


def path_of(key: str, modules: object) -> Path:
    """`modules` tells apart models that have the same graph but other modules."""
    from torch._inductor.runtime.runtime_utils import cache_dir

    digest = hashlib.sha256(repr((_VERSION, key, modules)).encode()).hexdigest()
    return Path(cache_dir(), "dstop", f"{digest}.json")


def load(path: Path, sizes: dict[str, int]) -> Costs | None:
    """A size that tracing has fixed may have another value in the next graph with this key."""
    with suppress(OSError, ValueError, TypeError):
        (work, forward, backward, merged), fixed = json.loads(path.read_text())
        if not dict(fixed).items() <= sizes.items():
            return None
        first, second = ([Operation(*it) for it in part] for part in (forward, backward))
        return Costs([Work(*it) for it in work], first, second, merged)
    return None


def store(path: Path, costs: Costs, fixed_sizes: dict[str, int]) -> None:
    """Replaces the file in one step, since all ranks write it at once."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump([costs, fixed_sizes], file)
        os.replace(file.name, path)
