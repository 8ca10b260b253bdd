"""Takes over TE's autograd functions, for the calls that rust/linear serves.

A module's forward puts all that a call depends on into one dataclass, and gives that to the
function. Whatever is not served goes on to TE's own function. All ranks have the same arguments, so
they decide alike. This is the only file of the package that knows TE.
"""

import dataclasses
import functools
import os
import zlib
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from types import ModuleType
from typing import Any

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
from . import moves
from .node import Node, Tensors
from .passes import DTYPES, Activation, Cast, Fp8, Layer, Norm, Weight

_PLAIN_MODE, _FP8_MODE = base.UserBufferQuantizationMode.NONE, base.UserBufferQuantizationMode.FP8
# TE's norms then give no amax, and size their workspace in another way.
_CUDNN_NORMS = ("NVTE_NORM_FWD_USE_CUDNN", "NVTE_NORM_BWD_USE_CUDNN")
_FP8_NAMES = {7: "e4m3", 8: "e5m2"}
_QUANTIZERS = (Float8Quantizer, Float8CurrentScalingQuantizer)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_ACTIVATIONS = {
    name: Activation(function, is_gated)
    for function, gated in (("gelu", "geglu"), ("relu", "reglu"), ("silu", "swiglu"))
    for name, is_gated in ((function, False), (gated, True))
}
# Arguments of all three modules that must be unset.
_UNSERVED = (
    "debug",
    "cpu_offloading",
    "fp8_calibration",
    "backward_override",
    "fsdp_group",
    "is_fsdp2",
    "symmetric_ar_type",
)
_RETURNS_NORM = ("return_layernorm_output", "return_layernorm_output_gathered")
_OUTPUT_QUANTIZERS = ("output_quantizer", "grad_input_quantizer", "grad_weight_quantizer")
_flags = attrgetter(*rules.LINEAR_FLAGS)
_mlp_flags = attrgetter(*rules.MLP_FLAGS)
_mlp_quantizers = [
    attrgetter(*(f"{name}_{tensor}_quantizer" for tensor in ("input", "weight", "grad_output")))
    for name in ("fc1", "fc2")
]


def _only(names: Sequence[str], *chosen: str) -> tuple[bool, ...]:
    return tuple(name in chosen for name in names)


_COLUMN = _only(rules.LINEAR_FLAGS, "ub_overlap_ag_fprop", "ub_bulk_dgrad", "ub_bulk_wgrad")
_FROZEN_COLUMN = _only(rules.LINEAR_FLAGS, "ub_overlap_ag_fprop", "ub_overlap_rs_dgrad")
_ROW = _only(rules.LINEAR_FLAGS, "ub_overlap_rs_fprop", "ub_overlap_ag_dgrad")
_MLP = _only(rules.MLP_FLAGS, "ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad", "ub_bulk_wgrad")


def _cast(quantizer: Any) -> Cast:
    if type(quantizer) is Float8Quantizer:
        return Cast(_FP8_NAMES[quantizer.dtype], None)
    return Cast(_FP8_NAMES[quantizer.dtype], (quantizer.amax_epsilon, quantizer.force_pow_2_scales))


def _norm(args: Any) -> Norm:
    margins = args.fwd_ln_sm_margin, args.bwd_ln_sm_margin
    return Norm(args.normalization == "RMSNorm", args.eps, args.zero_centered_gamma, margins)


