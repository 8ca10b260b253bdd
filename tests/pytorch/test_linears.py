"""`overlap_linears` under `parallelize_module`. The reference is the same model without it."""

import copy
import functools
import gc
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models_for_tests import (
    CALLS_WITH_SEQUENCE_PARALLELISM,
    CALLS_WITHOUT,
    HIDDEN,
    LINEARS_IN_A_BLOCK,
    PLANS,
    REPLICATED,
    SHARDED,
    Mlp,
    assert_alike,
    assert_same_step,
    block,
    gather,
    mesh,
    meshes,
    mlp,
    served_twins,
    step,
    tokens,
    twins,
)
from numbers_for_tests import DEVICE, RANK, RANKS, expect_report, needs_gpu
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from te_overlap.torch import _served, overlap_linears

pytestmark = pytest.mark.filterwarnings("error:te-overlap")
MLP_CALLS = sum(CALLS_WITH_SEQUENCE_PARALLELISM) // 2


@pytest.fixture(autouse=True)
def start_afresh():
    torch.compiler.reset()
    _served._warned.clear()


def test_linears_that_fsdp_wraps_by_themselves_are_served(calls):
    """As TorchTitan's output layer is. FSDP's hooks would otherwise cost a warning."""

    def make():
        model = nn.Sequential(*(nn.Linear(HIDDEN, HIDDEN, device=DEVICE) for _ in range(2)))
        plan = {"0": ColwiseParallel(**SHARDED), "1": RowwiseParallel(output_layouts=Shard(1))}
        for module in [*parallelize_module(model, mesh(), plan), model]:
            fully_shard(module, mesh=meshes()["dp"])
        return model

    assert_same_step(*served_twins(make, 2), tokens(2, 4))
    assert calls() == MLP_CALLS


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_a_block_shares_its_collectives_at_any_length(sequence_parallel, bias, calls):
    model, reference = served_twins(lambda: block(sequence_parallel, bias), LINEARS_IN_A_BLOCK)
    shapes = [(1, 5), (3, 7), (2, 1), (1, 1)]
    for shape in shapes:
        assert_same_step(model, reference, tokens(*shape, is_sharded=sequence_parallel))
    each = CALLS_WITH_SEQUENCE_PARALLELISM if sequence_parallel else CALLS_WITHOUT
    assert calls() == len(shapes) * sum(each)


def test_the_buffers_grow_between_a_forward_pass_and_its_backward_pass():
    def loss(model, inputs):
        return sum(model(x).sum() for x in inputs)

    models, gradients = served_twins(lambda: mlp(Mlp(width=RANKS))), []
    for model in models:
        inputs = [tokens(1, length).requires_grad_() for length in (3, 10_000)]
        gradients.append(torch.autograd.grad(loss(model, inputs), [*inputs, model.w3.weight]))
    for result, wanted in zip(*gradients, strict=True):
        assert_alike(result, wanted)


def train(model, x):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(x.clone().requires_grad_()).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def keep_matmuls():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


CHECKPOINTS = {
    None: lambda it: it,
    "full": checkpoint_wrapper,
    "reentrant": functools.partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT),
    "selective": functools.partial(checkpoint_wrapper, context_fn=keep_matmuls),
}


