"""Takes over TE's autograd functions, for the calls that rust/linear serves.

A module's forward puts all that a call depends on into one dataclass, and gives that to the
function. Whatever is not served goes on to TE's own function. All ranks have the same arguments, so
they decide alike. This is the only file of the package that knows TE.
"""

import functools
import os
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from types import ModuleType
from typing import Any, NamedTuple

import torch
import transformer_engine
from torch import Tensor
from transformer_engine.pytorch import distributed, graph, jit, utils
from transformer_engine.pytorch.module import _common, base, layernorm_linear, layernorm_mlp, linear
from transformer_engine.pytorch.quantization import FP8GlobalStateManager
from transformer_engine.pytorch.tensor.float8_tensor import (
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8Tensor,
)

from .. import buffers, guard, rules
from . import megatron, moves
from .passes import DTYPES, Activation, Cast, Fp8, Layer, Linear, Norm, Swiglu, can_gate

# The most kinds of call that a buffer remembers. Each count of tokens is another.
_MAX_KINDS = 1024
# How many tensors a linear keeps for `Layer.backward`, and the place of its saved block.
_KEPT, _SAVED_BLOCK = 6, 4
_MODES = base.UserBufferQuantizationMode.NONE, base.UserBufferQuantizationMode.FP8
# TE's norms then give no amax, and size their workspace in another way.
_CUDNN_NORMS = ("NVTE_NORM_FWD_USE_CUDNN", "NVTE_NORM_BWD_USE_CUDNN")
_FP8_NAMES = {7: "e4m3", 8: "e5m2"}
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_ACTIVATIONS = {
    name: Activation(function, is_gated)
    for function, gated in (("gelu", "geglu"), ("relu", "reglu"), ("silu", "swiglu"))
    for name, is_gated in ((function, False), (gated, True))
}
_COLUMN = {"ub_overlap_ag_fprop", "ub_bulk_dgrad", "ub_bulk_wgrad"}
_FROZEN_COLUMN = {"ub_overlap_ag_fprop", "ub_overlap_rs_dgrad"}
_ROW = {"ub_overlap_rs_fprop", "ub_overlap_ag_dgrad"}
_MLP = {"ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad", "ub_bulk_wgrad"}

# TE's arguments that must be unset, and the others that decide how a call is served.
_UNSERVED = (
    "debug cpu_offloading fp8_calibration backward_override fsdp_group is_fsdp2 symmetric_ar_type"
)
_RETURNS_NORM = "return_layernorm_output return_layernorm_output_gathered"
_QUANTIZED_RESULTS = "{0}output_quantizer {0}grad_input_quantizer {0}grad_weight_quantizer"
_SETTINGS = (
    "activation_dtype fp8 tp_size sequence_parallel is_grad_enabled fuse_wgrad_accumulation "
    "dgrad_use_split_accumulator wgrad_use_split_accumulator"
)
_NORM_SETTINGS = "normalization eps zero_centered_gamma fwd_ln_sm_margin bwd_ln_sm_margin"
_tensor_facts = attrgetter("__class__", "dtype", "shape", "device", "requires_grad")
_current_scaling = attrgetter("amax_epsilon", "force_pow_2_scales")


class _Function:
    """One of TE's three autograd functions.

    In the *common order* the tensors are the input, gamma, beta, and then each linear's weight and
    bias. `places` has the place there of each tensor that the function takes.
    """

    def __init__(
        self, places: Sequence[int], prefixes: Sequence[str], unserved: str, settings: str
    ) -> None:
        self.is_mlp, self.input = len(prefixes) > 1, places.index(0)
        self.flags = rules.MLP_FLAGS if self.is_mlp else rules.LINEAR_FLAGS
        self.in_common_order = itemgetter(
            *(places.index(it) if it in places else -1 for it in range(7))
        )
        self.in_own_order = itemgetter(*places)
        results = [_QUANTIZED_RESULTS.format(prefix) for prefix in prefixes]
        self.quantized_results = attrgetter(*" ".join(results).split())
        self.unserved = attrgetter(*f"{_UNSERVED} {unserved}".split())
        self.settings = attrgetter(*f"{_SETTINGS} {settings}".split(), *self.flags)
        # For each linear: three quantizers, and the cached FP8 weight.
        fp8_state = (
            "input_quantizer",
            "weight_quantizer",
            "grad_output_quantizer",
            "weight_workspace",
        )
        self.fp8_states = [attrgetter(*(prefix + it for it in fp8_state)) for prefix in prefixes]


_LINEAR = _Function((3, 0, 4), [""], "custom", "ub_name parallel_mode save_original_input")
_NORM_LINEAR = _Function(range(5), [""], _RETURNS_NORM, f"ub_name parallel_mode {_NORM_SETTINGS}")
_NORM_MLP = _Function(
    range(7),
    ["fc1_", "fc2_"],
    f"{_RETURNS_NORM} activation_params checkpoint gemm_gelu_fusion fc2_bias",
    f"activation bias_gelu_fusion set_parallel_mode {_NORM_SETTINGS}",
)


