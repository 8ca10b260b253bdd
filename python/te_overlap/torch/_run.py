"""Allocates the results of an operation, and queues it.

The operands come `with_dim_first`. The results have `dim` in its own place again, though in memory
it is still the outermost.
"""

import functools

import torch
import torch.distributed as dist

from te_overlap.torch import _groups, _native
from te_overlap.torch._operands import FP8_TYPES, GATHER, SCATTER, Operands


def new_results(
    operation: str, operands: Operands, dim: int, keep_gathered: bool, ranks: int
) -> list[torch.Tensor]:
    """The product, and then all ranks' `a` and any row scales of it, if those are to be kept."""
    a, length = operands.a, operands.a.shape[0]
    length = length * ranks if operation == GATHER else length
    length = length // ranks if operation == SCATTER else length
    results = [_new_rows(a, dim, length, operands.b.shape[1], operands.result_type())]
    if keep_gathered:
        # What travels is FP8 if there are scales.
        is_rounded = operands.a_scale is not None and a.dtype not in FP8_TYPES
        dtype = torch.float8_e4m3fn if is_rounded else a.dtype
        results.append(_new_rows(a, dim, length, a.shape[-1], dtype))
        if operands.has_row_scales():
            results.append(_new_rows(a, dim, length, 1, torch.float32))
    return results


def _new_rows(
    a: torch.Tensor, dim: int, length: int, width: int, dtype: torch.dtype
) -> torch.Tensor:
    """It is no view. FSDP2 loses its hook on a view that is then changed in place."""
    shape = [length, *a.shape[1:-1], width]
    if dim == 0:
        return a.new_empty(shape, dtype=dtype)
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * torch.sym_max(size, 1))
    for values in (shape, strides):
        values.insert(dim, values.pop(0))
    return a.new_empty_strided(shape, strides, dtype=dtype)


def run(
    operation: str,
    operands: Operands,
    dim: int,
    keep_gathered: bool,
    group: dist.ProcessGroup,
    adds_bias: bool = True,
) -> list[torch.Tensor]:
    """Fills `new_results`. The bias is checked, and with `adds_bias` goes into this rank's product."""
    with _groups.Guard(group):
        if fault := operands.fault_in_memory():
            raise ValueError(f"te-overlap: {fault}")
        stored = operands.as_stored()
        results = new_results(operation, stored, dim, keep_gathered, group.size())
        a, b, a_scale, b_scale, _, bias, use_fast_accum = stored
        if operation == GATHER and a.shape[-1] == 0:
            results[0][...] = 0 if bias is None else bias
            _groups.count_skipped(group, "it had nothing to gather")
            return results
        _groups.of(group, a.device).queue(
            operation,
            _native.rows(a, a_scale),
            _native.weight(b, b_scale),
            _native.rows(results[0]),
            _native.rows(*results[1:]) if keep_gathered else None,
            _native.rows(bias) if bias is not None and adds_bias else None,
            _native.ROW_SCALES * stored.has_row_scales()
            | _native.FAST_ACCUMULATION * use_fast_accum,
            _note(a.shape[:-1], dim),
        )
        return results


@functools.lru_cache(maxsize=1024)
def _note(leading: tuple[int, ...], dim: int) -> bytes:
    """What the ranks must agree on and the library's matrices do not show."""
    if len(leading) == 1:
        return b""
    sizes = [*leading[1 : dim + 1], leading[0], *leading[dim + 1 :]]
    return f"a is [{', '.join(map(str, sizes))}, k] and dim is {dim}".encode()