@pytest.mark.parametrize(
    ("checkpoint", "fsdp", "backend", "sequence_parallel"),
    [
        ("full", False, None, True),
        ("reentrant", False, None, True),
        ("selective", False, None, True),
        (None, True, None, True),
        ("full", True, None, False),
        ("full", True, "aot_eager", True),
    ],
)
def test_blocks_train_as_without_it(checkpoint, fsdp, backend, sequence_parallel, calls):
    def make():
        blocks = [CHECKPOINTS[checkpoint](block(sequence_parallel, bias=True)) for _ in range(2)]
        model = nn.Sequential(*blocks)
        for module in [*blocks, model] if fsdp else []:
            fully_shard(module, mesh=meshes()["dp"])
        return model

    model, reference = served_twins(make, 2 * LINEARS_IN_A_BLOCK)
    for layer in model if backend else []:
        layer.forward = torch.compile(layer.forward, backend=backend, fullgraph=True)
    x = tokens(2, 4, is_sharded=sequence_parallel)
    # Both blocks must share one graph.
    with torch._dynamo.config.patch(recompile_limit=1):
        losses = train(model, x)
    assert_alike(losses, train(reference, x))
    assert losses[-1] < 0.99 * losses[0]
    for result, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert_alike(result, wanted)
    forward, backward = CALLS_WITH_SEQUENCE_PARALLELISM if sequence_parallel else CALLS_WITHOUT
    repeated = calls() // (3 * 2) - forward - backward
    # A graph does not repeat the last linear, whose output no gradient needs.
    assert repeated == (0 if checkpoint is None else forward - bool(backend))


def test_inductor_compiles_it(calls):
    model, reference = served_twins(lambda: mlp(Mlp(bias=True)))
    model.compile(fullgraph=True)
    assert_same_step(model, reference, tokens(2, 4))
    assert calls() == MLP_CALLS


def test_it_compiles_without_sequence_parallelism(calls):
    model, reference = served_twins(lambda: mlp(row=REPLICATED, parent=False))
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(model, reference, tokens(1, 3, is_sharded=False))
    assert calls() == sum(CALLS_WITHOUT) // 2


def test_one_graph_serves_every_length(calls):
    model, reference = served_twins(mlp)
    model.compile(backend="aot_eager", fullgraph=True)
    for length in (3, 5, 7):
        with torch.compiler.set_stance("fail_on_recompile" if length == 7 else "default"):
            assert_same_step(model, reference, tokens(2, length))
    assert calls() == 3 * MLP_CALLS


@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_shards_of_unequal_width(sequence_parallel, calls):
    def make():
        column = {"use_local_output": False}
        if sequence_parallel:
            return mlp(Mlp(True, 5 * RANKS - 1), column)
        return mlp(Mlp(True, 5 * RANKS - 1), column, REPLICATED, parent=False)

    assert_same_step(*served_twins(make), tokens(3, 3, is_sharded=sequence_parallel))
    assert calls() == (MLP_CALLS if sequence_parallel else 3)


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        layouts = {"x": Shard(1)}, {"x": Replicate()}
        style = PrepareModuleInput(
            input_kwarg_layouts=layouts[0], desired_input_kwarg_layouts=layouts[1]
        )
        self.inner = mlp(parent=style)

    def forward(self, x):
        return self.inner(x=x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp(column=SHARDED, parent=False),
        lambda: mlp(parent=gather(use_local_output=True)),
        lambda: mlp(row={"use_local_output": False}),
        lambda: mlp(None, {"input_layouts": Shard(0)}, {"output_layouts": Shard(0)}, parent=False),
        lambda: mlp(row=REPLICATED),
        ByKeyword,
    ],
    ids=["own gather", "local input", "DTensor out", "by batch", "all-reduce out", "keyword"],
)
def test_other_plans(make, calls):
    assert_same_step(*served_twins(make), tokens(2, 3))
    assert calls() >= MLP_CALLS - 1


@pytest.mark.parametrize("options", [REPLICATED, SHARDED | REPLICATED])
def test_a_lone_linear_whose_output_is_gathered(options, calls):
    def make():
        linear = nn.Linear(HIDDEN, 6 * RANKS, device=DEVICE)
        return parallelize_module(linear, mesh(), ColwiseParallel(**options))

    is_sharded = "input_layouts" in options
    assert_same_step(*served_twins(make, 1), tokens(1, 3, is_sharded=is_sharded))
    assert calls() == (3 if is_sharded else 1)


