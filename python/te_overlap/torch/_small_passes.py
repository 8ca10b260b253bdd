"""The passes of `_passes` where they are too small to gain: the process group's collectives, and
PyTorch's GEMMs. All tensors are matrices here, and the results have been allocated."""

import torch
import torch.distributed as dist
from torch import Tensor

from te_overlap.torch import _plain


def _all_rows(group: dist.ProcessGroup, part: Tensor) -> Tensor:
    return part.new_empty(len(part) * group.size(), part.shape[1])


def column_forward(
    group: dist.ProcessGroup,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    results: list[Tensor],
) -> None:
    """The results are the outputs, and then all ranks' `x` if that is kept."""
    whole = results[-1] if len(results) > len(weights) else _all_rows(group, x)
    _plain.wait(_plain.all_gather(group, whole, x, False))
    for weight, bias, y in zip(weights, biases, results, strict=False):
        if bias is None:
            torch.mm(whole, weight.T, out=y)
        else:
            torch.addmm(bias, whole, weight.T, out=y)


def row_forward(
    group: dist.ProcessGroup, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor
) -> None:
    part = y if len(y) == len(x) else _all_rows(group, y)
    torch.mm(x, weight.T, out=part)
    _plain.wait(_sum(group, y, part, False))
    if bias is not None:
        y += bias


def column_backward(
    group: dist.ProcessGroup,
    dys: list[Tensor],
    x: Tensor | None,
    weights: list[Tensor],
    results: list[Tensor],
) -> None:
    """The results are `dx` and the wgrads. As in Megatron, a GEMM runs beside each collective."""
    dx, *dweights = results
    has_all_tokens, gathering = len(dx) == len(dys[0]), None
    if x is not None and not has_all_tokens:
        own, x = x, _all_rows(group, x)
        gathering = _plain.all_gather(group, x, own, True)
    part = dx if has_all_tokens else _all_rows(group, dx)
    torch.mm(dys[0], weights[0], out=part)
    for dy, weight in zip(dys[1:], weights[1:], strict=True):
        part.addmm_(dy, weight)
    _plain.wait(gathering)
    summing = _sum(group, dx, part, bool(dweights))
    for dy, dweight in zip(dys, dweights, strict=False):
        torch.mm(dy.T, x, out=dweight)
    _plain.wait(summing)


def row_backward(
    group: dist.ProcessGroup, dy: Tensor, x: Tensor | None, weight: Tensor, results: list[Tensor]
) -> None:
    """The results are `dx`, the wgrad if there is an `x`, and all ranks' `dy` if that is kept."""
    whole = results[-1] if len(results) > 1 + (x is not None) else _all_rows(group, dy)
    _plain.wait(_plain.all_gather(group, whole, dy, False))
    torch.mm(whole, weight, out=results[0])
    if x is not None:
        torch.mm(whole.T, x, out=results[1])


def _sum(group: dist.ProcessGroup, total: Tensor, part: Tensor, is_async: bool) -> dist.Work | None:
    if total is part:
        return _plain.all_reduce(group, total, is_async)
    return _plain.reduce_scatter(group, total, part, is_async)
