"""The autograd nodes of linears that share an input.

```text
x, all weights --> _Pass --(an empty tensor)--> _Output --> y    one for each weight
```

`_Pass` runs both passes for all weights. Each `_Output` saves what its own gradient needs, and
hands that over with its `dy`. So the outputs can have a backward call each. And the node at which
the weights meet the input has one output, which PyTorch's zero-bubble schedules take for granted.
"""

import copy
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear

from te_overlap.torch import _collectives, _groups, _passes
from te_overlap.torch._ops import is_asked_for
from te_overlap.torch._passes import Sharding

# The widest type.
_WORD = torch.complex128


class Layout(NamedTuple):
    """A rank's tokens must be neighbours in memory, so a pass may need their dimension first."""

    # As the passes take it.
    sharding: Sharding
    moved: int

    @staticmethod
    def of(x: Tensor, sharding: Sharding) -> "Layout":
        dim = sharding.dim
        if dim and math.prod(x.shape[:dim]) != 1:
            return Layout(sharding._replace(dim=0), dim)
        return Layout(sharding, 0)

    def for_pass(self, tensor: Tensor) -> Tensor:
        return _moved(tensor, self.moved, 0)

    def for_caller(self, tensor: Tensor) -> Tensor:
        return _moved(tensor, 0, self.moved)


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    """It is contiguous and no view, like the result of a linear."""
    if source == destination:
        return tensor
    moved = tensor.movedim(source, destination)
    if not (_collectives.are_plain([moved]) and _is_in_words(moved)):
        return moved.clone(memory_format=torch.contiguous_format)
    # PyTorch's strided copy takes one element at a time, so wide ones make it faster.
    result = moved.new_empty(moved.shape)
    result.view(_WORD).copy_(moved.view(_WORD))
    return result


def _is_in_words(tensor: Tensor) -> bool:
    *row_steps, step = tensor.stride()
    counts = tensor.shape[-1], tensor.storage_offset(), *row_steps
    offsets = tensor.data_ptr(), *(count * tensor.itemsize for count in counts)
    return step == 1 and all(offset % _WORD.itemsize == 0 for offset in offsets)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("te-overlap: overlap_linears has no second derivative (create_graph)")


class _Arrived(NamedTuple):
    dy: Tensor
    # Only if the weight is trained.
    x: Tensor | None
    weight: DTensor


@dataclass
class _Shared:
    """What the nodes of one call have in common."""

    layout: Layout
    biases: list[DTensor | None]
    # By the weight's index. The outputs are here only until they have their nodes.
    outputs: dict[int, Tensor] = field(default_factory=dict)
    arrived: dict[int, _Arrived] = field(default_factory=dict)
    # The backward call in which those have arrived.
    task: int = -1
    # The empty tensor, which keeps `_Pass` alive. Each `_Output` holds it.
    link: Callable[[], Tensor | None] = lambda: None


def linears(
    sharding: Sharding,
    given: Tensor,
    x: Tensor,
    weights: list[DTensor],
    biases: list[DTensor | None],
) -> list[Tensor]:
    """`given` is the caller's input, and `x` this rank's part of it in the parameters' type.

    The parameters are contiguous. The first weight should be the widest.
    """
    layout = Layout.of(x, sharding)
    shared, kept = _Shared(layout, biases), layout.for_pass(x.detach())
    link = _Pass.apply((shared, kept), x, *weights, *biases)
    if not link.requires_grad:
        return list(shared.outputs.values())
    if not layout.moved and x.dtype == given.dtype and any(it.requires_grad for it in weights):
        # PyTorch saves a gathered copy, so a caller may change its shard in place. Any other
        # change is an error, which only the caller's own tensor would show.
        kept = kept.clone() if sharding.is_column and sharding.dim is not None else given
    ys = []
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        if x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad):
            saved = kept if weight.requires_grad else None, weight
            ys.append(_Output.apply((shared, index, saved), link))
        else:
            ys.append(shared.outputs.pop(index))
    return ys