@pytest.mark.parametrize("frozen", [["w1"], ["w3", "w2"], ["w1", "w2", "w3"]])
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_frozen_weights(sequence_parallel, frozen):
    def make():
        model = mlp(Mlp(True)) if sequence_parallel else mlp(Mlp(True), None, REPLICATED, False)
        for name in frozen:
            getattr(model, name).weight.requires_grad_(False)
        return model

    assert_same_step(*served_twins(make), tokens(2, 3, is_sharded=sequence_parallel))


def test_an_input_that_needs_no_gradient_has_no_reduce_scatter(calls):
    models, x = served_twins(mlp), tokens(2, 3)
    for model in models:
        model(x).sin().sum().backward()
    for weight, wanted in zip(*(model.parameters() for model in models), strict=True):
        assert_alike(weight.grad, wanted.grad)
    assert calls() == MLP_CALLS - 1


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(autocast, calls):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, reference = served_twins(lambda: mlp(Mlp(True).to(dtype)))
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        assert_same_step(model, reference, tokens(2, 8, dtype=dtype), tolerance=3e-2)
    assert calls() == MLP_CALLS


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode, calls):
    (model, reference), x = served_twins(mlp), tokens(2, 3)
    with torch.no_grad():
        wanted = reference(x)
    with mode():
        assert_alike(model(x), wanted)
    assert calls() == 2


class DropsOne(Mlp):
    def forward(self, x):
        gate, _ = self.w1(x), self.w3(x)
        return self.w2(gate)


class Flattens(Mlp):
    def forward(self, x):
        gate, up = self.w1(x), self.w3(x)
        return self.w2(gate.view(-1).relu().view_as(up) + up).view(-1)


class ChangesAnAlias(Mlp):
    def forward(self, x):
        x = alias = x + 1
        gate = self.w1(x).detach()
        alias.mul_(2)
        return self.w2(gate * self.w3(x))


@pytest.mark.parametrize("kind", [DropsOne, Flattens, ChangesAnAlias])
@pytest.mark.parametrize("batch", [1, 2])
def test_sharing_changes_no_result(kind, batch):
    models = served_twins(lambda: mlp(kind(), None, REPLICATED, parent=False))
    assert models[0].w1.forward.__self__.followers
    assert_same_step(*models, tokens(batch, 3, is_sharded=False))


def test_sharing_changes_no_result_in_inference_mode():
    model, reference = served_twins(lambda: mlp(ChangesAnAlias(), None, REPLICATED, parent=False))
    x = tokens(1, 3, is_sharded=False)
    wanted = reference(x).detach()
    with torch.inference_mode():
        assert_alike(model(x), wanted)


class ReturnsEarly(Mlp):
    def forward(self, x):
        gate = self.w1(x)
        if not self.training:
            return self.w2(gate)
        return self.w2(gate * self.w3(x))


def test_nothing_is_computed_for_a_call_after_an_early_return():
    report = overlap_linears(mlp(ReturnsEarly(), None, REPLICATED, parent=False))
    assert "shared" not in report.taken["w1"]


class AddsInPlace(nn.Module):
    def __init__(self, placement, **options):
        super().__init__()
        self.placement, self.inner = placement, mlp(**options)

    def forward(self, x):
        hidden = DTensor.from_local(2 * x, mesh(), [self.placement])
        hidden += self.inner(hidden)
        return hidden


@pytest.mark.parametrize("batch", [1, 2])
def test_a_gathered_input_may_change_in_place(batch):
    models = served_twins(lambda: AddsInPlace(Shard(1), row={"use_local_output": False}))
    assert_same_step(*models, tokens(batch, 3))


