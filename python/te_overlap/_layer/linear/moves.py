"""Lets backward passes work for each other, where that is safe. The library decides if it pays.

fc2 may hold its wgrad back for proj's pass, and proj for qkv's. fc1 may gather qkv's input. Layers
pair up in the forward pass, so it does not matter in which order a pipeline runs their backward.

No result depends on the partner's pass ever running:

- A held wgrad has an autograd node of its own, `_Release`, which leads to the weight. So hooks on
  the weight, such as DDP's, wait for that node, and the node runs the wgrad if no pass has.
- Data that waits in a buffer has a `tenant` there, which any other user of the buffer moves out.
"""

import collections
import weakref
from ctypes import addressof
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _current_graph_task_id, _will_engine_execute_node

from . import native
from .native import Kind

_HELPS = {"fc2": "proj", "proj": "qkv", "fc1": "qkv"}
_HELPERS = {name: [it for it in _HELPS if _HELPS[it] == name] for name in _HELPS.values()}

_SPARE = torch.zeros(1, device="cpu", requires_grad=True)

# How many passes have run here, and how many of each move they have made.
counts: collections.Counter[str] = collections.Counter()


class _Place(NamedTuple):
    """A linear's forward call, whether or not the library has run it."""

    sequence_number: int
    """Autograd runs a node with this number straight after the linear's own."""
    member: "weakref.ref[Member] | None"


# For each name, the latest call that a linear of that name has yet to pair up with.
_unpaired: dict[str, _Place] = {}


class _HeldWgrad(NamedTuple):
    call: Any
    x: Tensor | None
    x_version: int
    other_tensors: list[Tensor | None]
    graph_task: int


def _no_member() -> None:
    return None


class Member:
    """A linear's part in the moves. The attributes that have no default are a subclass's to set."""

    is_column: bool
    description: Any
    device: torch.device
    gather_buffer: Any
    """Where its backward pass gathers."""

    # Weak references: to its node, to its `_Release` node, and to the layers on either side.
    node: Any = staticmethod(_no_member)
    release: Any = None
    earlier: Any = staticmethod(_no_member)
    later: Any = staticmethod(_no_member)
    stream = 0
    saved: Tensor | None = None
    """The block with its input, until its backward pass, if another layer may read it there."""
    held: _HeldWgrad | None = None
    gathered_in: int | None = None
    """The backward call in which a later layer has gathered its input."""

    def run_backward(self, call: Any, x: Tensor | None, others: tuple[Tensor | None, ...]) -> None:
        """Queues the backward pass. `x` and `others` are the tensors that its wgrad uses."""
        task, later, shape = _current_graph_task_id(), self.later(), self.gather_buffer.shape
        is_gathered, words = self.gathered_in == task, {}
        shape.vacate()
        self.saved = self.held = None
        if later and later.held and later.held.graph_task == task:
            taken = later._take_held()
            words["later"] = addressof(taken.call)
            counts["wgrad for a later layer"] += 1
        if earlier := self._earlier_to_help():
            offered = native.Call(described=addressof(earlier.description))
            if not self.release:
                earlier.gather_buffer.shape.vacate()
                offered.gather = earlier.gather_buffer.shape.object
                offered.saved = earlier.saved.data_ptr()
            words["earlier"] = addressof(offered)
        size = self.description.backward
        has_helped = native.run(
            Kind.BACKWARD, call, size, self.device, is_gathered=is_gathered, **words
        )
        counts["backward"] += 1
        counts["early gather"] += is_gathered
        if has_helped and self.release:
            # An alias keeps the memory, even if its owner points the tensor elsewhere.
            alias, version = (None, 0) if x is None else (x.detach(), x._version)
            self.held = _HeldWgrad(call, alias, version, list(others), task)
            earlier.later = shape.tenant = weakref.ref(self)
        elif has_helped:
            earlier.gathered_in, earlier.gather_buffer.shape.tenant = task, weakref.ref(earlier)

    def _earlier_to_help(self) -> Any:
        """The paired layer, if its pass will run in this backward call and on this stream."""
        earlier = self.earlier()
        if earlier is None or earlier.stream != self.stream:
            return None
        if not (self.release or earlier.saved is not None):
            return None
        nodes = (earlier.node(), self.release()) if self.release else (earlier.node(),)
        return earlier if all(it and _will_engine_execute_node(it) for it in nodes) else None

    def leave_buffer(self) -> None:
        self.gathered_in = None
        if self.held and not self.held.call.gathered_copy:
            copy = native.allocate(self.description.gathered, self.device)
            self.held.call.gathered_copy = copy.data_ptr()
            self.held.other_tensors.append(copy)
            native.run(Kind.COPY_GATHERED, self.held.call, 0, self.device)
            counts["copy out of a buffer"] += 1

    def run_held_wgrad(self) -> None:
        if self.held:
            taken = self._take_held()
            native.run(Kind.WGRAD, taken.call, self.description.backward, self.device)
            counts["wgrad by itself"] += 1

    def _take_held(self) -> _HeldWgrad:
        held, self.held = self.held, None
        assert held
        if held.x is not None:
            if held.x._version != held.x_version:
                raise RuntimeError(
                    "te-overlap: a linear's input was changed in place before its wgrad"
                )
            held.call.x = held.x.data_ptr()
        return held


class _Release(torch.autograd.Function):  # type: ignore[misc]
    """Lets a weight's gradient count as ready. Its result goes into the linear's node."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, member: Member | None) -> Tensor:
        ctx.member = member
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=weight.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, None]:
        if ctx.member:
            ctx.member.run_held_wgrad()
        return None, None


class _Tie(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, _token: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.view_as(x)

    @staticmethod
    def backward(_ctx: Any, dx: Tensor | None) -> tuple[Tensor | None, None]:
        return dx, None


def tie(x: Tensor, token: Tensor) -> Tensor:
    """`x`, for a call that the library does not run, with the token of `pair`."""
    return _Tie.apply(x, token)


def pair(name: str, member: Member | None, weight: Tensor, may_hold: bool) -> Tensor | None:
    """Enters a forward call that needs gradients. Any token must become an input of its node.

    `member` is None for a call that the library does not run, such as one with too many tokens. It
    still gets a `_Release`: data-parallel ranks must see their weights' hooks in one order, or
    their reductions would not match.
    """
    place, token = _unpaired.pop(name, None), None
    if place and may_hold:
        token = _Release.apply(weight, member)
        token.grad_fn._set_sequence_nr(place.sequence_number)
    if member:
        member.stream = native.current_stream(weight.device)
        member.release = None if token is None else weakref.ref(token.grad_fn)
        if place and place.member and (token is not None or (name == "fc1" and member.is_column)):
            member.earlier = place.member
    if name in _HELPERS:
        # The view's node is dropped, which leaves its number free.
        number = torch.autograd._get_sequence_nr()
        _SPARE.view(-1)
        own = _Place(number, weakref.ref(member) if member else None)
        _unpaired.update(dict.fromkeys(_HELPERS[name], own))
    return token
