"""A Hugging Face model under Inductor, with each state of its caches."""

import shutil
import subprocess
import types
from pathlib import Path

from models import save_model
from support import python, watch


def test_a_compiled_model_has_the_flops_of_eager_mode_and_times(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := Path("cache").absolute()))
    # These only save time: no trial builds for each instruction set, and no pool of workers.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    folder = save_model("llama")
    eager, _ = watch(*python("inductor.py", "eager", folder))
    job = python("inductor.py", "compiled", folder)
    cold = watch(*job)
    *alone, misses = subprocess.check_output(job, text=True).splitlines()
    assert misses == "0 0"
    warm = watch(*job)
    shutil.rmtree(cache / "dstop")
    warmed_without_dstop = watch(*job)
    for (snapshot, done), misses in [(cold, "2 1"), (warm, "0 0"), (warmed_without_dstop, "0 1")]:
        assert done.stdout.splitlines() == [*alone, misses]
        for path, row in eager.rows.items():
            assert snapshot.flops(path) == eager.flops(path), path
            assert snapshot.rows[path]["calls"] == row["calls"] or not any(eager.flops(path)), path
        product, norm = (snapshot.rows[f"model.{it}"] for it in ("layers.1.mlp.up_proj", "norm"))
        assert min(product["time_ns"]["forward"], product["time_ns"]["backward"]) > 0
        assert norm["time_ns"]["forward"] > 0 and norm["estimated"]
        assert not snapshot.rows[""].get("estimated") and not snapshot.rows[""].get("lower_bound")
        assert snapshot["steps"][-1]["tokens"] == 32 and snapshot["rates"]["utilisation"] > 0


def test_a_product_that_took_in_an_addition_is_not_taken_for_its_recomputed_input():
    from dstop_agent.compiled.costs import Operation
    from dstop_agent.compiled.launches import Launches

    code = "def call():\n    # Source Nodes: [linear, permute_6]\n    extern_kernels.addmm()\n"
    Path("generated.py").write_text(code)
    module = types.SimpleNamespace(__file__="generated.py", call=None)
    operations = [
        Operation("permute", "linear", "t", 1, is_heavy=False, is_recomputed=True, weight=0),
        Operation("permute_6", "permute_6", "t", 1, is_heavy=False, is_recomputed=True, weight=0),
        Operation("mm_2", "mm_2", "mm", 2, is_heavy=True, is_recomputed=False, weight=9),
    ]
    (launch,) = Launches(module).attribute(operations)
    assert (launch.shares, launch.is_recomputed) == ([(2, 1.0)], False)
