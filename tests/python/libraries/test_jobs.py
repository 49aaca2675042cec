"""Real jobs under their own launchers, with counts equal to the engine's on the same model."""

import json
import os
import sys
from pathlib import Path

import pytest

from models import load_model, save_model, train_on_the_engine
from support import JOBS, watch

PROGRAMS = Path(sys.executable).parent
# They meet through a file, so that nothing listens beyond loopback.
TORCHRUN = [PROGRAMS / "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-conf=store_type=file", "--rdzv-endpoint=rendezvous", "--local-addr=127.0.0.1"]
DEEPSPEED = [PROGRAMS / "deepspeed", "--include=localhost:0,1"]


def assert_counted_like_the_engine(snapshot, folder):
    model = load_model(folder)
    assert list(snapshot.rows) == [path for path, _ in model.named_modules(remove_duplicate=False)]
    for path, row in snapshot.rows.items():
        assert row["params"] == sum(p.numel() for p in model.get_submodule(path).parameters())
    if os.environ.get("DSTOP_WITHOUT_ENGINE"):
        return
    ours, engines = (
        {path: side.flops(path) for path in side.rows if any(side.flops(path))}
        for side in (snapshot, train_on_the_engine(folder, steps=1))
    )
    assert ours == engines and len(ours) > 10


def test_the_hugging_face_trainer_under_accelerate_launch():
    folder = save_model("gpt2")
    launch = [PROGRAMS / "accelerate", "launch", "--cpu", "--num_processes=1"]
    snapshot, done = watch(*launch, JOBS / "hf_trainer.py", folder)
    logged = json.loads(done.stdout.splitlines()[-1])
    assert (snapshot["step"], snapshot["run"]["total_steps"], len(logged)) == (5, 5, 5)
    for ours, theirs in zip(snapshot["steps"], logged):
        expected = [theirs["loss"], theirs["grad_norm"], theirs["learning_rate"], 8 * 16]
        figures = [ours[name] for name in ("loss", "grad_norm", "lr", "tokens")]
        assert figures == pytest.approx(expected, rel=1e-4)
    assert "data" in snapshot["phases"] and snapshot["findings"] == []
    assert_counted_like_the_engine(snapshot, folder)
    assert [it["value"] for it in snapshot["metrics"]["loss"]] == [it["loss"] for it in logged]
    assert snapshot["config"]["trainer"]["gradient_accumulation_steps"] == 2
    assert snapshot["milestones"] == [{"step": step, "kind": "save"} for step in (2, 4)]


def test_lightnings_log_and_hyperparameters_are_shown_once():
    snapshot, _ = watch(sys.executable, JOBS / "lit.py")
    assert [it["value"] for it in snapshot["metrics"]["reward"]] == [0, 0.25, 0.5, 0.75]
    assert snapshot["config"] == {"hparams": {"lr": 0.01}} and snapshot["findings"] == []


@pytest.mark.parametrize(
    ("form", "family", "launcher"),
    [("ZeRO-3", "gpt2", DEEPSPEED), ("FSDP2", "llama", TORCHRUN), ("DDP", "gpt2", TORCHRUN)],
    ids=["zero3", "fsdp2", "ddp"],
)
def test_two_ranks_make_one_tree(form, family, launcher, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    monkeypatch.setenv("LOCAL_SIZE", "2")
    monkeypatch.setenv("PATH", f"{PROGRAMS}:{os.environ['PATH']}")
    folder = save_model(family)
    snapshot, _ = watch(*launcher, JOBS / "parallel.py", form, folder)
    assert (snapshot["step"], snapshot["run"]["sharding"]) == (5, form)
    assert [rank["rank"] for rank in snapshot["ranks"]] == [0, 1] and "pause" not in snapshot[
        "verbs"
    ]
    losses = [json.loads(Path(f"losses-{rank}.json").read_text()) for rank in (0, 1)]
    means = [sum(sum(own[at : at + 2]) for own in losses) / 4 for at in range(0, 10, 2)]
    assert snapshot.losses == pytest.approx(means)
    assert snapshot["steps"][-1]["tokens"] == 8 * 16 and "reduce" in snapshot["phases"]
    held = snapshot["ranks"][0]["bytes"]
    share = 4 * snapshot.rows[""]["params"] / (1 if form == "DDP" else 2)
    assert held["params"] == pytest.approx(share, rel=0.05) and held["optimizer"] >= 2 * share
    assert not snapshot.findings("duplicate_hook") + snapshot.findings("hook_growth")
    if form != "DDP":
        assert "gather" in snapshot["phases"] and snapshot.rows[""]["traffic"]["bytes"] > share
    if form == "ZeRO-3":
        hooks = [h for h in snapshot.hooks("foreign") if h["module"] == "transformer.h.0.mlp.c_fc"]
        assert hooks[0]["function"].endswith("_pre_forward_module_hook")
        assert "deepspeed/runtime/zero/parameter_offload.py:" in hooks[0]["source"]
        assert [f["module"] for f in snapshot.findings("zero_hooks_lost")] == ["transformer.drop"]
    assert_counted_like_the_engine(snapshot, folder)
