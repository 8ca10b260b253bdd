"""What stands in a model once it has been taken over, and decides call by call. Dynamo traces it.

A decision rests only on what all ranks have in common, such as the global shapes. Hooks need
not be, so they change none of the collectives: see `_watched`.
"""

import copy
import re
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.modules import module as global_state

from te_overlap.torch import _float8, _groups, _native, _sharing
from te_overlap.torch._operands import WIDE_TYPES
from te_overlap.torch._run import PLAIN_TYPES
from te_overlap.torch._styles import Style

_INPUT_TYPES = (*PLAIN_TYPES, AsyncCollectiveTensor)


def _count_hooks(module: nn.Module) -> int:
    """Its own, and those of all modules. FSDP's two see nothing between a style's hooks."""
    count = -2 if isinstance(module, FSDPModule) else 0
    count += len(module._forward_pre_hooks) + len(global_state._global_forward_pre_hooks)
    count += len(module._forward_hooks) + len(global_state._global_forward_hooks)
    count += len(module._backward_pre_hooks) + len(global_state._global_backward_pre_hooks)
    return count + len(module._backward_hooks) + len(global_state._global_backward_hooks)


class _Weak:
    """A module that its own `forward` refers to, and that `del` must still free."""

    def __init__(self, module: nn.Module | None) -> None:
        self.get: Callable[[], Any] = (lambda: None) if module is None else weakref.ref(module)

    def __deepcopy__(self, copies: dict[int, Any]) -> "_Weak":
        return _Weak(copy.deepcopy(self.get(), copies))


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


def layer_of(name: str) -> str:
    """What the report calls a module. Blocks go together, as in `layers.*.up`: if their names
    differed, torch.compile would compile each of them anew."""
    parent, dot, own = name.rpartition(".")
    return re.sub(r"\d+", "*", parent) + dot + own


def _count_left(layer: str, reason: str) -> None:
    if torch.compiler.is_compiling():
        _note_left(layer, reason)
    else:
        _native.ledger().count(layer, reason)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_left(layer: str, reason: str) -> None:
    _native.ledger().note(layer, reason)


