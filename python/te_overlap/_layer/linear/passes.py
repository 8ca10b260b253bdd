"""Gives the passes of a linear their tensors."""

import math
from collections.abc import Sequence
from ctypes import addressof
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import moves, native
from .native import Kind

DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Norm(NamedTuple):
    is_rms: bool
    epsilon: float
    zero_centered_gamma: bool
    sm_margins: tuple[int, int]


class Activation(NamedTuple):
    function: str
    is_gated: bool


class Cast(NamedTuple):
    dtype: str
    current_scaling: tuple[float, bool] | None
    """The least amax, and whether scales are powers of two. None for delayed scaling."""


class Fp8(NamedTuple):
    input: Cast
    gradient: Cast
    weight: str
    split_accumulation: tuple[bool, bool, bool]
    recasts_input: bool


def _cast(cast: Cast) -> dict[str, Any]:
    if cast.current_scaling is None:
        return {"dtype": cast.dtype, "scaling": "delayed"}
    current = dict(zip(("epsilon", "is_power_of_two"), cast.current_scaling, strict=True))
    return {"dtype": cast.dtype, "scaling": {"current": current}}


def can_gate(weight: Tensor) -> bool:
    """A SwiGLU takes each half of a linear's output in vectors of eight."""
    return bool(weight.shape[0] % 16 == 0)


class Linear:
    """What all calls of a linear share, if they have one shape. A buffer is one with a `Shape`."""

    def __init__(
        self,
        is_column: bool,
        ranks: int,
        x_shape: Sequence[int],
        weight: Tensor,
        is_trained: bool,
        prologue: Norm | Activation | None,
        fp8: Fp8 | None,
        buffers: Sequence[Any],
    ) -> None:
        """`buffers` are for the forward pass, the backward pass's gather, and its sum."""
        self.is_column, self.is_trained, self.is_fp8 = is_column, is_trained, fp8 is not None
        self.dtype, self.device, self.weight_shape = weight.dtype, weight.get_device(), weight.shape
        first = x_shape[0] * ranks if is_column else x_shape[0] // ranks
        self.x_shape, self.y_shape = x_shape, (first, *x_shape[1:-1], weight.shape[0])
        self.description = sizes = native.describe(
            parallelism="column" if is_column else "row",
            ranks=ranks,
            tokens=math.prod(x_shape[:-1]) * (ranks if is_column else 1),
            outputs=weight.shape[0],
            inputs=weight.shape[1],
            dtype=DTYPES[weight.dtype],
            prologue=prologue and {type(prologue).__name__.lower(): prologue._asdict()},
            fp8=fp8
            and fp8._asdict() | {"input": _cast(fp8.input), "gradient": _cast(fp8.gradient)},
            is_trained=is_trained,
        )
        self.needs_x = bool(prologue or sizes.recast or (is_trained and not fp8))
        self.can_gate = is_column and can_gate(weight)
        self.finds_amax = bool(fp8 and fp8.input.current_scaling)
        self.has_beta = isinstance(prologue, Norm) and not prologue.is_rms
        # The forward buffer keeps this object, which keeps the other buffers for a backward pass.
        forward, self.gather_buffer, self.sum_buffer = buffers
        described, objects = addressof(sizes), [it.shape.object for it in buffers]
        self.forward_words = described, forward.shape.object, forward.shape.object
        self.backward_words = described, *objects[1:]


class Swiglu:
    """The SwiGLU of one call of an MLP. fc1's forward pass applies it, and fc2's backward pass."""

    made: tuple[Tensor, Tensor] | None = None
    """fc1's output and its SwiGLU, until they are taken."""
    word: Tensor | None = None
    """In FP8, the `swiglu_word` of rust/linear."""
    gradient: Tensor | None = None
    """That of fc1's output, between the two backward passes."""

    def __init__(self, fc1: Linear) -> None:
        self.fc1, self.gradient_scaler = fc1, None

    def take(self) -> tuple[Tensor, Tensor] | None:
        made, self.made = self.made, None
        return made

    def word_for(self, dy: Tensor) -> int:
        """The word for fc1's backward pass, or 0 unless `dy` is as fc2's pass has left it."""
        made, self.gradient = self.gradient, None
        if made is None or self.word is None:
            return 0
        if dy is made and not dy._version:
            return int(self.word.data_ptr())
        if self.gradient_scaler:
            raise RuntimeError(
                "te-overlap: the gradient of an MLP's gate and up was changed while it was in FP8. "
                "Use them in a forward hook of linear_fc1, which keeps that gradient in 16 bits"
            )
        return 0


