"""However a job is split over ranks, it has the figures of the same job in one process."""

import sys
from pathlib import Path

import pytest

from support import JOBS, watch

TOKENS = 32
LAYER, HEAD = 2 * TOKENS * 8 * 16, 2 * TOKENS * 8 * 10
FORWARD, PARAMS = 4 * LAYER + HEAD, 4 * 128 + 2 * 80
#: Starts the ranks without torchrun, which takes seconds to import.
LAUNCH = """
for rank in $(seq 0 $(($0 - 1))); do
    RANK=$rank LOCAL_RANK=$rank WORLD_SIZE=$0 "$@" & ids="$ids $!"
done
for id in $ids; do wait $id || exit; done
"""


def trained(form, ranks=2):
    snapshot, _ = watch("sh", "-c", LAUNCH, ranks, sys.executable, JOBS / "layouts.py", form)
    assert snapshot["step"] == 12
    return snapshot


def loss_on(*ranks):
    return pytest.approx(sum(float(Path(f"loss-{n}").read_text()) for n in ranks) / len(ranks))


def assert_whole(snapshot):
    assert snapshot.flops() == (FORWARD, 2 * FORWARD) and snapshot.rows[""]["params"] == PARAMS
    assert (snapshot["steps"][-1]["samples"], snapshot["steps"][-1]["tokens"]) == (8, TOKENS)


def collectives(snapshot):
    return {(it["operation"], it["group"]): it for it in snapshot["collectives"]}


def test_fsdp2_with_tensor_parallelism():
    snapshot = trained("FSDP2 and TP", ranks=4)
    assert_whole(snapshot)
    coords = [(rank["replica"], rank.get("tensor", 0)) for rank in snapshot["ranks"]]
    assert coords == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert (snapshot["run"]["replicas"], snapshot["run"]["tensor"]) == (2, 2)
    assert snapshot.flops("head") == (HEAD, 2 * HEAD) and snapshot.rows["head"]["calls"] == 2
    assert snapshot.losses[-1] == loss_on(0, 2)
    found = collectives(snapshot)
    assert {("all_gather", "data"), ("reduce_scatter", "data")} < found.keys()
    activations = found["all_reduce", "tensor"]
    assert (activations["calls"], activations["bytes"]) == (4, 4 * 16 * 8 * 4)
    assert activations["wait_ns"] > 0
    assert not {"same_data", "replicas_differ"} & {it["kind"] for it in snapshot["findings"]}


def test_layers_in_megatrons_style():
    snapshot = trained("Megatron")
    assert_whole(snapshot)
    assert (snapshot["run"]["replicas"], snapshot["run"]["tensor"]) == (1, 2)


def test_a_layout_that_cannot_be_told_has_no_tokens():
    snapshot = trained("unmarked")
    assert snapshot["run"]["replicas"] is snapshot["steps"][-1]["tokens"] is None


def test_the_waits_of_an_all_to_all_and_of_ddp_are_no_compute():
    snapshot = trained("all to all")
    assert_whole(snapshot)
    found = collectives(snapshot)
    assert (found["all_to_all", "data"]["calls"], found["all_to_all", "data"]["bytes"]) == (2, 1024)
    assert found["all_reduce", "data"]["bytes"] == 4 * PARAMS
    assert all(it["wait_ns"] > 0 for it in found.values() if it["operation"] != "broadcast")
    assert snapshot["phases"]["all_to_all"]["mean"] > 0
    assert snapshot.rows["blocks.0.exchange"]["traffic"]["blocked_ns"] > 0


def test_experts_on_different_ranks_stay_apart():
    assert trained("experts").rows["blocks.2.experts"]["expert_tokens"] == [1, 2, 3, 4]


@pytest.mark.parametrize("form", ["1F1B", "InterleavedZeroBubble", "DeepSpeed"])
def test_a_pipelines_stages_make_one_model(form):
    snapshot = trained(form)
    assert_whole(snapshot)
    assert [rank["stage"] for rank in snapshot["ranks"]] == [0, 1]
    assert snapshot.losses[-1] == loss_on(1)
    last = snapshot["modules"][-1]
    assert (last["type"], last["stages"], last["calls"]) == ("Linear", [1], 4)
    assert 0 < snapshot["rates"]["bubble"] < 1 and snapshot["rates"]["ideal_bubble"] == 0.2
    for rank in snapshot["ranks"]:
        for phase in ("forward", "backward"):
            spans = [it for it in rank["timeline"]["spans"] if it["phase"] == phase]
            assert {span["micro_batch"] for span in spans} == {0, 1, 2, 3}
