"""`torch.compile` regions are left alone, and marked."""

import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from support import Calls, linear, python, trainer, watch

BATCH = torch.ones(4, 8)


def compiled(target):
    return torch.compile(target, backend="aot_eager")


def test_a_watched_job_compiles_the_same_graphs_and_keeps_its_sitecustomize(monkeypatch):
    Path("sitecustomize.py").write_text("WHOSE = 'the user\\'s own'")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    with subprocess.Popen(python("compiled.py"), stdout=subprocess.PIPE, text=True) as alone:
        snapshot, watched = watch(*python("compiled.py"))
        assert watched.stdout == alone.stdout.read()
    assert watched.stdout.endswith("the user's own\n") and snapshot["step"] >= 14


@pytest.mark.parametrize("form", ["wrapped", "in place", "forward"])
def test_a_compiled_module_is_timed_as_a_whole_and_its_flops_are_unknown(run, form):
    run.start_agent()
    model = nn.Sequential(linear(), Calls(lambda m, x: m.inner(x).tanh(), inner=linear()))
    if form == "wrapped":
        model[1] = compiled(model[1])
    elif form == "in place":
        model[1].compile(backend="aot_eager")
    else:
        model[1].forward = compiled(model[1].forward)
    trainer(model, BATCH)()
    snapshot = run.finish()
    inner = snapshot["modules"][-1]
    assert [row["compiled"] for row in snapshot["modules"][:3]] == [False, False, True]
    assert inner["compiled"] and inner["flops"] is inner["time_ns"] is inner["calls"] is None
    assert snapshot.flops("0") == (512, 512) and snapshot.flops("1") is snapshot.flops() is None
    assert snapshot.rows["1"]["time_ns"]["backward"] > 0


def test_a_compiled_model_keeps_its_paths(run):
    run.start_agent()
    trainer(compiled(Calls(lambda m, x: m.inner(x), inner=linear())), BATCH)()
    rows = run.finish().rows
    assert [(path, row["compiled"], row["flops"]) for path, row in rows.items()] == [
        ("", True, None),
        ("inner", True, None),
    ]
    assert rows[""]["time_ns"]["forward"] > 0 and rows[""]["params"] == 64


def test_a_compiled_function_is_listed_as_uncounted(run):
    run.start_agent()
    square = compiled(lambda x: x @ x.T)
    trainer(Calls(lambda m, x: square(m.inner(x)), inner=linear()), BATCH)()
    snapshot = run.finish()
    assert snapshot.flops() == snapshot.flops("inner") == (512, 512)
    ops = [(op["name"], op["flops"]) for op in snapshot.rows[""]["ops"]]
    assert ops == [("torch.compile region", None)]
