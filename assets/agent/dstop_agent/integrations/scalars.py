"""Copies the numbers that the job logs to TensorBoard, wandb, the Trainer's log or Lightning."""

from __future__ import annotations

import functools
import numbers
import threading
from collections import deque
from collections.abc import Mapping
from time import monotonic
from typing import Any, Callable

import torch

from ..model.mesh import rank_and_world
from ..runtime import tensors
from ..runtime.connection import REPORT_EVERY_S, Connection, real
from ..runtime.guard import guarded
from ..runtime.imports import after_import
from ..runtime.wrapping import around

_MOST_UNSENT = 10_000
_DEEPEST_NESTING = 4
_LIGHTNING = "trainer.connectors.logger_connector.logger_connector"


def _tensorboard(
    writer: Any, tag: Any, scalar_value: Any, global_step: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return {tag: scalar_value}, global_step


def _tensorboard_group(
    writer: Any, main_tag: Any, tag_scalar_dict: Any, global_step: Any = None, *args: Any, **k: Any
) -> Any:
    return {main_tag: tag_scalar_dict}, global_step


def _wandb(run: Any, data: Any = None, step: Any = None, *args: Any, **kwargs: Any) -> Any:
    return data, step


# Every rank calls the next two, with the same names.
def _trainer(handler: Any, args: Any, state: Any, control: Any, logs: Any = None, **k: Any) -> Any:
    return logs if rank_and_world()[0] == 0 else {}, state.global_step


def _lightning(connector: Any, metrics: Any, step: Any = None, *args: Any, **kwargs: Any) -> Any:
    return metrics if rank_and_world()[0] == 0 else {}, step


#: The module, the class and the method that logs, and how to get its values and its step.
_LOGGERS: list[tuple[str, str, str, Callable[..., Any]]] = [
    ("torch.utils.tensorboard.writer", "SummaryWriter", "add_scalar", _tensorboard),
    ("torch.utils.tensorboard.writer", "SummaryWriter", "add_scalars", _tensorboard_group),
    ("tensorboardX.writer", "SummaryWriter", "add_scalar", _tensorboard),
    ("wandb.sdk.wandb_run", "Run", "_log", _wandb),
    ("transformers.trainer_callback", "CallbackHandler", "on_log", _trainer),
    (f"lightning.pytorch.{_LIGHTNING}", "_LoggerConnector", "log_metrics", _lightning),
    (f"pytorch_lightning.{_LIGHTNING}", "_LoggerConnector", "log_metrics", _lightning),
]


class Scalars:
    def __init__(self, steps_done: Callable[[], int]) -> None:
        self._steps_done = steps_done
        #: The name, the step, the value, and the events after which a copied value is readable.
        self.unsent: deque[tuple[str, int, Any, list[Any]]] = deque(maxlen=_MOST_UNSENT)
        #: The threads that are inside a logger, which may hand the same values to other loggers.
        self._logging: set[int] = set()
        self._sent_at = 0.0

    def install(self) -> None:
        for name, *logger in _LOGGERS:
            after_import(name, guarded(functools.partial(self._watch, *logger)))

    def _watch(self, kind: Any, method: Any, read: Any, module: Any) -> None:
        def begin(*args: Any, **kwargs: Any) -> int | None:
            if (thread := threading.get_ident()) in self._logging:
                return None
            try:
                values, step = read(*args, **kwargs)
            except TypeError:  # The logger refuses such a call itself.
                return None
            is_numbered = isinstance(step, numbers.Integral) and 0 <= int(step) < 1 << 63
            self._note("", values, int(step) if is_numbered else self._steps_done())
            self._logging.add(thread)
            return thread

        if hasattr(owner := getattr(module, kind, None), method):
            around(owner, method, begin, lambda thread, _: self._logging.discard(thread))

    def _note(self, name: str, value: Any, step: int, depth: int = 0) -> None:
        if isinstance(value, Mapping) and depth < _DEEPEST_NESTING:
            for key, item in value.items():
                self._note(f"{name}/{key}" if name else str(key), item, step, depth + 1)
        elif isinstance(value, numbers.Real) and not isinstance(value, bool):
            if not isinstance(value, int) or value.bit_length() < 1000:
                self.unsent.append((name, step, float(value), []))
        elif tensors.is_dense(value) and value.numel() == 1 and not value.is_complex():
            copy, stream = tensors.to_host(value), value.is_cuda and torch.cuda.current_stream
            if copy is not None:
                events = [stream(value.device).record_event()] if stream else []
                self.unsent.append((name, step, copy, events))

    def send(self, connection: Connection, at_once: bool) -> None:
        if connection.is_behind or not (at_once or monotonic() > self._sent_at + REPORT_EVERY_S):
            return
        rows = []
        while self.unsent and all(event.query() for event in self.unsent[0][3]):
            name, step, value, _ = self.unsent.popleft()
            rows.append({"name": name, "step": step, "value": real(float(value))})
        if rows:
            connection.send({"scalars": rows})
            self._sent_at = monotonic()