class _Projection(Layer):
    """One of a module's linears, with TE's buffers, FP8 state and `main_grad`."""

    def __init__(
        self,
        args: Any,
        name: str,
        is_column: bool,
        weight: Tensor,
        prologue: Norm | Activation | None,
    ) -> None:
        self.name, self.is_column, self.parameter, self.prologue = name, is_column, weight, prologue
        self.ranks, self.is_trained = args.tp_size, args.is_grad_enabled and weight.requires_grad
        self.has_main_grad, self.is_first = args.fuse_wgrad_accumulation, args.is_first_microbatch

    def find_buffers(self, is_fp8: bool, sums_on: str) -> bool:
        """Whether all of its buffers are there. A column-parallel dgrad is summed on `sums_on`."""
        find, name = base._ub_communicators.get, self.name
        mode = _FP8_MODE if is_fp8 else _PLAIN_MODE
        self.forward_buffer = forward = find((f"{name}_fprop", mode))
        self.gather_buffer = gather = sum = find((f"{name}_dgrad", mode))
        if self.is_column:
            self.sum_buffer = sum = find((f"{name}_{sums_on}", mode))
            self.gather_buffer = gather if self.is_trained else sum
        return bool(forward and gather and sum and forward.shape and gather.shape and sum.shape)

    def takes(self, width: int, dtype: torch.dtype, quantizers: Sequence[Any] | None) -> bool:
        """Whether the weight and the quantizers are served, for an input of this width and type."""
        weight = self.parameter
        if weight.dtype is not dtype or weight.dim() != 2 or weight.shape[1] != width:
            return False
        # Megatron's FSDP and its sharded weights have their own ways to a gradient.
        if hasattr(weight, "__fsdp_param__") or getattr(weight, "is_distributed_weight", False):
            return False
        if quantizers is None:
            return type(weight) in _PLAIN_TENSORS and weight.is_contiguous()
        return (
            (type(weight) in _PLAIN_TENSORS or type(weight) is Float8Tensor)
            and all(it is None or type(it) in _QUANTIZERS for it in quantizers)
            and not (weight.shape[0] % 16 or width % 16)
            and not utils.is_non_tn_fp8_gemm_supported()
        )

    def weight(
        self, args: Any, quantizers: Sequence[Any] | None, cached: Any, needs_transpose: bool
    ) -> tuple[Weight, Any]:
        """The weight, and anything new for the module's cache. In FP8 it also sets the recipe."""
        if quantizers is None:
            return Weight(self.parameter, self.parameter, None), None
        of_input, of_weight, of_gradient = quantizers
        if type(self.parameter) is Float8Tensor:
            of_weight = self.parameter._quantizer
        else:
            of_weight.set_usage(rowwise=True, columnwise=needs_transpose)
        weight, new = base.quantize_weight(
            tensor=self.parameter,
            quantizer=of_weight,
            workspace=cached,
            update_workspace=self.is_first is not False,
            skip_update_flag=args.skip_fp8_weight_update,
            workspace_dtype=args.activation_dtype,
            cache=args.cache_weight,
        )
        weight.update_usage(rowwise_usage=True, columnwise_usage=args.is_grad_enabled or None)
        forward_gemm = getattr(FP8GlobalStateManager.get_fp8_recipe(), "fp8_gemm_fprop", None)
        splits = (
            forward_gemm.use_split_accumulator if forward_gemm else base._2X_ACC_FPROP,
            args.dgrad_use_split_accumulator,
            args.wgrad_use_split_accumulator,
        )
        casts = _cast(of_input), _cast(of_gradient or of_input)
        self.scalers = (of_input, of_gradient) if type(of_input) is Float8Quantizer else None
        recasts_input = not self.scalers and getattr(args, "save_original_input", False)
        self.fp8 = Fp8(*casts, _FP8_NAMES[weight._fp8_dtype], splits, recasts_input)
        return Weight(weight._data, weight._transpose, weight._scale_inv), new

    def gradient_target(self) -> tuple[Tensor, bool, Tensor | None]:
        weight = self.parameter
        if not self.has_main_grad:
            gradient = torch.empty(weight.shape, dtype=self.dtype, device=self.device)
            return gradient, False, gradient
        adds = not (self.is_first or getattr(weight, "overwrite_main_grad", False))
        if not hasattr(weight, "grad_added_to_main_grad"):
            return weight.main_grad, adds, None
        # Megatron's DDP needs some gradient, so that its hook runs.
        weight.grad_added_to_main_grad = True
        dummy = base.get_dummy_wgrad(
            list(weight.shape),
            weight.dtype,
            zero=getattr(weight, "zero_out_wgrad", False),
            zero_tensor=getattr(weight, "zero_tensor_dummy_wgrad", False),
        )
        return weight.main_grad, adds, dummy


