"""What stands in a model once it has been taken over, and decides call by call. Dynamo traces it.

A decision rests only on what all ranks have in common, such as the global shapes.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from te_overlap.torch import _groups, _sharing
from te_overlap.torch._operands import WIDE_TYPES
from te_overlap.torch._passes import PLAIN_TYPES
from te_overlap.torch._styles import Style

_INPUT_TYPES = (*PLAIN_TYPES, AsyncCollectiveTensor)
HOOKS_SEE_GATHERED = "a hook must see the gathered input, so all ranks need that hook"


def count_hooks(module: nn.Module) -> int:
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks)


def _is_plain_shard(placement: Placement) -> bool:
    """Dynamo gets `type(placement) is Shard` wrong."""
    return isinstance(placement, Shard) and not isinstance(placement, _StridedShard)


def _is_shard(placement: Placement, dim: int, dims: int) -> bool:
    return _is_plain_shard(placement) and placement.dim in (dim, dim - dims)


def _gemm_type(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    is_cast = tensor.dtype in WIDE_TYPES and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


_warned: set[str] = set()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_once(reason: str) -> None:
    """Under torch.compile it runs during the trace."""
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"te-overlap: a linear's call is left to PyTorch: {reason}", stacklevel=1)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class ServedLinear:
    """Takes the place of a linear's `forward`, and stands in front of its style's two hooks."""

    def __init__(self, name: str, module: nn.Linear, style: Style) -> None:
        self.name, self.module, self.description = name, module, ""
        self.is_column, self.mesh, self.input, self.output, self.has_local_output, _ = style
        self.ranks, self.has_hooks = style.mesh.size(), style.hooks is not None
        # The linears that are called next on the same input.
        self.followers: list[ServedLinear] = []
        # Whether it has taken over the gather of its parent's `PrepareModuleInput`.
        self.gathers_for_parent = False
        self._forward, module.forward = module.forward, self.forward
        if style.hooks is not None:
            (before, after), hooks = style.hooks, (module._forward_pre_hooks, module._forward_hooks)
            self._prepare_input, hooks[0][before] = hooks[0][before], self._before
            self._prepare_output, hooks[1][after] = hooks[1][after], self._after

    def is_watched(self) -> bool:
        """Whether it has hooks besides its style's. They must get what they would without us."""
        return count_hooks(self.module) > (2 if self.has_hooks else 0)

    def _before(self, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        return self._prepare_input(module, inputs) if self.is_watched() else None

    def _after(self, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Any:
        return self._prepare_output(module, inputs, output) if isinstance(output, DTensor) else None

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if keywords or len(inputs) != 1 or not isinstance(inputs[0], Tensor):
            return self._forward(*inputs, **keywords)
        x, is_watched = inputs[0], self.is_watched()
        obstacle = self.obstacle(x)
        is_prepared = is_watched and self.has_hooks
        if is_prepared and self.is_column and self.input.is_shard():
            obstacle = HOOKS_SEE_GATHERED
        if obstacle is not None:
            _warn_once(obstacle)
            if self.gathers_for_parent and not self._placement_of(x).is_replicate():
                x = x.redistribute(placements=[Replicate()])
            if self.has_hooks and not is_prepared:
                x = self._prepare_input(self.module, (x,))
            return self._forward(x)
        if (fault := self._fault(x)) is not None:
            raise _groups.refusal(self.mesh.get_group(), f"{self.name}: {fault}")

        modules = [self.module]
        for follower in self.followers:
            if not (is_watched or follower.is_watched()) and follower._can_join(x):
                modules.append(follower.module)
        weights, biases = [it.weight for it in modules], [it.bias for it in modules]
        is_placed = not self.is_column or _is_shard(self.output, x.dim() - 1, x.dim())
        is_final = is_placed and self.has_local_output and not is_prepared
        dim, dtype = self._token_dim(x), _gemm_type(x)
        y = _sharing.run(
            x,
            weights,
            biases,
            self.is_column,
            dim,
            dtype,
            not is_final,
            not self.gathers_for_parent,
        )
        if is_final or self.has_hooks:
            return y
        return y.redistribute(placements=[self.output]).to_local()

    def _can_join(self, x: Tensor) -> bool:
        return self._obstacle_in_parameters() is None and self._fault(x) is None

    def _placement_of(self, x: Tensor) -> Placement:
        return x.placements[0] if isinstance(x, DTensor) else self.input

    def _token_dim(self, x: Tensor) -> int | None:
        """The dimension whose tokens the ranks share out, if any."""
        placement = self._placement_of(x) if self.is_column else self.output
        return placement.dim % x.dim() if placement.is_shard() else None

    def obstacle(self, x: Tensor) -> str | None:
        """Why a call on `x` is left to PyTorch, if it is."""
        is_dtensor, dims = isinstance(x, DTensor), x.dim()
        local = x._local_tensor if is_dtensor else x
        if type(local) not in _INPUT_TYPES or x.is_nested or x.layout != torch.strided:
            return "the input is not a plain, dense tensor"
        if x.device.type not in ("cuda", "cpu") or (is_dtensor and x.device_mesh != self.mesh):
            return "the input is not on the mesh's CUDA device or CPU"
        if dims < 2 or 0 in x.shape[:-1]:
            return "the input has no dimension of tokens, or an empty one"
        dtype = _gemm_type(x)
        if dtype not in WIDE_TYPES:
            return "the input is not bf16, fp16 or fp32"
        if dtype == torch.float32 and x.is_cuda and _allows_tf32():
            return "the input is fp32, and TF32 is on"
        given = self._placement_of(x)
        of_tokens = given if self.is_column else self.output
        if not self.is_column and not _is_shard(given, dims - 1, dims):
            return "the input of a row-parallel linear is not sharded by features"
        if of_tokens.is_replicate():
            if self.gathers_for_parent:
                return "the input has been gathered already"
        elif not _is_plain_shard(of_tokens) or not -dims <= of_tokens.dim < dims:
            return "the tokens are neither sharded nor replicated"
        elif of_tokens.dim % dims == dims - 1:
            return "the collective is along the features"
        elif (is_dtensor or not self.is_column) and x.shape[of_tokens.dim] % self.ranks != 0:
            return "the ranks cannot share the tokens equally"
        return self._obstacle_in_parameters()

    def _obstacle_in_parameters(self) -> str | None:
        weight, bias, dim = self.module.weight, self.module.bias, 0 if self.is_column else 1
        for parameter in (weight,) if bias is None else (weight, bias):
            if not isinstance(parameter, DTensor) or parameter.device_mesh != self.mesh:
                return "a parameter is no DTensor on the style's mesh"
            if type(parameter._local_tensor) not in PLAIN_TYPES or not parameter.is_contiguous():
                return "a parameter is not a plain, contiguous tensor"
        if not _is_shard(weight.placements[0], dim, 2):
            return "the weight is not sharded as its style says"
        if bias is not None:
            placement = bias.placements[0]
            if not (_is_shard(placement, 0, 1) if self.is_column else placement.is_replicate()):
                return "the bias is not sharded as its style says"
        width, ranks = weight.shape[dim], self.ranks
        if weight.shape[1 - dim] == 0 or (width + ranks - 1) // ranks * (ranks - 1) >= width:
            return "a rank's shard of the weight is empty"
        return None

    def _fault(self, x: Tensor) -> str | None:
        """Why PyTorch could not multiply them either."""
        weight, bias = self.module.weight, self.module.bias
        is_global = self.is_column or isinstance(x, DTensor)
        width = (weight if is_global else weight._local_tensor).shape[1]
        if x.shape[-1] != width:
            return f"the input is {list(x.shape)}, and its last dimension must be {width}"
        for name, parameter in (("weight", weight), ("bias", bias)):
            if parameter is None:
                continue
            if parameter.device != x.device:
                return f"the input is on {x.device}, and {name} is on {parameter.device}"
            if parameter.dtype != x.dtype and _gemm_type(parameter) != _gemm_type(x):
                return f"the input is {x.dtype}, and {name} is {parameter.dtype}"
        return None


def is_parent_watched(parent: nn.Module, styles_hooks: int) -> bool:
    """Whether a hook may look at its inputs. FSDP's two come before the style's, or do not."""
    return count_hooks(parent) > styles_hooks + (2 if isinstance(parent, FSDPModule) else 0)


class SparedGather:
    """Stands in front of a `PrepareModuleInput` whose gathered arguments go only to linears.

    Those then get sharded DTensors, and gather for themselves.
    """

    def __init__(
        self,
        original: Callable[..., Any],
        sparing: Callable[..., Any],
        users: dict[int | str, dict[str, ServedLinear]],
        styles_hooks: int,
    ) -> None:
        """`users` has the linears by their names in the parent, for each position or keyword."""
        self._original, self._sparing = original, sparing
        self._users, self._styles_hooks = users, styles_hooks

    def hook(self, parent: nn.Module, *given: Any) -> Any:
        """`given` are the arguments, and the keywords if the style has layouts for any."""
        spared = self._sparing(parent, *given)
        obstacle = self._obstacle(parent, *(spared if len(given) == 2 else (spared, {})))
        if obstacle is None:
            return spared
        _warn_once(obstacle)
        return self._original(parent, *given)

    def _obstacle(self, parent: nn.Module, inputs: Any, keywords: dict[str, Any]) -> str | None:
        if is_parent_watched(parent, self._styles_hooks):
            return HOOKS_SEE_GATHERED
        if "forward" in parent.__dict__:
            return "its parent's forward has been replaced"
        for place, users in self._users.items():
            for name, user in users.items():
                if getattr(parent, name) is not user.module:
                    return "it has been wrapped or replaced"
                if user.is_watched():
                    return HOOKS_SEE_GATHERED
            x = inputs[place] if isinstance(place, int) else keywords.get(place)
            if not isinstance(x, DTensor):
                return "its input has not been prepared"
            if (obstacle := next(iter(users.values())).obstacle(x)) is not None:
                return obstacle
        return None