def test_another_input_may_not_change_in_place():
    row = REPLICATED | {"use_local_output": False}
    for model in served_twins(lambda: AddsInPlace(Replicate(), row=row, parent=False)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            step(model, tokens(1, 3, is_sharded=False))


def test_an_output_is_not_kept_past_a_change_of_its_weight():
    model, reference = served_twins(lambda: mlp(column=SHARDED, parent=False))
    x = tokens(1, 3)
    model.w1(x)
    with torch.no_grad():
        model.w3.weight.mul_(2), reference.w3.weight.mul_(2)
    assert_alike(model.w3(x), reference.w3(x))


def test_parameters_state_dict_and_hooks_stay_and_a_copy_runs_alone():
    model, reference = twins(block)

    def contents():
        hooks = [[*it._forward_pre_hooks, *it._forward_hooks] for it in model.modules()]
        return [id(it) for it in model.parameters()], list(model.state_dict()), hooks, repr(model)

    before, report = contents(), overlap_linears(model)
    assert contents() == before
    assert report.taken["attention.wq"] == "column-parallel, all-gather, shared by wk, wq, wv"
    assert report.taken["mlp.w2"] == "row-parallel, reduce-scatter"
    assert overlap_linears(model) == report
    copied = copy.deepcopy(model)
    with torch.no_grad():
        model.mlp.w3.weight.zero_()
    assert_same_step(copied, reference, tokens(1, 3))


def test_del_frees_the_model():
    model, _ = served_twins(mlp)
    step(model, tokens(2, 3))
    modules = [weakref.ref(it) for it in model.modules()]
    gc.disable()
    try:
        del model
        assert not any(it() for it in modules)
    finally:
        gc.enable()


@pytest.mark.parametrize("plan", PLANS)
def test_a_zero_bubble_schedule_takes_the_weights_gradients_later(plan, calls):
    results, counts = [], []
    for model in served_twins(lambda: mlp(Mlp(bias=True), *PLANS[plan])):
        x = tokens(2, 3, is_sharded=plan != "no gather").requires_grad_()
        loss = model(x).sin().sum()
        _, groups = stage_backward_input([loss], None, [x], model.parameters())
        counts.append(calls())
        stage_backward_weight(model.parameters(), groups)
        results.append([x.grad, *(it.grad for it in model.parameters())])
    for result, wanted in zip(*results, strict=True):
        assert_alike(result, wanted)
    # The weights' gradients need only the two all-gathers.
    assert calls() - counts[0] == (0 if plan == "no gather" else 2)


class ReturnsBoth(Mlp):
    def forward(self, x):
        return self.w1(x), self.w3(x)


@pytest.mark.parametrize("plan", PLANS)
def test_outputs_that_share_an_input_may_have_a_backward_call_each(plan):
    results = []
    for model in served_twins(lambda: mlp(ReturnsBoth(), *PLANS[plan])):
        x = tokens(2, 3, is_sharded=plan != "no gather").requires_grad_()
        gate, up = model(x)
        # What this call leaves unused must not count in the next.
        torch.autograd.grad(gate.exp().sum(), x, retain_graph=True)
        up.sin().sum().backward()
        assert model.w1.weight.grad is None
        gate.cos().sum().backward()
        results.append([x.grad, model.w1.weight.grad, model.w3.weight.grad])
    for result, wanted in zip(*results, strict=True):
        assert_alike(result, wanted)


class ReadsItsInput(Mlp):
    def forward(self, x):
        return self.w2(self.w1(x) * self.w3(x) * x.to_local().detach().sum(-1, keepdim=True))


class OwnLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_own_linear():
    module = Mlp()
    module.w2 = OwnLinear(module.w2.in_features, HIDDEN)
    return mlp(module)


@pytest.mark.parametrize(
    ("make", "left", "reason"),
    [
        (lambda: mlp(ReadsItsInput()), ["w1", "w3"], "PyTorch gathers the input of ReadsItsInput"),
        (with_own_linear, ["w2"], "OwnLinear has a forward of its own"),
        (lambda: mlp(row={"output_layouts": Partial()}), ["w2"], "its output is Partial"),
    ],
)
def test_what_it_is_not_sure_of_is_left_with_the_reason(make, left, reason):
    model, reference = twins(make)
    report = overlap_linears(model)
    assert list(report.left) == left and reason in report.left[left[0]]
    assert f"left {left[0]}: {report.left[left[0]]}" in str(report)
    assert_same_step(model, reference, tokens(2, 3))


def test_a_call_that_is_not_served_is_pytorchs_with_a_warning(calls):
    model, reference = served_twins(lambda: mlp(Mlp().double()))
    with pytest.warns(UserWarning, match="left to PyTorch"):
        assert_same_step(model, reference, tokens(2, 3, dtype=torch.float64))
    model, reference = served_twins(mlp)
    whole = DTensor.from_local(tokens(1, 2 * RANKS + 1, is_sharded=False), mesh(), [Replicate()])
    x = whole.redistribute(placements=[Shard(1)])
    with pytest.warns(UserWarning, match="left to PyTorch"):
        assert_alike(model(x), reference(x))
    assert calls() == 0


def test_bad_input_raises_before_anything_is_queued(calls):
    with pytest.raises(ValueError, match=r"model must be a torch\.nn\.Module, not str"):
        overlap_linears("model")
    with pytest.warns(UserWarning, match="no linear of model was taken over: no ColwiseParallel"):
        overlap_linears(Mlp())
    model, reference = served_twins(mlp)
    x = tokens(2, 3)
    with pytest.raises(ValueError, match=f"w1: the input is .* last dimension must be {HIDDEN}"):
        model(x[..., 1:])
    with pytest.raises(ValueError, match=r"w1: the input is torch\.float16, and weight is torch"):
        model(x.half())
    freed, _ = served_twins(mlp)
    freed.w3.weight.to_local().untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="the memory of weight has been freed"):
        freed(x)
    assert calls() == 0
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(x).sum(), model.w2.weight, create_graph=True)
    assert_same_step(model, reference, x)