class _Call:
    """A call of one of TE's functions. A subclass takes that function's tensors, in its order."""

    # Where the input is among the tensors, and TE's arguments that must be unset.
    INPUT: int
    unserved: Any

    layers: list[_Projection]
    has_served_flags: bool
    """Whether its overlap flags are on. The rules turn them off for some counts of tokens."""
    updates_scales = False

    def __init__(self, args: Any, *tensors: Any) -> None:
        raise NotImplementedError

    def takes(self, x: Tensor) -> bool:
        """Whether the layers are served, apart from what `_is_served` checks for all modules."""
        raise NotImplementedError

    def forward(self, *tensors: Any) -> tuple[Tensor, Tensors]:
        raise NotImplementedError

    def outputs(self, y: Tensor) -> tuple[Any, ...]:
        """What TE's function returns."""
        raise NotImplementedError

    def gradients(self, dy: Tensor, saved: Any) -> Tensors:
        raise NotImplementedError

    def backward(self, dy: Tensor, saved: Tensors) -> Tensors:
        try:
            gradients = self.gradients(dy, saved)
        except BaseException as error:
            buffers.count_refusal(error)
            raise
        # The first FP8 module of a forward pass is the last of the backward pass.
        if self.updates_scales and not graph.is_graph_capturing():
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)
        return gradients


class _LinearCall(_Call):
    INPUT = 1
    unserved = attrgetter(*_UNSERVED, *_OUTPUT_QUANTIZERS, "custom")

    def __init__(self, args: Any, weight: Tensor, *_: Any, norm: Norm | None = None) -> None:
        is_column, flags = args.parallel_mode == "column", _flags(args)
        layer = _Projection(args, args.ub_name, is_column, weight, norm)
        sums_with_dgrad = flags == _FROZEN_COLUMN and not layer.is_trained
        self.args, self.layers, self.sums_on = (
            args,
            [layer],
            "dgrad" if sums_with_dgrad else "wgrad",
        )
        self.has_served_flags = sums_with_dgrad or flags == (_COLUMN if is_column else _ROW)
        quantizers = args.input_quantizer, args.weight_quantizer, args.grad_output_quantizer
        self.quantizers = quantizers if args.fp8 else None

    def takes(self, x: Tensor) -> bool:
        (layer,) = self.layers
        has_buffers = layer.find_buffers(self.args.fp8, self.sums_on)
        return has_buffers and layer.takes(x.shape[-1], x.dtype, self.quantizers)

    def _run(self, x: Tensor, needs_transpose: bool, *vectors: Any) -> tuple[Tensor, Tensors]:
        (layer,), args = self.layers, self.args
        weight, self.new_workspace = layer.weight(
            args, self.quantizers, args.weight_workspace, needs_transpose
        )
        return layer.forward(x, weight, *vectors)

    def forward(self, *tensors: Any) -> tuple[Tensor, Tensors]:
        _, x, bias = tensors
        # A recomputation will want the transpose of the weight that is cached now.
        needs_transpose = self.args.is_grad_enabled or (
            distributed.is_fp8_activation_recompute_enabled()
            and not distributed.in_fp8_activation_recompute_phase()
        )
        return self._run(x, needs_transpose, bias, None, None)

    def outputs(self, y: Tensor) -> tuple[Any, ...]:
        return y, self.new_workspace

    def gradients(self, dy: Tensor, saved: Any) -> Tensors:
        dx, _, _, dweight, dbias = self.layers[0].backward(dy, *saved)
        return dweight, dx, dbias


class _NormLinearCall(_LinearCall):
    INPUT = 0
    unserved = attrgetter(*_UNSERVED, *_OUTPUT_QUANTIZERS, *_RETURNS_NORM)

    def __init__(self, args: Any, *tensors: Any) -> None:
        super().__init__(args, tensors[3], norm=_norm(args))

    def forward(self, *tensors: Any) -> tuple[Tensor, Tensors]:
        x, gamma, beta, _, bias = tensors
        return self._run(x, self.args.is_grad_enabled, bias, gamma, beta)

    def outputs(self, y: Tensor) -> tuple[Any, ...]:
        return y, None, self.new_workspace

    def gradients(self, dy: Tensor, saved: Any) -> Tensors:
        return self.layers[0].backward(dy, *saved)


