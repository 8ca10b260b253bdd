"""Tensor-parallel matmuls that overlap with their collective, on plain PyTorch tensors.

Transformer Engine is not needed. All ranks of the process group must make the same calls in the
same order, and what travels must have one shape and type. docs/pytorch.md has the details.

`overlap_linears` serves a whole model, and the three matmuls serve code that calls them.

In all three matmuls `a` is `[..., k]` and `b` is `[k, m]`, such as a linear layer's `weight.T`.
`group` defaults to all ranks. `bias` is `[m]`, and is added once, so in a sum all ranks give the
same. With `a_scale` and `b_scale`, which hold one fp32 each or are `[..., 1]` and `[1, m]`, the
product is taken in FP8: an FP8 operand stands for itself times its scale, and any other is first
divided by its scale and rounded to E4M3. `use_fast_accum` is as in `torch._scaled_mm`.
"""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh

from te_overlap.torch import _groups, _ops, _run, _symm_mem
from te_overlap.torch._operands import GATHER, REDUCE, SCATTER, Operands
from te_overlap.torch._report import Report

__all__ = [
    "Report",
    "all_gather_matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "overlap_linears",
    "route_symm_mem",
]


def overlap_linears(model: torch.nn.Module) -> Report:
    """Overlap the collectives of the linears that `parallelize_module` or `tp_plan` has sharded.

    Every rank must call this. It changes `model` in place, and keeps its parameters, state dict and
    hooks. The report names each linear that it took over, and each that it left, with the reason.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"te-overlap: model must be a torch.nn.Module, not {type(model).__name__}")
    # It imports DTensor and Dynamo, which takes seconds.
    from te_overlap.torch import _takeover

    report = _takeover.take_over(model)
    if not report.taken:
        reasons = "; ".join(dict.fromkeys(report.left.values())) or "it has no nn.Linear"
        warnings.warn(f"te-overlap: no linear of model was taken over: {reasons}", stacklevel=2)
    return report


def all_gather_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    dim: int = 0,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: torch.Tensor | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """All ranks' `a`, joined along `dim`, times this rank's `b`.

    If each scale is one number, `a_scale` must be the same on all ranks.
    """
    operands = Operands(a, b, a_scale, b_scale, out_dtype, bias, use_fast_accum)
    return _call(GATHER, operands, dim, group)


def matmul_reduce_scatter(
    a: torch.Tensor,
    b: torch.Tensor,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    dim: int = 0,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: torch.Tensor | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """This rank's part, along `dim`, of the sum of all ranks' `a @ b`."""
    operands = Operands(a, b, a_scale, b_scale, out_dtype, bias, use_fast_accum)
    return _call(SCATTER, operands, dim, group)


def matmul_all_reduce(
    a: torch.Tensor,
    b: torch.Tensor,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: torch.Tensor | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """The sum of all ranks' `a @ b`, with the same bits on every rank.

    As in Megatron's row-parallel layer, the ranks' results count as one tensor. So each must get
    the same gradient, and the backward pass does not communicate.
    """
    operands = Operands(a, b, a_scale, b_scale, out_dtype, bias, use_fast_accum)
    return _call(REDUCE, operands, 0, group)


def route_symm_mem() -> None:
    """Have te-overlap run PyTorch's fused `symm_mem` ops, which async-TP and vLLM emit.

    A call that it does not serve stays PyTorch's. Every rank must call this. It lasts for the rest
    of the process, and a second call does nothing.
    """
    _symm_mem.route()


def _member_of(group: dist.ProcessGroup | DeviceMesh | None) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"te-overlap: group is a DeviceMesh of {group.ndim} dimensions. Pass the one that "
                'the weights are sharded over, as in mesh["tp"]'
            )
        group = group.get_group()
    if group is None:
        group = dist.group.WORLD
    if group is None:
        raise ValueError("te-overlap: call torch.distributed.init_process_group first")
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"te-overlap: group must be a ProcessGroup that this rank belongs to, not {group!r}"
        )
    if not torch.compiler.is_compiling() and not _groups.has_its_name(group):
        raise ValueError(
            "te-overlap: the group has been destroyed, or was not made by torch.distributed"
        )
    return group


# The eager calls that have passed the checks, by all that those depend on.
_checked: dict[Any, _run.Product] = {}


def _call(
    operation: str, operands: Operands, dim: int, given: dist.ProcessGroup | DeviceMesh | None
) -> torch.Tensor:
    group = _member_of(given)
    ranks = group.size()
    if torch.compiler.is_compiling():
        operands, dim = _check(operation, operands, dim, group)
        return _ops.differentiable(operation, *operands, dim, ranks, group.group_name)
    with _groups.Guard(group):
        if torch._C._is_any_autocast_enabled() and operands.fault_in_kinds() is None:
            operands = operands.under_autocast()
        key = _key(operation, operands, dim, ranks)
        if (product := _checked.get(key)) is None:
            operands, dim = _check(operation, operands, dim, group)
            if key is not None and not operands.a.is_meta:
                product = _run.prepared(operation, operands.with_dim_first(dim), dim, False, ranks)
                _run.remember(_checked, key, product)
        elif not _wants_gradient(operands):
            return product.run(operands.with_dim_first(product.dim), group)[0]
        else:
            dim = product.dim
        return _ops.differentiable(operation, *operands, dim, ranks, group.group_name)


def _key(operation: str, operands: Operands, dim: int, ranks: int) -> tuple[Any, ...] | None:
    """None for a call that must be checked each time, or that a mode must see."""
    if torch._C._len_torch_dispatch_stack() or forward_ad._current_level >= 0:
        return None
    if (words := _run.signature(operands)) is None or type(dim) is not int:
        return None
    # The checks refuse gradients of FP8 operands.
    if operands.a_scale is not None and _wants_gradient(operands):
        return None
    return operation, words, dim, ranks


def _wants_gradient(operands: Operands) -> bool:
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(*operands))


def _check(
    operation: str, operands: Operands, dim: int, group: dist.ProcessGroup
) -> tuple[Operands, int]:
    """Gives the operands as autocast has them, and a `dim` that is not negative."""
    fault, ranks = operands.fault_in_kinds(), group.size()
    if fault is None:
        operands = operands.under_autocast()
        fault = operands.fault(dim) or operands.fault_for_autograd()
    if fault is None and operation == SCATTER and operands.a.shape[dim] % ranks != 0:
        fault = f"a is {list(operands.a.shape)}, and {ranks} ranks cannot share out dim {dim}"
    if fault is not None:
        raise _groups.refusal(group, fault)
    return operands, dim % operands.a.dim()
