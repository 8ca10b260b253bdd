"""Gives the passes of one call of a linear their tensors."""

import functools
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


class Weight(NamedTuple):
    """What the GEMMs read. In 16 bits both forms are the parameter."""

    for_forward: Tensor
    for_dgrad: Tensor | None
    scale_inv: Tensor | None


def _cast(cast: Cast) -> dict[str, Any]:
    if cast.current_scaling is None:
        return {"dtype": cast.dtype, "scaling": "delayed"}
    current = dict(zip(("epsilon", "is_power_of_two"), cast.current_scaling, strict=True))
    return {"dtype": cast.dtype, "scaling": {"current": current}}


@functools.lru_cache(4096)
def _describe(
    is_column: bool,
    ranks: int,
    tokens: int,
    weight_shape: torch.Size,
    dtype: torch.dtype,
    prologue: Norm | Activation | None,
    fp8: Fp8 | None,
    is_trained: bool,
) -> Any:
    return native.describe(
        parallelism="column" if is_column else "row",
        ranks=ranks,
        tokens=tokens,
        outputs=weight_shape[0],
        inputs=weight_shape[1],
        dtype=DTYPES[dtype],
        prologue=prologue and {type(prologue).__name__.lower(): prologue._asdict()},
        fp8=fp8 and fp8._asdict() | {"input": _cast(fp8.input), "gradient": _cast(fp8.gradient)},
        is_trained=is_trained,
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Layer(moves.Member):
    """One call of a linear. It keeps no activation: those go through autograd's saved tensors.

    A buffer is an object of TE's with a `Shape`. A subclass sets the attributes below.
    """

    ranks: int
    parameter: Tensor
    is_trained: bool
    prologue: Norm | Activation | None
    fp8: Fp8 | None = None
    forward_buffer: Any
    sum_buffer: Any = None
    """For a column-parallel layer's dgrad."""
    scalers: tuple[Any, Any] | None = None
    """Under delayed scaling, what has the `scale` and `amax` of the input and of the gradient."""

    def gradient_target(self) -> tuple[Tensor, bool, Tensor | None]:
        """Where the wgrad goes, whether it is added there, and what autograd gets for it."""
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """The output, and the tensors that `backward` needs."""
        self.shape, self.dtype, self.device = shape, dtype, device = x.shape, x.dtype, x.device
        is_column, ranks, weight_shape = self.is_column, self.ranks, self.parameter.shape
        tokens = x.numel() // shape[-1] * (ranks if is_column else 1)
        self.description = description = _describe(
            is_column, ranks, tokens, weight_shape, dtype, self.prologue, self.fp8, self.is_trained
        )
        first = shape[0] * ranks if is_column else shape[0] // ranks
        y = torch.empty((first, *shape[1:-1], weight_shape[0]), dtype=dtype, device=device)
        saved = native.allocate(description.saved, device) if description.saved else None
        buffer = self.forward_buffer.shape.object
        call = native.Call(
            described=addressof(description),
            gather=buffer,
            sum=buffer,
            x=x.data_ptr(),
            weight=weight.for_forward.data_ptr(),
            weight_scale_inv=_address(weight.scale_inv),
            bias=_address(bias),
            gamma=_address(gamma),
            beta=_address(beta),
            y=y.data_ptr(),
            saved=_address(saved),
        )
        self._give_scales(call, 0)
        native.run(Kind.FORWARD, call, description.forward, device)
        moves.counts["forward"] += 1
        self.needs_dbias = bias is not None and bias.requires_grad
        needs_x = self.prologue or description.recast or (self.is_trained and self.fp8 is None)
        return y, (x if needs_x else None, weight.for_dgrad, weight.scale_inv, gamma, saved)

    def backward(
        self,
        dy: Tensor,
        x: Tensor | None,
        weight: Tensor,
        weight_scale_inv: Tensor | None,
        gamma: Tensor | None,
        saved: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of the input, gamma, beta, the weight and the bias."""
        dy, dtype, device, prologue = dy.contiguous(), self.dtype, self.device, self.prologue
        dx = torch.empty(self.shape, dtype=dtype, device=device)
        call = native.Call(
            described=addressof(self.description),
            gather=self.gather_buffer.shape.object,
            sum=self.sum_buffer.shape.object if self.is_column else 0,
            x=_address(x),
            weight=weight.data_ptr(),
            weight_scale_inv=_address(weight_scale_inv),
            y=dy.data_ptr(),
            dx=dx.data_ptr(),
            saved=_address(saved),
        )
        self._give_scales(call, 1)
        dgamma = dbeta = dweight = dbias = target = recast = None
        if self.description.recast:
            recast = native.allocate(self.description.recast, device)
            call.recast = recast.data_ptr()
        if gamma is not None:
            dgamma = torch.empty_like(gamma)
            dbeta = (
                None if isinstance(prologue, Norm) and prologue.is_rms else torch.empty_like(gamma)
            )
            call.gamma, call.dgamma, call.dbeta = (
                gamma.data_ptr(),
                dgamma.data_ptr(),
                _address(dbeta),
            )
        if self.is_trained:
            target, call.accumulates, dweight = self.gradient_target()
            self._check_target(target)
            call.dweight, call.dweight_is_fp32 = target.data_ptr(), target.dtype is torch.float32
        if self.needs_dbias and self.is_trained and (self.fp8 is None or self.scalers):
            dbias = torch.empty(dy.shape[-1], dtype=dtype, device=device)
            call.dbias = dbias.data_ptr()
        elif self.needs_dbias:
            dbias = dy.sum(tuple(range(dy.dim() - 1)))
        self.run_backward(call, x, (saved, target, recast))
        return dx, dgamma, dbeta, dweight, dbias

    def _give_scales(self, call: Any, index: int) -> None:
        if self.scalers:
            scaler = self.scalers[index]
            call.scale, call.amax = scaler.scale.data_ptr(), scaler.amax.data_ptr()

    def _check_target(self, target: Tensor) -> None:
        shape, dtypes = self.parameter.shape, (self.dtype, torch.float32)
        fits = target.shape == shape and target.dtype in dtypes and target.device == self.device
        if not (fits and target.is_contiguous()):
            raise RuntimeError(
                f"te-overlap: main_grad must be a contiguous {list(shape)} of {dtypes[0]} or "
                f"{dtypes[1]} on {self.device}, and is {list(target.shape)} of {target.dtype} on "
                f"{target.device} with strides {target.stride()}"
            )
