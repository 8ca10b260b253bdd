"""Takes over TE's autograd functions for the calls that `kinds` serves. Others stay TE's."""

import functools
import os
from collections.abc import Callable, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any

import torch
import transformer_engine
from torch import Tensor
from transformer_engine.pytorch import distributed, graph, jit
from transformer_engine.pytorch.module import _common, base, layernorm_linear, layernorm_mlp, linear
from transformer_engine.pytorch.quantization import FP8GlobalStateManager
from transformer_engine.pytorch.tensor.float8_tensor import Float8Quantizer, Float8Tensor

from .. import buffers
from . import megatron, moves
from .kinds import LINEAR, NORM_LINEAR, NORM_MLP, Function, Kind, kind_of
from .passes import Layer, Swiglu

# How many tensors a linear keeps for `Layer.backward`, and the place of its saved block.
_KEPT, _SAVED_BLOCK = 6, 4
# TE's norms then give no amax, and size their workspace in another way.
_CUDNN_NORMS = ("NVTE_NORM_FWD_USE_CUDNN", "NVTE_NORM_BWD_USE_CUDNN")


class _Projection(Layer):
    """One of a call's linears, with TE's FP8 state and `main_grad`."""

    new_workspace = None

    def run(
        self,
        args: Any,
        state: Any,
        x: Tensor,
        parameter: Tensor,
        vectors: Sequence[Any],
        is_linear: bool,
        gate_up: Tensor | None,
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """The output, and the tensors for the backward pass. `state` reads the FP8 state."""
        self.parameter, self.needs_dbias = (
            parameter,
            vectors[2] is not None and vectors[2].requires_grad,
        )
        self.has_main_grad, self.is_first = args.fuse_wgrad_accumulation, args.is_first_microbatch
        weight = for_dgrad = parameter
        scale_inv = scaler = None
        if args.fp8:
            of_input, of_weight, of_gradient, cached = state(args)
            if type(of_input) is Float8Quantizer:
                scaler, self.gradient_scaler = of_input, of_gradient
            # Only te.Linear caches the transpose that a recomputation will want.
            needs_transpose = args.is_grad_enabled or (
                is_linear
                and distributed.is_fp8_activation_recompute_enabled()
                and not distributed.in_fp8_activation_recompute_phase()
            )
            cast = self._cast_weight(args, of_weight, cached, needs_transpose)
            weight, for_dgrad, scale_inv = cast._data, cast._transpose, cast._scale_inv
        y, saved = self.forward(x, weight, scale_inv, vectors, scaler)
        # A SwiGLU's result has a node of its own, which would keep `gate_up` from being offloaded.
        kept_x = (x if gate_up is None else x.detach()) if self.linear.needs_x else None
        return y, (kept_x, for_dgrad, scale_inv, vectors[0], saved, gate_up)

    def _cast_weight(self, args: Any, quantizer: Any, cached: Any, needs_transpose: bool) -> Any:
        if type(self.parameter) is Float8Tensor:
            quantizer = self.parameter._quantizer
        else:
            quantizer.set_usage(rowwise=True, columnwise=needs_transpose)
        cast, self.new_workspace = base.quantize_weight(
            tensor=self.parameter,
            quantizer=quantizer,
            workspace=cached,
            update_workspace=self.is_first is None or self.is_first,
            skip_update_flag=args.skip_fp8_weight_update,
            workspace_dtype=args.activation_dtype,
            cache=args.cache_weight,
        )
        if cast._data is None or (args.is_grad_enabled and cast._transpose_invalid):
            cast.update_usage(rowwise_usage=True, columnwise_usage=args.is_grad_enabled or None)
        return cast

    def gradients(self, dy: Tensor, kept: Sequence[Any]) -> tuple[Any, ...]:
        """Those of the input, gamma, beta, the weight and the bias."""
        weight, target, dweight = self.parameter, None, None
        if self.linear.is_trained and not self.has_main_grad:
            dweight = dy.new_empty(self.linear.weight_shape)
            target = dweight, False
        elif self.linear.is_trained:
            marks = vars(weight)
            target = weight.main_grad, not (self.is_first or marks.get("overwrite_main_grad"))
            # Megatron's DDP needs some gradient, so that its hook runs.
            if "grad_added_to_main_grad" in marks:
                marks["grad_added_to_main_grad"] = True
                dweight = base.get_dummy_wgrad(
                    self.linear.weight_shape,
                    self.linear.dtype,
                    zero=marks.get("zero_out_wgrad", False),
                    zero_tensor=marks.get("zero_tensor_dummy_wgrad", False),
                )
        dx, dgamma, dbeta, dbias = self.backward(dy, kept, target, self.needs_dbias)
        return dx, dgamma, dbeta, self.hand_over(dweight), dbias


def _forward(
    function: Function,
    kind: Kind,
    layers: Sequence[_Projection],
    args: Any,
    tensors: Sequence[Any],
    gate_up: Tensor | None,
) -> tuple[Tensor, tuple[Any, ...]]:
    """The output, and `_KEPT` tensors to save for each linear. The GELU's two come last.

    If the input is the SwiGLU of Megatron's fc1, `gate_up` is that linear's output.
    """
    (x, gamma, beta, weight, bias, second_weight, _), states = tensors, function.fp8_states
    vectors = gamma, beta, None if kind.has_own_gelu else bias
    if kind.has_swiglu:
        layers[0].swiglu = layers[1].swiglu = Swiglu(layers[0].linear)
    y, kept = layers[0].run(args, states[0], x, weight, vectors, function is LINEAR, gate_up)
    if not function.is_mlp:
        return y, kept
    inner, for_gelu = (jit.bias_gelu_fused(y, bias), (y, bias)) if kind.has_own_gelu else (y, ())
    gate_up, inner = (layers[0].swiglu and layers[0].swiglu.take()) or (None, inner)
    y, more = layers[1].run(args, states[1], inner, second_weight, (None,) * 3, False, gate_up)
    return y, (*kept, *more, *for_gelu)


def _gradients(layers: Sequence[_Projection], dy: Tensor, kept: Sequence[Any]) -> tuple[Any, ...]:
    if len(layers) == 1:
        return layers[0].gradients(dy, kept)
    of_fc1, of_fc2, of_gelu = kept[:_KEPT], kept[_KEPT : 2 * _KEPT], kept[2 * _KEPT :]
    dinner, _, _, dsecond, _ = layers[1].gradients(dy, of_fc2)
    if not of_gelu:
        return *layers[0].gradients(dinner, of_fc1), dsecond, None
    dbias, dinner = jit.bgrad_dgelu_fused(dinner, *of_gelu)
    return *layers[0].gradients(dinner, of_fc1)[:4], dbias, dsecond, None


def _outputs(function: Function, layers: Sequence[_Projection], y: Tensor) -> tuple[Any, ...]:
    """What TE's function returns: any norm's result, which is not served, and new FP8 weights."""
    new = [vars(layer).pop("new_workspace", None) for layer in layers]
    return (y, *new) if function is LINEAR else (y, None, *new)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """It takes the tensors in TE's order, so that their hooks run in one order on both paths."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> Tensor:
        """The last input is the token of `moves.pair`, or None."""
        ctx.function, _, ctx.layers, args, _, _ = call
        y, kept = _forward(*call)
        ctx.save_for_backward(*kept)
        for index, layer in enumerate(ctx.layers):
            layer.enter(ctx, kept[_KEPT * index + _SAVED_BLOCK])
        # The first FP8 module of a forward pass updates the scales at the end of the backward pass.
        ctx.updates_scales = (
            args.fp8 and any(ctx.needs_input_grad) and _common.check_fp8_reduce_and_update()
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        try:
            gradients = _gradients(ctx.layers, dy, ctx.saved_tensors)
        except BaseException as error:
            buffers.count_refusal(error)
            raise
        if ctx.updates_scales and not graph.is_graph_capturing():
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)
        return None, *ctx.function.in_own_order(gradients), None


_run_node = moves.applier(_Node)


def _patch_detector(module: ModuleType, function: Any, names: Sequence[str]) -> Callable[[], bool]:
    """Tells whether a tool has replaced any code that a served call would skip."""
    in_module, in_class = vars(module), vars(function)
    of_module, of_class = itemgetter(function.__name__, *names), itemgetter("forward", "backward")
    expected = of_module(in_module), of_class(in_class)
    folder = os.path.dirname(transformer_engine.__file__)
    skipped = *expected[0][1:], function.forward.__wrapped__, function.backward
    files = [getattr(getattr(it, "__code__", None), "co_filename", "") for it in skipped]
    if not all(file.startswith(folder) for file in files):
        return lambda: True
    return lambda: (of_module(in_module), of_class(in_class)) != expected


def _take_over(module: ModuleType, te_class: Any, function: Function, names: Sequence[str]) -> None:
    te_apply, te_forward = te_class.apply, te_class.forward

    def examine(inputs: Sequence[Any]) -> tuple[Kind | None, Sequence[Any]]:
        """`inputs` are the function's tensors, and then its other arguments."""
        args, tensors = inputs[-1], function.in_common_order((*inputs, None))
        has_buffers = base._ub_communicators and (function.is_mlp or args.ub_name)
        return kind_of(
            function, args, tensors
        ) if has_buffers and not is_patched() else None, tensors

    def apply(*inputs: Any) -> Any:
        kind, tensors = examine(inputs)
        if kind is None:
            return te_apply(*inputs)
        *own, args = inputs
        layers, weight = (
            [_Projection(it) for it in kind.linears],
            tensors[5 if function.is_mlp else 3],
        )
        if function.is_mlp:
            moves.pair(kind.names[0], layers[0] if layers else None, tensors[3], False)
        # Megatron's DDP is known to read main_grad only in the weight's hook.
        may_hold = kind.may_hold and "grad_added_to_main_grad" in vars(weight)
        token = moves.pair(kind.names[-1], layers[-1] if layers else None, weight, may_hold)
        if layers:
            gate_up = megatron.join(layers[0], tensors[0], tensors[4])
            if gate_up is not None:
                own[function.input] = gate_up
            call = function, kind, layers, args, tensors, gate_up
            return _outputs(function, layers, _run_node(call, *own, token))
        if token is not None:
            own[function.input] = moves.tie(own[function.input], token)
        return te_apply(*own, args)

    @functools.wraps(te_forward)
    def forward(ctx: Any, *inputs: Any) -> Any:
        """Under no_grad TE calls this, with no context."""
        kind, tensors = examine(inputs) if ctx is None else (None, ())
        if not (kind and kind.linears):
            return te_forward(ctx, *inputs)
        layers = [_Projection(it) for it in kind.linears]
        megatron.join(layers[0], tensors[0], tensors[4])
        y, _ = _forward(function, kind, layers, inputs[-1], tensors, None)
        return _outputs(function, layers, y)

    te_class.apply, te_class.forward = staticmethod(apply), staticmethod(forward)
    is_patched = _patch_detector(module, te_class, (*names, "general_gemm", "quantize_weight"))


def _vacating(get_ub: Callable[..., Any]) -> Callable[..., Any]:
    """Each use of a buffer on TE's own path starts with this function."""

    @functools.wraps(get_ub)
    def wrapper(name: str, use_fp8: bool) -> Any:
        buffer = get_ub(name, use_fp8)
        if shape := getattr(buffer, "shape", None):
            shape.vacate()
        return buffer

    return wrapper


def _finding_megatron(initialize_ub: Callable[..., None]) -> Callable[..., None]:
    """Megatron imports TE before it has defined its MLP."""

    @functools.wraps(initialize_ub)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        megatron.install()
        initialize_ub(*args, **kwargs)

    return wrapper


def install() -> None:
    if any(os.environ.get(name, "0") != "0" for name in _CUDNN_NORMS):
        return
    norm = ("apply_normalization",)
    for module, te_class, function, skipped in (
        (linear, linear._Linear, LINEAR, ()),
        (layernorm_linear, layernorm_linear._LayerNormLinear, NORM_LINEAR, norm),
        (layernorm_mlp, layernorm_mlp._LayerNormMLP, NORM_MLP, (*norm, "_act_func")),
    ):
        stem = module.__name__.rpartition(".")[2]
        if "apply" not in vars(te_class):
            passes = f"_{stem}_forward_impl", f"_{stem}_backward_impl"
            _take_over(module, te_class, function, (*skipped, *passes))
    buffers.rebind("get_ub", _vacating(base.get_ub))
    buffers.rebind("initialize_ub", _finding_megatron(base.initialize_ub))
    megatron.install()
