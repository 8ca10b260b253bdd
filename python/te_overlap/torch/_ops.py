"""The gradients of the three operations, behind one op that Dynamo leaves whole."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from te_overlap.torch import _collectives, _groups
from te_overlap.torch._operands import (
    FP8_TYPES,
    GATHER,
    REDUCE,
    SCATTER,
    Operands,
    as_matrix,
    widened,
)

# Those of `a`, `b` and the bias.
_Gradients = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
_BIAS = Operands._fields.index("bias")


class _Saved(NamedTuple):
    """What a backward pass works with."""

    # `a` is there only if `b` can have a gradient. For an all-gather it has all ranks' rows.
    operands: Operands
    dtype: torch.dtype
    dim: int
    ranks: int
    group: str
    a_wants_gradient: bool
    b_wants_gradient: bool
    bias_wants_gradient: bool

    def b(self) -> torch.Tensor:
        return widened(self.operands.b, self.operands.b_scale, self.dtype)

    def run(
        self, operation: str, a: torch.Tensor, b: torch.Tensor, keep_gathered: bool = False
    ) -> list[torch.Tensor]:
        where = self.ranks, self.group
        return _collectives.run(operation, Operands(a, b), self.dim, keep_gathered, *where)

    def gradients_of_weights(
        self, gradient: torch.Tensor
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Those of `b` and the bias, from that of the whole product."""
        rows = tuple(range(gradient.dim() - 1))
        of_bias = gradient.sum(rows, dtype=torch.float32) if self.bias_wants_gradient else None
        return self._gradient_of_b(gradient), of_bias

    def _gradient_of_b(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """It is laid out like `b`, or autograd would copy it."""
        if not self.b_wants_gradient:
            return None
        a = as_matrix(widened(self.operands.a, self.operands.a_scale, self.dtype), self.dim)
        gradient = as_matrix(gradient, self.dim)
        return a.T @ gradient if self.operands.b.is_contiguous() else (gradient.T @ a).T


def _gather_backward(saved: _Saved, gradient: torch.Tensor) -> _Gradients:
    of_weights = saved.gradients_of_weights(gradient)
    of_a = saved.run(SCATTER, gradient, saved.b().T)[0] if saved.a_wants_gradient else None
    return of_a, *of_weights


def _scatter_backward(saved: _Saved, gradient: torch.Tensor) -> _Gradients:
    # A weight with no columns leaves only the all-gather.
    weight = saved.b().T if saved.a_wants_gradient else gradient.new_empty(gradient.shape[-1], 0)
    results = saved.run(
        GATHER, gradient, weight, saved.b_wants_gradient or saved.bias_wants_gradient
    )
    return results[0] if saved.a_wants_gradient else None, *saved.gradients_of_weights(results[-1])


def _reduce_backward(saved: _Saved, gradient: torch.Tensor) -> _Gradients:
    of_a = gradient @ saved.b().T if saved.a_wants_gradient else None
    return of_a, *saved.gradients_of_weights(gradient)


_BACKWARDS: dict[str, Callable[[_Saved, torch.Tensor], _Gradients]] = {
    GATHER: _gather_backward,
    SCATTER: _scatter_backward,
    REDUCE: _reduce_backward,
}


def is_asked_for(node: Any) -> bool:
    """Whether this backward pass needs the gradient that goes to `node`."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # PyTorch's answer for a leaf among the inputs of `autograd.grad`.
        return True


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *given, ctx.operation, needs_a, ctx.dim, ctx.ranks, ctx.group = arguments
        operands, keep_gathered = Operands(*given), needs_a and ctx.operation == GATHER
        where = ctx.ranks, ctx.group
        results = _collectives.run(ctx.operation, operands, ctx.dim, keep_gathered, *where)
        # Only what will be read is saved. A frozen weight's activation can then be freed, and
        # delayed scaling can update a wide operand's scale in place.
        a, b = results[1] if keep_gathered else operands.a, operands.b
        a_scale = results[2] if len(results) > 2 else operands.a_scale
        a_scale = a_scale if needs_a and a.dtype in FP8_TYPES else None
        b_scale = operands.b_scale if b.dtype in FP8_TYPES else None
        ctx.save_for_backward(a if needs_a else None, b, a_scale, b_scale)
        ctx.dtype = operands.wide_type()
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd.
            return _backward(ctx, gradient, *ctx.needs_input_grad[:2])
        with _groups.Guard(_groups.named(ctx.group)):
            wanted = [is_asked_for(node) for node, _ in ctx.next_functions[:2]]
            return _backward(ctx, gradient, *wanted)


def _backward(ctx: Any, gradient: torch.Tensor, *wanted: bool) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("te-overlap: these ops have no second derivative (create_graph)")
    operands = Operands(*ctx.saved_tensors)
    wanted = *wanted, ctx.needs_input_grad[_BIAS]
    saved = _Saved(operands, ctx.dtype, ctx.dim, ctx.ranks, ctx.group, *wanted)
    gradients: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
    backward = _BACKWARDS[ctx.operation]
    gradients[0], gradients[1], gradients[_BIAS] = backward(
        saved, widened(gradient, None, ctx.dtype)
    )
    return tuple(gradients)


def _differentiable(operation: str, *arguments: Any) -> Any:
    *operands, dim, ranks, group = arguments
    needs_a = torch.is_grad_enabled() and Operands(*operands).b.requires_grad
    return _Product.apply(*operands, operation, needs_a, dim, ranks, group)


# AOTAutograd keeps on disk what an op has been decomposed into, and knows the op by its name alone.
# So the name changes with the code, or a job would get the graphs of another release.
_FILES = sorted(Path(__file__).parent.glob("*.py"))
_NAME = f"product_{zlib.crc32(b''.join(file.read_bytes() for file in _FILES)):x}"
_LIBRARY = torch.library.Library("te_overlap", "DEF")
_LIBRARY.define(
    f"{_NAME}(str operation, {_collectives.OPERANDS}, int dim, int ranks, str group) -> Tensor"
)
_LIBRARY.impl(_NAME, _differentiable, "CompositeImplicitAutograd")
PRODUCT = getattr(torch.ops.te_overlap, _NAME).default


def differentiable(operation: str, *arguments: Any) -> torch.Tensor:
    """Takes the operands, `dim`, and the group's size and name. Eager code is spared the op."""
    run = PRODUCT if torch.compiler.is_compiling() else _differentiable
    return run(operation, *arguments)
