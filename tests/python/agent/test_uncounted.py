"""Work that is easy to miss is counted, or else marks its totals as lower bounds."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from support import Calls, linear, trainer

BATCH = torch.ones(4, 8)
ONE = 2 * 4 * 8 * 8


def after(run, part, *inputs, width=8):
    """Trains a layer behind `part`, which has the path `0`."""
    run.start_agent()
    trainer(nn.Sequential(part, linear(width, 1)), *inputs)()
    return run.finish()


def is_marked(snapshot, path="0"):
    marks = {row.get("lower_bound", False) for row in (snapshot.rows[path], snapshot.rows[""])}
    [mark] = marks | {snapshot["rates"].get("lower_bound", False)}
    return mark


@pytest.mark.parametrize("lengths", [[8, 8, 8], [8, 3, 5]], ids=["dense", "nested"])
def test_the_fast_path_of_a_frozen_encoder_counts_toward_its_parts(run, lengths):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    padding = torch.arange(8) >= torch.tensor(lengths)[:, None] if min(lengths) < 8 else None
    part = Calls(lambda m, x: m.encoder(x, src_key_padding_mask=padding), encoder=encoder)
    snapshot = after(run, part.requires_grad_(False).eval(), torch.rand(3, 8, 16), width=16)
    attention = sum(2 * n * 4 * 16 * 16 + 4 * n * n * 16 for n in lengths)
    assert snapshot.flops("0.encoder.layers.0.self_attn") == (attention, 0)
    assert snapshot.flops("0") == (attention + 2 * sum(lengths) * 2 * 16 * 32, 0)
    assert not is_marked(snapshot)


def test_quantised_layers_have_their_flops_and_weights(run):
    quantised = torch.ao.nn.quantized

    def forward(m, x):
        image = torch.quantize_per_tensor(x.view(1, 2, 4, 4), 0.1, 0, torch.quint8)
        return m.dense(x) + m.sliding(image).dequantize().sum()

    part = Calls(forward, dense=quantised.dynamic.Linear(8, 8), sliding=quantised.Conv2d(2, 3, 3))
    snapshot = after(run, part, BATCH)
    assert [snapshot.flops(path)[0] for path in ("0.dense", "0.sliding")] == [ONE, 2 * 4 * 54]
    assert (snapshot.rows["0"]["params"], snapshot.rows["0"]["trainable"]) == (64 + 54, 0)


def test_jagged_tensors_count_their_real_rows(run):
    batch = torch.nested.nested_tensor([torch.rand(3, 8), torch.rand(1, 8)], layout=torch.jagged)
    run.start_agent()
    trainer(nn.Sequential(linear(), linear()), batch, loss=lambda out: out.values().sum())()
    snapshot = run.finish()
    assert snapshot.flops("1") == (ONE, 2 * ONE) and snapshot["steps"][0]["samples"] == 2


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "has_formula", "flops"), [("mix", True, 99), ("mix", False, None), ("rope", False, 0)]
)
def test_a_custom_operator_has_its_formula_or_a_mark(run, name, has_formula, flops, compiles):
    run.start_agent()

    @torch.library.custom_op(f"lab::{name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() + 1)

    operator.register_fake(torch.empty_like)
    if has_formula:
        register_flop_formula(getattr(torch.ops.lab, name))(lambda shape, **_: 95 + shape[0])
    model = nn.Sequential(Calls(lambda m, x: operator(x)), linear())
    trainer(torch.compile(model, backend="aot_eager") if compiles else model, BATCH)()
    snapshot = run.finish()
    assert (snapshot.flops("0")[0], is_marked(snapshot)) == (flops or 0, flops is None)


def test_a_custom_operator_counts_for_the_products_that_it_runs(run):
    @torch.library.custom_op("lab::project", mutates_args=())
    def project(x: torch.Tensor) -> torch.Tensor:
        return x @ torch.ones(8, 8)

    snapshot = after(run, Calls(lambda m, x: project(x)), BATCH)
    assert snapshot.flops("0") == (ONE, 0) and not is_marked(snapshot)


def test_a_linear_layer_with_a_kernel_that_torch_cannot_see_is_marked(run):
    part = Calls(lambda m, x: torch.from_numpy(x.numpy() * 2), in_features=8, out_features=8)
    assert is_marked(after(run, part, BATCH))


def test_a_triton_kernel_is_marked_only_if_it_multiplies_matrices(run):
    from triton import language as tl
    from triton.runtime.interpreter import InterpretedFunction

    sys.modules[__name__].tl = tl

    def double(x):
        tl.store(x + tl.arange(0, 16), 2 * tl.load(x + tl.arange(0, 16)))

    def square(x):
        at = x + 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
        tl.store(at, tl.dot(tl.load(at), tl.load(at)))

    def launch(function):
        return Calls(lambda m, x: InterpretedFunction(function)[(1,)](x) or x)

    snapshot = after(
        run, nn.Sequential(launch(double), launch(square)), torch.rand(16, 16), width=16
    )
    assert is_marked(snapshot, "0.1") and not snapshot.rows["0.0"].get("lower_bound")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])
def test_a_sparse_product_counts_its_stored_values(run, layout):
    sparse = torch.eye(4).to_sparse(layout=layout)
    snapshot = after(run, Calls(lambda m, x: sparse @ x + (sparse @ x[:, 0]).sum()), BATCH)
    assert snapshot.flops("0") == (2 * 4 * 8 + 2 * 4, 0) and not is_marked(snapshot)


def test_flex_attention_counts_like_any_other(run):
    from torch.nn.attention.flex_attention import flex_attention

    part = Calls(lambda m, x: flex_attention(x, x, x))
    snapshot = after(run, part, torch.rand(2, 4, 8, 16), width=16)
    assert snapshot.flops("0") == (32_768, 0) and not is_marked(snapshot)


def test_formulas_of_operations_that_need_a_gpu():
    from dstop_agent.probes.flops import FORMULAS

    packed, offsets = torch.empty(10, 4, 16), torch.tensor([0, 7, 10])
    for name, args, times in [
        ("_flash_attention_forward", (packed,) * 3 + (offsets,) * 2, 1),
        ("_flash_attention_backward", (packed,) * 6 + (offsets,) * 2, 2),
    ]:
        deferred = FORMULAS[name](args, None)
        assert deferred.count(*map(torch.Tensor.tolist, deferred.tensors)) == times * 256 * (49 + 9)
    padded = (torch.empty(2, 8, 4, 16),) * 3
    assert FORMULAS["_efficient_attention_forward"]((*padded, None, None, None), None) == 32_768
    given = (torch.empty(5, 2, 8), list(nn.LSTM(8, 6).parameters()), [True] * 4)
    assert FORMULAS["_cudnn_rnn"](given, None) == 2 * 10 * 24 * (8 + 6)
    assert FORMULAS["_cudnn_rnn_backward"](given, None) == 4 * 10 * 24 * (8 + 6)


def test_work_outside_every_module_is_the_roots_but_an_optimizers_is_not(run):
    class Orthogonalising(torch.optim.SGD):
        def step(self):
            BATCH @ BATCH.T

    model = nn.Sequential(linear())
    run.start_agent()
    optimizer = Orthogonalising(model.parameters())
    for _ in range(20):
        functional.linear(model.forward(BATCH), model[0].weight).sum().backward()
        optimizer.step()
    snapshot = run.finish()
    assert (snapshot.flops(), snapshot.flops("0")) == ((2 * ONE, 3 * ONE), (ONE, ONE))


def test_a_name_is_light_only_if_it_names_no_heavy_work():
    from dstop_agent.probes.custom_ops import may_be_heavy

    heavy = ["x::qkvpacked_attn", "x::packed_gemm", "quantlib::forward", "x::swiglu_mlp"]
    light = ["quantized::linear_prepack", "x::unpack_bits", "x::rms_norm", "_c10d_functional::x"]
    assert [name for name in heavy + light if may_be_heavy(name)] == heavy