_WATCHED = "a hook must see what lies between the collective and the GEMM"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class ServedLinear:
    """Takes the place of a linear's `forward`, and stands in front of its style's two hooks."""

    def __init__(self, name: str, module: nn.Linear, style: Style) -> None:
        self.name, self._module, self.description = name, _Weak(module), ""
        self.is_column, self.mesh, self.input, self.output, self.has_local_output = style[:5]
        self.is_float8, self.layer = style.is_float8, layer_of(name)
        self.ranks, self.has_hooks = style.mesh.size(), style.hooks is not None
        # The linears that are called next on the same input, and the modules of all that share it.
        self.followers: list[ServedLinear] = []
        self._sharers = [self._module]
        # Whether it has taken over the gather of its parent's `PrepareModuleInput`.
        self.gathers_for_parent = False
        # Hugging Face's, which holds its style.
        self._wrapper, module.forward = vars(module).get("forward"), self.forward
        if style.hooks is not None:
            before, self._after_key = style.hooks
            pre_hooks, hooks = module._forward_pre_hooks, module._forward_hooks
            self._prepare_input, pre_hooks[before] = pre_hooks[before], self._before
            self._prepare_output, hooks[self._after_key] = hooks[self._after_key], self._after

    @property
    def module(self) -> nn.Linear:
        return self._module.get()

    def lead(self, followers: list["ServedLinear"]) -> None:
        self.followers = followers
        for follower in followers:
            self._sharers.append(follower._module)
            follower._sharers = self._sharers

    def is_watched(self) -> bool:
        """Whether it, or a linear that shares its input, has hooks besides its style's."""
        if self.has_hooks:
            for sharer in self._sharers:
                if sharer.get() is not None and _count_hooks(sharer.get()) > 2:
                    return True
        return False

    def _is_product_watched(self) -> bool:
        """Whether a hook gets a row-parallel output before the style's, and so before its sum."""
        is_first = next(iter(self.module._forward_hooks)) == self._after_key
        return not is_first or len(global_state._global_forward_hooks) > 0

    def _before(self, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        if not self.is_watched():
            return None
        x = inputs[0] if len(inputs) == 1 else None
        if self.is_column and isinstance(x, Tensor) and self.obstacle(x) is None:
            return self.gathered(x)
        return self._prepare_input(module, inputs)

    def _after(self, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Any:
        if not isinstance(output, DTensor):
            return None
        is_ours = not self.is_column and output.placements[0].is_partial() and len(inputs) == 1
        if is_ours and self.is_watched() and self.obstacle(inputs[0]) is None:
            output = _sharing.add_up(output, module.weight, self._token_dim(inputs[0]), self.layer)
        return self._prepare_output(module, inputs, output)

    def _forward_of_pytorch(self, *inputs: Any, **keywords: Any) -> Any:
        if self._wrapper is not None:
            return self._wrapper(*inputs, **keywords)
        return type(self.module).forward(self.module, *inputs, **keywords)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if keywords or len(inputs) != 1 or not isinstance(inputs[0], Tensor):
            _count_left(self.layer, "its input is not one tensor, given by position")
            return self._forward_of_pytorch(*inputs, **keywords)
        x, is_prepared = inputs[0], self.is_watched()
        obstacle = self.obstacle(x)
        if is_prepared and (self.is_column or self._is_product_watched()):
            obstacle = _WATCHED
        if obstacle is not None:
            _warn_once(obstacle)
            _count_left(self.layer, obstacle)
            if self.gathers_for_parent and not self._placement_of(x).is_replicate():
                x = x.redistribute(placements=[Replicate()])
            if self.has_hooks and not is_prepared:
                x = self._prepare_input(self.module, (x,))
            return self._forward_of_pytorch(x)

        weights, biases = self._parameters_for(x)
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
            self.is_float8,
            self.layer,
        )
        if is_final or self.has_hooks:
            return y
        return y.redistribute(placements=[self.output]).to_local()

    def gathered(self, x: Tensor) -> DTensor:
        """Its replicated input, by the collectives that `forward` makes on a rank with no hook."""
        _warn_once(_WATCHED)
        weights, biases = self._parameters_for(x)
        dim, may_have_alias = self._token_dim(x), not self.gathers_for_parent
        return _sharing.gather(x, weights, biases, dim, _gemm_type(x), may_have_alias, self.layer)

    def _parameters_for(self, x: Tensor) -> tuple[list[Any], list[Any]]:
        """The weights and the biases: its own, and those of the followers that can join it."""
        if (fault := self._fault(x)) is not None:
            raise _groups.refusal(self.mesh.get_group(), f"{self.name}: {fault}")
        modules = [self.module]
        for follower in self.followers:
            if follower.module is not None and follower._can_join(x):
                modules.append(follower.module)
        return [it.weight for it in modules], [it.bias for it in modules]

    def _can_join(self, x: Tensor) -> bool:
        return self._obstacle_in_parameters(x) is None and self._fault(x) is None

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
            if self.gathers_for_parent and is_dtensor:
                return "the input has been gathered already"
        elif not _is_plain_shard(of_tokens) or not -dims <= of_tokens.dim < dims:
            return "the tokens are neither sharded nor replicated"
        elif of_tokens.dim % dims == dims - 1:
            return "the collective is along the features"
        elif (is_dtensor or not self.is_column) and x.shape[of_tokens.dim] % self.ranks != 0:
            return "the ranks cannot share the tokens equally"
        return self._obstacle_in_parameters(x)

    def _obstacle_in_parameters(self, x: Tensor) -> str | None:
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
        if self.is_float8 and self.is_watched():
            return _float8.WATCHED
        if self.is_float8:
            types = [_gemm_type(it) for it in (x, weight, bias) if it is not None]
            return _float8.obstacle(x.device, types, weight, self.is_column, ranks)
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
        has_local_output: bool,
    ) -> None:
        """`users` has the linears by their names in the parent, for each position or keyword."""
        self._original, self._sparing = original, sparing
        self._users, self._styles_hooks = users, styles_hooks
        self._has_local_output = has_local_output
        any_user = next(iter(next(iter(users.values())).values()))
        self._layer = f"the input of {any_user.layer}"

    def hook(self, parent: nn.Module, *given: Any) -> Any:
        """`given` are the arguments, and the keywords if the style has layouts for any."""
        spared = self._sparing(parent, *given)
        inputs, keywords = spared if len(given) == 2 else (spared, {})
        if (obstacle := self._obstacle(parent, inputs, keywords)) is not None:
            _warn_once(obstacle)
            _count_left(self._layer, obstacle)
            return self._original(parent, *given)
        if not self._is_watched(parent):
            return spared
        inputs, keywords = list(inputs), dict(keywords)
        for place, users in self._users.items():
            arguments: Any = inputs if isinstance(place, int) else keywords
            whole = next(iter(users.values())).gathered(arguments[place])
            arguments[place] = whole.to_local() if self._has_local_output else whole
        return (tuple(inputs), keywords) if len(given) == 2 else tuple(inputs)

    def _is_watched(self, parent: nn.Module) -> bool:
        """Whether a hook may look at the inputs."""
        if _count_hooks(parent) > self._styles_hooks:
            return True
        return any(it.is_watched() for users in self._users.values() for it in users.values())

    def _obstacle(self, parent: nn.Module, inputs: Any, keywords: dict[str, Any]) -> str | None:
        if "forward" in parent.__dict__:
            return "its parent's forward has been replaced"
        for place, users in self._users.items():
            for name, user in users.items():
                if getattr(parent, name) is not user.module:
                    return "it has been wrapped or replaced"
                if user.is_float8 and self._is_watched(parent):
                    return _float8.WATCHED
            x = inputs[place] if isinstance(place, int) else keywords.get(place)
            if not isinstance(x, DTensor):
                return "its input has not been prepared"
            if (obstacle := next(iter(users.values())).obstacle(x)) is not None:
                return obstacle
        return None
