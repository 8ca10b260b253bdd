"""Turns TE's state into a rule, and tells the user about calls that take the ordinary path."""

from typing import Any

import torch
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.module import base
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from .. import _monitoring, _settings
from . import block_fp8, buffers, guard, rules
from .rules import Format

_FORMATS = {
    "plain": Format.PLAIN,
    "fp8": Format.FP8,
    "delayed": Format.FP8,
    "block": Format.BLOCK_FP8,
    "mxfp8": Format.MXFP8,
}
_SERVED = "Overlap serves bf16, fp16, per-tensor FP8, block-scaled FP8 and MXFP8"
_REFUSALS = {
    "block-2d": "activations or gradients are scaled in 2D blocks. Give Float8BlockScaling "
    "x_block_scaling_dim=1 and grad_block_scaling_dim=1",
    "nvfp4": f"NVFP4 cannot be overlapped. {_SERVED}",
    "custom": f"a custom recipe cannot be overlapped. {_SERVED}",
}
# For a module without overlap, or one on cuBLASMp: as it would be without the layer.
_UNCHANGED = rules.Rule("", 0, 1, (), (), ())
_SWITCHED_OFF = (
    "the module's overlap options are off. Megatron turns them on with --tp-comm-overlap and "
    "--sequence-parallel"
)

_ledger = _monitoring.Ledger()
_warned: set[str] = set()
# Every forward call asks these, and binding a class method takes as long as running it.
_is_fp8_enabled = FP8GlobalStateManager.is_fp8_enabled
_get_fp8_recipe = FP8GlobalStateManager.get_fp8_recipe


def recipe_name() -> str:
    """What kind of recipe is in force."""
    if not _is_fp8_enabled():
        return "plain"
    recipe = _get_fp8_recipe()
    if isinstance(recipe, Float8CurrentScaling):
        return "fp8"
    if isinstance(recipe, DelayedScaling):
        return "delayed"
    if recipe.float8_block_scaling():
        is_1d = recipe.x_block_scaling_dim == recipe.grad_block_scaling_dim == 1
        return "block" if is_1d else "block-2d"
    if recipe.mxfp8():
        return "mxfp8"
    return "nvfp4" if recipe.nvfp4() else "custom"


def decide(recipe: str, group: Any, refusal: str = "", **layer: Any) -> rules.Rule:
    """The rule for a `rules.Layer` with these fields, under the recipe of this name."""
    modes = base.UserBufferQuantizationMode
    mode = modes.NONE if recipe == "plain" else modes.FP8
    if not layer["flags"] and layer["ranks"] > 1:
        # The user has chosen this, so it is for the report alone.
        return _UNCHANGED._replace(name=layer["name"], warnings=(_SWITCHED_OFF,))
    _ledger.expect_calls()
    if not layer["flags"] or buffers.are_left_to_te():
        return _UNCHANGED
    refusal = refusal or _REFUSALS.get(recipe, "")
    if not guard.is_buffers_group(group, layer["ranks"]):
        refusal = f"{rules.OTHER_GROUP}. Make tensor parallelism the innermost dimension"
    if recipe == "block":
        refusal = refusal or block_fp8.refusal()
    if not refusal:
        buffers.prepare(mode, group, layer["ranks"], layer["element_size"])
    format, is_delayed = _FORMATS.get(recipe, Format.FP8), recipe == "delayed"
    described = rules.Layer(format=format, is_delayed_scaling=is_delayed, refusal=refusal, **layer)
    rule = rules.decide(described, buffers.facts(mode))
    if rule.borrows:
        buffers.lend_wgrad_buffer(rule.name, mode)
    for warning in rule.warnings:
        _warn(warning, warning)
    return rule


def explain(rule: rules.Rule, tokens: int) -> None:
    """Counts a call that takes the ordinary path, and says why unless the rule has said it all."""
    if rule.capacity and tokens:
        # Under torch.compile the count may be a symbol.
        count = "some" if torch.compiler.is_compiling() else str(tokens)
        if tokens > rule.capacity:
            _warn("capacity", rules.too_many(rule, rule.name, count))
            _count(rule.name, rules.too_many(rule, "a call", "too many"))
        else:
            _warn("multiple", rules.uneven(rule, rule.name, count))
            _count(rule.name, rules.uneven(rule, "a call", "a number of"))
    elif tokens:
        count_warnings(rule)


def count_warnings(rule: rules.Rule, extent: str = "") -> None:
    """Counts a call of which the rule's warnings keep all, or this `extent`, from overlapping."""
    if rule.warnings:
        _count(rule.name, extent + ". ".join(rule.warnings))


def count_plain(module: Any, name: str | None) -> None:
    """Counts a call of a module that has no overlap, if it has a collective."""
    if module.tp_size > 1 and getattr(module, "parallel_mode", "column") is not None:
        _count(name or type(module).__name__, _SWITCHED_OFF)
    elif not torch.compiler.is_dynamo_compiling():
        _ledger.expect_calls()


def _count(name: str, reason: str) -> None:
    if torch.compiler.is_dynamo_compiling():
        _note(name, reason)
    else:
        _ledger.count(name, reason)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note(name: str, reason: str) -> None:
    """It runs during the trace, and no compiled call comes here."""
    _ledger.note(name, reason)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(cause: str, message: str) -> None:
    """Once for each cause, on the first rank of the group. Groups may meet different causes."""
    if cause not in _warned:
        _warned.add(cause)
        ranks = next((shape.ranks for shape in buffers.shapes()), 1)
        if torch.distributed.get_rank() % ranks == 0:
            _settings.say(f"some calls run without overlap, on TE's ordinary path: {message}.")
