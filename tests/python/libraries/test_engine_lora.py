"""LoRA on the engine, against PEFT."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch

from models import (
    GLOBAL_BATCH,
    GRID,
    SEQ_LEN,
    assert_same_weights,
    load_model,
    mean_loss,
    save_model,
    text_samples,
    train_in_pytorch,
    train_on_the_engine,
    write_config,
)
from support import dstop

ADAPTER = "exported-adapter/adapter_model.safetensors"


def save_adapter(folder, **settings):
    """Both factors are random, so that the adapter counts from the first step."""
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    model = peft.get_peft_model(load_model(folder), config).eval()
    model.save_pretrained("start")
    return model


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("llama", {"target_modules": "all-linear"}, GRID),
        ("gpt2", {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True}, {}),
        (
            "qwen2",
            {"target_modules": ["v_proj"], "layers_to_transform": [1], "use_rslora": True},
            {"parallel": {"pipeline": 2}, "model": {"recompute": True}},
        ),
    ],
)
def test_losses_the_adapter_and_the_merged_model_are_those_of_peft(family, settings, layout):
    folder = save_model(family)
    model = save_adapter(folder, **settings)
    snapshot = train_on_the_engine(folder, steps=3, lora={"source": "start"}, **layout)
    assert snapshot.losses == pytest.approx(train_in_pytorch(model, text_samples(), 3), rel=1e-5)
    assert snapshot.rows[""]["trainable"] == model.get_nb_trainable_parameters()[0]
    assert not snapshot["findings"]
    assert (
        json.loads(dstop("plan", "train.toml", "--json").stdout)["flops"]
        == snapshot.rows[""]["flops"]
    )
    adapted = peft.PeftModel.from_pretrained(load_model(folder), "exported-adapter")
    assert_same_weights(adapted, model)
    merged = load_model("exported")
    assert_same_weights(merged, model.merge_and_unload())
    assert_same_weights(merged, adapted.merge_and_unload())


def test_a_new_adapter_starts_as_the_model_and_makes_no_gradient_for_frozen_weights():
    folder = save_model("llama")
    snapshot = train_on_the_engine(folder, steps=2, lora={"rank": 2})
    start = mean_loss(load_model(folder), text_samples()[:GLOBAL_BATCH]).item()
    assert snapshot.losses[0] == pytest.approx(start, rel=1e-5)
    factors = safetensors.torch.load_file(ADAPTER)
    assert len(factors) == 2 * 7 * 2 and all(factor.any() for factor in factors.values())
    base, adapter = (2 * GLOBAL_BATCH * SEQ_LEN * size for size in (48 * 80, 2 * (48 + 80)))
    assert snapshot.flops("model.layers.1.mlp.up_proj") == (base + adapter, base + 2 * adapter)


def test_a_checkpoint_holds_only_the_adapter_and_resumes_on_another_layout():
    folder, settings = save_model("llama"), {"lora": {"rank": 2}, "optimizer": {"type": "adamw"}}
    train_on_the_engine(folder, steps=4, lr=1e-3, train={"save": False}, **settings)
    expected = safetensors.torch.load_file(ADAPTER)
    train_on_the_engine(folder, steps=2, lr=1e-3, **settings)
    (file,) = Path("dstop-runs").glob("*/checkpoints/step-2/rank-*")
    assert all(".lora_" in name for name in safetensors.torch.load_file(file))
    dstop("export", file.parent, "later")
    assert_same_weights(load_model("later"), load_model("exported"))
    train_on_the_engine(folder, 4, "--resume", lr=1e-3, **settings, **GRID)
    torch.testing.assert_close(safetensors.torch.load_file(ADAPTER), expected)


def test_no_export_replaces_the_model_under_an_adapter():
    train_on_the_engine(folder := save_model("llama"), steps=1, lora={"rank": 2})
    before = Path(folder, "model.safetensors").read_bytes()
    refusal = dstop("export", "dstop-runs/train", folder, "--overwrite", code=2).stderr
    assert "starts from" in refusal and Path(folder, "model.safetensors").read_bytes() == before


def test_in_bf16_frozen_weights_have_no_fp32_copy():
    folder = save_model("llama", dtype=torch.bfloat16)
    snapshot = train_on_the_engine(folder, steps=2, lora={"rank": 1}, train={"precision": "bf16"})
    held, root = snapshot["ranks"][0]["bytes"], snapshot.rows[""]
    assert held["params"] + held["optimizer"] == 2 * root["params"] + 4 * root["trainable"]
    before, after = (load_model(it).model.embed_tokens.weight for it in (folder, "exported"))
    assert torch.equal(before, after)


def test_an_adapter_that_is_no_plain_lora_or_fits_no_layer_is_refused():
    folder = save_model("llama")
    save_adapter(folder, use_dora=True)
    for lora, complaint in [({"source": "start"}, "use_dora"), ({"targets": ["qproj"]}, "q_proj")]:
        assert complaint in dstop(write_config(folder, steps=1, lora=lora), code=2).stderr