class _Kind(NamedTuple):
    """How all calls with the same settings and shapes are served."""

    names: Sequence[str]
    """Of its linears."""
    linears: Sequence[Linear]
    """None of them if the call takes TE's path, where another count of tokens might not."""
    may_hold: bool
    """Whether the last linear's wgrad may be held back, if its weight is under Megatron's DDP."""
    has_own_gelu: bool = False
    """TE adds this GELU's bias in a compiled function, which runs between the two linears."""
    has_swiglu: bool = False
    """The GEMMs of the two linears apply their activation."""


def _cast(quantizer: Any) -> Cast | None:
    if type(quantizer) is Float8CurrentScalingQuantizer:
        return Cast(_FP8_NAMES[quantizer.dtype], _current_scaling(quantizer))
    return Cast(_FP8_NAMES[quantizer.dtype], None) if type(quantizer) is Float8Quantizer else None


def _fp8_facts(state: Sequence[Any], weight: Tensor) -> tuple[Any, ...]:
    """A linear's three casts, any type that its weight has in FP8, and its fprop's accumulation."""
    of_input, of_weight, of_gradient, cached = state
    cast_weight = weight if type(weight) is Float8Tensor else cached
    forward_gemm = getattr(FP8GlobalStateManager.get_fp8_recipe(), "fp8_gemm_fprop", None)
    return (
        *map(_cast, (of_input, of_weight, of_gradient or of_input)),
        None if cast_weight is None else getattr(cast_weight, "_fp8_dtype", 0),
        forward_gemm.use_split_accumulator if forward_gemm else base._2X_ACC_FPROP,
    )


def _fp8(args: Any, facts: tuple[Any, ...], weight: Tensor) -> Fp8 | None:
    """None for a recipe that is not served."""
    of_input, of_weight, of_gradient, weight_type, splits_forward = facts
    if (
        None in facts[:3]
        or any(size % 16 for size in weight.shape)
        or utils.is_non_tn_fp8_gemm_supported()
    ):
        return None
    if weight_type is not None and _FP8_NAMES.get(weight_type) != of_weight.dtype:
        return None
    splits = splits_forward, args.dgrad_use_split_accumulator, args.wgrad_use_split_accumulator
    recasts_input = bool(of_input.current_scaling and getattr(args, "save_original_input", False))
    return Fp8(of_input, of_gradient, of_weight.dtype, splits, recasts_input)


def _mlp_activation(args: Any) -> Activation | None:
    """None where TE rounds it once less: in a GEMM's epilogue, or along with a cast."""
    activation = _ACTIVATIONS.get(args.activation)
    is_in_epilogue = args.activation == "gelu" and not (args.fp8 or args.bias_gelu_fusion)
    is_in_cast = (
        type(args.fc2_input_quantizer) is Float8Quantizer and activation and not activation.is_gated
    )
    return None if is_in_epilogue or is_in_cast or not args.set_parallel_mode else activation


def _new_kind(
    function: _Function, args: Any, tensors: Sequence[Any], fp8_facts: Sequence[Any]
) -> _Kind | None:
    x, dtype, ranks = tensors[0], args.activation_dtype, args.tp_size
    is_plain = type(x) in _PLAIN_TENSORS and x.dim() > 1 and dtype in DTYPES
    are_alike = all(it is None or (it.dtype, it.device) == (dtype, x.device) for it in tensors)
    if not (is_plain and are_alike and args.sequence_parallel):
        return None
    norm = None
    if tensors[1] is not None:
        margins = args.fwd_ln_sm_margin, args.bwd_ln_sm_margin
        norm = Norm(args.normalization == "RMSNorm", args.eps, args.zero_centered_gamma, margins)
    flags = {flag for flag in function.flags if getattr(args, flag)}
    has_own_gelu = has_swiglu = False
    parts: list[tuple[str, bool, Norm | Activation | None]]
    if not function.is_mlp:
        is_column = args.parallel_mode == "column"
        parts, served_flags = [(args.ub_name, is_column, norm)], _COLUMN if is_column else _ROW
    elif activation := _mlp_activation(args):
        has_own_gelu, served_flags = args.bias_gelu_fusion, _MLP
        is_swiglu = args.activation == "swiglu" and not has_own_gelu
        has_swiglu = is_swiglu and tensors[4] is None and can_gate(tensors[3])
        is_apart = has_own_gelu or has_swiglu
        parts = [("fc1", True, norm), ("fc2", False, None if is_apart else activation)]
    else:
        return None

    made, shape = [], tuple(x.shape)
    for index, (name, is_column, prologue) in enumerate(parts):
        weight = tensors[3 + 2 * index]
        fp8 = _fp8(args, fp8_facts[index], weight) if args.fp8 else None
        is_trained = args.is_grad_enabled and weight.requires_grad
        # The rules have moved a frozen layer's sum to its dgrad, and to the buffer of that name.
        sums_with_dgrad = is_column and not is_trained and flags == _FROZEN_COLUMN
        sum_ = "wgrad" if is_column and not sums_with_dgrad else "dgrad"
        uses = "fprop", "dgrad" if is_trained else sum_, sum_
        used = [base._ub_communicators.get((f"{name}_{use}", _MODES[args.fp8])) for use in uses]
        width = shape[-1] >> bool(index and activation and activation.is_gated)
        is_served = (
            (type(weight) in _PLAIN_TENSORS or (fp8 and type(weight) is Float8Tensor))
            and weight.shape[1:] == (width,)
            and (fp8 or not args.fp8)
            and all(getattr(buffer, "shape", None) for buffer in used)
        )
        if not is_served:
            return None
        if (sums_with_dgrad or flags == served_flags) and (is_column or shape[0] % ranks == 0):
            shape = (*shape[:-1], width if has_swiglu else shape[-1])
            made.append(Linear(is_column, ranks, shape, weight, is_trained, prologue, fp8, used))
        shape = (shape[0] * ranks, *shape[1:-1], weight.shape[0])
    names = [name.removesuffix(rules.BORROWED) for name, _, _ in parts]
    may_hold = is_trained and args.fuse_wgrad_accumulation and not is_column
    return _Kind(names, made, may_hold, has_own_gelu, has_swiglu)