class Layer(moves.Member):
    """One call of a linear. It keeps no activation: those go through autograd's saved tensors."""

    swiglu: Swiglu | None = None
    """The one that follows it if it is column-parallel, and else the one that makes its input."""
    gradient_scaler: Any = None
    """Under delayed scaling, it has the `scale` and `amax` of the output's gradient."""

    def __init__(self, linear: Linear) -> None:
        self.linear, self.stream = linear, native.current_stream(linear.device)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        weight_scale_inv: Tensor | None,
        vectors: Sequence[Tensor | None],
        scaler: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the saved block. `vectors` are gamma, beta and the bias.

        Under delayed scaling, `scaler` has the input's `scale` and `amax`.
        """
        linear, (gamma, beta, bias) = self.linear, vectors
        sizes, y, saved = linear.description, x.new_empty(linear.y_shape), None
        call = native.Call(*linear.forward_words)
        call.x, call.weight, call.y = x.data_ptr(), weight.data_ptr(), y.data_ptr()
        if sizes.saved:
            saved = moves.allocate(sizes.saved, x)
            call.saved = saved.data_ptr()
        if gamma is not None:
            call.gamma, call.beta = gamma.data_ptr(), 0 if beta is None else beta.data_ptr()
        if bias is not None:
            call.bias = bias.data_ptr()
        if weight_scale_inv is not None:
            call.weight_scale_inv = weight_scale_inv.data_ptr()
            _give_scales(call, scaler)
        if swiglu := self.swiglu:
            if linear.is_column:
                result = x.new_empty(*linear.y_shape[:-1], linear.y_shape[-1] // 2)
                swiglu.made, call.swiglu = (y, result), result.data_ptr()
                swiglu.word = x.new_empty(1, dtype=torch.float32) if linear.is_fp8 else None
                swiglu.gradient_scaler = self.gradient_scaler
            if swiglu.word is not None and swiglu.fc1.finds_amax:
                call.swiglu_word = swiglu.word.data_ptr()
        native.run(Kind.FORWARD, call, sizes.forward, self.stream)
        moves.counts["forward"] += 1
        return y, saved

    def backward(
        self,
        dy: Tensor,
        kept: Sequence[Any],
        target: tuple[Tensor, bool] | None,
        needs_dbias: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of the input, gamma, beta and the bias.

        `kept` are the input, the weight or in FP8 its transpose, its `scale_inv`, gamma, the saved
        block, and the input of any SwiGLU ahead of it. The first gradient is then of that input.
        Under delayed scaling its bytes are FP8 and a transpose, which only fc1's pass can read.

        `target` gets the wgrad, and says whether that is added.
        """
        x, weight, weight_scale_inv, gamma, saved, gate_up = kept
        linear, swiglu, fc1 = self.linear, self.swiglu, None
        call = _backward_call(linear, self.gradient_scaler)
        if swiglu and linear.is_column:
            call.swiglu_word = swiglu.word_for(dy)
        dy, dx = dy.contiguous(), dy.new_empty(linear.x_shape if gate_up is None else gate_up.shape)
        if swiglu and not linear.is_column:
            gate_up, fc1 = gate_up.contiguous(), _backward_call(swiglu.fc1, swiglu.gradient_scaler)
            fc1.y, swiglu.gradient = gate_up.data_ptr(), dx
            fc1.swiglu_word = 0 if swiglu.word is None else swiglu.word.data_ptr()
            moves.counts["SwiGLU"] += 1
        call.weight, call.y, call.dx = weight.data_ptr(), dy.data_ptr(), dx.data_ptr()
        dgamma = dbeta = dbias = dweight = recast = None
        if x is not None:
            call.x = x.data_ptr()
        if saved is not None:
            call.saved = saved.data_ptr()
        if weight_scale_inv is not None:
            call.weight_scale_inv = weight_scale_inv.data_ptr()
        if linear.description.recast:
            recast = moves.allocate(linear.description.recast, dy)
            call.recast = recast.data_ptr()
        if gamma is not None:
            dgamma = torch.empty_like(gamma)
            call.gamma, call.dgamma = gamma.data_ptr(), dgamma.data_ptr()
        if linear.has_beta:
            dbeta = torch.empty_like(gamma)
            call.dbeta = dbeta.data_ptr()
        if target:
            dweight, call.accumulates = target
            call.dweight, call.dweight_is_fp32 = dweight.data_ptr(), self._is_fp32(dweight)
        if needs_dbias and dweight is not None and (self.gradient_scaler or not linear.is_fp8):
            dbias = (dy if linear.is_fp8 else dweight).new_empty(dy.shape[-1])
            call.dbias = dbias.data_ptr()
        elif needs_dbias:
            dbias = dy.sum(tuple(range(dy.dim() - 1)))
        self.run_backward(call, fc1, x, [dweight, saved, recast])
        return dx, dgamma, dbeta, dbias

    def _is_fp32(self, dweight: Tensor) -> bool:
        linear, dtype = self.linear, dweight.dtype
        fits = dweight.shape == linear.weight_shape and dweight.get_device() == linear.device
        if not (fits and dweight.is_contiguous() and dtype in (linear.dtype, torch.float32)):
            raise RuntimeError(
                f"te-overlap: main_grad must be a contiguous {list(linear.weight_shape)} of "
                f"{linear.dtype} or {torch.float32} on its weight's device, and is "
                f"{list(dweight.shape)} of {dtype} on {dweight.device} with strides "
                f"{dweight.stride()}"
            )
        return dtype is torch.float32


def _backward_call(linear: Linear, scaler: Any) -> Any:
    call = native.Call(*linear.backward_words)
    _give_scales(call, scaler)
    return call


def _give_scales(call: Any, scaler: Any) -> None:
    if scaler:
        call.scale, call.amax = scaler.scale.data_ptr(), scaler.amax.data_ptr()
