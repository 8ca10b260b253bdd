"""Hooks on a model under `overlap_linears`. The reference is the same model without it."""

import contextlib

import pytest
import torch
from models_for_tests import (
    PLANS,
    Mlp,
    assert_alike,
    assert_same_step,
    gather,
    mlp,
    served_twins,
    step,
    tokens,
    twins,
)
from numbers_for_tests import RANK
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint

from te_overlap.torch import overlap_linears

pytestmark = pytest.mark.filterwarnings("ignore:te-overlap")


@pytest.mark.parametrize("is_added_later", [False, True])
@pytest.mark.parametrize("name", ["", "w1", "w3", "w2"])
@pytest.mark.parametrize("plan", PLANS)
def test_hooks_get_and_change_what_they_would_without_it(plan, name, is_added_later):
    models, seen = twins(lambda: mlp(None, *PLANS[plan])), ([], [])
    if is_added_later:
        overlap_linears(models[0])
    for model, tensors in zip(models, seen, strict=True):
        module = model.get_submodule(name)
        module.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
        module.register_forward_hook(lambda _, x, y, to=tensors: to.extend([x[0], y]) or 3 * y)
    overlap_linears(models[0])
    assert_same_step(*models, tokens(2, 3, is_sharded=plan != "no gather"))
    for result, wanted in zip(*seen, strict=True):
        assert_alike(result, wanted)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["", "w3", "w2", "all modules"])
@pytest.mark.parametrize("plan", PLANS)
def test_a_hook_on_one_rank_sees_what_it_would_without_it(plan, name, frozen, calls):
    x, results = tokens(2, 3, is_sharded=plan != "no gather"), []
    for model in served_twins(lambda: mlp(Mlp(), *PLANS[plan]).requires_grad_(not frozen)):
        register, seen = nn.modules.module.register_module_forward_hook, []
        if name != "all modules":
            register = model.get_submodule(name).register_forward_hook
        with contextlib.ExitStack() as hooks:
            if RANK == 0:
                hooks.enter_context(register(lambda _, x, y, to=seen: to.extend([x[0], y])))
            results.append(step(model, x) + seen)
        assert bool(seen) == (RANK == 0)
    for result, wanted in zip(*results, strict=True):
        assert_alike(result, wanted)
    assert calls() > 0


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_hook_on_a_parent_whose_input_is_local(backend):
    models = served_twins(lambda: mlp(parent=gather(use_local_output=True)))
    for model in models:
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].cumsum(1))
    if backend:
        models[0].compile(backend=backend, fullgraph=True)
    assert_same_step(*models, tokens(2, 3))


@pytest.mark.parametrize("name", ["w1", "w2"])
@pytest.mark.parametrize("plan", PLANS)
def test_a_rank_that_alone_has_a_hook_recomputes_as_its_peers_do(plan, name):
    results = []
    for model in served_twins(lambda: mlp(None, *PLANS[plan])):
        if RANK == 0:
            model.get_submodule(name).register_forward_hook(lambda *_: None, prepend=True)
        x = tokens(1, 4, is_sharded=plan != "no gather").requires_grad_()
        checkpoint(model, x, use_reentrant=False).sin().sum().backward()
        results.append(x.grad)
    assert_alike(*results)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_checkpoint_can_drop_the_input_that_a_watched_gather_keeps(frozen):
    model, _ = served_twins(lambda: mlp().requires_grad_(not frozen))
    model.w1.register_forward_hook(lambda *_: None)
    x, saved = tokens(1, 4).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        model(x).sum().backward()
    assert sum(type(it) is torch.Tensor and it.equal(x) for it in saved) == (not frozen)


def test_hooks_under_a_zero_bubble_schedule():
    """PyTorch groups the weights by their addresses, so it takes several tries."""
    for _ in range(6):
        results = []
        for model in served_twins(mlp):
            model.w1.register_forward_hook(lambda *_: None)
            x = tokens(1, 4).requires_grad_()
            _, groups = stage_backward_input([model(x).sin().sum()], None, [x], model.parameters())
            stage_backward_weight(model.parameters(), groups)
            results.append([x.grad, *(it.grad for it in model.parameters())])
        for result, wanted in zip(*results, strict=True):
            assert_alike(result, wanted)
