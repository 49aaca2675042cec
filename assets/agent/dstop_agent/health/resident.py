"""The memory that this process holds, and may hold."""

from __future__ import annotations

import os
from contextlib import suppress

_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def resident_bytes() -> int | None:
    """Leaves out mapped files, which grow as a data set is read but are given up on demand."""
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, mapped = file.read(100).split()[:3]
        return (int(resident) - int(mapped)) * os.sysconf("SC_PAGE_SIZE")
    return None


def limit_bytes() -> int:
    """The host's memory, or its container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _GROUP_LIMITS:
        with suppress(OSError, ValueError), open(path, "rb") as file:
            limits.append(int(file.read()))
    return min(limits)
