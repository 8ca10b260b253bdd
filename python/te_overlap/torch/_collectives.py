"""Ops that torch.compile takes for collectives of PyTorch's own, and the three operations as such.

Ranks must keep their collectives, and in one order, whatever else their graphs hold. PyTorch knows
its own by three marks, and these have them all:

| mark | keeps |
|---|---|
| the namespace `_c10d_functional` | the partitioner from recomputing them by its own choice |
| a `wait_tensor` on each result | them from being dropped or moved in a graph |
| a lowering to `_CollectiveKernel` | Inductor's scheduler from changing their order |

The group goes by its name, and last. Its size is an argument too, so that a cached graph is not
taken for a group of another size.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from te_overlap.torch import _groups, _run
from te_overlap.torch._operands import OPERATIONS, Operands

OPERANDS = (
    "Tensor a, Tensor b, Tensor? a_scale, Tensor? b_scale, ScalarType? out_dtype, Tensor? bias, "
    "bool use_fast_accum"
)
_LIBRARY = torch.library.Library("_c10d_functional", "FRAGMENT")


def define(signature: str, kernel: Callable[..., Any], new_results: Callable[..., Any]) -> Any:
    """An op with the first and the last mark. Its first argument is a tensor, or a list of them."""

    def fake(first: Any, *others: Any) -> Any:
        if not (first[0] if isinstance(first, list) else first).is_meta:  # Something is tracing.
            _register_lowering(op)
        return new_results(first, *others)

    name = _LIBRARY.define(f"te_overlap_{signature} -> Tensor[]")
    op = getattr(torch.ops._c10d_functional, name).default
    torch.library.register_kernel(op, ("cuda", "cpu"), kernel, lib=_LIBRARY)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def awaited(results: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.ops._c10d_functional.wait_tensor.default(result) for result in results]


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether a call on them may be spared its op: no subclass, mode or compiler must see it."""
    if torch.compiler.is_compiling():
        return False
    for it in tensors:
        is_tensor = isinstance(it, torch.Tensor)
        if is_tensor and (type(it) not in _run.PLAIN_TYPES or it.is_meta or it.is_neg()):
            return False
    return not torch._C._len_torch_dispatch_stack()


def _queue(
    operation: str, operands: Operands, dim: int, keep_gathered: bool, layer: str, name: str
) -> list[torch.Tensor]:
    group = _groups.named(name)
    with _groups.Guard(group):
        product = _run.prepared(operation, operands, dim, keep_gathered, group.size())
        return product.run(operands, group, False, layer)


def _define(operation: str) -> Any:
    def kernel(*arguments: Any) -> list[torch.Tensor]:
        *given, dim, keep_gathered, layer, _, name = arguments
        return _queue(operation, Operands(*given), dim, keep_gathered, layer, name)

    def new_results(*arguments: Any) -> list[torch.Tensor]:
        *operands, dim, keep_gathered, _, ranks, _ = arguments
        return _run.new_results(operation, Operands(*operands), dim, keep_gathered, ranks)

    others = "int dim, bool keep_gathered, str layer, int ranks, str group_name"
    return define(f"{operation}({OPERANDS}, {others})", kernel, new_results)


OPS = {operation: _define(operation) for operation in OPERATIONS}


def run(
    operation: str,
    operands: Operands,
    dim: int,
    keep_gathered: bool,
    ranks: int,
    group: str,
    layer: str = "",
) -> list[torch.Tensor]:
    """Those of `_run.new_results`, which have no gradient. A sum takes rank 0's bias."""
    operands = operands.with_dim_first(dim)
    if are_plain(operands):
        return _queue(operation, operands, dim, keep_gathered, layer, group)
    return awaited(OPS[operation](*operands, dim, keep_gathered, layer, ranks, group))


@functools.cache
def _register_lowering(op: Any) -> None:
    """Importing Inductor takes seconds, which a program that compiles nothing is spared."""
    from torch._inductor import ir
    from torch._inductor.lowering import register_lowering

    def in_memory(a: Any) -> Any:
        # Whatever makes `a` can write it transposed. A separate copy is left to the op's guard.
        return a if ir.is_storage_and_layout(a) else ir.ExternKernel.require_contiguous(a)

    def lower(first: Any, *others: Any) -> Any:
        first = [in_memory(it) for it in first] if isinstance(first, list) else in_memory(first)
        results = ir._CollectiveKernel.create_out_of_place(op, first, *others)
        return [ir.TensorBox.create(result) for result in results]

    register_lowering(op, type_promotion_kind=None)(lower)