def _kind_of(function: _Function, args: Any, tensors: Sequence[Any]) -> _Kind | None:
    """None if the call is not served, whatever its count of tokens."""
    name = "fc1" if function.is_mlp else args.ub_name
    buffer = base._ub_communicators.get((f"{name}_fprop", _MODES[args.fp8]))
    if not getattr(buffer, "shape", None) or not guard.is_known_buffers_group(
        args.tp_group, args.tp_size
    ):
        return None
    for value in function.unserved(args):
        if value is not None and value is not False:
            return None
    if args.wgrad_store is not None and args.wgrad_store.delay_wgrad_compute():
        return None
    weights = tensors[3:6:2] if function.is_mlp else tensors[3:4]
    for weight in weights:
        # Megatron's FSDP and its sharded weights have their own ways to a gradient.
        marks = vars(weight)
        if "__fsdp_param__" in marks or marks.get("is_distributed_weight"):
            return None
        if not (args.fp8 or weight.is_contiguous()):
            return None
    fp8_facts: Sequence[Any] = ()
    if args.fp8:
        fp8_facts = tuple(
            [
                _fp8_facts(state(args), it)
                for state, it in zip(function.fp8_states, weights, strict=True)
            ]
        )
    key = (
        function.settings(args),
        fp8_facts,
        *[it if it is None else _tensor_facts(it) for it in tensors],
    )
    kinds: dict[Any, _Kind | None] = buffer.shape.kinds_of_call
    try:
        kind = kinds[key]
    except KeyError:
        if len(kinds) >= _MAX_KINDS:
            kinds.clear()
        kind = kinds[key] = _new_kind(function, args, tensors, fp8_facts)
    # `fp8_buf` quantizes the results only of calls that fit their buffer.
    if kind and (any(function.quantized_results(args)) or not tensors[0].is_contiguous()):
        return kind._replace(linears=())
    return kind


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
    function: _Function,
    kind: _Kind,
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
    y, kept = layers[0].run(args, states[0], x, weight, vectors, function is _LINEAR, gate_up)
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


def _outputs(function: _Function, layers: Sequence[_Projection], y: Tensor) -> tuple[Any, ...]:
    """What TE's function returns: any norm's result, which is not served, and new FP8 weights."""
    new = [vars(layer).pop("new_workspace", None) for layer in layers]
    return (y, *new) if function is _LINEAR else (y, None, *new)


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


def _take_over(
    module: ModuleType, te_class: Any, function: _Function, names: Sequence[str]
) -> None:
    te_apply, te_forward = te_class.apply, te_class.forward

    def examine(inputs: Sequence[Any]) -> tuple[_Kind | None, Sequence[Any]]:
        """`inputs` are the function's tensors, and then its other arguments."""
        args, tensors = inputs[-1], function.in_common_order((*inputs, None))
        has_buffers = base._ub_communicators and (function.is_mlp or args.ub_name)
        return _kind_of(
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
        (linear, linear._Linear, _LINEAR, ()),
        (layernorm_linear, layernorm_linear._LayerNormLinear, _NORM_LINEAR, norm),
        (layernorm_mlp, layernorm_mlp._LayerNormMLP, _NORM_MLP, (*norm, "_act_func")),
    ):
        stem = module.__name__.rpartition(".")[2]
        if "apply" not in vars(te_class):
            passes = f"_{stem}_forward_impl", f"_{stem}_backward_impl"
            _take_over(module, te_class, function, (*skipped, *passes))
    buffers.rebind("get_ub", _vacating(base.get_ub))
    buffers.rebind("initialize_ub", _finding_megatron(base.initialize_ub))
    megatron.install()