class _Output(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[_Shared, int, Any], link: Tensor) -> Tensor:
        (ctx.shared, ctx.index, saved), ctx.link = call, link
        ctx.shared.link = weakref.ref(link)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return ctx.shared.outputs.pop(ctx.index)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[None, Tensor | None]:
        if dy is None:
            return None, None
        with _groups.Guard(_groups.named(ctx.shared.layout.sharding.group)):
            refuse_second_derivative()
            _hand_over(ctx, dy)
        return None, dy.new_empty(0)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hand_over(ctx: Any, dy: Tensor) -> None:
    shared, (x, weight), task = ctx.shared, ctx.saved_tensors, torch._C._current_graph_task_id()
    if shared.task != task:
        shared.arrived, shared.task = {}, task
    x = x._local_tensor if isinstance(x, DTensor) else x
    shared.arrived[ctx.index] = _Arrived(shared.layout.for_pass(dy), x, weight)


class _Pass(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[_Shared, Tensor], _x: Tensor, *parameters: Any) -> Tensor:
        (ctx.shared, x), count = call, len(parameters) // 2
        layout, sharding = ctx.shared.layout, ctx.shared.layout.sharding
        local = [None if it is None else it._local_tensor for it in parameters]
        weights, biases = local[:count], local[count:]
        if sharding.is_column and sharding.dim is None:
            ys = [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        else:
            ys = _passes.forward([x, *local], x, weights, biases, *sharding)
        ctx.shared.outputs = dict(enumerate(map(layout.for_caller, ys)))
        ctx.set_materialize_grads(False)
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, of_link: Tensor | None) -> tuple[Tensor | None, ...]:
        if of_link is None:
            return (None,) * len(ctx.needs_input_grad)
        with _groups.Guard(_groups.named(ctx.shared.layout.sharding.group)):
            return None, *_gradients(ctx, of_link)


def _like(parameter: DTensor, local: Tensor) -> DTensor:
    """As `from_local`, in a fraction of its time."""
    return DTensor(local, copy.copy(parameter._spec), requires_grad=False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gradients(ctx: Any, of_link: Tensor) -> list[Tensor | None]:
    """Those of the input, the weights and the biases. A linear whose output is unused gets none.

    Compiled autograd must not trace it: Dynamo does not keep alive what only an address refers to.
    """
    shared, count = ctx.shared, len(ctx.shared.biases)
    arrived, sharding = dict(sorted(shared.arrived.items())), shared.layout.sharding
    asked = (is_asked_for(node) for node, _ in ctx.next_functions)
    wants_dx, wanted = next(asked), [next(asked) for _ in range(count)]
    wanted += [bias is not None and next(asked) for bias in shared.biases]
    is_done = wanted == list(ctx.needs_input_grad[2:])
    if is_done or not torch._C._autograd._get_current_graph_task_keep_graph():
        shared.arrived = {}
    else:
        # A zero-bubble schedule comes back to this node alone for the weights' gradients. It drops
        # the graph meanwhile, and keeps only this gradient.
        of_link.te_overlap_link = shared.link()
    trained = [i for i in arrived if wanted[i]]
    with_dbias = [i for i in arrived if wanted[count + i]]
    dys = {i: it.dy for i, it in arrived.items()}
    x, dx = arrived[trained[0]].x if trained else None, None

    if wants_dx and (sharding.is_column or sharding.dim is not None):
        order = trained + [i for i in arrived if not wanted[i]]
        weights = [arrived[i].weight._local_tensor for i in order]
        keeps_gathered = bool(with_dbias) and not sharding.is_column
        arguments = [dys[i] for i in order], x, weights, len(trained), keeps_gathered
        dx, *dweights = _passes.backward([x, *dys.values(), *weights], *arguments, *sharding)
        if keeps_gathered:
            dys[0] = dweights.pop()
    else:
        # No dgrad communicates, so there is nothing to overlap.
        if wants_dx:
            dx = dys[0] @ arrived[0].weight._local_tensor
        if sharding.dim is not None and not sharding.is_column:
            dys[0] = _passes.gathered(dys[0], sharding)
        elif sharding.dim is not None and x is not None:
            x = _passes.gathered(x, sharding)
        dweights = [dys[i].flatten(0, -2).T @ x.flatten(0, -2) for i in trained if x is not None]

    gradients = [None if dx is None else shared.layout.for_caller(dx), *[None] * (2 * count)]
    for index, dweight in zip(trained, dweights, strict=True):
        gradients[1 + index] = _like(arrived[index].weight, dweight)
    for index in with_dbias:
        dbias = dys[index].sum(tuple(range(dys[index].dim() - 1)))
        gradients[1 + count + index] = _like(shared.biases[index], dbias)
    return gradients
