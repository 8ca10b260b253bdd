"""The autograd function that runs a module's passes."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .passes import Layer

Tensors = Sequence[Tensor | None]


class ModuleCall(Protocol):
    """One forward call of a module."""

    layers: Sequence[Layer]

    def forward(self, *tensors: Any) -> tuple[Tensor, Tensors]:
        """The output, and what `backward` needs. That has each layer's saved block last."""

    def backward(self, dy: Tensor, saved: Tensors) -> Tensors:
        """A gradient for each tensor that `forward` got."""


class Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: ModuleCall, *tensors: Tensor | None) -> Tensor:
        """The last of `tensors` is the token of `moves.pair`, or None."""
        y, saved = call.forward(*tensors[:-1])
        ctx.save_for_backward(*saved)
        ctx.call, node = call, weakref.ref(ctx)
        for layer in call.layers:
            layer.node = node
        # A hook may offload a saved tensor, or drop it until it is recomputed.
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
            call.layers[-1].saved = saved[-1] if call.layers[-1].is_column else None
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.backward(dy, ctx.saved_tensors), None
