"""Finds out how `parallelize_module` or Hugging Face's `tp_plan` has sharded a module.

Neither leaves a record but the closures that it installs. Only their own styles are recognised: a
subclass that prepares its tensors otherwise, as torchao's for per-tensor FP8 do, is not.
"""

import copy
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
)

from te_overlap.torch import _float8

UNSHARDED = "no ColwiseParallel or RowwiseParallel of PyTorch or Hugging Face has sharded it"


class Style(NamedTuple):
    """How a linear is sharded."""

    is_column: bool
    mesh: DeviceMesh
    # What an input that is no DTensor stands for.
    input: Placement
    output: Placement
    has_local_output: bool
    # The keys of PyTorch's forward pre-hook and forward hook. Hugging Face wraps `forward` instead.
    hooks: tuple[int, int] | None
    # Whether it is torchao's `Float8Linear`, with the rowwise recipe.
    is_float8: bool = False


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _hook_that_calls(
    hooks: dict[int, Any], name: str, function: Any
) -> tuple[int, Any, Any] | None:
    """Its key, the arguments that `function` is bound to, and its mesh."""
    for key, hook in hooks.items():
        closure = _closure(hook)
        if getattr(closure.get(name), "func", None) is function:
            return key, closure[name].args, closure["device_mesh"]
    return None


def _of_pytorch(linear: nn.Linear) -> Style | str | None:
    for kind in (ColwiseParallel, RowwiseParallel):
        before = _hook_that_calls(linear._forward_pre_hooks, "input_fn", kind._prepare_input_fn)
        after = _hook_that_calls(linear._forward_hooks, "output_fn", kind._prepare_output_fn)
        if before is None or after is None:
            continue
        (before_key, (inputs, _), mesh), (after_key, (outputs, is_local), _) = before, after
        if "forward" in vars(linear):
            return "its forward has been replaced"
        is_column = kind is ColwiseParallel
        return Style(is_column, mesh, inputs[0], outputs[0], is_local, (before_key, after_key))
    return None


def _of_hugging_face(linear: nn.Linear) -> Style | str | None:
    closure = _closure(vars(linear).get("forward"))
    style: Any = closure.get("self")
    kind, inner = type(style), closure.get("original_forward")
    if not kind.__module__.startswith("transformers.") or closure.get("module") is not linear:
        return None
    if kind.__name__ not in ("ColwiseParallel", "RowwiseParallel") or not style.use_local_output:
        return f"its style, Hugging Face's {kind.__name__}, is not served"
    is_quantized = getattr(linear, "_hf_quantized_needs_local_tp", False)
    if is_quantized or getattr(inner, "__func__", None) is not nn.Linear.forward:
        return "its forward has been replaced"
    is_column = kind.__name__ == "ColwiseParallel"
    if is_column and style.input_layouts != Replicate():
        return "Hugging Face gathers its input only while gradients are enabled"
    return Style(is_column, closure["mesh"], style.input_layouts, style.output_layouts, True, None)


def of_linear(linear: nn.Linear) -> Style | str:
    """Its style, or why it is left as it is."""
    is_float8 = _float8.is_torchaos(linear)
    if is_float8 and not _float8.has_rowwise_recipe(linear):
        return "its Float8 recipe is not rowwise"
    if not is_float8 and type(linear).forward is not nn.Linear.forward:
        return f"{type(linear).__name__} has a forward of its own"
    style = _of_pytorch(linear) or _of_hugging_face(linear)
    if style is None:
        return UNSHARDED
    if isinstance(style, str):
        return style
    if "weight" not in linear._parameters:
        return "its weight is computed, and no parameter"
    if style.mesh.ndim != 1 or style.mesh.size() == 1:
        return f"its mesh is {list(style.mesh.shape)}, and not one dimension of several ranks"
    of_tokens = style.input if style.is_column else style.output
    if type(of_tokens) not in (Shard, Replicate) or of_tokens == Shard(-1):
        return f"its {'input' if style.is_column else 'output'} is {of_tokens!r}"
    if not style.is_column and type(style.input) is not Shard:
        return f"its input is {style.input!r}"
    return style._replace(is_float8=is_float8)


class Preparation(NamedTuple):
    """A module's `PrepareModuleInput`, and the key of its hook."""

    style: PrepareModuleInput
    mesh: DeviceMesh
    key: int

    def _layouts(self) -> dict[int | str, tuple[Placement, Placement | None]]:
        """What each argument that it prepares is, and is made. They go by position or keyword."""
        style = self.style
        pairs = zip(style.input_layouts or (), style.desired_input_layouts or (), strict=False)
        layouts: dict[int | str, Any] = dict(enumerate(pairs))
        for name, given in style.input_kwarg_layouts.items():
            layouts[name] = given, style.desired_input_kwarg_layouts.get(name)
        return {place: pair for place, pair in layouts.items() if pair[0] is not None}

    def gathered(self) -> list[int | str]:
        """The arguments that it gathers."""
        layouts = self._layouts().items()
        return [it for it, (given, made) in layouts if given.is_shard() and made == Replicate()]

    def hook_that_spares(self, places: Collection[int | str]) -> Callable[..., Any] | None:
        """One that leaves these arguments as sharded DTensors, and treats the others as before."""
        style = copy.copy(self.style)
        if style.use_local_output and set(places) != set(self._layouts()):
            return None
        style.use_local_output = False
        if style.desired_input_layouts is not None:
            made = enumerate(style.desired_input_layouts)
            style.desired_input_layouts = tuple(None if i in places else it for i, it in made)
        by_name = style.desired_input_kwarg_layouts.items()
        style.desired_input_kwarg_layouts = {k: it for k, it in by_name if k not in places}
        (hook,) = style._apply(nn.Module(), self.mesh)._forward_pre_hooks.values()
        return hook  # type: ignore[no-any-return]


def preparations_of(module: nn.Module) -> list[Preparation]:
    closures = ((key, _closure(hook)) for key, hook in module._forward_pre_hooks.items())
    return [
        Preparation(closure["self"], closure["device_mesh"], key)
        for key, closure in closures
        if type(closure.get("self")) is PrepareModuleInput
    ]


def count_output_preparations(module: nn.Module) -> int:
    """Its hooks of `PrepareModuleOutput`, which do not look at its inputs."""
    styles = (type(_closure(hook).get("self")) for hook in module._forward_hooks.values())
    return sum(kind is PrepareModuleOutput for kind in styles)
