"""Which devices the job trains on, and what they can do."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from ..model.models import Models
from ..model.tree import Node
from . import host

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
#: Below this share of work in TF32, the fp32 peak is still within a tenth of the true peak.
_TF32_SHARE = 0.1
_CPU = torch.device("cpu")


class Devices:
    """Tracks which devices the model is on."""

    def __init__(self, models: Models) -> None:
        self._models = models
        #: The job's devices. The first device's clock times the steps.
        self.all = [_CPU]
        #: The first device, if it is a CUDA device.
        self.gpu: torch.device | None = None
        #: The stream on which the last timing event was recorded.
        self.stream: Any = None
        #: The modules that run, in part or whole, on a GPU whose clock is not read.
        self.on_other_gpus: set[Node] = set()
        self._of_loss = _CPU
        self._of_replicas: set[torch.device] = set()

    @property
    def is_cpu(self) -> bool:
        return self.all[0] is _CPU or self.all[0] == _CPU

    def note_call(self, node: Node) -> None:
        """Checks a called module's device by one weight only, since this runs in every step."""
        if (weight := node.first_weight()) is None and (module := node.module()) is not None:
            weight = next(module.parameters(), None)
            node.first_weight = node.first_weight if weight is None else weakref.ref(weight)
        if weight is not None and weight.device != node.device:
            node.device = weight.device
            self.update()

    def is_on_side_stream(self) -> bool:
        """Whether work that is queued now overlaps the step, as FSDP's collectives do."""
        if self.gpu is None or self.stream is None:
            return False
        return bool(torch.cuda.current_stream(self.gpu) != self.stream)

    def note_loss(self, loss: Any) -> None:
        """Notes the loss's device, which shows where the work is done if weights are offloaded."""
        if (device := getattr(loss, "device", self._of_loss)) != self._of_loss:
            self._of_loss = device
            self.update()

    def note_replicas(self, devices: Iterable[torch.device]) -> None:
        if new := set(devices) - self._of_replicas:
            self._of_replicas |= new
            self.update()

    def update(self) -> None:
        nodes = self._models.nodes
        weights = [
            (not weight.requires_grad, weight.device, node)
            for node in nodes
            for weight in node.own_parameters()
            if not (weight.is_cpu or weight.is_meta)
        ]
        # A device that trains comes before one that only holds frozen weights.
        ranked = sorted({(frozen, str(device)) for frozen, device, _ in weights})
        held = [torch.device(name) for _, name in ranked] or [self._of_loss]
        self.all = list(dict.fromkeys([*held, *sorted(self._of_replicas, key=str)]))
        self.gpu = held[0] if held[0].type == "cuda" else None
        others = {above for _, device, node in weights if device != held[0] for above in node.chain}
        if others:
            # A module without weights is taken to run where its parent does.
            weighted = {above for *_, node in weights for above in node.chain}
            for node in nodes:
                if node.parent in others and node not in weighted:
                    others.add(node)
        self.on_other_gpus = others

    def precision(self, dtype: torch.dtype | None, convolution_share: float) -> str | None:
        """The name of the precision whose peak applies to work that is mostly in this type."""
        in_gpu_fp32 = dtype is torch.float32 and self.gpu is not None
        if in_gpu_fp32 and _tf32_share(self.all[0], convolution_share) >= _TF32_SHARE:
            return "tf32"
        return _PRECISIONS.get(str(dtype).rpartition(".")[2])

    def describe(self, dtype: torch.dtype | None) -> dict[str, Any]:
        """The protocol's `Device`. The supervisor finds a GPU's peak from its name."""
        if self.all[0] == _CPU:
            return host.describe_cpu(dtype or torch.float32)
        if self.gpu is None:
            return {"id": str(self.all[0]), "name": self.all[0].type}
        gpus = [torch.cuda.get_device_properties(d) for d in self.all if d.type == "cuda"]
        names = Counter(gpu.name for gpu in gpus)
        # Ranks that each see only their own GPU all call it `cuda:0`.
        uuid = getattr(gpus[0], "uuid", None)
        return {
            "id": str(self.gpu),
            "name": " + ".join(f"{n} × {name}" if n > 1 else name for name, n in names.items()),
            "uuid": None if uuid is None else str(uuid),
        }


def _tf32_share(gpu: torch.device, convolution_share: float) -> float:
    """By default cuDNN's convolutions use TF32, and matrix products do not."""
    if torch.cuda.get_device_capability(gpu) < (8, 0) or os.getenv("NVIDIA_TF32_OVERRIDE") == "0":
        return 0
    cudnn: Any = torch.backends.cudnn
    convolutions = cudnn.enabled and _allows_tf32(getattr(cudnn, "conv", cudnn))
    products = _allows_tf32(torch.backends.cuda.matmul)
    return float(convolutions * convolution_share + products * (1 - convolution_share))


def _allows_tf32(backend: Any) -> bool:
    # Where the newer setting exists, reading the older one can raise.
    newer = getattr(backend, "fp32_precision", None)
    return bool(backend.allow_tf32 if newer is None else newer == "tf32")