def test_ranks_whose_inputs_differ_get_a_report(own_group):
    linear = nn.Linear(RANKS * HIDDEN, HIDDEN, device=DEVICE)
    own_mesh = DeviceMesh.from_group(own_group, DEVICE.type)
    overlap_linears(parallelize_module(linear, own_mesh, RowwiseParallel()))
    linear(tokens(2, 3))
    x = tokens(2, 3) if RANK == 0 else tokens(3, 2)
    expect_report(r"tokens \[3, 2\]", lambda: linear(x))
    dist.barrier()


@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_small_passes_take_the_process_groups_collectives(sequence_parallel, costed_group, calls):
    def make():
        row = RowwiseParallel(output_layouts=Shard(1) if sequence_parallel else Replicate())
        columns = {name: ColwiseParallel(**SHARDED if sequence_parallel else {}) for name in names}
        return parallelize_module(Mlp(bias=True).to(DEVICE), own_mesh, columns | {"w2": row})

    # DTensor's caches would take it for an earlier mesh of the same name.
    label, names = (costed_group.group_name,), ("w1", "w3")
    own_mesh = DeviceMesh.from_group(costed_group, DEVICE.type, mesh_dim_names=label)
    model, reference = served_twins(make)
    for shape in ((1, 3), (2, 3)):
        assert_same_step(model, reference, tokens(*shape, is_sharded=sequence_parallel))
    with model.w1.register_forward_hook(lambda *_: None), pytest.warns(match="a hook must see"):
        assert_same_step(model, reference, tokens(2, 3, is_sharded=sequence_parallel))
    assert calls() == 0


def test_the_example(monkeypatch, calls):
    path = str(Path(__file__).parents[2] / "python/examples/train_parallelized.py")
    monkeypatch.setattr(sys, "argv", [path])
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    steps = runpy.run_path(path, run_name="__main__")["STEPS"]
    assert calls() == steps * MLP_CALLS


@needs_gpu
def test_a_cuda_graph_replays_both_passes():
    model, reference = served_twins(lambda: mlp(Mlp().bfloat16()))
    x, stream = tokens(2, 64, dtype=torch.bfloat16), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = step(model, x)
    x.neg_()
    graph.replay()
    for result, wanted in zip(results, step(reference, x), strict=True):
        assert_alike(result, wanted, tolerance=3e-2)
