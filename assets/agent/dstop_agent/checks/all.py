"""The list of checks."""

from .eval_mode import EvalMode
from .host_syncs import HostSyncs
from .hot_lines import HotLines
from .memory_level import MemoryLevel
from .non_finite import NonFinite
from .out_of_memory import OutOfMemory
from .recompiles import Recompiles
from .replicas import ReplicaChecksums
from .stale_gradients import StaleGradients
from .unused_parameters import UnusedParameters

ALL_CHECKS = (
    EvalMode,
    HotLines,
    MemoryLevel,
    HostSyncs,  # It gives way to the probe that `MemoryLevel` may have begun.
    NonFinite,
    OutOfMemory,
    Recompiles,
    ReplicaChecksums,
    StaleGradients,
    UnusedParameters,
)
