"""Calls that are too small to gain: the process group's collective and PyTorch's GEMM, one after
the other. All tensors are matrices here, and the results have been allocated."""

import torch
import torch.distributed as dist
from torch import Tensor

from te_overlap.torch import _plain
from te_overlap.torch._operands import GATHER, Operands

REASON = "the call is too small to gain, and takes the process group's collective"


def takes(operation: str, stored: Operands) -> bool:
    """Whether PyTorch multiplies these types as the library does. An all-gather with one FP8 scale
    needs the library's check that the ranks' scales are equal."""
    a, b, result_type = stored.a, stored.b, stored.result_type()
    if stored.a_scale is None:
        return bool(result_type == a.dtype)
    types = torch.float8_e4m3fn, torch.float8_e4m3fn, torch.bfloat16
    has_types = (a.dtype, b.dtype, result_type) == types
    return has_types and (operation != GATHER or stored.has_row_scales())


def gathered(group: dist.ProcessGroup, part: Tensor, whole: Tensor | None = None) -> Tensor:
    """All ranks' rows, in `whole` if that is given."""
    whole = _all_rows(group, part) if whole is None else whole
    _plain.wait(_plain.all_gather(group, whole, part, False))
    return whole


def add_up(group: dist.ProcessGroup, part: Tensor, total: Tensor) -> None:
    """Leaves `part` as it is. `total` has all rows of the sum, or this rank's."""
    part = total.copy_(part) if total.shape == part.shape else part
    _plain.wait(_start_sum(group, part, total, False))


def multiply(a: Tensor, stored: Operands, bias: Tensor | None, out: Tensor) -> Tensor:
    """`a` and `bias` take the place of the operands' own."""
    _, b, a_scale, b_scale, _, _, use_fast_accum = stored
    if a_scale is None or b_scale is None:
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    if b.numel() == 0:
        return out.zero_() if bias is None else out.copy_(bias)
    a_scale, b_scale = a_scale.view(-1, 1), b_scale.view(1, -1)
    if a.is_cpu:
        return out.copy_(Operands(a, b, a_scale, b_scale, out.dtype, bias).multiply_in_fp8())
    return torch._scaled_mm(a, b, a_scale, b_scale, bias, None, out.dtype, use_fast_accum, out=out)


def gather_and_multiply(
    group: dist.ProcessGroup, a: Tensor, stored: Operands, results: list[Tensor]
) -> None:
    """The results are the product, and then all ranks' `a` and its scales if those are kept."""
    product, whole, scales = (*results, None, None)[:3]
    if stored.a_scale is None:
        whole = gathered(group, a, whole)
    else:
        whole = _all_rows(group, a) if whole is None else whole
        gathered(group, a.view(torch.uint8), whole.view(torch.uint8))  # Gloo has no FP8.
        stored = stored._replace(a_scale=gathered(group, stored.a_scale.view(-1, 1), scales))
    multiply(whole, stored, stored.bias, product)


def multiply_and_sum(
    group: dist.ProcessGroup, a: Tensor, stored: Operands, bias: Tensor | None, total: Tensor
) -> None:
    part = multiply(a, stored, bias, _room_for_part(a, total))
    _plain.wait(_start_sum(group, part, total, False))


def column_backward(
    group: dist.ProcessGroup,
    dys: list[Tensor],
    x: Tensor | None,
    weights: list[Tensor],
    results: list[Tensor],
) -> None:
    """The results are `dx` and the wgrads. As in Megatron, a GEMM runs beside each collective."""
    dx, *dweights = results
    part, gathering = _room_for_part(dys[0], dx), None
    if x is not None and part is not dx:
        own, x = x, _all_rows(group, x)
        gathering = _plain.all_gather(group, x, own, True)
    torch.mm(dys[0], weights[0], out=part)
    for dy, weight in zip(dys[1:], weights[1:], strict=True):
        part.addmm_(dy, weight)
    _plain.wait(gathering)
    summing = _start_sum(group, part, dx, bool(dweights))
    for dy, dweight in zip(dys, dweights, strict=False):
        torch.mm(dy.T, x, out=dweight)
    _plain.wait(summing)


def _all_rows(group: dist.ProcessGroup, part: Tensor) -> Tensor:
    rows, width = part.shape
    return part.new_empty(rows * group.size(), width)


def _room_for_part(a: Tensor, total: Tensor) -> Tensor:
    """For this rank's product of `a`. An all-reduce runs in place."""
    rows, (summed_rows, width) = a.shape[0], total.shape
    return total if rows == summed_rows else total.new_empty(rows, width)


def _start_sum(
    group: dist.ProcessGroup, part: Tensor, total: Tensor, is_async: bool
) -> dist.Work | None:
    if total is part:
        return _plain.all_reduce(group, total, is_async)
    return _plain.reduce_scatter(group, total, part, is_async)