class _MlpCall(_Call):
    INPUT = 0
    unserved = attrgetter(
        *_UNSERVED,
        *_RETURNS_NORM,
        *(f"{name}_{quantizer}" for name in ("fc1", "fc2") for quantizer in _OUTPUT_QUANTIZERS),
        *("activation_params", "checkpoint", "gemm_gelu_fusion", "fc2_bias"),
    )

    def __init__(self, args: Any, *tensors: Any) -> None:
        # TE adds this GELU's bias in a compiled function, which runs between the two layers.
        self.args, self.has_own_gelu = args, args.bias_gelu_fusion
        activation = None if self.has_own_gelu else _ACTIVATIONS.get(args.activation)
        self.layers = [
            _Projection(args, "fc1", True, tensors[3], _norm(args)),
            _Projection(args, "fc2", False, tensors[5], activation),
        ]
        self.has_served_flags = _mlp_flags(args) == _MLP
        self.quantizers = [it(args) if args.fp8 else None for it in _mlp_quantizers]

    def takes(self, x: Tensor) -> bool:
        args, (fc1, fc2) = self.args, self.layers
        if (activation := _ACTIVATIONS.get(args.activation)) is None or not args.set_parallel_mode:
            return False
        # TE rounds these once less, in a GEMM's epilogue or along with a cast.
        is_delayed = type(args.fc2_input_quantizer) is Float8Quantizer
        is_in_epilogue = args.activation == "gelu" and not (args.fp8 or self.has_own_gelu)
        if is_in_epilogue or (is_delayed and not activation.is_gated):
            return False
        widths = x.shape[-1], fc1.parameter.shape[0] >> activation.is_gated
        return fc2.parameter.shape[0] == widths[0] and all(
            layer.find_buffers(args.fp8, "wgrad") and layer.takes(width, x.dtype, quantizers)
            for layer, width, quantizers in zip(self.layers, widths, self.quantizers, strict=True)
        )

    def forward(self, *tensors: Any) -> tuple[Tensor, Tensors]:
        (x, gamma, beta, _, bias, _, _), (fc1, fc2), args = tensors, self.layers, self.args
        cached = args.fc1_weight_workspace, args.fc2_weight_workspace
        (first, self.new_first), (second, self.new_second) = (
            layer.weight(args, quantizers, workspace, args.is_grad_enabled)
            for layer, quantizers, workspace in zip(
                self.layers, self.quantizers, cached, strict=True
            )
        )
        inner, saved = fc1.forward(x, first, None if self.has_own_gelu else bias, gamma, beta)
        for_gelu = (inner, bias) if self.has_own_gelu else (None, None)
        y, more = fc2.forward(
            jit.bias_gelu_fused(*for_gelu) if self.has_own_gelu else inner, second, None, None, None
        )
        return y, (*for_gelu, *saved, *more)

    def outputs(self, y: Tensor) -> tuple[Any, ...]:
        return y, None, self.new_first, self.new_second

    def gradients(self, dy: Tensor, saved: Any) -> Tensors:
        (fc1, fc2), middle = self.layers, 1 + len(saved) // 2
        dinner, _, _, dsecond, _ = fc2.backward(dy, *saved[middle:])
        if self.has_own_gelu:
            gelu_dbias, dinner = jit.bgrad_dgelu_fused(dinner, *saved[:2])
        *others, dbias = fc1.backward(dinner, *saved[2:middle])
        return *others, gelu_dbias if self.has_own_gelu else dbias, dsecond, None


