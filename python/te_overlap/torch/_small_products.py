"""The three operations where they are too small to gain: the process group's collective and
PyTorch's GEMM, one after the other."""

import torch
import torch.distributed as dist
from torch import Tensor

from te_overlap.torch import _plain
from te_overlap.torch._operands import GATHER, SCATTER, Operands, as_matrix


def takes(operation: str, stored: Operands) -> bool:
    """Whether PyTorch multiplies these types as the library does. An all-gather in FP8 needs the
    library's check of the ranks' scales."""
    a, b, result_type = stored.a, stored.b, stored.result_type()
    if stored.a_scale is None:
        return bool(result_type == a.dtype)
    types = torch.float8_e4m3fn, torch.float8_e4m3fn, torch.bfloat16
    return operation != GATHER and (a.dtype, b.dtype, result_type) == types


def run(
    operation: str,
    stored: Operands,
    bias: Tensor | None,
    results: list[Tensor],
    group: dist.ProcessGroup,
) -> None:
    """`results` are those of `_run.new_results`, as matrices."""
    a, d = as_matrix(stored.a, 0), results[0]
    if operation == GATHER:
        whole = results[1] if len(results) > 1 else a.new_empty(d.shape[0], a.shape[1])
        _plain.wait(_plain.all_gather(group, whole, a, False))
        _multiply(whole, stored, bias, d)
    elif operation == SCATTER:
        whole = _multiply(a, stored, bias, d.new_empty(a.shape[0], d.shape[1]))
        _plain.wait(_plain.reduce_scatter(group, d, whole, False))
    else:
        _plain.wait(_plain.all_reduce(group, _multiply(a, stored, bias, d), False))


def _multiply(a: Tensor, stored: Operands, bias: Tensor | None, out: Tensor) -> Tensor:
    _, b, a_scale, b_scale, *_ = stored
    if a_scale is None or b_scale is None:
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    if a.shape[1] == 0:
        return out.zero_() if bias is None else out.copy_(bias)
    a_scale, b_scale = a_scale.view(-1, 1), b_scale.view(1, -1)
    if a.is_cpu:
        return out.copy_(Operands(a, b, a_scale, b_scale, out.dtype, bias).multiply_in_fp8())
    options = bias, None, out.dtype, stored.use_fast_accum
    return torch._scaled_mm(a, b, a_scale, b_scale, *options, out=out)
