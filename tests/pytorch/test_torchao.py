"""`overlap_linears` on torchao's `Float8Linear`. The reference is the same model without it."""

import json

import pytest
import torch
from models_for_tests import Mlp, assert_alike, mlp, step, tokens, twins
from numbers_for_tests import RANKS
from torch.distributed.tensor import Replicate

import te_overlap
from te_overlap.torch import _served, overlap_linears

float8 = pytest.importorskip("torchao.float8")
pytestmark = pytest.mark.filterwarnings("error:te-overlap")
BF16 = torch.bfloat16


def in_float8(recipe="rowwise", bias=False, sequence_parallel=True, dtype=BF16):
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    module = float8.convert_to_float8_training(Mlp(bias, 32 * RANKS).to(dtype), config=config)
    if sequence_parallel:
        return mlp(module)
    return mlp(module, row={"output_layouts": Replicate()}, parent=False)


def assert_same_step(model, reference, x):
    """Rounding a sum differently can move a value to its neighbour in E4M3. So this bounds the
    whole difference, well below that between FP8 and bf16."""
    for result, wanted in zip(step(model, x), step(reference, x), strict=True):
        assert_alike(result, wanted, tolerance=0.1)
        if wanted is not None:
            assert (result - wanted).float().norm() <= 0.015 * wanted.float().norm()


@pytest.mark.parametrize("sequence_parallel", [True, False])
@pytest.mark.parametrize("batch, bias", [(1, False), (2, True)])
def test_the_rowwise_recipe(sequence_parallel, batch, bias, calls):
    model, reference = twins(lambda: in_float8(bias=bias, sequence_parallel=sequence_parallel))
    report = overlap_linears(model)
    assert [it.count("row-wise FP8") for it in report.taken.values()] == [1] * 3
    assert_same_step(model, reference, tokens(batch, 16, is_sharded=sequence_parallel, dtype=BF16))
    assert calls() == (4 if sequence_parallel else 2)


def test_the_report_has_the_linears_names():
    model = torch.nn.ModuleDict({"in_float": in_float8()})
    overlap_linears(model)
    step(model.in_float, tokens(1, 16, dtype=BF16))
    layers = json.loads(te_overlap.report("json"))["layers"]
    calls = {it["name"]: sum(path["calls"] for path in it["overlapped"]) for it in layers}
    assert (calls["in_float.w1"], calls["in_float.w2"]) == (2, 2)


def test_compiled_with_frozen_weights(calls):
    model, reference = twins(in_float8)
    for it in (model, reference):
        it.w2.requires_grad_(False), it.w3.requires_grad_(False)
    overlap_linears(model)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(model, reference, tokens(2, 16, dtype=BF16))
    assert calls() == 4


@pytest.mark.parametrize("name", ["w2", "w3", ""])
def test_a_hook_sees_what_torchao_would_show_it(name, calls):
    models, seen = twins(in_float8), []
    overlap_linears(models[0])
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda _, xs, y: seen.append(xs[0]))
    _served._warned.clear()
    with pytest.warns(UserWarning) as warned:
        assert_same_step(*models, tokens(2, 16, dtype=BF16))
    assert "all ranks need that hook" in str([it.message for it in warned])
    assert_alike(*seen, tolerance=0.01)
    assert calls() == 2


def test_what_is_left_to_torchao(calls):
    with pytest.warns(UserWarning, match="its Float8 recipe is not rowwise"):
        overlap_linears(in_float8("rowwise_with_gw_hp"))
    model, reference = twins(lambda: in_float8(dtype=torch.float32))
    overlap_linears(model)
    _served._warned.clear()
    with pytest.warns(UserWarning) as warned:
        assert_same_step(model, reference, tokens(1, 16, dtype=BF16))
    assert "input or a parameter is not bf16" in str([it.message for it in warned])
    assert calls() == 0
