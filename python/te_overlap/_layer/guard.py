"""Stops a call in which TE's overlap would give wrong gradients, where the layer cannot mend it.

It must hold on a TE that the layer does not recognise, so it insists on no attribute.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import transformer_engine.pytorch as te

from .._job import default_to_restart_mode
from . import rules

_FLAGS = rules.LINEAR_FLAGS + rules.MLP_FLAGS


def is_buffers_group(group: Any, ranks: int) -> bool:
    """initialize_ub() takes no group: it cuts the world into runs of consecutive ranks."""
    first = torch.distributed.get_rank() // ranks * ranks
    group = torch.distributed.group.WORLD if group is None else group
    members = torch.distributed.get_process_group_ranks(group)
    return list(members) == list(range(first, first + ranks))


def _flags_of(owner: Any) -> frozenset[str]:
    return frozenset(flag for flag in _FLAGS if getattr(owner, flag, False))


def _delays_wgrad(owner: Any) -> bool:
    store = getattr(owner, "wgrad_store", None)
    return store is not None and bool(store.delay_wgrad_compute())


def _stop(hazard: str | None, remedy: str) -> None:
    """Raises if there is a hazard. None applies where TE uses cuBLASMp in place of buffers."""
    base = sys.modules["transformer_engine.pytorch.module.base"]
    if hazard and not getattr(base, "using_cublasmp_backend", bool)():
        raise RuntimeError(
            f"te-overlap: this call would give wrong results, because {hazard}. {remedy}, or turn "
            "the module's overlap off."
        )


# The size of each group that has passed, by its id. Unlike a WeakKeyDictionary, a plain dict is
# quick enough for every call.
_known_groups: dict[int, int] = {}


def is_known_buffers_group(group: Any, ranks: int) -> bool:
    """As `is_buffers_group`, remembered for as long as the group lives."""
    group = torch.distributed.group.WORLD if group is None else group
    if _known_groups.get(id(group)) != ranks:
        if not is_buffers_group(group, ranks):
            return False
        _known_groups[id(group)] = ranks
        weakref.finalize(group, _known_groups.pop, id(group), None)
    return True


def check_backward(context: Any, remedy: str) -> None:
    """Checks a call at the start of its backward, in case it has bypassed the forward's wrapper."""
    ranks = getattr(context, "tp_size", 1)
    if ranks > 1 and not is_known_buffers_group(context.tp_group, ranks) and _flags_of(context):
        _stop(rules.OTHER_GROUP, remedy)
    is_frozen, delays_wgrad = not getattr(context, "requires_wgrad", True), _delays_wgrad(context)
    # Only Linear's context has no normalization, and only LayerNormMLP's has a second weight.
    skips_dgrad = not (
        getattr(context, "requires_dgrad", True) or hasattr(context, "normalization")
    )
    gathers_norm = getattr(context, "return_layernorm_output_gathered", False) and hasattr(
        context, "fc2_weight_requires_grad"
    )
    if is_frozen or skips_dgrad or delays_wgrad or gathers_norm:
        # In a context `ub_overlap_ag` is that of the dgrad.
        flags = _flags_of(context)
        flags |= {"ub_overlap_ag_dgrad"} if "ub_overlap_ag" in flags else set()
        _stop(rules.hazard(flags, is_frozen, skips_dgrad, delays_wgrad, gathers_norm), remedy)


def _hazard_of(module: Any, inp: torch.Tensor) -> str | None:
    if not (flags := _flags_of(module)):
        return None
    # torch.compile cannot trace the cache.
    fits = is_buffers_group if torch.compiler.is_compiling() else is_known_buffers_group
    if not fits(module.tp_group, module.tp_size):
        return rules.OTHER_GROUP
    if not (
        torch.is_grad_enabled() and any(it.requires_grad for it in (inp, *module.parameters()))
    ):
        return None
    # LayerNormMLP has no such list, and minds frozen weights by itself.
    trained = [getattr(module, name).requires_grad for name in getattr(module, "weight_names", ())]
    is_mlp = isinstance(module, te.LayerNormMLP)
    return rules.hazard(
        flags,
        is_frozen=bool(trained) and not any(trained),
        skips_dgrad=isinstance(module, te.Linear) and not inp.requires_grad,
        delays_wgrad=_delays_wgrad(module),
        returns_gathered_norm=is_mlp and getattr(module, "return_layernorm_output_gathered", False),
    )


def _check_first(owner: Any, name: str, check: Callable[..., None]) -> Callable[..., Any]:
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    return wrapper


def install(remedy: str) -> None:
    """`remedy` says why there is no layer, and how to get it."""

    def check_forward(self: Any, inp: torch.Tensor, *_: Any, **__: Any) -> None:
        _stop(_hazard_of(self, inp), remedy)

    def check_context(ctx: Any, *_: Any, **__: Any) -> None:
        check_backward(ctx, remedy)

    def check_group(self: Any, *_: Any, **__: Any) -> None:
        fits = is_buffers_group(self.tensor_parallel_group, self.tensor_parallel_size)
        _stop(None if fits else rules.OTHER_GROUP, remedy)

    for module_class in (te.Linear, te.LayerNormLinear, te.LayerNormMLP):
        module_class.forward = _check_first(module_class, "forward", check_forward)
    # initialize_ub() calls this before it constructs a buffer, and may be doing so now.
    default_to_restart_mode()
    tex, name = sys.modules.get("transformer_engine_torch"), "ubuf_built_with_mpi"
    if hasattr(tex, name):
        setattr(tex, name, _check_first(tex, name, default_to_restart_mode))
    owner, name = te.module.base.TransformerEngineBaseModule, "grad_output_preprocess"
    if hasattr(owner, name):
        setattr(owner, name, staticmethod(_check_first(owner, name, check_context)))
    fused = sys.modules.get("transformer_engine.pytorch.ops.fused.userbuffers_forward_linear")
    if operation := getattr(fused, "UserbuffersForwardLinear", None):
        operation.fuser_forward = _check_first(operation, "fuser_forward", check_group)
