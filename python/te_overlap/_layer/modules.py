"""Applies the rules to te.Linear, te.LayerNormLinear and te.LayerNormMLP.

Each reads its `ub_*` attributes once in a forward call, and keeps them for that call's backward.
So changing them around one forward decides that call alone, whatever a pipeline schedule or
recomputation runs before its backward.
"""

import functools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import is_autocast_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from transformer_engine.pytorch import LayerNormLinear, LayerNormMLP, Linear
from transformer_engine.pytorch.module import base
from transformer_engine.pytorch.module._common import WeightGradStore

from . import block_fp8, buffers, decisions, guard, rules
from .decisions import recipe_name

_BYPASSED = (
    "It has not come through the forward of TE's class as that is now. Call initialize_ub() before "
    "anything wraps the module's forward"
)
# The module's attributes that a rule depends on, besides its overlap flags.
_GROUP = ("tp_group", "tp_size")
_LINEAR_SETTINGS = (*_GROUP, "ub_name", "parallel_mode", "in_features", "out_features")
_MLP_SETTINGS = (*_GROUP, "size_per_partition", "return_layernorm_output_gathered")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _decide(is_mlp: bool, call: tuple[Any, ...]) -> rules.Rule:
    """`call` is the key that `forward` makes. It is a bare tuple, since every call makes one."""
    settings, input_width, dtype, recipe, is_frozen, skips_dgrad, delays_wgrad = call
    if is_mlp:
        *flags, group, ranks, inner_width, returns_gathered_norm = settings
        name, width, mode = "fc1", input_width, "column"
    else:
        *flags, group, ranks, name, mode, width, inner_width = settings
        returns_gathered_norm = False
    if mode == "row":
        width, inner_width = inner_width, width
    names = rules.MLP_FLAGS if is_mlp else rules.LINEAR_FLAGS
    rule = buffers.decisions[call] = decisions.decide(
        recipe,
        group,
        name=name,
        flags=frozenset(flag for flag, is_set in zip(names, flags, strict=True) if is_set),
        ranks=ranks,
        width=width,
        inner_width=inner_width,
        element_size=dtype.itemsize,
        can_borrow=not is_mlp,
        is_frozen=is_frozen,
        skips_dgrad=skips_dgrad,
        delays_wgrad=delays_wgrad,
        returns_gathered_norm=returns_gathered_norm,
    )
    return rule


