"""The engine's loss on held-out data, and the checkpoint at which it is lowest."""

import subprocess
from pathlib import Path

import pytest
from chats import CHAT_DATA, chat_samples, mixed_chats, save_chat_model, write_chats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from models import (
    GRID,
    TEXT,
    load_model,
    mean_loss,
    save_model,
    text_samples,
    train_on_the_engine,
    write_config,
)
from support import DSTOP, NAME, Snapshot, dstop, wait_for


def held_out_losses(snapshot):
    return {point["step"]: point["value"] for point in snapshot["metrics"]["validation/loss"]}


def test_the_loss_is_the_mean_over_all_held_out_labels_and_changes_no_bit():
    folder, chats = save_chat_model("gpt2", resid_pdrop=0.2), mixed_chats(21)
    Path("set").mkdir()
    write_chats(chats[:10], "set/train.jsonl")
    write_chats(chats[10:], "set/validation.jsonl")
    settings = {"data": CHAT_DATA | {"path": "set"}, **GRID}
    without = train_on_the_engine(folder, steps=3, **settings)
    snapshot = train_on_the_engine(folder, steps=3, validation={"every": 2}, **settings)
    assert snapshot.losses == without.losses and snapshot.flops() == without.flops()
    losses = held_out_losses(snapshot)
    expected = mean_loss(load_model("exported"), chat_samples(chats[10:])).item()
    assert list(losses) == [2, 3] and losses[3] == pytest.approx(expected, rel=1e-5)
    charted = EventAccumulator(snapshot["run"]["dir"] + "/tensorboard").Reload()
    points = {point.step: point.value for point in charted.Scalars("validation/loss")}
    assert points == pytest.approx(losses)


def test_a_loss_that_turns_upward_is_a_finding_and_the_best_checkpoint_stays():
    Path("few.txt").write_bytes(TEXT[1000:1129])
    Path("held-out.txt").write_bytes(held_out := TEXT[1200:1500])
    snapshot = train_on_the_engine(
        save_model("gpt2"),
        steps=80,
        lr=1e-2,
        data={"path": "few.txt"},
        optimizer={"type": "adamw"},
        validation={"path": "held-out.txt", "every": 5},
        checkpoint={"every": 10, "keep": 1},
    )
    best, lowest = min(held_out_losses(snapshot).items(), key=lambda point: point[1])
    assert [finding["step"] for finding in snapshot.findings("validation_rising")] == [best]
    assert {it.name for it in Path("checkpoints").glob("step-*")} == {f"step-{best}", "step-80"}
    dstop("export", "checkpoints/best", "best")
    loss = mean_loss(load_model("best"), text_samples(held_out)).item()
    assert loss == pytest.approx(lowest, rel=1e-5)


def test_a_falling_loss_is_no_finding_and_a_resumed_run_still_knows_its_best():
    Path("held-out.txt").write_bytes(TEXT[:600])
    folder, validation = save_model("gpt2"), {"path": "held-out.txt", "every": 2}
    snapshot = train_on_the_engine(folder, steps=10, validation=validation)
    assert len(held_out_losses(snapshot)) == 5 and not snapshot["findings"]
    resumed = train_on_the_engine(folder, 12, "--resume", lr=0, validation=validation)
    assert Path(resumed["run"]["dir"], "checkpoints/best").resolve(strict=True).name == "step-10"


def test_a_file_that_is_trained_on_is_not_held_out():
    config = write_config(save_model("gpt2"), steps=1, validation={"path": "text.*"})
    assert "text.txt is trained on too" in dstop(config, code=2).stderr


def test_a_stop_cuts_a_validation_short_and_saves():
    Path("held-out.txt").write_bytes(TEXT * 2000)
    validation = {"path": "held-out.txt", "every": 1}
    config = write_config(save_model("gpt2"), steps=9, validation=validation, **GRID)
    with subprocess.Popen([DSTOP, config, "--name", NAME, "--snapshot", "end.json"]) as run:
        try:
            wait_for(lambda: run.poll() or "validating" in dstop("ls").stdout)
            dstop("ctl", NAME, "stop")
            assert run.wait() == 0
        finally:
            run.kill()
    assert not Snapshot.read().get("metrics") and Snapshot.read()["step"] == 1
    assert Path("dstop-runs", NAME, "checkpoints/step-1").is_dir()
