"""Lets the linears of Megatron's MLP apply the SwiGLU that it calls between them.

Megatron's own forward still runs. fc1 writes the SwiGLU's result beside its output, and Megatron's
function returns that. fc2's autograd node then leads straight to fc1's. So nothing else may use
the two tensors in between, or wait for their gradients.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _has_any_global_hook

from . import moves
from .passes import Layer, Swiglu

_LINEARS = "megatron.core.extensions.transformer_engine"
# The forward hooks of these modules leave the tensors alone. DDP's waits for the parameters, and
# TE's notes which modules run in the warm-up of a CUDA graph.
_HARMLESS_HOOKS = (
    "megatron.core.distributed.distributed_data_parallel",
    "transformer_engine.pytorch.graph",
)
# Megatron's own function would run anyway under these settings, which older releases may lack.
_OTHER_ACTIVATIONS = (
    "add_bias_linear",
    "activation_func_fp8_input_store",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
)


class _Mlp(threading.local):
    """The forward call of an MLP that is under way."""

    awaits_fc1 = False
    swiglu: Swiglu | None = None
    gate_up: Tensor | None = None
    result: Tensor | None = None


_mlp = _Mlp()


def join(layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor | None:
    """Enters a linear's forward call. For fc2, returns the tensor that gets `x`'s gradient."""
    if _mlp.awaits_fc1:
        _mlp.awaits_fc1 = False
        if layer.linear.can_gate and bias is None:
            _mlp.swiglu = layer.swiglu = Swiglu(layer.linear)
    elif x is _mlp.result and not layer.linear.is_column:
        layer.swiglu = _mlp.swiglu
        return _mlp.gate_up
    return None


class _Known(torch.autograd.Function):  # type: ignore[misc]
    """A SwiGLU whose result is there. Its backward runs only if fc2 has taken TE's path."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, known: tuple[Tensor, Callable[..., Tensor]]) -> Tensor:
        # It is not saved, since a hook would then offload it a second time.
        ctx.gate_up, (result, ctx.swiglu) = gate_up, known
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gate_up = ctx.gate_up.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(ctx.swiglu(gate_up, None), gate_up, gradient)[0], None


_known = moves.applier(_Known)


def _wrap_swiglu(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def swiglu(gate_up: Tensor, bias: Tensor | None, *options: Any, **named: Any) -> Tensor:
        made = not is_dynamo_compiling() and _mlp.swiglu and _mlp.swiglu.take()
        is_plain = bias is None and not any(options) and not any(named.values())
        if not (made and made[0] is gate_up and is_plain):
            return original(gate_up, bias, *options, **named)
        _mlp.gate_up, _mlp.result = gate_up, _known(gate_up, (made[1], original))
        return _mlp.result

    return swiglu


def _is_megatrons(function: Any) -> bool:
    """False if a tool or a user has put other code in its place."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("megatron.core.")


def _is_unwatched(linear: Any) -> bool:
    """Whether only Megatron's own code sees what goes into the module and comes out."""
    hooks = (*linear._forward_pre_hooks.values(), *linear._forward_hooks.values())
    return (
        type(linear).__module__ == _LINEARS
        and _is_megatrons(linear.forward)
        and not (linear._backward_hooks or linear._backward_pre_hooks)
        and all(getattr(hook, "__module__", "") in _HARMLESS_HOOKS for hook in hooks)
    )


def _wrap_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = self.config
        if is_dynamo_compiling() or not (
            self.activation_func is torch.nn.functional.silu
            and config.gated_linear_unit
            and config.bias_activation_fusion
            and not any(map(vars(config).get, _OTHER_ACTIVATIONS))
            and _is_unwatched(self.linear_fc1)
            and _is_unwatched(self.linear_fc2)
            and not (_has_any_global_hook() or torch.is_anomaly_enabled())
        ):
            return original(self, *args, **kwargs)
        _mlp.awaits_fc1 = True
        try:
            return original(self, *args, **kwargs)
        finally:
            if _mlp.swiglu:
                _mlp.swiglu.take()
            vars(_mlp).clear()

    return forward


def install() -> None:
    """Does nothing until Megatron has been imported, and nothing the second time."""
    module: Any = sys.modules.get("megatron.core.transformer.mlp")
    if hasattr(module, "MLP") and hasattr(module, "bias_swiglu_impl"):
        _wrap(module)


@functools.cache
def _wrap(module: Any) -> None:
    if _is_megatrons(module.bias_swiglu_impl) and _is_megatrons(module.MLP.forward):
        module.bias_swiglu_impl = _wrap_swiglu(module.bias_swiglu_impl)
        module.MLP.forward = _wrap_forward(module.MLP.forward)