def _settings_when_traced(module: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    """torch.compile cannot trace attrgetter, which is quicker."""
    return tuple(getattr(module, name) for name in names)


def _wrap_forward(module_class: Any) -> None:
    original = module_class.forward
    # LayerNormMLP minds frozen weights by itself, and only Linear ever leaves out the dgrad GEMM.
    is_mlp, is_linear = module_class is LayerNormMLP, module_class is Linear
    flag_names = rules.MLP_FLAGS if is_mlp else rules.LINEAR_FLAGS
    names = flag_names + (_MLP_SETTINGS if is_mlp else _LINEAR_SETTINGS)
    # TE disables torch.compile on the other classes' forward, and in old releases on Linear's.
    is_traceable = is_linear and not hasattr(original, "__wrapped__")
    settings_of, known_rule = attrgetter(*names), buffers.decisions.get
    timeout_followers = buffers.timeout_followers

    # Every layer of every micro-batch comes through here, so the usual path calls little.
    @functools.wraps(original, updated=())
    def forward(self: Any, inp: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_mlp and self.ub_name is None:
            decisions.count_plain(self, None)
            return original(self, inp, *args, **kwargs)

        is_traced = is_dynamo_compiling()
        if is_traced and not any(_settings_when_traced(self, flag_names)):
            decisions.count_plain(self, "fc1" if is_mlp else self.ub_name)
            return original(self, inp, *args, **kwargs)
        if is_traced and not is_traceable:
            return untraced(self, inp, *args, **kwargs)

        is_column = is_mlp or self.parallel_mode == "column"
        is_frozen = skips_dgrad = delays_wgrad = False
        if is_grad_enabled():
            delays_wgrad = self.wgrad_store.delay_wgrad_compute()
            skips_dgrad = is_linear and not inp.requires_grad
            if is_column and not is_mlp:
                for name in self.weight_names:
                    # getattr() takes a microsecond, but a wrapper may have moved the parameter.
                    weight = self._parameters.get(name)
                    if (getattr(self, name) if weight is None else weight).requires_grad:
                        break
                else:
                    is_frozen = True
        width = inp.shape[-1] if is_mlp else self.in_features
        call = (
            _settings_when_traced(self, names) if is_traced else settings_of(self),
            width if is_mlp else None,  # A linear has it among its settings.
            torch.get_autocast_dtype("cuda") if is_autocast_enabled() else inp.dtype,
            recipe_name(),
            is_frozen,
            skips_dgrad,
            delays_wgrad,
        )
        rule = (None if is_traced else known_rule(call)) or _decide(is_mlp, call)

        tokens = inp.numel() // width * (self.tp_size if is_column else 1)
        if 0 < tokens <= rule.capacity and tokens % rule.multiple == 0:
            changes = rule.overlapped
            if rule.warnings:
                decisions.count_warnings(rule, "in part: ")
        else:
            changes = rule.ordinary
            decisions.explain(rule, tokens)
        if not (changes or rule.capacity):
            return original(self, inp, *args, **kwargs)
        if is_traced:
            return _call_with(changes, original, self, inp, *args, **kwargs)
        for follow_timeout in timeout_followers:
            follow_timeout()
        try:
            if changes:
                return _call_with(changes, original, self, inp, *args, **kwargs)
            return original(self, inp, *args, **kwargs)
        except BaseException as error:
            buffers.count_refusal(error)
            raise

    untraced = torch.compiler.disable(forward)
    module_class.forward = forward


def _call_with(
    changes: rules.Changes, forward: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    before = [(name, getattr(module, name)) for name, _ in changes]
    _set(module, changes)
    try:
        return forward(module, *args, **kwargs)
    finally:
        _set(module, before)


def _set(module: Any, values: Iterable[tuple[str, Any]]) -> None:
    attributes = module.__dict__
    for name, value in values:
        if name in attributes:
            attributes[name] = value  # A module's setattr() takes microseconds.
        else:
            setattr(module, name, value)


def _wrap_start_of_backward(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """All three modules begin their backward with this, which tells the count of tokens."""

    @functools.wraps(preprocess)
    def wrapper(
        ctx: Any, grad_output: torch.Tensor, row_parallel_mode: bool, quantizer: Any
    ) -> Any:
        if ctx.ub_bulk_wgrad or ctx.ub_overlap_ag or ctx.ub_bulk_dgrad or ctx.ub_overlap_rs_dgrad:
            guard.check_backward(ctx, _BYPASSED)
        result = preprocess(ctx, grad_output, row_parallel_mode, quantizer)
        is_gathered = row_parallel_mode and ctx.sequence_parallel
        if ctx.ub_bulk_wgrad:
            # The dgrad GEMM will write into this buffer, and TE asks for it with no type or shape.
            name = getattr(ctx, "ub_name", "fc1")
            if shape := base.get_ub(f"{name}_wgrad", ctx.fp8).shape:
                rows = grad_output.numel() // grad_output.shape[-1]
                tokens = rows * shape.ranks if is_gathered else rows
                shape.fit(tokens * shape.width, ctx.activation_dtype)
        if is_gathered and ctx.ub_overlap_ag and block_fp8.is_block(quantizer):
            is_mlp = hasattr(ctx, "fc2_weight_requires_grad")
            if ctx.fc2_weight_requires_grad if is_mlp else ctx.requires_wgrad:
                name = "fc2" if is_mlp else ctx.ub_name
                block_fp8.gather_gradient_columns(name, grad_output, quantizer, result[0])
        return result

    return wrapper


def _wrap_wgrad_store(initialize: Callable[..., None]) -> Callable[..., None]:
    """TE refuses a delayed wgrad along with ub_bulk_wgrad. The rules turn that flag off instead."""

    @functools.wraps(initialize)
    def wrapper(self: Any, delay_wgrad_compute: bool = False, ub_bulk_wgrad: bool = False) -> None:
        initialize(self, delay_wgrad_compute, False)

    return wrapper


def install() -> None:
    WeightGradStore.__init__ = _wrap_wgrad_store(WeightGradStore.__init__)
    for module_class in (Linear, LayerNormLinear, LayerNormMLP):
        _wrap_forward(module_class)
    owner = base.TransformerEngineBaseModule
    wrapper = _wrap_start_of_backward(owner.grad_output_preprocess)
    owner.grad_output_preprocess = staticmethod(wrapper)
