"""The custom ops, which torch.compile leaves whole, and their gradients.

They take matrices. The group goes by its name, as in PyTorch's own collectives. Its size is an
argument too, so that a cached graph is not taken for a group of another size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from te_overlap.torch import _groups, _run
from te_overlap.torch._operands import FP8_TYPES, Operands, widened

_LIBRARY = torch.library.Library("te_overlap", "DEF")
_OPERANDS = "Tensor a, Tensor b, Tensor? a_scale, Tensor? b_scale, ScalarType? out_dtype"
_GROUP = "int ranks, str group"


class _Saved(NamedTuple):
    """What a backward pass works with."""

    # `a` is there only if `b` wants a gradient. For an all-gather it has all ranks' rows.
    operands: Operands
    dtype: torch.dtype
    ranks: int
    group: str
    a_wants_gradient: bool
    b_wants_gradient: bool

    def a(self) -> torch.Tensor:
        return widened(self.operands.a, self.operands.a_scale, self.dtype)

    def b(self) -> torch.Tensor:
        return widened(self.operands.b, self.operands.b_scale, self.dtype)

    def gradient_of_b(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """From that of the whole product. It is laid out like `b`, or autograd would copy it."""
        if not self.b_wants_gradient:
            return None
        if self.operands.b.is_contiguous():
            return self.a().T @ gradient
        return (gradient.T @ self.a()).T


class _Gradients(NamedTuple):
    a: torch.Tensor | None
    b: torch.Tensor | None


def _gather(operands: Operands, keep_gathered: bool, _ranks: int, group: str) -> Any:
    return _run.all_gather_matmul(operands, _groups.named(group), keep_gathered=keep_gathered)


def _gather_fake(operands: Operands, keep_gathered: bool, ranks: int, _group: str) -> Any:
    rows = operands.a.shape[0] * ranks
    gathered = _run.new_gathered(operands, rows if keep_gathered else 0)
    return _run.new_product(operands, rows), gathered


def _gather_backward(saved: _Saved, gradient: torch.Tensor) -> _Gradients:
    of_a = None
    if saved.a_wants_gradient:
        of_a = matmul_reduce_scatter(*Operands(gradient, saved.b().T), saved.ranks, saved.group)
    return _Gradients(of_a, saved.gradient_of_b(gradient))


def _scatter(operands: Operands, _ranks: int, group: str) -> torch.Tensor:
    return _run.matmul_reduce_scatter(operands, _groups.named(group))


def _scatter_fake(operands: Operands, ranks: int, _group: str) -> torch.Tensor:
    return _run.new_product(operands, operands.a.shape[0] // ranks)


def _scatter_backward(saved: _Saved, gradient: torch.Tensor) -> _Gradients:
    of_a, whole = all_gather_matmul(
        *Operands(gradient, saved.b().T), saved.b_wants_gradient, saved.ranks, saved.group
    )
    return _Gradients(of_a if saved.a_wants_gradient else None, saved.gradient_of_b(whole))


def _reduce(operands: Operands, _ranks: int, group: str) -> torch.Tensor:
    return _run.matmul_all_reduce(operands, _groups.named(group))


def _reduce_fake(operands: Operands, _ranks: int, _group: str) -> torch.Tensor:
    return _run.new_product(operands, operands.a.shape[0])


def _reduce_backward(saved: _Saved, gradient: torch.Tensor) -> _Gradients:
    of_a = gradient @ saved.b().T if saved.a_wants_gradient else None
    return _Gradients(of_a, saved.gradient_of_b(gradient))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    operands = Operands(*inputs[: len(Operands._fields)])
    a = operands.a
    if isinstance(output, tuple):
        _, a = output
        ctx.mark_non_differentiable(a)
    # Otherwise the gathered rows would get a gradient of zeros, which is as large as they are.
    ctx.set_materialize_grads(False)
    # Only what will be read is saved. A frozen weight's activation can then be freed, and delayed
    # scaling can update a wide operand's scale in place.
    b, needs_a = operands.b, ctx.needs_input_grad[1]
    a_scale = operands.a_scale if needs_a and a.dtype in FP8_TYPES else None
    b_scale = operands.b_scale if b.dtype in FP8_TYPES else None
    ctx.save_for_backward(a if needs_a else None, b, a_scale, b_scale)
    ctx.dtype, (ctx.ranks, ctx.group) = operands.wide_type(), inputs[-2:]
    ctx.others = len(inputs) - len(_Gradients._fields)


def _define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[[_Saved, torch.Tensor], _Gradients],
) -> Any:
    def on_operands(function: Callable[..., Any]) -> Callable[..., Any]:
        count = len(Operands._fields)
        return lambda *arguments: function(Operands(*arguments[:count]), *arguments[count:])

    def gradients(ctx: Any, gradient: torch.Tensor | None, *_: None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("te-overlap: these ops have no second derivative (create_graph)")
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        operands, wanted = Operands(*ctx.saved_tensors), ctx.needs_input_grad[:2]
        saved = _Saved(operands, ctx.dtype, ctx.ranks, ctx.group, *wanted)
        return (*backward(saved, gradient.to(ctx.dtype)), *[None] * ctx.others)

    op = getattr(torch.ops.te_overlap, _LIBRARY.define(schema)).default
    torch.library.register_kernel(op, ("cuda", "cpu"), on_operands(run), lib=_LIBRARY)
    torch.library.register_fake(op, on_operands(fake), lib=_LIBRARY)
    torch.library.register_autograd(op, gradients, setup_context=_save, lib=_LIBRARY)
    return op


all_gather_matmul = _define(
    f"all_gather_matmul({_OPERANDS}, bool keep_gathered, {_GROUP}) -> (Tensor, Tensor)",
    _gather,
    _gather_fake,
    _gather_backward,
)
matmul_reduce_scatter = _define(
    f"matmul_reduce_scatter({_OPERANDS}, {_GROUP}) -> Tensor",
    _scatter,
    _scatter_fake,
    _scatter_backward,
)
matmul_all_reduce = _define(
    f"matmul_all_reduce({_OPERANDS}, {_GROUP}) -> Tensor", _reduce, _reduce_fake, _reduce_backward
)
