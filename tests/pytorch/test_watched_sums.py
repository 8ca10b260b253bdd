"""The sums of linears whose hooks see between a GEMM and its collective.

A rank with a hook replaces its part of the sum by values that must be rounded, an inf and a NaN.
A rank without one runs the whole pass, on operands whose product is exact.
"""

import pytest
import torch
from models_for_tests import HIDDEN, mesh
from numbers_for_tests import DEVICE, drawn
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from te_overlap.torch import overlap_linears

SHARE = 8
pytestmark = [
    pytest.mark.filterwarnings("ignore:te-overlap"),
    pytest.mark.parametrize("sequence_parallel", [True, False]),
    pytest.mark.parametrize("hooked", ["last rank", "all ranks"]),
]


class Sum:
    """Each rank's part is its share of `left @ right`, unless its hook replaces that."""

    def __init__(self, hooked, sequence_parallel, costed_group):
        self.mesh, self.is_small = mesh(), costed_group is not None
        if self.is_small:
            # DTensor's caches would take it for an earlier mesh of the same name.
            names = (costed_group.group_name,)
            self.mesh = DeviceMesh.from_group(costed_group, DEVICE.type, mesh_dim_names=names)
        self.rank, self.ranks = self.mesh.get_local_rank(), self.mesh.size()
        self.hooked = range(self.ranks - 1 if hooked == "last rank" else 0, self.ranks)
        self.placement = Shard(1) if sequence_parallel else Replicate()
        length = (1 if self.is_small else 16) * self.ranks
        self.shape = (2, length, HIDDEN) if sequence_parallel else (3, length + 1, HIDDEN)
        self.left = drawn((*self.shape[:2], SHARE * self.ranks), 0).to(DEVICE, torch.bfloat16)
        self.right = drawn((SHARE * self.ranks, HIDDEN), 1).to(DEVICE, torch.bfloat16)

    def linear(self, weight):
        linear = nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight = nn.Parameter(weight.contiguous().clone())
        return linear

    def own_left(self):
        return self.left.chunk(self.ranks, -1)[self.rank].contiguous()

    def own_tokens(self, whole):
        return whole.chunk(self.ranks, 1)[self.rank] if self.placement.is_shard() else whole

    def replacement(self, rank):
        part = torch.randn(self.shape, generator=torch.Generator().manual_seed(rank))
        if self.is_small:  # The process group has its own order and rounding.
            part = part.round()
        part[..., rank], part[..., -1 - rank] = torch.inf, torch.nan
        return part.to(DEVICE, torch.bfloat16)

    def replace(self, partial):
        assert partial.placements == (Partial(),)
        return DTensor.from_local(self.replacement(self.rank), self.mesh, [Partial()])

    def check(self, result, linears=1):
        total = torch.zeros(self.shape, device=DEVICE)
        shares = zip(self.left.chunk(self.ranks, -1), self.right.chunk(self.ranks), strict=True)
        for rank, (left, right) in enumerate(shares):
            total += self.replacement(rank) if rank in self.hooked else linears * (left @ right)
        wanted = self.own_tokens(total.bfloat16())
        assert wanted.isfinite().sum(-1).eq(HIDDEN - 2 * len(self.hooked)).all()
        torch.testing.assert_close(result.detach() + 0, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(params=["overlapped", "small"])
def case(request, hooked, sequence_parallel, calls):
    is_small = request.param == "small"
    group = request.getfixturevalue("costed_group") if is_small else None
    yield Sum(hooked, sequence_parallel, group)
    assert (calls() == 0) == is_small


class Two(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.first(x) + self.second(x)


def test_a_row_parallel_output_is_the_sum_in_rank_order(case):
    style = RowwiseParallel(output_layouts=case.placement)
    model = parallelize_module(case.linear(case.right.T), case.mesh, style)
    overlap_linears(model)
    if case.rank in case.hooked:
        model.register_forward_hook(lambda _, _x, y: case.replace(y), prepend=True)
    case.check(model(case.own_left()))


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("count", [1, 2])
def test_a_column_parallel_inputs_gradient_is_the_sum_in_rank_order(case, count, is_trained):
    style = ColwiseParallel(input_layouts=case.placement)
    linears = [parallelize_module(case.linear(case.right), case.mesh, style) for _ in range(count)]
    model = (Two(*linears) if count == 2 else linears[0]).requires_grad_(is_trained)
    overlap_linears(model)

    def replace_gradient(_, inputs):
        inputs[0].register_hook(case.replace)

    if case.rank in case.hooked:
        linears[0].register_forward_pre_hook(replace_gradient)
    whole = drawn(case.shape, 2).to(DEVICE, torch.bfloat16)
    x = case.own_tokens(whole).clone().requires_grad_()
    model(x).backward(case.own_left())
    case.check(x.grad, count)
    if is_trained:  # Peers take this rank's tokens from a second gather.
        wanted = case.own_left().flatten(0, 1).T @ whole.flatten(0, 1)
        assert all(it.weight.grad.to_local().equal(wanted) for it in linears)