def _is_served(call: Any, args: Any, x: Tensor, tensors: Sequence[Tensor | None]) -> bool:
    """Whether the call is served, provided that its count of tokens is."""
    dtype, device = args.activation_dtype, x.device
    if dtype not in DTYPES or type(x) not in _PLAIN_TENSORS or x.dim() < 2:
        return False
    if not args.sequence_parallel or any(
        it is not None and it is not False for it in call.unserved(args)
    ):
        return False
    if args.wgrad_store is not None and args.wgrad_store.delay_wgrad_compute():
        return False
    for tensor in tensors:
        if tensor is not None and (tensor.dtype is not dtype or tensor.device != device):
            return False
    return guard.is_known_buffers_group(args.tp_group, args.tp_size) and bool(call.takes(x))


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
    module: ModuleType, function: Any, call_class: type[_Call], names: Sequence[str]
) -> None:
    te_apply, te_forward, is_mlp = function.apply, function.forward, call_class is _MlpCall

    def examine(tensors: Sequence[Any], args: Any) -> tuple[Any, bool]:
        """The call if it is served with some count of tokens, and whether it is with this count."""
        if not base._ub_communicators or not (is_mlp or args.ub_name) or is_patched():
            return None, False
        call, x = call_class(args, *tensors), tensors[call_class.INPUT]
        if not _is_served(call, args, x, tensors):
            return None, False
        is_even = call.layers[0].is_column or x.shape[0] % args.tp_size == 0
        return call, call.has_served_flags and is_even and x.is_contiguous()

    def apply(*inputs: Any) -> Any:
        *tensors, args = inputs
        call, is_served = examine(tensors, args)
        if call is None:
            return te_apply(*inputs)
        for layer in call.layers:
            # Megatron's DDP is known to read main_grad only in the weight's hook.
            weight, name = layer.parameter, layer.name.removesuffix(rules.BORROWED)
            is_hooked = layer.has_main_grad and hasattr(weight, "grad_added_to_main_grad")
            may_hold = is_hooked and layer.is_trained and not layer.is_column
            token = moves.pair(name, layer if is_served else None, weight, may_hold)
        if not is_served:
            if token is not None:
                tensors[call.INPUT] = moves.tie(tensors[call.INPUT], token)
            return te_apply(*tensors, args)
        y = Node.apply(call, *tensors, token)
        call.updates_scales = args.fp8 and y.requires_grad and _common.check_fp8_reduce_and_update()
        return finish(call, y)

    @functools.wraps(te_forward)
    def forward(ctx: Any, *inputs: Any) -> Any:
        """Under no_grad TE calls this, with no context."""
        if ctx is None:
            call, is_served = examine(inputs[:-1], inputs[-1])
            if is_served:
                return finish(call, call.forward(*inputs[:-1])[0])
        return te_forward(ctx, *inputs)

    def finish(call: Any, y: Tensor) -> Any:
        """The call outlives its forward pass, and must keep no tensor but the parameters."""
        outputs = call.outputs(y)
        call.args = call.new_workspace = call.new_first = call.new_second = None
        return outputs

    function.apply, function.forward = staticmethod(apply), staticmethod(forward)
    is_patched = _patch_detector(module, function, (*names, "general_gemm", "quantize_weight"))


def _vacating(get_ub: Callable[..., Any]) -> Callable[..., Any]:
    """Each use of a buffer on TE's own path starts with this function."""

    @functools.wraps(get_ub)
    def wrapper(name: str, use_fp8: bool) -> Any:
        buffer = get_ub(name, use_fp8)
        if shape := getattr(buffer, "shape", None):
            shape.vacate()
        return buffer

    return wrapper


def install() -> None:
    """For TE 2.21. A build whose arguments have other names, by their checksum, stays as it is."""
    if any(os.environ.get(name, "0") != "0" for name in _CUDNN_NORMS):
        return
    norm = ("apply_normalization",)
    for module, name, checksum, call_class, skipped in (
        (linear, "Linear", 0xA5CFE90B, _LinearCall, ()),
        (layernorm_linear, "LayerNormLinear", 0xE8CFD6B3, _NormLinearCall, norm),
        (layernorm_mlp, "LayerNormMLP", 0x5C112CEE, _MlpCall, (*norm, "_act_func")),
    ):
        arguments = " ".join(
            it.name for it in dataclasses.fields(getattr(module, f"{name}FwdArgs"))
        )
        function = getattr(module, f"_{name}")
        if zlib.crc32(arguments.encode()) == checksum and "apply" not in vars(function):
            stem = module.__name__.rpartition(".")[2]
            passes = f"_{stem}_forward_impl", f"_{stem}_backward_impl"
            _take_over(module, function, call_class, (*skipped, *passes))
    buffers.rebind("get_ub", _vacating(base.get_ub))
