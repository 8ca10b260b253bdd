"""Allocates the results of a product of matrices, and queues it."""

import torch
import torch.distributed as dist

from te_overlap.torch import _groups, _native
from te_overlap.torch._native import matrix
from te_overlap.torch._operands import FP8_TYPES, Operands


def new_product(operands: Operands, rows: int) -> torch.Tensor:
    return operands.a.new_empty((rows, operands.b.shape[1]), dtype=operands.result_type())


def new_gathered(operands: Operands, rows: int) -> torch.Tensor:
    """What travels is FP8 if there are scales."""
    a = operands.a
    is_rounded = operands.a_scale is not None and a.dtype not in FP8_TYPES
    return a.new_empty((rows, a.shape[1]), dtype=torch.float8_e4m3fn if is_rounded else a.dtype)


def all_gather_matmul(
    operands: Operands, group: dist.ProcessGroup, *, keep_gathered: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The product, and all ranks' `a`, which has no rows unless it is to be kept."""
    with _groups.counting_refusals(group):
        stored = _stored(operands)
        rows = stored.a.shape[0] * group.size()
        product = new_product(stored, rows)
        gathered = new_gathered(stored, rows if keep_gathered else 0)
    outputs = matrix(product), matrix(gathered) if keep_gathered else None
    _queue("all_gather_matmul", stored, group, *outputs)
    return product, gathered


def matmul_reduce_scatter(operands: Operands, group: dist.ProcessGroup) -> torch.Tensor:
    with _groups.counting_refusals(group):
        stored = _stored(operands)
        product = new_product(stored, stored.a.shape[0] // group.size())
    _queue("matmul_reduce_scatter", stored, group, matrix(product))
    return product


def matmul_all_reduce(operands: Operands, group: dist.ProcessGroup) -> torch.Tensor:
    with _groups.counting_refusals(group):
        stored = _stored(operands)
        product = new_product(stored, stored.a.shape[0])
    _queue("matmul_all_reduce", stored, group, matrix(product))
    return product


def _stored(operands: Operands) -> Operands:
    # The library trusts addresses, and an op can be called past the public functions.
    if fault := operands.fault():
        raise ValueError(f"te-overlap: {fault}")
    return operands.as_stored()


def _queue(
    name: str, stored: Operands, group: dist.ProcessGroup, *outputs: _native.Matrix | None
) -> None:
    operation = getattr(_native.library(), f"nvte_overlap_{name}")
    inputs = matrix(stored.a, stored.a_scale), matrix(stored.b, stored.b_scale)
    _groups.of(group, stored.a.device).queue(operation, *inputs, *outputs)
