"""Decides which calls of TE's autograd functions rust/linear serves, and describes their linears.

A module's forward puts all that a call depends on into one dataclass, and gives that to the
function. All ranks have the same arguments, so they decide alike.
"""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformer_engine.pytorch import utils
from transformer_engine.pytorch.module import base
from transformer_engine.pytorch.quantization import FP8GlobalStateManager
from transformer_engine.pytorch.tensor.float8_tensor import (
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8Tensor,
)

from .. import guard, rules
from .passes import DTYPES, Activation, Cast, Fp8, Linear, Norm, can_gate

# The most kinds of call that a buffer remembers. Each count of tokens is another.
_MAX_KINDS = 1024
_MODES = base.UserBufferQuantizationMode.NONE, base.UserBufferQuantizationMode.FP8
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


class Function:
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


LINEAR = Function((3, 0, 4), [""], "custom", "ub_name parallel_mode save_original_input")
NORM_LINEAR = Function(range(5), [""], _RETURNS_NORM, f"ub_name parallel_mode {_NORM_SETTINGS}")
NORM_MLP = Function(
    range(7),
    ["fc1_", "fc2_"],
    f"{_RETURNS_NORM} activation_params checkpoint gemm_gelu_fusion fc2_bias",
    f"activation bias_gelu_fusion set_parallel_mode {_NORM_SETTINGS}",
)


class Kind(NamedTuple):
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
    function: Function, args: Any, tensors: Sequence[Any], fp8_facts: Sequence[Any]
) -> Kind | None:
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
    return Kind(names, made, may_hold, has_own_gelu, has_swiglu)


def kind_of(function: Function, args: Any, tensors: Sequence[Any]) -> Kind | None:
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
    kinds: dict[Any, Kind | None] = buffer.shape.kinds_of_call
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
