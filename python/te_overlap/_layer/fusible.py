"""Applies the rules to the overlapped linear of TE's fusible operations (`te.ops`).

That operation has no switches. So a call overlaps wholly, or runs the basic operations that it was
fused from.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from transformer_engine.pytorch.module import base
from transformer_engine.pytorch.ops import BasicLinear
from transformer_engine.pytorch.ops.fused.userbuffers_backward_linear import (
    UserbuffersBackwardLinear,
)
from transformer_engine.pytorch.ops.fused.userbuffers_forward_linear import UserbuffersForwardLinear

from . import buffers, decisions, rules

_OVERLAPPED = "_te_overlap_overlapped"  # Tells a backward call, through the linear's context.


def _rows(tensor: Any) -> int:
    """A neighbouring operation may hand over bare quantized storage, which has only size()."""
    return math.prod(tensor.size()[:-1])


def _decide(call: tuple[Any, ...]) -> rules.Rule:
    name, mode, is_sequence_parallel, group, ranks, weight_shape, dtype, recipe, is_frozen = call
    outputs, inputs = weight_shape
    if mode == "row":
        flags = {"ub_overlap_rs_fprop", "ub_overlap_ag_dgrad"}
    elif is_frozen:
        flags = {"ub_overlap_ag_fprop", "ub_overlap_rs_dgrad"}
    else:
        flags = {"ub_overlap_ag_fprop", "ub_bulk_dgrad", "ub_bulk_wgrad"}
    refusal = ""
    if not is_sequence_parallel:
        refusal = "overlap needs sequence parallelism. Turn that on"
    elif recipe == "block":
        refusal = "te.ops refuses block-scaled FP8. te.Linear and te.LayerNormLinear take it"
    rule = buffers.decisions[call] = decisions.decide(
        recipe,
        group,
        refusal,
        name=name,
        flags=frozenset(flags),
        ranks=ranks,
        width=outputs if mode == "row" else inputs,
        inner_width=inputs if mode == "row" else outputs,
        element_size=dtype.itemsize,
        can_borrow=False,
    )
    return rule


def _overlaps(fused: Any, context: Any, input_: torch.Tensor) -> bool:
    linear, mode, ranks = fused.basic_ops[0], fused.tensor_parallel_mode, fused.tensor_parallel_size
    weight = linear.weight
    call = (
        linear._userbuffers_options["comm_name"],
        mode,
        fused.sequence_parallel,
        fused.tensor_parallel_group,
        ranks,
        weight.shape,
        torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else weight.dtype,
        decisions.recipe_name(),
        context.requires_grad and not weight.requires_grad,
    )
    rule = buffers.decisions.get(call) or _decide(call)
    tokens = _rows(input_) * (ranks if mode == "column" else 1)
    if 0 < tokens <= rule.capacity and tokens % rule.multiple == 0:
        if rule.overlapped:
            decisions.count_warnings(rule)
        return not rule.overlapped
    decisions.explain(rule, tokens)
    return not rule.ordinary


def _share_scale(quantizer: Any, group: Any) -> None:
    """With current scaling, make all ranks quantize their shards of a tensor alike.

    TE's ordinary all-gather does so. Its overlapped one does not always, and then multiplies every
    rank's rows by this rank's scale.
    """
    if hasattr(quantizer, "with_amax_reduction"):
        quantizer.with_amax_reduction, quantizer.amax_reduction_group = True, group


def _wrap_preparation(original: Callable[..., None]) -> Callable[..., None]:
    """This is early enough for a neighbouring operation that quantizes for the linear."""

    @functools.wraps(original)
    def pre_fuser_forward(self: Any, **kwargs: Any) -> None:
        original(self, **kwargs)
        is_gathered = self._userbuffers_options is not None and self.sequence_parallel
        if is_gathered and decisions.recipe_name() == "fp8":
            way = "forward" if self.tensor_parallel_mode == "column" else "backward"
            _share_scale(self.get_quantizer(way, 0), self.tensor_parallel_group)

    return pre_fuser_forward


def _wrap_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def fuser_forward(self: Any, contexts: list[Any], input_: torch.Tensor, **kwargs: Any) -> Any:
        overlaps = _overlaps(self, contexts[0], input_)
        setattr(contexts[0], _OVERLAPPED, overlaps)
        if overlaps:
            for follow_timeout in buffers.timeout_followers:
                follow_timeout()
            try:
                return original(self, contexts, input_, **kwargs)
            except BaseException as error:
                buffers.count_refusal(error)
                raise
        steps = zip(self.basic_ops, contexts, kwargs["basic_op_kwargs"], strict=True)
        for operation, context, options in steps:
            input_, _ = operation.fuser_forward(
                [context],
                input_,
                basic_op_extra_inputs=[()],
                prev_op_grad_output_quantizer=None,
                next_op_input_quantizer=None,
                basic_op_kwargs=[options],
            )
        return input_, [()] * len(contexts)

    return fuser_forward


def _fit_wgrad_buffer(fused: Any, context: Any, gradient: torch.Tensor) -> None:
    """The dgrad GEMM will write into this buffer, and TE asks for it with no type."""
    if fused.tensor_parallel_mode == "column" and getattr(context, "weight_requires_grad", False):
        name = fused.basic_ops[0]._userbuffers_options["comm_name"]
        modes = base.UserBufferQuantizationMode
        key = (f"{name}_wgrad", modes.FP8 if context.with_quantized_compute else modes.NONE)
        if shape := getattr(base._ub_communicators.get(key), "shape", None):
            shape.fit(_rows(gradient) * shape.width, context.dtype)


def _wrap_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def fuser_backward(self: Any, contexts: list[Any], gradient: Any, **kwargs: Any) -> Any:
        # Up to TE 2.12 the contexts, and the gradients that go with them, are in reverse order.
        order = 1 if hasattr(contexts[0], _OVERLAPPED) else -1
        in_order = contexts[::order]
        # There is no mark if TE did not fuse the forward pass.
        if getattr(in_order[0], _OVERLAPPED, True):
            _fit_wgrad_buffer(self, in_order[0], gradient)
            if self.tensor_parallel_mode == "row":
                # A linear that was fused with a reduce-scatter knows of no group by itself.
                quantizer = getattr(in_order[0], "grad_output_quantizer", None)
                _share_scale(quantizer, self.tensor_parallel_group)
            return original(self, contexts, gradient, **kwargs)
        parameter_gradients: list[Any] = []
        for operation, context in zip(self.basic_ops[::-1], in_order[::-1], strict=True):
            gradient, its_gradients, _ = operation.fuser_backward(
                [context], gradient, basic_op_grad_extra_outputs=[()]
            )
            parameter_gradients[:0] = its_gradients
        return gradient, parameter_gradients[::order], [()] * len(contexts)

    return fuser_backward


def install() -> None:
    BasicLinear.pre_fuser_forward = _wrap_preparation(BasicLinear.pre_fuser_forward)
    forward, backward = UserbuffersForwardLinear, UserbuffersBackwardLinear
    forward.fuser_forward = _wrap_forward(forward.fuser_forward)
    backward.fuser_backward = _wrap_backward(backward.fuser_backward)
