"""The three operations as ops that torch.compile takes for collectives of PyTorch's own.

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
from typing import Any

import torch

from te_overlap.torch import _groups, _run
from te_overlap.torch._operands import OPERATIONS, Operands

OPERANDS = "Tensor a, Tensor b, Tensor? a_scale, Tensor? b_scale, ScalarType? out_dtype"
_LIBRARY = torch.library.Library("_c10d_functional", "FRAGMENT")


def _define(operation: str) -> Any:
    def kernel(*arguments: Any) -> list[torch.Tensor]:
        *operands, dim, keep_gathered, _, group = arguments
        return _run.run(operation, Operands(*operands), dim, keep_gathered, _groups.named(group))

    def fake(*arguments: Any) -> list[torch.Tensor]:
        *operands, dim, keep_gathered, ranks, _ = arguments
        if not operands[0].is_meta:  # Then something is tracing.
            _register_lowerings()
        return _run.new_results(operation, Operands(*operands), dim, keep_gathered, ranks)

    others = "int dim, bool keep_gathered, int ranks, str group_name"
    name = _LIBRARY.define(f"te_overlap_{operation}({OPERANDS}, {others}) -> Tensor[]")
    op = getattr(torch.ops._c10d_functional, name).default
    torch.library.register_kernel(op, ("cuda", "cpu"), kernel, lib=_LIBRARY)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


OPS = {operation: _define(operation) for operation in OPERATIONS}


def run(
    operation: str, operands: Operands, dim: int, keep_gathered: bool, ranks: int, group: str
) -> list[torch.Tensor]:
    """The product, and then all ranks' `a` if that is to be kept. They have no gradient."""
    results = OPS[operation](*operands.with_dim_first(dim), dim, keep_gathered, ranks, group)
    return [torch.ops._c10d_functional.wait_tensor.default(result) for result in results]


@functools.cache
def _register_lowerings() -> None:
    """Importing Inductor takes seconds, which a program that compiles nothing is spared."""
    from torch._inductor import ir
    from torch._inductor.lowering import register_lowering

    def lower(op: Any, a: Any, *others: Any) -> Any:
        # Whatever makes `a` can write it transposed. A separate copy is left to the op's guard.
        if not ir.is_storage_and_layout(a):
            a = ir.ExternKernel.require_contiguous(a)
        results = ir._CollectiveKernel.create_out_of_place(op, a, *others)
        return [ir.TensorBox.create(result) for result in results]

    for op in OPS.values():
        register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))
