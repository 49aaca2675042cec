"""Finds the job's training arguments in the variables of the functions that it is in."""

from __future__ import annotations

import dataclasses
import dis
import enum
import inspect
import itertools
import math
import os
import sys
from typing import Any

import torch

from ..health import frames

_MOST_ITEMS = 300
_LONGEST_TEXT = 2000
_DEEPEST_NESTING = 5
_ENDINGS = ("Arguments", "Args", "Config", "Settings", "Options")


def find() -> dict[str, Any] | None:
    """The protocol's `RunInfo.config`. Of several objects of a kind, the outermost is taken."""
    found: dict[str, Any] = {}
    for frame, _ in frames.here():
        is_users = frames.is_users(frame.f_code.co_filename)
        if frames.is_agents(frame) or not (is_users or frame.f_code.co_name in ("train", "fit")):
            continue
        for value in _variables(frame):
            if (named := _settings_in(value, is_users)) is not None and named[0] not in found:
                found[named[0]] = _plain(named[1], 0)
    return {name: table for name, table in found.items() if table} or None


def _variables(frame: Any) -> list[Any]:
    """Before Python 3.13, `f_locals` refills the dict that the frame's `locals()` returns."""
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return list(frame.f_locals.values())
    if _takes_its_locals(frame.f_code):
        return []
    variables = frame.f_locals
    values = list(variables.values())
    # The dict would keep tensors alive. A debugger needs it as it is.
    if sys.gettrace() is None:
        for name in frame.f_code.co_varnames:
            variables.pop(name, None)
    return values


def _takes_its_locals(code: Any) -> bool:
    """Whether a function may hold that dict, as after `config = locals()` or `vars()`."""
    if {"locals", "f_locals", "exec"}.intersection(code.co_names):
        return True
    instructions = list(dis.get_instructions(code)) if "vars" in code.co_names else []
    pairs = zip(instructions, instructions[1:])
    return any(it.argval == "vars" and "CALL" in then.opname for it, then in pairs)


def _settings_in(value: Any, is_users: bool) -> tuple[str, Any] | None:
    """Goes by the names of types, since asking a lazy proxy for anything would make it load."""
    kinds = {f"{it.__module__.partition('.')[0]}.{it.__name__}" for it in type(value).__mro__}
    if "transformers.Trainer" in kinds:
        return _settings_in(vars(value).get("args"), True)
    if "transformers.TrainingArguments" in kinds:
        return "trainer", value
    if kinds & {"lightning.LightningModule", "pytorch_lightning.LightningModule"}:
        return "hparams", vars(value).get("_hparams_initial")
    if not is_users:
        return None
    if "argparse.Namespace" in kinds:
        return "arguments", vars(value)
    if "omegaconf.DictConfig" in kinds:
        # Resolving could read secrets from the environment.
        return "config", sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    name = type(value).__name__
    is_settings = dataclasses.is_dataclass(type(value)) and name.endswith(_ENDINGS)
    return (name, value) if is_settings else None


def _plain(value: Any, depth: int) -> Any:
    """The value as JSON. Other objects give their type's name, since `repr` may do anything."""
    kind = type(value)
    if value is None or kind is bool or (kind is int and value.bit_length() < 64):
        return value
    if kind is float:
        return value if math.isfinite(value) else str(value)
    if issubclass(kind, enum.Enum):
        return _plain(value.value, depth + 1)
    if issubclass(kind, (str, os.PathLike)) or kind in (torch.dtype, torch.device):
        return str(value) if len(str(value)) <= _LONGEST_TEXT else "(a long text)"
    if depth < _DEEPEST_NESTING:
        if dataclasses.is_dataclass(kind):
            names = (field.name for field in dataclasses.fields(kind))
            value = {name: getattr(value, "__dict__", {}).get(name) for name in names}
        if issubclass(type(value), dict):
            items = itertools.islice(value.items(), _MOST_ITEMS)
            return {str(key): _plain(item, depth + 1) for key, item in items}
        if kind in (list, tuple) and len(value) <= _MOST_ITEMS:
            return [_plain(item, depth + 1) for item in value]
    return f"({kind.__name__})"
