"""Tensor-parallel matmuls that overlap with their collective, on plain PyTorch tensors.

Transformer Engine is not needed. All ranks of the process group must make the same calls in the
same order, with the same shapes and types. docs/pytorch.md has the details.

In all three functions `a` is `[..., k]` and `b` is `[k, m]`, such as a linear layer's `weight.T`.
`group` defaults to all ranks. With `a_scale` and `b_scale`, which hold one fp32 each, the product
is taken in FP8: an FP8 operand stands for itself times its scale, and any other is first divided
by its scale and rounded to E4M3.
"""

import torch
import torch.distributed as dist

from te_overlap.torch import _groups, _operands, _ops, _symm_mem

__all__ = ["all_gather_matmul", "matmul_all_reduce", "matmul_reduce_scatter", "route_symm_mem"]


def all_gather_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    dim: int = 0,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """All ranks' `a`, joined along `dim`, times this rank's `b`.

    `a_scale` must have one value on all ranks.
    """
    group = _member_of(group)
    operands = _prepared(a, b, a_scale, b_scale, out_dtype, dim, group)
    keep_gathered = torch.is_grad_enabled() and b.requires_grad
    product, _ = _ops.all_gather_matmul(*operands, keep_gathered, group.size(), group.group_name)
    return _operands.from_rows(product, a, dim)


def matmul_reduce_scatter(
    a: torch.Tensor,
    b: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    dim: int = 0,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """This rank's part, along `dim`, of the sum of all ranks' `a @ b`."""
    group = _member_of(group)
    operands = _prepared(a, b, a_scale, b_scale, out_dtype, dim, group)
    if a.shape[dim] % group.size() != 0:
        raise _groups.refusal(
            group, f"a is {list(a.shape)}, and {group.size()} ranks cannot share out dim {dim}"
        )
    product = _ops.matmul_reduce_scatter(*operands, group.size(), group.group_name)
    return _operands.from_rows(product, a, dim)


def matmul_all_reduce(
    a: torch.Tensor,
    b: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """The sum of all ranks' `a @ b`, with the same bits on every rank.

    As in Megatron's row-parallel layer, the ranks' results count as one tensor. So each must get
    the same gradient, and the backward pass does not communicate.
    """
    group = _member_of(group)
    operands = _prepared(a, b, a_scale, b_scale, out_dtype, 0, group)
    product = _ops.matmul_all_reduce(*operands, group.size(), group.group_name)
    return _operands.from_rows(product, a, 0)


def route_symm_mem() -> None:
    """Have te-overlap run PyTorch's fused `symm_mem` ops, which async-TP and vLLM emit.

    A call that it does not serve stays PyTorch's. Every rank must call this. It lasts for the rest
    of the process, and a second call does nothing.
    """
    _symm_mem.route()


def _member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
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


def _prepared(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor | None,
    b_scale: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    dim: int,
    group: dist.ProcessGroup,
) -> _operands.Operands:
    """The operands as the ops take them: checked, under autocast, and with `a` as a matrix."""
    operands = _operands.Operands(a, b, a_scale, b_scale, out_dtype)
    fault = operands.fault_in_kinds()
    if fault is None:
        operands = operands.under_autocast()
        fault = operands.fault(dim) or operands.fault_for_autograd()
    if fault is not None:
        raise _groups.refusal(group, fault)
    return operands.as_matrices(dim)
